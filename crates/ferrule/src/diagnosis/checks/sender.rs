//! What the counters tell of the sending guest: whether it uses its port's address, or has any.

use std::net::IpAddr;
use std::sync::Arc;

use agent::diagnosis::{Cause, Conversation, FrameTrace, Traffic};
use model::{Family, Port};

use super::report::Failed;
use super::{Diagnosis, dhcp};
use crate::diagnosis::Verdict;
use crate::diagnosis::questions::{Question, Spoofing, Traced};

/// How many frames like those that open a conversation have passed the check of their source.
pub(super) fn admitted(traces: &[FrameTrace]) -> Option<u64> {
    let sent = traces.iter().filter(|it| it.kind.is_forward());
    sent.filter_map(|it| it.admitted_from_source)
        .reduce(u64::saturating_add)
}

impl Diagnosis<'_> {
    async fn admitted(&self, host: &str, leg: &Conversation) -> Option<u64> {
        let conversation = Box::new(leg.clone());
        let traces: Traced = self
            .ask(host, Question::Trace { conversation })
            .await
            .ok()?;
        admitted(&traces.ok()?)
    }

    pub(super) async fn check_sender(
        &mut self,
        port: &Arc<Port>,
        leg: Conversation,
    ) -> Result<(), Failed> {
        let (Some(host), true) = (leg.from.host.as_deref(), port.is_filtered()) else {
            return Ok(());
        };
        // A host that cannot be asked has made the verdict unknown already.
        let Some(before) = self.admitted else {
            return Ok(());
        };
        let (own, family) = (leg.from.address, Family::of(leg.from.address.into()));
        // First, since a guest that gets no lease may make an address up.
        if before == 0 && is_only_ipv4(port, own) {
            self.check_lease(host, port, &leg).await?;
        }
        let question = Question::Spoofing {
            port: port.id,
            family,
        };
        match self.ask::<Spoofing>(host, question).await {
            Ok(spoofing) if spoofing.packets > 0 => {
                let after = self.admitted(host, &leg).await.unwrap_or(before);
                self.judge_spoofing(host, port, &leg, spoofing, [before, after])
            }
            Ok(_) => {
                self.report.pass(
                    Some(host),
                    "guest",
                    format!("{before} packets from {own}, and none from a false source"),
                );
                Ok(())
            }
            Err(why) => {
                self.report.unseen(Some(host), "guest", why);
                Ok(())
            }
        }
    }

    /// `admitted` is the count for its own address, before and after the listening.
    fn judge_spoofing(
        &mut self,
        host: &str,
        port: &Port,
        leg: &Conversation,
        spoofing: Spoofing,
        admitted: [u64; 2],
    ) -> Result<(), Failed> {
        let Spoofing {
            packets,
            is_recent,
            seen,
        } = spoofing;
        let (own, uses_own) = (leg.from.address, admitted[1] > admitted[0]);
        let for_peer = seen
            .iter()
            .find(|it| [leg.to.address, leg.to.on_link].contains(&it.1));
        // A sound guest too sends the odd packet from another source, such as a link-local address.
        let has_only_spoofed = admitted[1] == 0 && is_only_ipv4(port, own);
        let detail = match for_peer.or(seen.first().filter(|_| has_only_spoofed)) {
            Some((source, _)) => format!(
                "the guest sends from {source}, which its port does not have, and port security drops that"
            ),
            None if has_only_spoofed => {
                format!(
                    "the guest has sent nothing from {own}, and port security has dropped {packets} packets from other sources"
                )
            }
            None => {
                let dropped = format!(
                    "port security has dropped {packets} packets that the guest sent from other sources than {own}"
                );
                match (is_recent || !seen.is_empty()) && !uses_own && own.is_ipv4() {
                    true => self.report.unseen(
                        Some(host),
                        "guest",
                        format!("{dropped}, perhaps lately. Diagnose again while it sends"),
                    ),
                    false => self.report.note(format!("On {host}, {dropped}.")),
                }
                return Ok(());
            }
        };
        Err(self
            .report
            .fail(Some(host), "guest", Cause::SpoofedSource.because(detail)))
    }

    /// For a guest that has never used its address.
    async fn check_lease(
        &mut self,
        host: &str,
        port: &Arc<Port>,
        leg: &Conversation,
    ) -> Result<(), Failed> {
        let own = leg.from.address;
        let asking = Conversation {
            traffic: Traffic::Dhcp,
            ..leg.clone()
        };
        let requests = self.admitted(host, &asking).await.unwrap_or_default();
        if requests == 0 {
            return Ok(());
        }
        let asked = format!(
            "the guest has asked for an address {requests} times, and has never used {own}"
        );
        match dhcp::of_network(port.clone(), self.directory).await {
            Ok(found) if found.verdict == Verdict::Passes => {
                self.report.note(format!("DHCP works now, though {asked}."))
            }
            Ok(found) if found.verdict == Verdict::Fails => {
                let mut fault = Cause::NoDhcpReply.because(format!("{asked}: {}", found.detail));
                fault.advice = found.advice.unwrap_or(fault.advice);
                return Err(self.report.fail(found.host.as_deref(), "guest", fault));
            }
            _ => self.report.unseen(
                Some(host),
                "guest",
                format!("{asked}. Try `ferrule diagnose {} dhcp`", port.id),
            ),
        }
        Ok(())
    }
}

/// Whether a guest that works must have used this address.
fn is_only_ipv4(port: &Port, address: IpAddr) -> bool {
    let mut own = port
        .members()
        .map(|it| it.prefix)
        .filter(|it| it.addr().is_ipv4());
    own.next() == Some(address.into()) && own.next().is_none()
}
