//! The facts as one owner's plan sees them: every read is noted, so no dependency can be forgotten.
//!
//! Facts that belong to a single owner (its l2population entries, its segment) name that owner when
//! they change, and need no note.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use neutron::trunk::Trunk;
use neutron::{
    Allowance, GroupId, Known, MacAddr, Member, Network, NetworkId, Peer, Port, PortId, QosPolicy,
    SegmentId, SetId, TunnelType,
};
use openflow::OfPort;

use crate::facts::{Facts, Topic};
use crate::features::firewall::switching::Kind;
use crate::names::{self, Link};
use crate::policy::Summary;
use crate::state::{Assignment, Fdb, Listeners, Loading, MeshProgress, Use, Uses};
use crate::{
    AncillaryPort, BridgeId, Config, Enforcer, LocalVlan, Owner, PortName, Role, SwitchPort, trunk,
};

pub(crate) struct View<'a> {
    facts: &'a Facts,
    reads: RefCell<BTreeSet<Topic>>,
}

impl<'a> View<'a> {
    pub fn new(facts: &'a Facts) -> Self {
        Self {
            facts,
            reads: RefCell::default(),
        }
    }

    pub fn into_reads(self) -> Vec<Topic> {
        self.reads.into_inner().into_iter().collect()
    }

    fn read(&self, topic: Topic) -> &'a Facts {
        self.reads.borrow_mut().insert(topic);
        self.facts
    }

    pub fn config(&self) -> &'a Config {
        &self.facts.config
    }

    pub fn host(&self) -> &'a str {
        &self.facts.host
    }

    pub fn switch_port(&self, name: &PortName) -> Option<&'a SwitchPort> {
        self.read(Topic::SwitchPort(name.clone()))
            .switch_ports
            .get(name)
    }

    /// For the plan of `Owner::Port(name)` alone.
    pub fn own_ancillary_port(&self, name: &PortName) -> Option<&'a AncillaryPort> {
        self.facts.ancillary_ports.get(name)
    }

    pub fn trunk_bridge(&self, name: &PortName) -> Option<&'a trunk::Bridge> {
        let facts = self.read(Topic::TrunkBridge(name.clone()));
        facts.trunks.bridges.get(name)
    }

    /// For the plan of `Owner::Trunk(name)` alone.
    pub fn is_own_trunk_bridge_abandoned(&self, name: &PortName) -> bool {
        self.facts.trunks.abandoned.contains(name)
    }

    /// A patch port on a trunk bridge, with the name of that bridge.
    pub fn outer_end(&self, name: &PortName) -> Option<(&'a PortName, &'a trunk::End)> {
        let trunks = &self.read(Topic::OuterEnd(name.clone())).trunks;
        let home = trunks.home_of(name)?;
        Some((home, trunks.bridges.get(home)?.ends.get(name)?))
    }

    pub fn trunk_of(&self, parent: PortId) -> &'a Known<Trunk> {
        let trunks = &self.read(Topic::Trunk(parent)).trunks;
        trunks.by_parent.get(&parent).unwrap_or(&Known::Unknown)
    }

    pub fn port(&self, id: PortId) -> &'a Known<Port> {
        self.read(Topic::Port(id))
            .ports
            .get(&id)
            .unwrap_or(&Known::Unknown)
    }

    pub fn is_remembered(&self, id: PortId) -> bool {
        self.read(Topic::Port(id)).remembered.contains(&id)
    }

    pub fn network(&self, id: NetworkId) -> &'a Known<Network> {
        self.read(Topic::Network(id))
            .networks
            .get(&id)
            .unwrap_or(&Known::Unknown)
    }

    pub fn qos_of(&self, id: PortId) -> &'a Known<QosPolicy> {
        let facts = self.read(Topic::Port(id));
        facts.qos.get(&id).unwrap_or(&Known::Unknown)
    }

    pub fn port_groups(&self, id: PortId) -> Option<&'a [GroupId]> {
        self.read(Topic::Port(id)).groups.of_port(id)
    }

    pub fn group_summary(&self, id: GroupId) -> Option<&'a Summary> {
        self.read(Topic::GroupSummary(id)).groups.summary(id)
    }

    pub fn rules(&self, id: GroupId) -> impl Iterator<Item = &'a Allowance> + use<'a> {
        self.read(Topic::Rules(id)).groups.rules(id)
    }

    pub fn group(&self, id: GroupId) -> Option<&'a neutron::Group> {
        self.read(Topic::Rules(id)).groups.group(id)
    }

    /// For the plan of `Owner::Rules(id)` alone.
    pub fn enforces(&self, enforcer: Enforcer, id: GroupId) -> bool {
        self.facts.uses.contains(Use::Group(id, enforcer))
    }

    /// For the plan of `Owner::Member(set, member)` alone: whether it is in the set, and one of the
    /// enforcer's rules names that.
    pub fn admits_own_member(&self, enforcer: Enforcer, set: SetId, member: Member) -> bool {
        self.facts.groups.admits(enforcer, set, member)
    }

    /// The group's number, once all its flows are planned.
    pub fn loaded_group(&self, id: GroupId) -> Option<u32> {
        self.read(Topic::Loaded(id)).groups.loading.whole_group(id)
    }

    /// For the rule, set or member being planned alone.
    pub fn own_loading(&self) -> &'a Loading {
        &self.facts.groups.loading
    }

    /// For the plan of `Owner::Port(name)` alone: whether its last plan had it open.
    pub fn was_own_port_open(&self, name: &PortName) -> bool {
        self.facts.open_ports.contains(name)
    }

    /// For the plan of `Owner::Network(vlan)` alone: its segment, and what ports ask of it. `None`
    /// while a port on it is left as it was found.
    pub fn own_uses(&self, vlan: LocalVlan) -> Option<(SegmentId, &'a Uses)> {
        let is_known = !self.facts.left_as_found.values().any(|&on| on == vlan);
        let segment = self.facts.vlans.segment_on(vlan).filter(|_| is_known)?;
        Some((segment, &self.facts.uses))
    }

    /// Whether VLANs will be free once the bridges have caught up.
    pub fn vlans_are_in_quarantine(&self) -> bool {
        self.read(Topic::Quarantine).vlans.any_in_quarantine()
    }

    /// Whether the segment's VLAN may still have another network's connections in conntrack.
    pub fn awaits_zone(&self, segment: SegmentId, vlan: LocalVlan) -> bool {
        let vlans = &self.read(Topic::Segment(segment)).vlans;
        vlans.zones.is_awaited(vlan)
    }

    pub fn lags(&self, bridge: BridgeId) -> bool {
        self.read(Topic::Lag(bridge)).lagging.contains(&bridge)
    }

    pub fn assignment_of(&self, segment: SegmentId) -> Option<&'a Assignment> {
        self.read(Topic::Segment(segment)).vlans.of_segment(segment)
    }

    /// For the plan of `Owner::Network(vlan)` alone.
    pub fn own_assignment(&self, vlan: LocalVlan) -> Option<&'a Assignment> {
        self.facts.vlans.of_vlan(vlan)
    }

    /// For the entries of the owner being planned alone.
    pub fn own_fdb(&self) -> &'a Fdb {
        &self.facts.fdb
    }

    /// For the plans of `Owner::Network` and `Owner::Multicast` alone.
    pub fn own_listeners(&self) -> &'a Listeners {
        &self.facts.listeners
    }

    /// Whether flows must do for the VLAN's multicast what NORMAL's snooping would.
    pub fn needs_snooping(&self, vlan: LocalVlan) -> bool {
        let Facts { vlans, uses, .. } = self.read(Topic::Snooping(vlan));
        (vlans.segment_on(vlan)).is_some_and(|segment| uses.contains(Use::Snooping(segment)))
    }

    pub fn uplink_of(&self, vlan: LocalVlan) -> Option<OfPort> {
        let assignment = self.read(Topic::Snooping(vlan)).vlans.of_vlan(vlan)?;
        let bridge = self.config().uplink(&assignment.record.carrier)?;
        self.link_ofports(bridge).0
    }

    pub fn is_filtered_by_flows(&self, vlan: LocalVlan, ofport: OfPort) -> bool {
        let segment = self.read(Topic::Snooping(vlan)).vlans.segment_on(vlan);
        let uses = &self.read(Topic::Filtered(ofport)).uses;
        segment.is_some_and(|it| uses.contains(Use::Switched(it, Kind::Filtered, ofport)))
    }

    /// For the plan of `Owner::Peer(peer)` alone.
    pub fn is_own_peer_wanted(&self, peer: Peer) -> bool {
        self.facts.mesh.contains(peer) || self.facts.fdb.uses(peer)
    }

    /// The ports on the switch that lead to `peer`, the best first.
    pub fn tunnel_ports(&self, peer: Peer) -> Vec<(&'a PortName, &'a SwitchPort)> {
        let facts = self.read(Topic::Tunnel(peer));
        let names = facts.tunnel_ports.get(&peer).into_iter().flatten();
        let mut ports: Vec<_> = names
            .filter_map(|name| facts.switch_ports.get_key_value(name))
            .collect();
        ports.sort_by_key(|(_, port)| port.ofport.valid().is_none());
        ports
    }

    pub fn tunnel_ofport(&self, peer: Peer) -> Option<OfPort> {
        self.tunnel_ports(peer).first()?.1.ofport.valid()
    }

    /// The tunnels that the full mesh floods to: until it is known, all that exist.
    pub fn mesh_ofports(&self, kind: TunnelType) -> BTreeSet<OfPort> {
        let facts = self.read(Topic::Peers(kind));
        let known = self.mesh_progress(kind) != MeshProgress::Unknown;
        let peers = facts.tunnel_ports.keys().filter(|peer| peer.kind == kind);
        // One topic covers them all, so the single tunnels need no note.
        let unnoted = Self::new(facts);
        peers
            .filter(|peer| !known || facts.mesh.contains(**peer))
            .filter_map(|peer| unnoted.tunnel_ofport(*peer))
            .collect()
    }

    pub fn mesh_progress(&self, kind: TunnelType) -> MeshProgress {
        self.read(Topic::MeshProgress(kind)).mesh.progress(kind)
    }

    pub fn inherited_floods(&self) -> Option<&'a BTreeMap<LocalVlan, BTreeSet<OfPort>>> {
        self.read(Topic::InheritedFloods).inherited_floods.as_ref()
    }

    /// This host's MAC for distributed routing, once the server has told the hosts' MACs.
    pub fn own_mac(&self) -> Option<MacAddr> {
        self.read(Topic::OwnMac).routing.own
    }

    /// For the plan of `Owner::Host(mac)` alone.
    pub fn is_own_host_listed(&self, mac: MacAddr) -> bool {
        self.facts.routing.others.contains(&mac)
    }

    /// The addresses of the distributed routers that are plugged here, each with its MAC.
    pub fn routers(&self, segment: SegmentId) -> impl Iterator<Item = (IpAddr, MacAddr)> + use<'a> {
        self.read(Topic::Routers(segment)).uses.routers(segment)
    }

    pub fn has_held_port(&self, vlan: LocalVlan) -> bool {
        self.read(Topic::Held(vlan)).uses.contains(Use::Held(vlan))
    }

    pub fn inherited_deliveries(&self, ofport: OfPort) -> impl Iterator<Item = MacAddr> + use<'a> {
        let routing = &self.read(Topic::InheritedDeliveries).routing;
        routing
            .inherited_deliveries
            .get(&ofport)
            .into_iter()
            .flatten()
            .copied()
    }

    pub fn bridging_fault(&self) -> Option<&'a Arc<str>> {
        self.read(Topic::Bridging).bridging_fault.as_ref()
    }

    pub fn iptables_cleaned(&self) -> Option<bool> {
        self.read(Topic::IptablesCleaned).iptables_cleaned
    }

    pub fn guarded(&self, device: netfilter::Device) -> Option<bool> {
        let facts = self.read(Topic::Guarded(device));
        facts.guarded.get(&device).copied()
    }

    pub fn rejection(&self, owner: Owner) -> Option<&'a Arc<str>> {
        self.read(Topic::Rejection(owner.clone()))
            .rejections
            .get(&owner)
    }

    /// For the owner being planned alone.
    pub fn is_rejected_again(&self, owner: &Owner) -> bool {
        self.facts.rejected_again.contains(owner)
    }

    /// For the owner being planned alone.
    pub fn own_rejection(&self, owner: &Owner) -> Option<&'a Arc<str>> {
        self.facts.rejections.get(owner)
    }

    /// The ofports of the patch pair between the integration bridge and `bridge`: near, then far.
    pub fn link_ofports(&self, bridge: BridgeId) -> (Option<OfPort>, Option<OfPort>) {
        let Some(Link { near, far }) = names::link(self.config(), bridge) else {
            return (None, None);
        };
        let ofport = |name, on| {
            self.switch_port(name)
                .filter(|port| port.bridge == on)?
                .ofport
                .valid()
        };
        (ofport(&near, BridgeId::Integration), ofport(&far, bridge))
    }

    /// Whether frames cross between the integration bridge and `bridge`.
    pub fn is_linked(&self, bridge: BridgeId) -> bool {
        let Some(Link { near, far }) = names::link(self.config(), bridge) else {
            return false;
        };
        let is_veth = self.config().veth_pair(bridge).is_some();
        let points_at = |name, other: &str| {
            self.switch_port(name).is_some_and(|port| {
                let is_joined = match &port.role {
                    Role::Patch { peer } => peer == other,
                    _ => is_veth,
                };
                port.settled && is_joined && port.tagging != crate::Tagging::Dead
            })
        };
        matches!(self.link_ofports(bridge), (Some(_), Some(_)))
            && points_at(&near, &far)
            && points_at(&far, &near)
    }
}
