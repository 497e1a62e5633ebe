//! The part of the host's health that OVSDB and the plan tell.

use std::collections::BTreeMap;
use std::net::IpAddr;

use model::SegmentType;
use plan::{BridgeId, PortState, VlanRecord};

use crate::agent::Agent;
use crate::diagnosis::wiring::{ports_of, uplink_fault};
use crate::diagnosis::{Link, PortWiring};
use crate::health::{Health, Underlay, Uplink};

/// A routed fabric has no route to a host that is down.
const SAMPLED_PEERS: usize = 32;

impl Agent {
    /// This host's tunnel address, and those of a few others.
    pub fn tunnel_addresses(&self) -> Option<(IpAddr, Vec<IpAddr>)> {
        let local_ip = self.planner.config().tunnels.as_ref()?.local_ip;
        let peers = self.planner.tunnels().map(|(peer, _)| peer.address);
        Some((local_ip, peers.take(SAMPLED_PEERS).collect()))
    }

    pub fn health(&self, underlay: &Underlay) -> Health {
        let mut closed_ports = BTreeMap::new();
        for (_, status) in self.port_statuses() {
            if let PortState::Closed(reason) = &status.state {
                *closed_ports.entry(<&str>::from(reason).into()).or_default() += 1;
            }
        }
        let bridges = || self.planner.config().bridges();
        let foreign_flows = bridges().filter_map(|(id, name)| {
            Some((
                name.to_owned(),
                self.targets.flows.table(id)?.foreign_count(),
            ))
        });
        let uplinks = bridges().filter_map(|(id, _)| self.uplink(id, underlay, |_| true));
        Health {
            uplinks: uplinks.filter(|_| self.switch.knows_ports()).collect(),
            closed_ports,
            foreign_flows: foreign_flows.collect(),
            ..Health::default()
        }
    }

    /// The way out of a bridge, for those of its networks that count.
    pub fn uplink(
        &self,
        bridge: BridgeId,
        underlay: &Underlay,
        counts: impl Fn(&VlanRecord) -> bool,
    ) -> Option<Uplink> {
        let config = self.planner.config();
        let networks = self.planner.segments();
        let networks =
            networks.filter(|it| config.uplink(&it.segment_type) == Some(bridge) && counts(it));
        let needs = Vec::from_iter(networks.map(|record| {
            let mtu = self.planner.network(record.network)?.mtu?;
            Some(match (&record.segment_type, &config.tunnels) {
                (SegmentType::Tunnel { kind, .. }, Some(it)) => {
                    mtu.saturating_add(kind.overhead(it.local_ip))
                }
                _ => mtu,
            })
        }));
        let name = config.bridge_name(bridge)?;
        let (name, state, mtu) = match bridge {
            BridgeId::Integration | BridgeId::Tap => return None,
            BridgeId::Tunnel => {
                let mtu = underlay.mtu.clone().and_then(Result::ok);
                (Uplink::TUNNELS, self.underlay_state(underlay), mtu)
            }
            BridgeId::Physical(_) => {
                let (physnet, _) = config.bridge_mappings.iter().find(|it| it.1 == name)?;
                let uplinks = self.uplinks_of(name);
                let working = uplinks.iter().filter(|it| !it.is_down);
                let mtu = working.filter_map(|it| it.mtu).max();
                (physnet.as_str(), bridge_state(name, &uplinks), mtu)
            }
        };
        Some(Uplink {
            name: name.to_owned(),
            up: state.is_ok(),
            detail: state.unwrap_or_else(|why| why),
            mtu,
            networks: needs.len(),
            needed_mtu: needs.into_iter().flatten().max(),
        })
    }

    fn uplinks_of(&self, bridge: &str) -> Vec<PortWiring> {
        let mut ports = ports_of(bridge, self.switch.replica(), &self.planner);
        ports.retain(|port| port.link == Link::Device);
        ports
    }

    fn underlay_state(&self, underlay: &Underlay) -> Result<String, String> {
        let (device, is_running) =
            (underlay.device.as_ref()).ok_or("no device has [ovs] local_ip")?;
        if !is_running {
            return Err(format!("{device}, which has [ovs] local_ip, is down"));
        }
        if let Some(Err(why)) = &underlay.mtu {
            return Err(why.clone());
        }
        // An internal port has a carrier whatever its bridge's uplinks have.
        let replica = self.switch.replica();
        let bridge = replica
            .port_named(device)
            .and_then(|(port, _)| replica.bridge_of(port));
        match bridge.and_then(|it| replica.bridge(it)) {
            Some(bridge) => bridge_state(&bridge.name, &self.uplinks_of(&bridge.name)),
            None => Ok(device.clone()),
        }
    }
}

fn bridge_state(bridge: &str, uplinks: &[PortWiring]) -> Result<String, String> {
    let describe = |port: &PortWiring| match port.is_down {
        true => format!("{} (down)", port.name),
        false => port.name.clone(),
    };
    let names = Vec::from_iter(uplinks.iter().map(describe)).join(", ");
    uplink_fault(bridge, uplinks.iter()).map_or(Ok(format!("{bridge} by {names}")), Err)
}
