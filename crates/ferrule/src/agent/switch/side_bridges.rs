//! From OVSDB's rows to facts about the bridges that others make and that have no controller here:
//! those of trunks, and ancillary ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ovsdb::{Changes, Interface, Port, Replica, Uuid};
use plan::trunk::{self, End, Guest};
use plan::{AncillaryPort, Config, Fact, Planner, PortName};

use super::observer::{ofport, sole_interface};
use crate::agent::Turn;

/// A trunk bridge is made before its guest's port is added, on a slow host long before.
const LONGEST_VACANCY: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(super) struct SideBridges {
    /// The trunk bridge that each port was last seen on.
    homes: BTreeMap<String, String>,
    /// Vacant trunk bridges, with the time at which they are given up, once that is set.
    vacant: BTreeMap<PortName, (Uuid, Option<Instant>)>,
    ancillary_ports: BTreeSet<String>,
    /// Trunk bridges that have had a port. Nova restarts a saved guest without making its bridge again.
    once_used: BTreeMap<String, u128>,
}

impl SideBridges {
    /// Adds to the changed ports those of a bridge that changed, and the trunk bridges that any of
    /// them belongs to. A trunk bridge is then read and checked as one row.
    pub fn widen(&mut self, changes: &mut Changes, replica: &Replica, config: &Config) {
        for name in changes.bridges.iter() {
            if config.bridge_named(name).is_none() {
                let bridge = replica.bridge_named(name).into_iter();
                let ports = bridge.flat_map(|(_, bridge)| &bridge.ports);
                let ports = ports.filter_map(|&port| Some(replica.port(port)?.name.clone()));
                changes.ports.extend(ports.chain([name.clone()]));
            }
        }
        let mut touched = BTreeSet::new();
        for name in &changes.ports {
            touched.extend(self.homes.remove(name));
            if let Some(bridge) = bridge_of(replica, name).map(|bridge| &bridge.name)
                && is_trunk_bridge(bridge, config)
            {
                touched.insert(bridge.clone());
                self.homes.insert(name.clone(), bridge.clone());
            }
            let outer = trunk::outer_of(name);
            touched.extend(outer.and_then(|outer| self.homes.get(&*outer).cloned()));
        }
        changes.ports.extend(touched);
    }

    pub fn share(&mut self, name: &str, settled: bool, replica: &Replica, planner: &mut Planner) {
        if is_trunk_bridge(name, planner.config()) {
            let bridge = read_trunk_bridge(replica, name, settled);
            let used = self.once_used.remove(name);
            let is_used =
                |bridge: &&trunk::Bridge| !bridge.vacant || used == Some(bridge.incarnation);
            let used_now = bridge.as_ref().filter(is_used);
            self.once_used
                .extend(used_now.map(|bridge| (name.to_owned(), bridge.incarnation)));
            let vacant = bridge.as_ref().filter(|_| used_now.is_none());
            let vacant = vacant.map(|bridge| Uuid::from_u128(bridge.incarnation));
            if self.vacant.get(name).map(|&(uuid, _)| uuid) != vacant {
                self.vacant.remove(name);
                (self.vacant).extend(vacant.map(|uuid| (name.into(), (uuid, None))));
            }
            planner.learn(Fact::TrunkBridge(name.into(), bridge));
        }
        let port = read_ancillary_port(replica, name, planner.config());
        if self.ancillary_ports.remove(name) || port.is_some() {
            self.ancillary_ports.extend(port.map(|_| name.to_owned()));
            planner.learn(Fact::AncillaryPort(name.into(), port));
        }
    }

    /// Returns the trunk bridges that have now been vacant for too long.
    pub fn take_abandoned(&mut self, turn: &mut Turn) -> Vec<PortName> {
        let limit = turn.now + LONGEST_VACANCY;
        (self.vacant)
            .extract_if(.., |_, (_, time)| turn.is_due(*time.get_or_insert(limit)))
            .map(|(name, _)| name)
            .collect()
    }
}

fn is_trunk_bridge(name: &str, config: &Config) -> bool {
    config.trunks && trunk::is_bridge(name) && config.bridge_named(name).is_none()
}

fn bridge_of<'a>(replica: &'a Replica, port: &str) -> Option<&'a ovsdb::Bridge> {
    replica.bridge(replica.bridge_of(replica.port_named(port)?.0)?)
}

pub(super) fn external_id<T: std::str::FromStr>(interface: &Interface, key: &str) -> Option<T> {
    interface.external_ids.get(key)?.parse().ok()
}

fn attached_mac(interface: &Interface) -> Option<neutron::MacAddr> {
    neutron::parse_mac(interface.external_ids.get("attached-mac")?).ok()
}

fn read_ancillary_port(replica: &Replica, name: &str, config: &Config) -> Option<AncillaryPort> {
    bridge_of(replica, name).filter(|bridge| {
        bridge.external_ids.get("bridge-id") == Some(&bridge.name)
            && config.bridge_named(&bridge.name).is_none()
            && !trunk::is_bridge(&bridge.name)
    })?;
    let (uuid, interface) = sole_interface(replica, replica.port_named(name)?.1)?;
    interface.external_ids.get("attached-mac")?;
    Some(AncillaryPort {
        id: external_id(interface, "iface-id")?,
        incarnation: uuid.as_u128(),
        ofport: ofport(interface),
    })
}

fn read_trunk_bridge(replica: &Replica, name: &str, settled: bool) -> Option<trunk::Bridge> {
    let (uuid, row) = replica.bridge_named(name)?;
    let mut bridge = trunk::Bridge {
        incarnation: uuid.as_u128(),
        vacant: true,
        settled,
        ..trunk::Bridge::default()
    };
    let mut guests = Vec::new();
    for port in row.ports.iter().filter_map(|&port| replica.port(port)) {
        if let Some(inner) = trunk::inner_of(&port.name) {
            let end = read_end(replica, port, &inner);
            bridge.ends.insert(port.name.as_str().into(), end);
        } else if port.name != name {
            bridge.vacant = false;
            guests.extend(read_guest(replica, port));
        }
    }
    let rank = |guest: &Guest| (guest.ofport.valid().is_none(), guest.name.clone());
    bridge.guest = guests.into_iter().min_by_key(rank);
    Some(bridge)
}

fn read_guest(replica: &Replica, port: &Port) -> Option<Guest> {
    let (uuid, interface) = sole_interface(replica, port)?;
    Some(Guest {
        name: port.name.as_str().into(),
        id: external_id(interface, "iface-id")?,
        mac: attached_mac(interface)?,
        incarnation: uuid.as_u128(),
        ofport: ofport(interface),
    })
}

fn read_end(replica: &Replica, port: &Port, inner: &str) -> End {
    let interface = sole_interface(replica, port).map(|(_, interface)| interface);
    let is_open =
        interface.is_some_and(|it| is_patch_to(it, inner) && ofport(it).valid().is_some());
    End {
        port: interface.and_then(|it| external_id(it, "iface-id")),
        mac: interface.and_then(attached_mac),
        vlan: access_tag(port).filter(|_| is_open),
    }
}

pub(super) fn is_patch_to(interface: &Interface, peer: &str) -> bool {
    interface.kind == "patch" && interface.options.get("peer").is_some_and(|it| it == peer)
}

/// Early releases of the stock agent set no `vlan_mode`, which with a tag means the same.
pub(super) fn access_tag(port: &Port) -> Option<u16> {
    let is_access = matches!(port.vlan_mode.as_deref(), None | Some("access"));
    port.tag.filter(|_| is_access && port.trunks.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridge_that_has_had_a_port_is_not_given_up() {
        let [bridge, tap] = [1, 2].map(Uuid::from_u128);
        let with_ports = |ports: serde_json::Value| {
            let tables = serde_json::json!({
                "Bridge": {bridge.to_string(): {"initial": {"name": "tbr-0123456789", "ports": ["set", ports]}}},
                "Port": {tap.to_string(): {"initial": {"name": "tap"}}},
            });
            ovsdb::Update::snapshot(&tables.to_string()).unwrap()
        };
        let environment = oslo::config::Environment {
            host_name: "compute1".into(),
            ..Default::default()
        };
        let settings =
            crate::settings::Settings::load_in(&Default::default(), &environment).unwrap();
        let mut planner = Planner::new(settings.plan, settings.host);
        let (mut bridges, mut replica) = (SideBridges::default(), Replica::default());
        let (none, one) = (serde_json::json!([]), serde_json::json!([["uuid", tap]]));
        for (ports, is_timed) in [(none.clone(), true), (one, false), (none, false)] {
            replica.apply(with_ports(ports));
            bridges.share("tbr-0123456789", true, &replica, &mut planner);
            assert_eq!(!bridges.vacant.is_empty(), is_timed);
        }
    }

    #[test]
    fn a_vacant_bridge_is_given_up_only_after_a_long_wait() {
        let (mut bridges, mut turn) = (SideBridges::default(), Turn::new(Instant::now(), 1));
        bridges.vacant.insert("tbr-1".into(), (Uuid::nil(), None));
        let start = turn.now;
        for minutes in [0, 1, 9] {
            turn.now = start + Duration::from_secs(60 * minutes);
            assert_eq!(bridges.take_abandoned(&mut turn), []);
        }
        turn.now = turn.take_wake_time().unwrap();
        assert_eq!(bridges.take_abandoned(&mut turn), ["tbr-1".into()]);
    }
}
