//! Real probes between two hosts, and the finding of where they are lost.

use std::collections::BTreeSet;

use agent::diagnosis::{Cause, Station};
use model::PortId;
use neutron::lookup::{self, PortFilter};

use super::Diagnosis;
use super::leg::Seen;
use super::report::Failed;
use crate::diagnosis::ends::End;
use crate::diagnosis::questions::Question;
use crate::diagnosis::route;

/// Each lasts 0.3 s if a probe is lost. The first may only make a host resolve its neighbour.
const ROUNDS: usize = 7;
/// Third hosts that are tried for one that answers.
const WITNESSES: usize = 3;

/// Where a loss lies.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Near,
    Far,
    Between,
}

fn port_and_host(station: &Station) -> Result<(PortId, &str), String> {
    (station.port.zip(station.host.as_deref()))
        .ok_or_else(|| "a probe needs a port on a host".into())
}

impl Diagnosis<'_> {
    /// The size of the largest probe that arrives, or 0.
    async fn probe(&self, from: &Station, to: &Station, wanted: usize) -> Result<usize, String> {
        let ((sending, sender_host), (port, host)) = (port_and_host(from)?, port_and_host(to)?);
        let (token, sender) = (fastrand::u64(1..), from.mac.unwrap_or_default());
        self.ask::<()>(
            host,
            Question::Listen {
                token,
                port,
                sender,
            },
        )
        .await?;
        let probing = async {
            let mut largest = 0;
            for _ in 0..ROUNDS {
                let (port, to) = (sending, to.clone());
                self.ask::<()>(sender_host, Question::Send { token, port, to })
                    .await?;
                largest = self.ask(host, Question::Heard { token, wanted }).await?;
                if largest >= wanted {
                    break;
                }
            }
            Ok(largest)
        };
        let outcome = probing.await;
        self.ask::<()>(host, Question::StopListening { token })
            .await
            .ok();
        outcome
    }

    async fn probe_both_ways(
        &self,
        one: &Station,
        other: &Station,
        wanted: usize,
    ) -> Result<[usize; 2], String> {
        let (there, back) = tokio::join!(
            self.probe(one, other, wanted),
            self.probe(other, one, wanted)
        );
        Ok([there?, back?])
    }

    /// Puts its hop at `crossing`.
    pub(super) async fn probe_path(
        &mut self,
        ends: [&Seen<'_>; 2],
        crossing: usize,
    ) -> Result<(), Failed> {
        let outcome = self.probe_and_blame(ends).await;
        self.report.hops[crossing..].rotate_right(1);
        outcome
    }

    async fn probe_and_blame(&mut self, [near, far]: [&Seen<'_>; 2]) -> Result<(), Failed> {
        let (segment, mtu) = (
            &near.condition.segment,
            near.condition.mtu.min(far.condition.mtu),
        );
        if *segment != far.condition.segment {
            let detail = format!(
                "what joins {segment} to {} is not seen",
                far.condition.segment
            );
            self.report.unseen(None, "path", detail);
            return Ok(());
        }
        let wanted = mtu.map_or(1, |mtu| mtu as usize);
        let sizes = match self
            .probe_both_ways(near.station, far.station, wanted)
            .await
        {
            Ok(sizes) => sizes,
            Err(why) => {
                self.report
                    .unseen(None, "path", format!("no probe could be sent: {why}"));
                return Ok(());
            }
        };
        let (one, other) = (near.host, far.host);
        if sizes.iter().all(|&size| size >= wanted) {
            let size = mtu.map_or("the smallest size".into(), |mtu| {
                format!("up to {mtu} bytes")
            });
            let detail =
                format!("probes of {size} cross {segment} both ways between {one} and {other}");
            self.report.pass(None, "path", detail);
            return Ok(());
        }
        let is_cut = sizes.contains(&0);
        let (cause, what, enough) = match (is_cut, near.condition.is_tunnelled) {
            (true, true) => (Cause::TunnelUnreachable, "no probe crosses".to_owned(), 1),
            (true, false) => (Cause::VlanNotCarried, "no probe crosses".to_owned(), 1),
            (false, _) => (
                Cause::UnderlayMtu,
                format!("small probes pass, but none of {wanted} bytes crosses"),
                wanted,
            ),
        };
        for end in [near, far].into_iter().filter(|_| !is_cut) {
            if let Some(fault) = end.condition.uplink.as_ref().and_then(|it| it.shortfall()) {
                return Err(self.report.fail(Some(end.host), "path", fault));
            }
        }
        let name =
            |end: &Seen<'_>| match end.station.endpoint.filter(|_| end.condition.is_tunnelled) {
                Some(address) => format!("{} ({address})", end.host),
                None => end.host.to_owned(),
            };
        let (way, sender) = match sizes.map(|size| size < enough) {
            [true, true] => (
                format!("between {} and {}, either way", name(near), name(far)),
                one,
            ),
            [true, false] => (format!("from {} to {}", name(near), name(far)), one),
            [false, _] => (format!("from {} to {}", name(far), name(near)), other),
        };
        let witnessed = self.ask_witness([near.station, far.station], enough).await;
        let (host, place) = match &witnessed {
            Some((witness, Place::Near)) => (
                one,
                format!(
                    "With {witness} only {one} fails too, so it lies on {one} or at its switch port"
                ),
            ),
            Some((witness, Place::Far)) => (
                other,
                format!(
                    "With {witness} only {other} fails too, so it lies on {other} or at its switch port"
                ),
            ),
            Some((witness, Place::Between)) => (
                sender,
                format!(
                    "Both reach {witness}, so it lies in the fabric, or concerns only this pair"
                ),
            ),
            None => (
                sender,
                "No third host could tell whether it lies on either host or in the fabric".into(),
            ),
        };
        let failed = self.report.fail(
            Some(host),
            "path",
            cause.because(format!("{what} {segment} {way}. {place}")),
        );
        if witnessed.is_none_or(|(_, place)| place == Place::Between) {
            self.report.between = Some([one, other].map(str::to_owned));
        }
        Err(failed)
    }

    /// Probes from both ends to a third host that has the network.
    async fn ask_witness(
        &self,
        [near, far]: [&Station; 2],
        enough: usize,
    ) -> Option<(String, Place)> {
        let own = self
            .directory
            .ask(lookup::ports(PortFilter::Id(&[near.port?])))
            .await;
        let own = own.ok()?.pop()?;
        let segment = own.segment(near.host.as_deref()?)?.id;
        let mut tried = BTreeSet::from([near.host.clone()?, far.host.clone()?]);
        let ports = self.directory.ports_on(own.network).await.ok()?;
        let candidates = ports.into_iter().filter(|port| {
            let host = route::host_of(port).filter(|host| port.is_active_on(host));
            host.is_some_and(|host| {
                port.segment(host).is_some_and(|it| it.id == segment)
                    && tried.insert(host.to_owned())
            })
        });
        for port in candidates.take(WITNESSES) {
            let witness = End {
                port: Some(port),
                address: near.address,
            };
            let mut legs = [[witness.station(), near.clone()]];
            route::locate(&mut legs, near.host.as_deref(), self.directory)
                .await
                .ok()?;
            let [[witness, _]] = &legs;
            let with = |end| self.probe_both_ways(end, witness, enough);
            if let (Ok(one), Ok(other)) = tokio::join!(with(near), with(far)) {
                let place = match [one, other].map(|sizes| sizes.iter().all(|&size| size >= enough))
                {
                    [false, true] => Place::Near,
                    [true, false] => Place::Far,
                    [true, true] => Place::Between,
                    // The third host may be at fault itself.
                    [false, false] => continue,
                };
                return Some((witness.host.clone()?, place));
            }
        }
        None
    }
}
