//! The planner's facts, for telling an operator. Nothing here feeds a plan.

use std::net::IpAddr;
use std::sync::Arc;

use neutron::{Direction, Group, GroupId, MacAddr, Packet, Peer, Port, PortId, Remote, Rule};
use openflow::OfPort;

use crate::binding::{self, Verdict};
use crate::view::View;
use crate::{
    Enforcer, LocalVlan, Planner, PortName, SwitchPort, VlanRecord, features, policy, trunk,
};

impl Planner {
    pub fn switch_port(&self, name: &str) -> Option<&SwitchPort> {
        self.facts.switch_ports.get(name)
    }

    pub fn port(&self, id: PortId) -> Option<&Port> {
        Some(self.facts.ports.get(&id)?.value()?)
    }

    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.facts.groups.group(id)
    }

    /// `None` for a port that is not filtered.
    pub fn groups_of(&self, name: &str, port: &Port) -> Option<Vec<GroupId>> {
        match policy::of_port(&View::new(&self.facts), name, port) {
            Ok(policy) => Some(policy?.groups.to_vec()),
            Err(_) => Some(port.security_groups.iter().copied().collect()),
        }
    }

    /// Whether the port is filtered, and its replies need rules of their own.
    pub fn is_stateless(&self, name: &str, port: &Port) -> bool {
        let policy = policy::of_port(&View::new(&self.facts), name, port);
        matches!(policy, Ok(Some(policy)) if !policy.stateful)
    }

    pub fn members(&self, set: neutron::SetId) -> impl Iterator<Item = neutron::Member> {
        self.facts.groups.members(set).copied()
    }

    /// What filters port `id` on the switch's port `name`, if it has port security.
    pub fn enforcer_of(&self, name: &str, id: PortId) -> Option<Enforcer> {
        Enforcer::of(&self.config().firewall, name, id)
    }

    /// The guest's interface, for a trunk's port on the integration bridge.
    pub fn behind_trunk(&self, name: &str) -> Option<&PortName> {
        let trunks = &self.facts.trunks;
        let bridge = trunks
            .bridges
            .get(trunks.home_of(&trunk::outer_of(name)?)?)?;
        Some(&bridge.guest.as_ref()?.name)
    }

    /// Whether iptables lets the packet pass whatever the groups say, or drops it.
    pub fn fixed_iptables_verdict(direction: Direction, packet: &Packet) -> Option<bool> {
        features::hybrid::fixed_verdict(direction, packet)
    }

    /// The VLAN of the segment that the server's data puts a plugged port on.
    pub fn vlan_for(&self, name: &PortName) -> Option<LocalVlan> {
        let (view, port) = (View::new(&self.facts), self.switch_port(name)?);
        match binding::judge(&view, name, port.vif()?, port.tagging) {
            Verdict::Bound(bound) => Some(view.assignment_of(bound.segment)?.record.vlan),
            Verdict::Unknown(_) | Verdict::Refused(_) => None,
        }
    }

    pub fn segment_on(&self, vlan: LocalVlan) -> Option<&VlanRecord> {
        Some(&self.facts.vlans.of_vlan(vlan)?.record)
    }

    pub fn segments(&self) -> impl Iterator<Item = &VlanRecord> {
        (self.facts.vlans.assigned()).filter_map(|vlan| self.segment_on(vlan))
    }

    pub fn tunnels(&self) -> impl Iterator<Item = (Peer, &PortName)> {
        let by_peer = self.facts.tunnel_ports.iter();
        by_peer.flat_map(|(&peer, names)| names.iter().map(move |name| (peer, name)))
    }

    /// Whether the segment's l2population table has come whole, and the hosts that it floods to.
    pub fn table_on(&self, vlan: LocalVlan) -> Option<(bool, Vec<Peer>)> {
        let table = self.facts.fdb.table(vlan)?;
        Some((table.complete, table.floods().collect()))
    }

    /// Known only with the ARP responder.
    pub fn remote_mac(&self, vlan: LocalVlan, address: IpAddr) -> Option<MacAddr> {
        let IpAddr::V4(address) = address else {
            return None;
        };
        self.facts.fdb.table(vlan)?.neighbour(address)
    }

    /// Where a segment's frames from other hosts enter the integration bridge.
    pub fn uplink_ofport(&self, segment: &VlanRecord) -> Option<OfPort> {
        let bridge = self.config().uplink(&segment.carrier)?;
        View::new(&self.facts).link_ofports(bridge).0
    }

    /// The rules of `groups` that let `packet` open a connection, in the order in which the groups
    /// are tried. `remote_mac` is the frame's, at the other end from the port.
    pub fn rules_allowing(
        &self,
        groups: &[GroupId],
        enforcer: Enforcer,
        direction: Direction,
        packet: &Packet,
        remote_mac: MacAddr,
    ) -> Vec<&Arc<Rule>> {
        let remote = packet.remote(direction);
        let rules = groups.iter().filter_map(|&id| self.group(id));
        let allowing = rules.flat_map(|group| &group.rules).filter_map(|rule| {
            let allows = rule.allows.as_ref().ok()?;
            if policy::obstacle(allows, enforcer).is_some() {
                return None;
            }
            let is_admitted = match allows.remote {
                Remote::Anywhere => true,
                Remote::Prefix(prefix) => prefix.contains(&remote),
                Remote::Set(set) => self.facts.groups.members(set).any(|member| {
                    member.prefix.contains(&remote)
                        && member.mac.is_none_or(|mac| mac == remote_mac)
                }),
            };
            (is_admitted && allows.direction == direction && packet.is_of(allows)).then_some(rule)
        });
        allowing.collect()
    }
}
