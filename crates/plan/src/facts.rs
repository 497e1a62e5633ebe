//! Everything that the planner has been told, and what follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use netfilter::Device;
use neutron::trunk::Trunk;
use neutron::{
    AddressChange, FdbEntries, GroupId, Known, MacAddr, Network, NetworkId, Peer, PolicyChange,
    Port, PortId, QosPolicy, SegmentId, TunnelType,
};
use openflow::{Action, Flow, OfPort};

use crate::pipeline::{priority, tunnel};
use crate::state::{
    Fdb, Groups, Interest, Listener, Listeners, LocalVlans, Mesh, Routing, Trunks, Uses,
};
use crate::{
    AncillaryPort, BridgeId, Config, Generation, LocalVlan, Owner, PortName, Role, SwitchPort,
    trunk,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    SwitchPort(PortName, Option<SwitchPort>),
    AncillaryPort(PortName, Option<AncillaryPort>),
    TrunkBridge(PortName, Option<trunk::Bridge>),
    /// No guest is expected on this trunk bridge. It holds only for as long as the bridge is vacant.
    TrunkAbandoned(PortName),
    /// By its parent port.
    Trunk(PortId, Known<Trunk>),
    /// The flows that the tunnel bridge held when this agent first saw it.
    InheritedTunnelFlows(Vec<Flow>),
    /// See [`crate::inherited_deliveries`].
    InheritedDeliveries(Vec<(OfPort, MacAddr)>),
    Port(PortId, Known<Port>),
    Network(NetworkId, Known<Network>),
    /// Whether anything that the port needs is known only from saved facts.
    Remembered(PortId, bool),
    Policy(PolicyChange),
    /// The QoS rules that apply to a port.
    Qos(PortId, Known<QosPolicy>),
    /// The full mesh was asked for. What is heard from now on outranks the answer.
    MeshRequested(TunnelType),
    Mesh(TunnelType, Vec<IpAddr>),
    MeshPeer(Peer, bool),
    /// A segment's l2population table was asked for. What is heard from now on outranks the answer.
    TableRequested(LocalVlan),
    /// It replaces the table that was asked for.
    Table(FdbEntries),
    /// A table that may lack entries, and so only adds.
    PartialTable(FdbEntries),
    /// Entries may have been lost, so every table is wanted again.
    TablesStale,
    TableStale(LocalVlan),
    FdbAdd(FdbEntries),
    FdbRemove(FdbEntries),
    FdbUpdate(AddressChange),
    /// What stands for a distributed router's MAC in frames from this host, and from the others.
    HostMacs {
        own: MacAddr,
        others: BTreeSet<MacAddr>,
    },
    /// The multicast that a listener wants, if any, and the VLAN that it is on.
    Interest(Listener, Option<(LocalVlan, Interest)>),
    /// Why Linux bridges do not show their packets to iptables, if they do not.
    BridgingFault(Option<Arc<str>>),
    /// Whether iptables filters a guest's device or accepts all of it, if it has rules for it.
    Guarded(Device, Option<bool>),
    /// Under the native driver, whether iptables is rid of all that the hybrid one wrote.
    IptablesCleaned(bool),
    /// One of the owner's flows or filters was refused, or (`None`) should be tried again.
    Rejected(Owner, Option<Arc<str>>),
    /// Every bridge has the flows of this generation.
    Installed(Generation),
    /// Whether a physical bridge is no longer waited for, since it does not take its flows.
    BridgeLags(BridgeId, bool),
    /// The VLANs that cannot reach any bridge which still has an earlier agent's flows.
    Fenced(BTreeSet<LocalVlan>),
    /// No conntrack zone has been used since the host booted.
    ZonesUnused,
    ZoneFlushed(LocalVlan),
}

/// A part of the facts that a plan can depend on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    SwitchPort(PortName),
    TrunkBridge(PortName),
    /// A patch port on a trunk bridge.
    OuterEnd(PortName),
    Trunk(PortId),
    Port(PortId),
    Network(NetworkId),
    Segment(SegmentId),
    Quarantine,
    Lag(BridgeId),
    GroupSummary(GroupId),
    Rules(GroupId),
    /// Whether all of a group's flows are planned.
    Loaded(GroupId),
    /// The tunnel ports to one peer.
    Tunnel(Peer),
    /// Which peers of a type there are, in the full mesh or on the switch.
    Peers(TunnelType),
    MeshProgress(TunnelType),
    InheritedFloods,
    InheritedDeliveries,
    OwnMac,
    /// The distributed routers' ports on a segment.
    Routers(SegmentId),
    /// Whether a port on the VLAN is held.
    Held(LocalVlan),
    /// Which segment has the VLAN, and whether its multicast needs snooping.
    Snooping(LocalVlan),
    /// Whether flows filter the port.
    Filtered(OfPort),
    Bridging,
    Guarded(Device),
    IptablesCleaned,
    Rejection(Owner),
}

/// What must be planned again.
#[derive(Default)]
pub(crate) struct Stale {
    pub owners: BTreeSet<Owner>,
    pub topics: BTreeSet<Topic>,
}

pub(crate) struct Facts {
    pub config: Config,
    pub host: String,
    pub switch_ports: BTreeMap<PortName, SwitchPort>,
    /// Those that this agent has planned to be on their VLANs.
    pub open_ports: BTreeSet<PortName>,
    /// Those that it has planned to forward by the flows that they have, each with its VLAN.
    pub left_as_found: BTreeMap<PortName, LocalVlan>,
    pub ancillary_ports: BTreeMap<PortName, AncillaryPort>,
    pub trunks: Trunks,
    pub tunnel_ports: BTreeMap<Peer, BTreeSet<PortName>>,
    /// The tunnels that each VLAN flooded to before this agent started, for as long as nothing
    /// better is known. `None` until the tunnel bridge has been read.
    pub inherited_floods: Option<BTreeMap<LocalVlan, BTreeSet<OfPort>>>,
    pub ports: BTreeMap<PortId, Known<Port>>,
    pub networks: BTreeMap<NetworkId, Known<Network>>,
    pub remembered: BTreeSet<PortId>,
    pub groups: Groups,
    pub qos: BTreeMap<PortId, Known<QosPolicy>>,
    pub uses: Uses,
    pub vlans: LocalVlans,
    pub lagging: BTreeSet<BridgeId>,
    pub mesh: Mesh,
    pub fdb: Fdb,
    pub routing: Routing,
    pub listeners: Listeners,
    pub bridging_fault: Option<Arc<str>>,
    pub guarded: BTreeMap<Device, bool>,
    pub iptables_cleaned: Option<bool>,
    pub rejections: BTreeMap<Owner, Arc<str>>,
    /// Those that were rejected once more, for what little they still wanted.
    pub rejected_again: BTreeSet<Owner>,
}

impl Facts {
    pub fn new(config: Config, host: String) -> Self {
        Self {
            mesh: Mesh::new(&config),
            fdb: Fdb::new(&config),
            vlans: LocalVlans::new(&config),
            config,
            host,
            switch_ports: BTreeMap::new(),
            open_ports: BTreeSet::new(),
            left_as_found: BTreeMap::new(),
            ancillary_ports: BTreeMap::new(),
            trunks: Trunks::default(),
            tunnel_ports: BTreeMap::new(),
            inherited_floods: None,
            ports: BTreeMap::new(),
            networks: BTreeMap::new(),
            remembered: BTreeSet::new(),
            groups: Groups::default(),
            qos: BTreeMap::new(),
            uses: Uses::default(),
            lagging: BTreeSet::new(),
            routing: Routing::default(),
            listeners: Listeners::default(),
            bridging_fault: None,
            guarded: BTreeMap::new(),
            iptables_cleaned: None,
            rejections: BTreeMap::new(),
            rejected_again: BTreeSet::new(),
        }
    }

    pub fn learn(&mut self, fact: Fact, stale: &mut Stale) {
        match fact {
            Fact::SwitchPort(name, port) => self.set_switch_port(name, port, stale),
            Fact::AncillaryPort(name, port) => {
                self.ancillary_ports.remove(&name);
                self.ancillary_ports
                    .extend(port.map(|port| (name.clone(), port)));
                stale.owners.insert(Owner::Port(name));
            }
            Fact::TrunkBridge(name, bridge) => self.trunks.set_bridge(name, bridge, stale),
            Fact::TrunkAbandoned(name) => self.trunks.abandon(name, stale),
            Fact::Trunk(parent, trunk) => {
                set_known(&mut self.trunks.by_parent, parent, trunk);
                stale.topics.insert(Topic::Trunk(parent));
            }
            Fact::InheritedTunnelFlows(flows) => {
                let floods = self.inherited_floods.insert(BTreeMap::new());
                for (vlan, outputs) in flows.iter().filter_map(tunnels_used) {
                    floods.entry(vlan).or_default().extend(outputs);
                }
                stale.topics.insert(Topic::InheritedFloods);
            }
            Fact::Port(id, port) => {
                set_known(&mut self.ports, id, port);
                stale.topics.insert(Topic::Port(id));
            }
            Fact::Network(id, network) => {
                set_known(&mut self.networks, id, network);
                stale.topics.insert(Topic::Network(id));
            }
            Fact::Remembered(id, remembered) => {
                match remembered {
                    true => self.remembered.insert(id),
                    false => self.remembered.remove(&id),
                };
                stale.topics.insert(Topic::Port(id));
            }
            Fact::Qos(id, rules) => {
                set_known(&mut self.qos, id, rules);
                stale.topics.insert(Topic::Port(id));
            }
            Fact::Policy(change) => self.groups.learn(change, &self.config.firewall, stale),
            Fact::Installed(generation) => {
                if self.vlans.end_quarantines(generation) {
                    stale.topics.insert(Topic::Quarantine);
                }
            }
            Fact::BridgeLags(bridge, lags) => {
                match lags {
                    true => self.lagging.insert(bridge),
                    false => self.lagging.remove(&bridge),
                };
                stale.topics.extend([Topic::Lag(bridge), Topic::Quarantine]);
            }
            Fact::Fenced(vlans) => {
                self.vlans.fenced = vlans;
                stale.topics.insert(Topic::Quarantine);
            }
            Fact::ZonesUnused => self.vlans.zones.none_was_used(),
            Fact::ZoneFlushed(vlan) => {
                let segment = self.vlans.segment_on(vlan);
                self.vlans.zones.flushed(vlan, segment.is_some());
                stale.topics.extend(segment.map(Topic::Segment));
            }
            Fact::MeshRequested(kind) => self.mesh.requested(kind),
            Fact::Mesh(kind, addresses) => self.mesh.answered(kind, addresses, stale),
            Fact::MeshPeer(peer, present) => self.mesh.heard(peer, present, stale),
            Fact::TableRequested(vlan) => self.fdb.requested(vlan),
            Fact::Table(entries) => self.fdb.answered(entries, stale),
            Fact::PartialTable(entries) => self.fdb.extend(entries, stale),
            Fact::TablesStale => self.fdb.want_all(),
            Fact::TableStale(vlan) => self.fdb.want(vlan),
            Fact::FdbAdd(entries) => self.fdb.added(entries, stale),
            Fact::FdbRemove(entries) => self.fdb.removed(entries, stale),
            Fact::FdbUpdate(change) => self.fdb.readdressed(change, stale),
            Fact::HostMacs { own, others } => self.routing.set_macs(own, others, stale),
            Fact::InheritedDeliveries(deliveries) => self.routing.inherit(deliveries, stale),
            Fact::Interest(listener, interest) => self.listeners.set(listener, interest, stale),
            Fact::BridgingFault(fault) => {
                self.bridging_fault = fault;
                stale.topics.insert(Topic::Bridging);
            }
            Fact::IptablesCleaned(cleaned) => {
                if self.iptables_cleaned.replace(cleaned) != Some(cleaned) {
                    stale.topics.insert(Topic::IptablesCleaned);
                }
            }
            Fact::Guarded(device, filtered) => {
                match filtered {
                    Some(filtered) => self.guarded.insert(device, filtered),
                    None => self.guarded.remove(&device),
                };
                stale.topics.insert(Topic::Guarded(device));
            }
            Fact::Rejected(owner, reason) => {
                if reason.is_some() && self.rejections.contains_key(&owner) {
                    self.rejected_again.insert(owner.clone());
                } else {
                    self.rejected_again.remove(&owner);
                }
                match reason {
                    Some(reason) => self.rejections.insert(owner.clone(), reason),
                    None => self.rejections.remove(&owner),
                };
                stale.topics.insert(Topic::Rejection(owner.clone()));
                stale.owners.insert(owner);
            }
        }
    }

    /// Every owner that could have a plan.
    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let bridges = self.config.bridges().map(|(id, _)| Owner::Bridge(id));
        let ports = self.switch_ports.keys().cloned().map(Owner::Port);
        let networks = self.vlans.assigned().map(Owner::Network);
        let peers = self
            .tunnel_ports
            .keys()
            .copied()
            .chain(self.mesh.peers())
            .map(Owner::Peer);
        bridges
            .chain(ports)
            .chain(self.ancillary_ports.keys().cloned().map(Owner::Port))
            .chain(self.trunks.bridges.keys().cloned().map(Owner::Trunk))
            .chain(networks)
            .chain(peers)
            .chain(self.fdb.owners())
            .chain(self.routing.owners())
            .chain(self.listeners.owners())
            .chain(self.groups.owners())
    }

    /// Whether `owner` has gone, of the kinds whose plans read facts even then. Whatever brings one
    /// back names it as stale.
    pub fn has_lost(&self, owner: &Owner) -> bool {
        match owner {
            Owner::Port(name) => {
                !self.switch_ports.contains_key(name) && !self.ancillary_ports.contains_key(name)
            }
            Owner::Trunk(name) => !self.trunks.bridges.contains_key(name),
            Owner::Rules(group) => !self.groups.is_in_use(*group),
            Owner::Peer(peer) => {
                !self.tunnel_ports.contains_key(peer)
                    && !self.mesh.contains(*peer)
                    && !self.fdb.uses(*peer)
            }
            _ => false,
        }
    }

    fn set_switch_port(&mut self, name: PortName, port: Option<SwitchPort>, stale: &mut Stale) {
        if self.switch_ports.get(&name) == port.as_ref() {
            return;
        }
        let peer_of = |port: &SwitchPort| match port.role {
            Role::Tunnel { peer, .. } => Some(peer),
            _ => None,
        };
        let old_peer = self.switch_ports.remove(&name).as_ref().and_then(peer_of);
        let new_peer = port.as_ref().and_then(peer_of);
        if let Some(peer) = old_peer
            && let Some(names) = self.tunnel_ports.get_mut(&peer)
            && names.remove(&name)
            && names.is_empty()
        {
            self.tunnel_ports.remove(&peer);
        }
        if let Some(peer) = new_peer {
            self.tunnel_ports
                .entry(peer)
                .or_default()
                .insert(name.clone());
        }
        for peer in old_peer.into_iter().chain(new_peer) {
            stale.owners.insert(Owner::Peer(peer));
            stale
                .topics
                .extend([Topic::Tunnel(peer), Topic::Peers(peer.kind)]);
        }
        self.switch_ports
            .extend(port.map(|port| (name.clone(), port)));
        stale.owners.insert(Owner::Port(name.clone()));
        stale.topics.insert(Topic::SwitchPort(name));
    }
}

fn set_known<K: Ord, T>(map: &mut BTreeMap<K, Known<T>>, id: K, value: Known<T>) {
    match value {
        Known::Unknown => map.remove(&id),
        value => map.insert(id, value),
    };
}

/// A host that has a unicast entry belongs in the flood list too, even if that message was lost.
fn tunnels_used(flow: &Flow) -> Option<(LocalVlan, BTreeSet<OfPort>)> {
    // The stock agent also has drops in the flood table, for distributed routers.
    let floods = flow.key.table == tunnel::FLOOD && flow.key.priority == priority::PLAIN;
    let vlan = LocalVlan::new(flow.key.matches.get_vlan()?)
        .filter(|_| floods || flow.key.table == tunnel::UNICAST)?;
    let outputs = flow.actions.iter().filter_map(|action| match action {
        Action::Output(ofport) => Some(*ofport),
        _ => None,
    });
    Some((vlan, outputs.collect()))
}
