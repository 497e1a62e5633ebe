//! The checks between two stations on one network.

use agent::diagnosis::{Conversation, Fate, Fault, FrameKind, FrameTrace, Station, Traffic};
use futures_util::future::join_all;

use super::report::Failed;
use super::{Diagnosis, sender};
use crate::diagnosis::questions::{Condition, Question, Traced};

/// A station whose agent answers, and whose port forwards.
pub(super) struct Seen<'a> {
    pub station: &'a Station,
    pub host: &'a str,
    pub condition: Condition,
}

impl Diagnosis<'_> {
    pub(super) async fn check_leg(&mut self, leg: &Conversation) -> Result<(), Failed> {
        let seen = self.examine(leg).await?;
        let is_crossing = leg.from.host != leg.to.host;
        // A router that several hosts have may well be on this one.
        if is_crossing && leg.from.host.is_some() && leg.to.host.is_some() {
            for end in &seen {
                if let Some(fault) = end.condition.uplink.as_ref().and_then(|it| it.outage()) {
                    return Err(self.report.fail(Some(end.host), "uplink", fault));
                }
            }
        }
        let mut hosts = Vec::from_iter(seen.iter().map(|it| it.host));
        hosts.dedup();
        let crossing = self.trace(leg, &hosts).await?;
        for end in &seen {
            self.check_conntrack(end, leg.traffic)?;
        }
        if let ([near, far], true) = (&seen[..], is_crossing) {
            self.probe_path([near, far], crossing).await?;
        }
        Ok(())
    }

    async fn examine_one<'a>(
        &self,
        station: &'a Station,
        other: &Station,
    ) -> Option<(&'a str, Result<Result<Condition, Fault>, String>)> {
        let host = station.host.as_deref()?;
        let question = Question::Examine {
            station: station.clone(),
            peer: other.endpoint.filter(|_| other.host != station.host),
        };
        Some((host, self.ask(host, question).await))
    }

    async fn examine<'a>(&mut self, leg: &'a Conversation) -> Result<Vec<Seen<'a>>, Failed> {
        let pairs = [(&leg.from, &leg.to), (&leg.to, &leg.from)];
        let answers =
            join_all(pairs.map(|(station, other)| self.examine_one(station, other))).await;
        let mut seen = Vec::new();
        for ((station, _), answer) in pairs.into_iter().zip(answers) {
            match answer {
                None => {
                    let shared = station.port.map(|id| {
                        format!(
                            "port {id} is on several hosts or on no Open vSwitch, and the way to it is not probed"
                        )
                    });
                    shared
                        .into_iter()
                        .for_each(|why| self.report.unseen(None, "port", why));
                }
                Some((host, Err(why))) => self.report.unseen(Some(host), "port", why),
                Some((host, Ok(Err(fault)))) => {
                    return Err(self.report.fail(Some(host), "port", fault));
                }
                Some((host, Ok(Ok(condition)))) => {
                    let Condition { label, segment, .. } = &condition;
                    self.report
                        .pass(Some(host), "port", format!("{label} is up, on {segment}"));
                    seen.push(Seen {
                        station,
                        host,
                        condition,
                    });
                }
            }
        }
        Ok(seen)
    }

    /// Returns where among the hops the packet goes from one host to the other.
    async fn trace(&mut self, leg: &Conversation, hosts: &[&str]) -> Result<usize, Failed> {
        let ask = |host| {
            let conversation = Box::new(leg.clone());
            self.ask::<Traced>(host, Question::Trace { conversation })
        };
        let answers = join_all(hosts.iter().map(|host| ask(host))).await;
        let mut frames = Vec::new();
        for (&host, answer) in hosts.iter().zip(answers) {
            match answer {
                Ok(Ok(traces)) => {
                    self.admitted = self.admitted.or(sender::admitted(&traces));
                    frames.extend(traces.into_iter().map(|it| (host, it)));
                }
                Ok(Err(fault)) => return Err(self.report.fail(Some(host), "port", fault)),
                Err(why) => self.report.unseen(Some(host), "packet", why),
            }
        }
        // Each frame is on its sender's host first.
        let is_opener = |host: &str| leg.from.host.as_deref() == Some(host);
        frames.sort_by_key(|(host, it)| (it.kind, is_opener(host) != it.kind.is_forward()));
        if frames
            .iter()
            .any(|(_, it)| matches!(it.fate, Fate::Answered(_)))
        {
            let is_sent = |(host, it): &(&str, FrameTrace)| match it.kind {
                FrameKind::Solicitation => is_opener(host),
                FrameKind::Advertisement => false,
                FrameKind::First | FrameKind::Reply => true,
            };
            frames.retain(is_sent);
        }
        let mut crossing = None;
        for (host, frame) in frames {
            let has_left = matches!(frame.fate, Fate::Left(_)) && frame.kind.is_forward();
            let hops = self.report.hops.len();
            self.judge(host, frame, leg.traffic)?;
            if has_left && self.report.hops.len() > hops {
                crossing = Some(self.report.hops.len());
            }
        }
        Ok(crossing.unwrap_or(self.report.hops.len()))
    }

    fn judge(&mut self, host: &str, frame: FrameTrace, traffic: Traffic) -> Result<(), Failed> {
        let is_discovery = frame.kind < FrameKind::First && traffic != Traffic::Arp;
        let subject = match (is_discovery, frame.kind.is_forward()) {
            (true, _) => "neighbour",
            (_, true) => "packet",
            (_, false) => "answer",
        };
        frame
            .notes
            .into_iter()
            .for_each(|note| self.report.note(note));
        match frame.fate {
            Fate::Dropped(fault) if !traffic.needs(frame.kind) => {
                self.report.note(format!(
                    "On {host}, {} would be dropped: {}.",
                    frame.packet, fault.detail
                ));
            }
            Fate::Dropped(fault) if subject == "packet" => {
                return Err(self.report.fail(Some(host), subject, fault));
            }
            Fate::Dropped(fault) => {
                return Err(self
                    .report
                    .fail(Some(host), subject, fault.of(&frame.packet)));
            }
            Fate::Unknown(why) => {
                self.report
                    .unseen(Some(host), subject, format!("on {host}, {why}"))
            }
            _ if is_discovery => {}
            fate => {
                let rules = frame
                    .rules
                    .iter()
                    .map(|rule| format!("; by rule {} ({})", rule.id, rule.text));
                self.report.pass(
                    Some(host),
                    subject,
                    fate.text().to_owned() + &String::from_iter(rules),
                );
            }
        }
        Ok(())
    }

    fn check_conntrack(&mut self, end: &Seen<'_>, traffic: Traffic) -> Result<(), Failed> {
        let host = Some(end.host);
        match end
            .condition
            .conntrack
            .as_ref()
            .filter(|_| matches!(traffic, Traffic::Ip(_)))
        {
            Some(Ok(table)) if table.is_full() => {
                return Err(self.report.fail(host, "conntrack", table.fault()));
            }
            Some(Ok(table)) => self.report.pass(
                host,
                "conntrack",
                format!("{} of {} entries", table.entries, table.limit),
            ),
            Some(Err(why)) => {
                let detail = format!("conntrack on {} may be full: {why}", end.host);
                self.report.unseen(host, "conntrack", detail);
            }
            None => {}
        }
        Ok(())
    }
}
