//! The tunnel ports to other hosts, and flooding through them.

use std::collections::{BTreeMap, BTreeSet};

use model::{Peer, TunnelType};

use crate::features::prelude::*;
use crate::{Dscp, OfportState, PortRole, TunnelConfig, names};

const STANDARD_VXLAN_PORT: u16 = 4789;

type Floods = BTreeMap<LocalVlan, BTreeSet<OfPort>>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TunnelPort {
    name: PortName,
    pub ofport: OfportState,
    remote_ip: String,
}

#[derive(Default)]
pub(super) struct TunnelPorts {
    pub by_peer: Demands<Peer, TunnelPort>,
    /// The tunnels that each VLAN flooded to before this agent started, for as long as nothing
    /// better is known. Unset until the tunnel bridge has been read.
    pub inherited_floods: Tracked<(), Floods>,
}

impl TunnelPorts {
    /// Returns the peers whose ports changed.
    pub fn learn(&mut self, fact: &Fact, stale: &mut Stale) -> Vec<Peer> {
        match fact {
            Fact::SwitchPort(name, port) => {
                let mut tunnel = None;
                if let Some(port) = port
                    && let PortRole::Tunnel { peer, remote_ip } = &port.role
                {
                    let port = TunnelPort {
                        name: name.clone(),
                        ofport: port.ofport,
                        remote_ip: remote_ip.clone(),
                    };
                    tunnel = Some((*peer, port));
                }
                let changed = self.by_peer.set(name, tunnel, stale);
                stale
                    .owners
                    .extend(changed.iter().copied().map(Owner::Peer));
                return changed;
            }
            Fact::InheritedTunnelFlows(flows) => {
                let mut floods = Floods::new();
                for (vlan, outputs) in flows.iter().filter_map(tunnels_used) {
                    floods.entry(vlan).or_default().extend(outputs);
                }
                self.inherited_floods.set((), Some(floods), stale);
            }
            _ => {}
        }
        Vec::new()
    }

    /// Keeps the tunnels to `peers` for a VLAN whose flows are held from now on.
    pub fn inherit_flood(
        &mut self,
        vlan: LocalVlan,
        peers: impl Iterator<Item = Peer>,
        stale: &mut Stale,
    ) {
        if let Some(mut floods) = self.inherited_floods.untracked().get(&()).cloned() {
            let ports = peers.flat_map(|peer| self.by_peer.untracked(peer));
            let ofports = ports.filter_map(|port| port.ofport.valid());
            floods.entry(vlan).or_default().extend(ofports);
            self.inherited_floods.set((), Some(floods), stale);
        }
    }

    /// Forgets the inherited floods of the VLANs about which all is known.
    pub fn settle(
        &mut self,
        facts: &Facts,
        lacks_peers: impl Fn(&Assignment) -> bool,
        stale: &mut Stale,
    ) {
        let is_needed = |vlan: &LocalVlan| match facts.vlans.by_vlan.untracked().get(vlan) {
            Some(network) => lacks_peers(network),
            None => facts.unknown_ports.contains(*vlan),
        };
        if let Some(floods) = self.inherited_floods.untracked().get(&())
            && !floods.keys().all(is_needed)
        {
            let mut floods = floods.clone();
            floods.retain(|vlan, _| is_needed(vlan));
            self.inherited_floods.set((), Some(floods), stale);
        }
    }

    pub fn ofport(&self, view: &View<'_>, peer: Peer) -> Option<OfPort> {
        view.demands(&self.by_peer, peer)
            .find_map(|port| port.ofport.valid())
    }

    /// A port that is not wanted stays while `is_unsure` says that the peers are not known yet, or
    /// an earlier agent's flows may use it.
    pub fn plan_peer(
        &self,
        view: &View<'_>,
        peer: Peer,
        is_wanted: bool,
        is_unsure: impl Fn() -> bool,
        plan: &mut OwnerPlan,
    ) {
        let Some(config) = &view.config().tunnels else {
            return;
        };
        let mut ports = Vec::from_iter(self.by_peer.untracked(peer));
        ports.sort_by_key(|port| port.ofport.valid().is_none());
        let ofport = ports.first().and_then(|port| port.ofport.valid());
        let may_be_in_use = |ofport| {
            let flooded_to = |floods: &Floods| floods.values().any(|flood| flood.contains(&ofport));
            is_unsure()
                || view
                    .read(&self.inherited_floods, &())
                    .is_none_or(flooded_to)
        };

        let mut ports = ports.into_iter();
        if is_wanted || (config.reaches(peer) && ofport.is_some_and(may_be_in_use)) {
            // A port that exists keeps its name and spelling: releases differ in how they name IPv6 tunnels.
            let (name, remote_ip) = match ports.next() {
                Some(port) => (port.name.clone(), port.remote_ip.clone()),
                None => (names::tunnel(peer), peer.address.to_string()),
            };
            let row = tunnel_row(view, config, peer, remote_ip);
            plan.rows.push((name, row));
            let sort = |ofport| {
                tunnel::ENTRY.goto(priority::PLAIN, from_port(ofport), tunnel::from(peer.kind))
            };
            plan.add(BridgeId::Tunnel, ofport.map(sort));
        }
        plan.rows
            .extend(ports.map(|port| (port.name.clone(), Row::Absent)));
    }
}

/// A host that has a unicast entry belongs in the flood list too, even if that message was lost.
fn tunnels_used(flow: &Flow) -> Option<(LocalVlan, impl Iterator<Item = OfPort>)> {
    // The stock agent also has drops in the flood table, for distributed routers.
    let floods = flow.key.table == tunnel::FLOOD && flow.key.priority == priority::PLAIN.0;
    if !floods && flow.key.table != tunnel::UNICAST {
        return None;
    }
    let outputs = flow.actions.iter().filter_map(|action| match action {
        Action::Output(ofport) => Some(*ofport),
        _ => None,
    });
    Some((LocalVlan::new(flow.key.matches.get_vlan()?)?, outputs))
}

pub(super) fn plan_flood(
    vlan: LocalVlan,
    key: u32,
    tunnels: BTreeSet<OfPort>,
    plan: &mut OwnerPlan,
) {
    if !tunnels.is_empty() {
        let matches = Match::any().vlan(vlan.tag());
        let flood = tunnel::FLOOD.flow(priority::PLAIN, matches, send(key, tunnels));
        plan.add(BridgeId::Tunnel, [flood]);
    }
}

/// Between hosts a frame is untagged, and the key says which network it is on.
pub(super) fn send(key: u32, tunnels: impl IntoIterator<Item = OfPort>) -> Vec<Action> {
    let mut actions = vec![Action::PopVlan, Action::set_tunnel(key.into())];
    actions.extend(tunnels.into_iter().map(Action::Output));
    actions
}

fn tunnel_row(view: &View<'_>, config: &TunnelConfig, peer: Peer, remote_ip: String) -> Row {
    let datapath = view.config().datapath_type;
    // The GRE device that Open vSwitch makes in Linux drops every packet that has a checksum.
    let checksum =
        config.checksum && (peer.kind, datapath) != (TunnelType::Gre, DatapathType::System);
    let is_ip6gre = peer.kind == TunnelType::Gre && peer.address.is_ipv6();
    let udp_port = config.vxlan_udp_port;
    let odd_port = peer.kind == TunnelType::Vxlan && udp_port != STANDARD_VXLAN_PORT;
    let tos = match config.dscp {
        Some(Dscp::Inherit) => Some("inherit".to_owned()),
        Some(Dscp::Fixed(0)) | None => None,
        Some(Dscp::Fixed(dscp)) => Some((dscp << 2).to_string()),
    };
    let options = [
        ("remote_ip", Some(remote_ip)),
        ("local_ip", Some(config.local_ip.to_string())),
        ("in_key", Some("flow".into())),
        ("out_key", Some("flow".into())),
        ("df_default", Some(config.dont_fragment.to_string())),
        // A mark set on the inner packet must not steer the outer one's routing. But clearing it
        // makes the datapath match it, which no NIC can.
        (
            "egress_pkt_mark",
            (!view.is_offloaded()).then(|| "0".into()),
        ),
        ("dst_port", odd_port.then(|| udp_port.to_string())),
        ("csum", checksum.then(|| "true".into())),
        ("tos", tos),
        ("packet_type", is_ip6gre.then(|| "legacy_l2".into())),
    ];
    Row::Tunnel {
        kind: if is_ip6gre {
            "ip6gre"
        } else {
            peer.kind.as_str()
        },
        options: options
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect(),
    }
}
