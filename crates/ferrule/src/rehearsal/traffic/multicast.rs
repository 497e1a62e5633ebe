//! Multicast and broadcast that reach a port now, and that none of its rules allows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use ipnet::{IpNet, Ipv6Net};
use model::{Direction, Probe, Remote, RuleSpec, Service, Uuid};
use neutron::api::{Filter, Reply, Request};
use neutron::{Object, ResourceType};
use openflow::ip_proto::{SCTP, TCP, UDP};
use oslo::messaging::Bus;
use plan::Planner;

use super::capture::{self, CapturedFrame};
use super::rules::{self, VRRP};
use super::{Guest, SUBJECT};
use crate::rehearsal::findings::Findings;
use crate::rehearsal::findings::Outcome::{NotChecked, Notice};
use crate::rehearsal::server::pull;
use crate::settings::Settings;

const LINK_LOCAL: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 64);
const EXAMPLES: usize = 3;

pub(super) struct Watch<'a> {
    pub planner: &'a Planner,
    pub replica: &'a ovsdb::Replica,
    pub bus: &'a Bus,
    pub settings: &'a Settings,
    pub time: Duration,
}

#[derive(Clone, Copy)]
struct Device {
    index: usize,
    /// The switch is at the far end, so what it delivers comes in.
    is_internal: bool,
}

impl Watch<'_> {
    pub async fn run(&self, guests: &[&Guest<'_>], findings: &mut Findings) {
        let mut watched = Vec::new();
        for &guest in guests {
            match self.device(guest) {
                Ok(device) => watched.push((guest, device)),
                Err(reason) => {
                    let detail = format!("the multicast that reaches {guest}: {reason}");
                    findings.add(SUBJECT, NotChecked, detail);
                }
            }
        }
        if watched.is_empty() {
            return;
        }
        let (devices, time) = (watched.iter().map(|it| it.1.index).collect(), self.time);
        let capture = match capture::run(self.settings, devices, time).await {
            Ok(capture) => capture,
            Err(error) => {
                let detail = format!(
                    "the multicast that reaches {} port(s): listening needs CAP_NET_RAW or \
                     root_helper, and failed: {error}",
                    watched.len()
                );
                return findings.add(SUBJECT, NotChecked, detail);
            }
        };
        let losses = watched.iter().filter_map(|&(guest, device)| {
            let seen = capture.captures.get(&device.index)?.iter();
            let refused = Vec::from_iter(seen.filter(|it| self.is_refused(guest, device, it)));
            (!refused.is_empty()).then_some((guest, refused))
        });
        let losses = Vec::from_iter(losses);
        let subnets = losses.iter().flat_map(|(guest, _)| guest.subnets());
        let prefixes = self.prefixes(subnets.collect()).await;
        for (guest, refused) in &losses {
            let own = Vec::from_iter(guest.subnets().filter_map(|id| prefixes.get(&id).copied()));
            self.report(guest, refused, &own, findings);
        }
        let (count, seconds) = (watched.len(), time.as_secs());
        let detail = if capture.is_partial {
            format!("some of the multicast to {count} port(s): there was too much of it")
        } else {
            format!(
                "multicast to {count} port(s) that did not come in these {seconds} s; \
                 `ferrule check --listen` waits longer"
            )
        };
        findings.add(SUBJECT, NotChecked, detail);
    }

    fn device(&self, guest: &Guest<'_>) -> Result<Device, &'static str> {
        if guest.name.starts_with("spi-") {
            return Err("a subport has no device of its own");
        }
        let name = self.planner.behind_trunk(&guest.name);
        let row = self
            .replica
            .interface_named(name.map_or(&*guest.name, |name| &**name));
        let (_, row) = row.ok_or("it has no device")?;
        let is_internal = matches!(row.kind.as_str(), "internal" | "tap");
        // Not the row's own index, which a vhost-user port or another namespace's device has too.
        let index = nix::net::if_::if_nametoindex(row.name.as_str())
            .map_err(|_| "it has no device in this network namespace")?;
        Ok(Device {
            index: index as usize,
            is_internal,
        })
    }

    fn is_refused(&self, guest: &Guest<'_>, device: Device, seen: &CapturedFrame) -> bool {
        let CapturedFrame { packet, .. } = seen;
        let is_delivered = seen.is_outgoing != device.is_internal;
        // A VRRP master hears nothing now, but must hear its peers after a failover. Its own
        // address stands in for theirs.
        let (groups, way) = (&guest.groups, Direction::Ingress);
        (is_delivered || packet.protocol() == VRRP)
            && (self.planner)
                .rules_allowing(groups, guest.enforcer, way, packet, seen.source_mac)
                .is_empty()
    }

    fn report(
        &self,
        guest: &Guest<'_>,
        refused: &[&CapturedFrame],
        subnets: &[IpNet],
        findings: &mut Findings,
    ) {
        let wanted = refused.iter().map(|seen| {
            let packet = seen.packet;
            let service = match (packet.probe, packet.message()) {
                (_, Some((kind, _))) => Service::Icmp { kind, code: None },
                (Probe::Port { protocol, port }, _) if matches!(protocol, TCP | UDP | SCTP) => {
                    Service::Ports(protocol, port..=port)
                }
                _ => Service::Protocol(packet.protocol()),
            };
            let rule = RuleSpec {
                direction: Direction::Ingress,
                family: packet.family(),
                service,
                remote: Remote::Prefix(neighbourhood(packet.source, subnets)),
            };
            (guest.first_group(), rule)
        });
        let wanted = rules::lacking(wanted, &[]);
        let kinds = BTreeSet::from_iter(refused.iter().map(|it| it.packet.to_string()));
        let more = kinds.len().saturating_sub(EXAMPLES);
        let mut examples = Vec::from_iter(kinds.into_iter().take(EXAMPLES));
        if more > 0 {
            examples.push(format!("{more} more"));
        }
        let stays = self.planner.config().firewall.stock_multicast;
        let remedy = match stays {
            true => "It would stop with [securitygroup] filter_multicast on. To keep it then, run",
            false => "To keep it, set [securitygroup] filter_multicast = false, or run",
        };
        let detail = format!(
            "{guest} has no ingress rule for multicast or broadcast that it takes part in: {}. {remedy}",
            examples.join(", ")
        );
        if let Some(finding) = guest.report(detail, &wanted, findings)
            && stays
        {
            (finding.outcome, finding.harm) = (Notice, None);
        }
    }

    /// If the server does not tell, the rules name single senders.
    async fn prefixes(&self, subnets: BTreeSet<Uuid>) -> BTreeMap<Uuid, IpNet> {
        if subnets.is_empty() {
            return BTreeMap::new();
        }
        let request = Request::Pull {
            kind: ResourceType::Subnet,
            version: None,
            filter: Filter::Ids(subnets.into_iter().collect()),
        };
        let reply = pull(self.bus, &self.settings.agent.host, &request).await;
        let objects = reply.ok().and_then(Reply::try_as_objects);
        let prefix = |object: Object| Some((object.id, object.body.subnet().value()?.cidr));
        let objects = objects.unwrap_or_default().0.into_iter();
        objects.filter_map(prefix).collect()
    }
}

/// The sender's subnet, since its peers there take turns with it.
fn neighbourhood(sender: IpAddr, subnets: &[IpNet]) -> IpNet {
    let mut prefixes = subnets.iter().copied().chain([LINK_LOCAL.into()]);
    let around = prefixes.find(|prefix| prefix.contains(&sender));
    around.unwrap_or(sender.into())
}
