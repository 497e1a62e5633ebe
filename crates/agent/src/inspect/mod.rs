//! The agent's answers to an operator's questions. An error is for the operator to read.

pub(crate) mod attachments;
mod device;
mod flows;
mod health;
pub(crate) mod matching;
mod ports;
mod remote;
mod trace;
mod warnings;

use std::time::Instant;

use plan::{FirewallDriver, Planner};

use crate::agent::Agent;
use crate::report::{FirewallOptions, Link, LinkKind, Network, PortCounts, State, Status, Tunnel};
use crate::support::context::StepContext;

impl Agent {
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub fn host(&self) -> &str {
        &self.server.options.host
    }

    /// How many of the plugged ports the server wants filtered.
    pub fn ports_with_security_groups(&self) -> usize {
        let ports = self
            .port_statuses()
            .filter_map(|(_, status)| self.planner.port(status.id?));
        ports
            .filter(|port| port.is_filtered() && !port.security_groups.is_empty())
            .count()
    }

    /// `broker` is the one in use, or why there is none.
    pub fn status(&self, started: Instant, cx: &StepContext, broker: Option<String>) -> Status {
        let mut links = vec![self.switch.link()];
        links.extend(self.targets.flows.links());
        links.extend(self.server.links(broker));
        let mut awaiting: Vec<_> = links.iter().filter(|link| !link.up).map(awaited).collect();
        let (mut ports, mut held) = (PortCounts::default(), 0);
        for (name, status) in self.port_statuses() {
            match self.state_of(name, status) {
                State::Up => ports.up += 1,
                State::Down | State::Removed => ports.down += 1,
                State::Waiting => {
                    let vif = self.planner.switch_port(name).and_then(|port| port.vif());
                    ports.waiting += 1;
                    held += usize::from(vif.is_some_and(|vif| vif.inherited));
                }
            }
        }
        if held > 0 {
            awaiting.push(format!("{held} port(s) that were there at start"));
        }
        if self.next_options.is_some() {
            awaiting.push("the switch to apply a change, before a reload".into());
        }
        let config = &self.planner.config().firewall;
        let firewall = match config.enforcer() {
            FirewallDriver::Noop => "noop",
            FirewallDriver::Native => "openvswitch",
            FirewallDriver::Hybrid => "iptables_hybrid",
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            host: self.server.options.host.clone(),
            uptime_seconds: cx.now.saturating_duration_since(started).as_secs(),
            ready: awaiting.is_empty(),
            awaiting,
            takeover_pending: false,
            links,
            firewall: firewall.into(),
            firewall_options: Some(FirewallOptions {
                honor_stateless_groups: config.native_stateless,
                filter_multicast: !config.stock_multicast,
            }),
            ports,
            networks: self.planner.segments().count(),
            tunnels: self.planner.tunnels().count(),
            health: Default::default(),
            paused_seconds: cx.pause.remaining(cx.now).map(|left| left.as_secs()),
        }
    }

    pub fn networks(&self) -> Vec<Network> {
        let vlans = Vec::from_iter(
            self.port_statuses()
                .filter_map(|(name, _)| self.vlan_of(name)),
        );
        let network = |record: &plan::VlanRecord| {
            let (has_table, peers) = self.planner.fdb_floods(record.vlan).unzip();
            Network {
                id: record.network,
                local_vlan: record.vlan.tag(),
                network_type: record.segment_type.network_type().into(),
                physical_network: record.segment_type.physnet().map(str::to_owned),
                segmentation_id: record.segment_type.segmentation_id(),
                ports: vlans.iter().filter(|&&vlan| vlan == record.vlan).count(),
                has_table,
                peers: peers.map(|peers| peers.iter().map(|peer| peer.address).collect()),
            }
        };
        self.planner.segments().map(network).collect()
    }

    pub fn tunnels(&self) -> Vec<Tunnel> {
        let tunnels = self.planner.tunnels().map(|(peer, name)| Tunnel {
            name: name.to_string(),
            tunnel_type: peer.kind,
            remote_ip: peer.address,
            ofport: (self.planner.switch_port(name)).and_then(|port| Some(port.ofport.valid()?.0)),
        });
        tunnels.collect()
    }
}

fn awaited(link: &Link) -> String {
    match link.kind {
        LinkKind::Ovsdb => "OVSDB".into(),
        LinkKind::Bridge => format!("bridge {}", link.name),
        LinkKind::Broker => "the message broker".into(),
        LinkKind::Server => "the Neutron server".into(),
    }
}
