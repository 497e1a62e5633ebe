//! From OVSDB's rows to facts about the bridges that others make and that have no controller here:
//! those of trunks, and ancillary ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ovsdb::{Changes, Port, Replica};
use plan::trunk::{self, End, Guest};
use plan::{AncillaryPort, Config, Fact, PortName};

use crate::support::context::{StepContext, Timer};
use crate::support::ovsdb_rows::{
    access_tag, attached_mac, external_id, is_patch_to, ofport, sole_interface,
};

/// A trunk bridge is made before its guest's port is added, on a slow host long before.
const LONGEST_VACANCY: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(super) struct SideBridges {
    /// The trunk bridge that each port was last seen on.
    trunk_bridge_of: BTreeMap<String, String>,
    /// Trunk bridges that have never had a port, each with its incarnation and the time to give it up.
    vacant: BTreeMap<PortName, (u128, Timer)>,
    ancillary_ports: BTreeSet<String>,
    /// Trunk bridges that have had a port. Nova restarts a saved guest without making its bridge again.
    once_used: BTreeMap<String, u128>,
}

impl SideBridges {
    /// Adds to the changed ports those of a bridge that changed, and the trunk bridges that any of
    /// them belongs to. A trunk bridge is then read and checked as one row.
    pub fn add_related_ports(&mut self, changes: &mut Changes, replica: &Replica, config: &Config) {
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
            touched.extend(self.trunk_bridge_of.remove(name));
            if let Some(bridge) = bridge_of(replica, name).map(|bridge| &bridge.name)
                && is_trunk_bridge(bridge, config)
            {
                touched.insert(bridge.clone());
                self.trunk_bridge_of.insert(name.clone(), bridge.clone());
            }
            let outer = trunk::outer_of(name);
            touched.extend(outer.and_then(|outer| self.trunk_bridge_of.get(&*outer).cloned()));
        }
        changes.ports.extend(touched);
    }

    pub fn publish(
        &mut self,
        name: &str,
        settled: bool,
        replica: &Replica,
        config: &Config,
        cx: &mut StepContext,
    ) {
        if is_trunk_bridge(name, config) {
            let bridge = read_trunk_bridge(replica, name, settled);
            self.note_vacancy(name, bridge.as_ref(), cx);
            cx.learn(Fact::TrunkBridge(name.into(), bridge));
        }
        let port = read_ancillary_port(replica, name, config);
        if port.is_some() {
            self.ancillary_ports.insert(name.to_owned());
        } else if !self.ancillary_ports.remove(name) {
            return;
        }
        cx.learn(Fact::AncillaryPort(name.into(), port));
    }

    fn note_vacancy(&mut self, name: &str, bridge: Option<&trunk::Bridge>, cx: &mut StepContext) {
        let (used, vacant) = (self.once_used.remove(name), self.vacant.remove(name));
        let Some(&trunk::Bridge {
            incarnation,
            vacant: is_vacant,
            ..
        }) = bridge
        else {
            return;
        };
        if !is_vacant || used == Some(incarnation) {
            self.once_used.insert(name.to_owned(), incarnation);
        } else {
            let same = vacant.filter(|(other, _)| *other == incarnation);
            let vacancy = same.unwrap_or_else(|| (incarnation, cx.timer(LONGEST_VACANCY)));
            self.vacant.insert(name.into(), vacancy);
        }
    }

    /// Gives up the trunk bridges that have been vacant for too long.
    pub fn step(&mut self, cx: &mut StepContext) {
        let abandoned = Vec::from_iter(
            self.vacant
                .extract_if(.., |_, (_, timer)| timer.has_expired(cx)),
        );
        for (name, _) in abandoned {
            cx.learn(Fact::TrunkAbandoned(name));
        }
    }
}

fn is_trunk_bridge(name: &str, config: &Config) -> bool {
    config.trunks && trunk::is_bridge(name) && config.bridge_named(name).is_none()
}

fn bridge_of<'a>(replica: &'a Replica, port: &str) -> Option<&'a ovsdb::Bridge> {
    replica.bridge(replica.bridge_of(replica.port_named(port)?.0)?)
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
        vlan: if is_open { access_tag(port) } else { None },
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use ovsdb::Uuid;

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
        let config = Config {
            trunks: true,
            ..Config::default()
        };
        let mut cx = StepContext::new(Instant::now(), 1);
        let (mut bridges, mut replica) = (SideBridges::default(), Replica::default());
        let (none, one) = (serde_json::json!([]), serde_json::json!([["uuid", tap]]));
        for (ports, is_timed) in [(none.clone(), true), (one, false), (none, false)] {
            replica.apply(with_ports(ports));
            bridges.publish("tbr-0123456789", true, &replica, &config, &mut cx);
            assert_eq!(!bridges.vacant.is_empty(), is_timed);
        }
    }

    #[test]
    fn a_vacant_bridge_is_given_up_only_after_a_long_wait() {
        let (mut bridges, mut cx) = (SideBridges::default(), StepContext::new(Instant::now(), 1));
        let vacant = trunk::Bridge {
            vacant: true,
            ..trunk::Bridge::default()
        };
        let start = cx.now;
        for minutes in [0, 1, 9] {
            cx.now = start + Duration::from_secs(60 * minutes);
            bridges.note_vacancy("tbr-1", Some(&vacant), &mut cx);
            bridges.step(&mut cx);
            assert_eq!(cx.facts, []);
        }
        cx.now = cx.next_wake_time().unwrap();
        bridges.step(&mut cx);
        assert_eq!(cx.facts, [Fact::TrunkAbandoned("tbr-1".into())]);
    }
}
