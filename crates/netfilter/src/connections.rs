//! Whether the rules would let a tracked connection open now.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Chain, Device, End, Family, Match, Rule, Snapshot, Table, Target, zones};

/// Our chains nest three deep. Edited ones could go deeper.
const DEEPEST_JUMP: u8 = 8;

/// A connection, as its first packet was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub(crate) zone: u16,
    pub(crate) protocol: u8,
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) service: Service,
    /// Where its opening packets came from: both sides if the guest forwards them, and neither if
    /// none has come since the stock agent ran.
    pub(crate) from_guest: bool,
    pub(crate) from_network: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Service {
    Ports {
        source: u16,
        destination: u16,
    },
    Icmp {
        kind: u8,
        code: u8,
        id: u16,
    },
    /// The kernel tracks the protocol by its addresses alone, even if it has ports.
    Other,
}

impl Connection {
    /// As if the other end had opened it.
    pub(crate) fn reversed(&self) -> Self {
        let mut reversed = *self;
        (reversed.source, reversed.destination) = (self.destination, self.source);
        (reversed.from_guest, reversed.from_network) = (self.from_network, self.from_guest);
        if let Service::Ports {
            source,
            destination,
        } = &mut reversed.service
        {
            std::mem::swap(source, destination);
        }
        reversed
    }

    fn family(&self) -> Family {
        Family::of(self.source.into())
    }

    fn address(&self, end: End) -> IpAddr {
        match end {
            End::Source => self.source,
            End::Destination => self.destination,
        }
    }
}

/// The options that name it to `conntrack`.
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (zone, protocol) = (self.zone, self.protocol);
        let (source, destination) = (self.source, self.destination);
        write!(f, "-w {zone} -s {source} -d {destination} -p {protocol}")?;
        match self.service {
            Service::Ports {
                source,
                destination,
            } => write!(f, " --sport {source} --dport {destination}"),
            Service::Icmp { kind, code, id } => {
                let name = if self.source.is_ipv4() {
                    "icmp"
                } else {
                    "icmpv6"
                };
                write!(
                    f,
                    " --{name}-type {kind} --{name}-code {code} --{name}-id {id}"
                )
            }
            Service::Other => Ok(()),
        }
    }
}

/// What a whole sweep of conntrack found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepSummary {
    /// The entries that it deleted or cut.
    pub revoked: usize,
    pub has_tombstones: bool,
}

/// A filtered guest's chains in one family.
struct GuestChains {
    ingress: Chain,
    egress: Chain,
    /// What it may send from.
    addresses: Vec<IpNet>,
}

pub(crate) struct RuleEvaluator<'a> {
    snapshot: &'a Snapshot,
    /// A zone that another agent assigned may be several ports'.
    guests: BTreeMap<(Family, u16), Vec<GuestChains>>,
}

impl<'a> RuleEvaluator<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut guests = BTreeMap::<_, Vec<_>>::new();
        for family in Family::ALL {
            for rule in snapshot.rules(Chain::prerouting(family, Table::Raw)) {
                if let (Some(zone), Some(device)) = (rule.zone(), rule.device())
                    && zone >= zones::LOWEST
                    && let Some(guest) = guest_chains(snapshot, family, device)
                {
                    guests.entry((family, zone)).or_default().push(guest);
                }
            }
        }
        Self { snapshot, guests }
    }

    /// `None` if it is not a filtered guest's. Whatever else cannot be judged counts as allowed.
    pub fn is_revoked(&self, connection: &Connection) -> Option<bool> {
        let guests = self.guests.get(&(connection.family(), connection.zone))?;
        Some(guests.iter().all(|guest| self.forbids(guest, connection)))
    }

    fn forbids(&self, guest: &GuestChains, connection: &Connection) -> bool {
        let is_own = |address| (guest.addresses.iter()).any(|prefix| prefix.contains(&address));
        let may_be_outbound = connection.from_guest || !connection.from_network;
        // If both ends are in its pairs, they do not tell who called: another port may hold either.
        let may_be_inbound = connection.from_network
            || !connection.from_guest
                && (is_own(connection.destination) || !is_own(connection.source));
        let drops = |chain| self.verdict(chain, connection, DEEPEST_JUMP) == Some(Target::Drop);
        (!may_be_outbound || drops(guest.egress)) && (!may_be_inbound || drops(guest.ingress))
    }

    /// `None` if the chain returns.
    fn verdict(&self, chain: Chain, connection: &Connection, depth: u8) -> Option<Target> {
        let found = self.snapshot.chains.get(&chain);
        let Some(found) = found.filter(|found| found.unread.is_none() && depth > 0) else {
            return Some(Target::Accept);
        };
        let fits = |rule: &&Rule| {
            let in_doubt = rule.target() != Target::Drop;
            (rule.matches().iter()).all(|&part| self.fits(part, connection).unwrap_or(in_doubt))
        };
        for rule in found.rules.iter().filter(fits) {
            let verdict = match rule.target() {
                Target::Return => return None,
                Target::Jump(name) => self.verdict(chain.sibling(name), connection, depth - 1),
                Target::Goto(name) => {
                    return self.verdict(chain.sibling(name), connection, depth - 1);
                }
                Target::Log(_) => None,
                target => Some(target),
            };
            if verdict.is_some() {
                return verdict;
            }
        }
        None
    }

    /// `None` if the entry does not tell.
    fn fits(&self, condition: Match, connection: &Connection) -> Option<bool> {
        Some(match (condition, connection.service) {
            (Match::Address(end, prefix), _) => prefix.contains(&connection.address(end)),
            (Match::InSet(end, set), _) => {
                let (members, address) = (self.snapshot.sets.get(&set)?, connection.address(end));
                let mut covering = std::iter::successors(Some(address.into()), IpNet::supernet);
                covering.any(|prefix| members.contains(&prefix))
            }
            (Match::Protocol(protocol), _) => protocol == connection.protocol,
            (Match::Ports(End::Source, low, high), Service::Ports { source: port, .. })
            | (
                Match::Ports(End::Destination, low, high),
                Service::Ports {
                    destination: port, ..
                },
            ) => (low..=high).contains(&port),
            (Match::Icmp(wanted, wanted_code), Service::Icmp { kind, code, .. }) => {
                wanted == kind && wanted_code.is_none_or(|wanted| wanted == code)
            }
            (Match::Ports(..), Service::Other)
            | (Match::SourceMac(_) | Match::DestinationMac(_), _) => return None,
            (Match::Ports(..) | Match::Icmp(..) | Match::Tracked(_), _) => false,
            (Match::Bridged(bridged), _) => bridged,
            (Match::From(_) | Match::To(_) | Match::Interface(_), _) => true,
        })
    }
}

fn jump(from: Chain, rule: &Rule) -> Option<Chain> {
    match rule.target() {
        Target::Jump(name) => Some(from.sibling(name)),
        _ => None,
    }
}

fn guest_chains(snapshot: &Snapshot, family: Family, device: Device) -> Option<GuestChains> {
    let entry = Chain::forward(family);
    let chain_for = |side| {
        let mut entries = snapshot.rules(entry).iter();
        jump(entry, entries.find(|rule| rule.matches().contains(&side))?)
    };
    let (ingress, egress) = (
        chain_for(Match::To(device))?,
        chain_for(Match::From(device))?,
    );
    let checks = snapshot.rules(egress).iter();
    let checks = checks.filter_map(|rule| jump(egress, rule));
    let addresses = checks
        .flat_map(|chain| snapshot.rules(chain))
        .filter_map(|rule| match rule.matches() {
            [Match::Address(End::Source, prefix), Match::SourceMac(_)] => Some(*prefix),
            [Match::SourceMac(_)] => Some(everything(family)),
            _ => None,
        });
    Some(GuestChains {
        ingress,
        egress,
        addresses: addresses.collect(),
    })
}

fn everything(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::V4(Default::default()),
        Family::V6 => IpNet::V6(Default::default()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::Protocols;

    const SET: &str = "NIPv40f3c1a52-7d0e-4b7b-9c55-";

    /// The guest is 10.0.0.5. It may be reached by SSH from a set and pinged, and may use DNS.
    fn snapshot(more: &str) -> Snapshot {
        let raw = "-A PREROUTING -m physdev --physdev-in tap1 -j CT --zone 5000
                   -A PREROUTING -m physdev --physdev-in qvb1 -j CT --zone 5000
                   -A PREROUTING -m physdev --physdev-in tap2 -j CT --zone 5000
                   -A PREROUTING -m physdev --physdev-in tap1 -j CT --zone 4096";
        let filter = format!(
            "-A FORWARD -m physdev --physdev-in tap1 -j @o1
             -A FORWARD -m physdev --physdev-out tap1 --physdev-is-bridged -j @i1
             -A s1 -s 10.0.0.5/32 -m mac --mac-source fa:16:3e:00:00:05 -j RETURN
             {more}
             -A s1 -j DROP
             -A o1 -j @s1
             -A o1 -p 17 -m udp --dport 53 -j ACCEPT
             -A o1 -j DROP
             -A i1 -m conntrack --ctstate ESTABLISHED --ctdir REPLY -j ACCEPT
             -A i1 -p 6 -m tcp --dport 22 -m set --match-set {SET} src -j ACCEPT
             -A i1 -p 1 -m icmp --icmp-type 8 -j ACCEPT
             -A i1 -p 136 -m multiport --dports 5 -j ACCEPT
             -A i1 -j DROP"
        );
        let (mut snapshot, protocols) = (Snapshot::default(), Protocols::new(""));
        for (table, text) in [(Table::Raw, raw), (Table::Filter, &filter)] {
            let text = text
                .replace("-A ", "-A @")
                .replace('@', crate::names::PREFIX);
            let reader = snapshot.table_reader(Family::V4, table, &protocols);
            text.lines().map(str::trim).for_each(reader);
        }
        let sets = format!("create {SET} hash:net\nadd {SET} 10.0.1.0/24");
        sets.lines().for_each(snapshot.set_reader());
        snapshot
    }

    fn connection(protocol: u8, from: &str, to: &str, service: &str, zone: u16) -> Connection {
        let numbers = service.split([' ', '=']).filter_map(|it| it.parse().ok());
        let service = match *Vec::<u16>::from_iter(numbers) {
            [source, destination] => Service::Ports {
                source,
                destination,
            },
            [kind, code, id] => Service::Icmp {
                kind: kind as u8,
                code: code as u8,
                id,
            },
            _ => Service::Other,
        };
        let [source, destination] = [from, to].map(|end| format!("10.0.{end}").parse().unwrap());
        Connection {
            zone,
            protocol,
            source,
            destination,
            service,
            from_guest: false,
            from_network: false,
        }
    }

    #[test]
    fn a_connection_is_revoked_if_it_could_not_be_opened_now() {
        let snapshot = snapshot("");
        assert!(snapshot.chains.values().all(|found| found.unread.is_none()));
        let evaluator = RuleEvaluator::new(&snapshot);
        for (protocol, from, to, service, revoked) in [
            (6, "1.9", "0.5", "sport=999 dport=22", false),
            (6, "2.9", "0.5", "sport=999 dport=22", true),
            (6, "1.9", "0.5", "sport=22 dport=23", true),
            (17, "0.5", "2.9", "sport=999 dport=53", false),
            (17, "2.9", "0.5", "sport=999 dport=53", true),
            (1, "2.9", "0.5", "type=8 code=0 id=7", false),
            (1, "0.5", "2.9", "type=8 code=0 id=7", true),
            (47, "2.9", "0.5", "", true),
            (136, "2.9", "0.5", "", false),
        ] {
            let ours = connection(protocol, from, to, service, 5000);
            assert_eq!(evaluator.is_revoked(&ours), Some(revoked), "{ours}");
            assert_eq!(
                evaluator.is_revoked(&Connection { zone: 5001, ..ours }),
                None
            );
        }
    }

    #[test]
    fn a_call_from_a_wide_pair_to_a_shared_address_is_kept_if_egress_allows_it() {
        let snapshot = snapshot(
            "-A s1 -s 10.0.2.0/24 -m mac --mac-source fa:16:3e:00:00:05 -j RETURN
             -A s1 -s 10.0.0.100/32 -m mac --mac-source fa:16:3e:00:00:05 -j RETURN",
        );
        for (from, service, revoked) in [
            ("2.9", "sport=999 dport=53", false),
            ("2.9", "sport=999 dport=54", true),
            ("3.9", "sport=999 dport=53", true),
        ] {
            let call = connection(17, from, "0.100", service, 5000);
            assert_eq!(
                RuleEvaluator::new(&snapshot).is_revoked(&call),
                Some(revoked),
                "{call}"
            );
        }
    }

    #[test]
    fn the_mark_tells_who_called_where_a_pair_covers_both_ends() {
        let snapshot = snapshot("-A s1 -m mac --mac-source fa:16:3e:00:00:05 -j RETURN");
        let (dns, ping) = ((17, "sport=999 dport=53"), (1, "type=8 code=0 id=7"));
        for ((protocol, service), from_guest, from_network, revoked) in [
            (dns, true, false, false),
            (dns, false, true, true),
            (dns, true, true, false),
            (ping, true, false, true),
            (ping, false, true, false),
        ] {
            let call = Connection {
                from_guest,
                from_network,
                ..connection(protocol, "2.9", "0.5", service, 5000)
            };
            let verdict = RuleEvaluator::new(&snapshot).is_revoked(&call);
            assert_eq!(verdict, Some(revoked), "{call:?}");
        }
    }

    #[test]
    fn the_switchs_zones_are_never_judged() {
        let forbidden = connection(47, "2.9", "0.5", "", zones::LOWEST - 1);
        assert_eq!(
            RuleEvaluator::new(&snapshot("")).is_revoked(&forbidden),
            None
        );
    }

    #[test]
    fn in_a_shared_zone_either_ports_rules_keep_a_connection() {
        let snapshot = snapshot(
            "-A FORWARD -m physdev --physdev-in tap2 -j @both
             -A FORWARD -m physdev --physdev-out tap2 -j @both
             -A both -p 47 -j ACCEPT
             -A both -j DROP",
        );
        for (protocol, service, revoked) in [
            (6, "sport=999 dport=22", false),
            (47, "", false),
            (6, "sport=999 dport=23", true),
        ] {
            let inbound = connection(protocol, "1.9", "0.5", service, 5000);
            assert_eq!(
                RuleEvaluator::new(&snapshot).is_revoked(&inbound),
                Some(revoked)
            );
        }
    }

    #[test]
    fn what_cannot_be_judged_is_kept() {
        let outbound_or_not = connection(1, "0.5", "2.9", "type=8 code=0 id=7", 5000);
        for more in [
            "-A s1 -m mac --mac-source fa:16:3e:00:00:05 -j RETURN",
            "-A s1 -m limit --limit 1/sec -j ACCEPT",
            "-A s1 -j @s1\n-A o1 -j @missing",
        ] {
            assert_eq!(
                RuleEvaluator::new(&snapshot(more)).is_revoked(&outbound_or_not),
                Some(false),
                "{more}"
            );
        }
    }

    #[test]
    fn a_connection_is_named_by_its_original_direction() {
        let named =
            |protocol, service| connection(protocol, "2.9", "0.5", service, 5000).to_string();
        let ends = "-w 5000 -s 10.0.2.9 -d 10.0.0.5";
        assert_eq!(
            named(6, "sport=999 dport=22"),
            format!("{ends} -p 6 --sport 999 --dport 22")
        );
        assert_eq!(
            named(1, "type=8 code=0 id=7"),
            format!("{ends} -p 1 --icmp-type 8 --icmp-code 0 --icmp-id 7")
        );
    }
}
