//! The planner's facts, for the agent and for telling an operator. Nothing here feeds a plan.

use std::collections::BTreeSet;
use std::sync::Arc;

use model::{
    Direction, Group, GroupId, MacAddr, Network, NetworkId, Packet, Peer, Port, PortId, Remote,
    Rule,
};
use openflow::OfPort;

use crate::engine::View;
use crate::port::{binding, policy};
use crate::{Enforcer, LocalVlan, Planner, PortName, PortRole, SwitchPort, VlanRecord};

impl Planner {
    fn view(&self) -> View<'_> {
        View::new(&self.facts, None)
    }

    /// A VLAN whose ports wait for its conntrack zone to be flushed.
    pub fn awaited_zone(&self) -> Option<LocalVlan> {
        self.facts
            .vlans
            .zones
            .awaited
            .untracked()
            .keys()
            .next()
            .copied()
    }

    /// A free VLAN whose zone is worth flushing ahead of need.
    pub fn spare_zone(&self) -> Option<LocalVlan> {
        self.facts
            .vlans
            .spare_zone(self.facts.switch_ports.untracked())
    }

    pub fn switch_port(&self, name: &str) -> Option<&SwitchPort> {
        self.facts.switch_ports.untracked().get(name)
    }

    pub fn port(&self, id: PortId) -> Option<&Port> {
        Some(self.facts.resources.get::<Port>(id).value()?)
    }

    pub fn network(&self, id: NetworkId) -> Option<&Network> {
        Some(self.facts.resources.get::<Network>(id).value()?)
    }

    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.view().group(id)
    }

    /// `None` for a port that is not filtered.
    pub fn groups_of(&self, name: &str, port: &Port) -> Option<Vec<GroupId>> {
        match policy::of_port(&self.view(), name, port) {
            Ok(policy) => Some(policy?.groups.to_vec()),
            Err(_) => Some(port.security_groups.iter().copied().collect()),
        }
    }

    /// Whether the port is filtered, and its replies need rules of their own.
    pub fn is_stateless(&self, name: &str, port: &Port) -> bool {
        let policy = policy::of_port(&self.view(), name, port);
        matches!(policy, Ok(Some(policy)) if !policy.stateful)
    }

    pub fn members(&self, set: model::SetId) -> impl Iterator<Item = model::Member> {
        self.facts.groups.members(set)
    }

    /// What filters port `id` on the switch's port `name`, if it has port security.
    pub fn enforcer_of(&self, name: &str, id: PortId) -> Option<Enforcer> {
        Enforcer::of(&self.config().firewall, name, id)
    }

    /// The VLAN of the segment that the server's data puts a plugged port on.
    pub fn vlan_for(&self, name: &PortName) -> Option<LocalVlan> {
        let view = self.view();
        let bound = binding::bind(&view, &self.features, name)?.ok()?;
        Some(view.assignment_of(bound.segment)?.record.vlan)
    }

    pub fn segment_on(&self, vlan: LocalVlan) -> Option<&VlanRecord> {
        Some(&self.view().assignment_on(vlan)?.record)
    }

    pub fn segments(&self) -> impl Iterator<Item = &VlanRecord> {
        let assignments = self.facts.vlans.by_vlan.untracked().values();
        assignments.map(|assignment| &assignment.record)
    }

    /// In the order of their peers.
    pub fn tunnels(&self) -> impl Iterator<Item = (Peer, &PortName)> {
        let ports = self.facts.switch_ports.untracked().iter();
        let tunnels = ports.filter_map(|(name, port)| match port.role {
            PortRole::Tunnel { peer, .. } => Some((peer, name)),
            _ => None,
        });
        BTreeSet::from_iter(tunnels).into_iter()
    }

    /// Where a segment's frames from other hosts enter the integration bridge.
    pub fn uplink_ofport(&self, segment: &VlanRecord) -> Option<OfPort> {
        self.view().uplink_ofport(&segment.segment_type)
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
