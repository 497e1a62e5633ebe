//! A planner, the plans that it has handed out, and a database that does as they say.

use std::collections::BTreeMap;

use model::{Peer, SegmentType};
use openflow::OfPort;
use plan::{
    BridgeId, Config, Fact, Generation, HoldScope, LocalVlan, OfportState, Owner, OwnerPlan,
    Planner, PortName, PortRole, PortState, Row, SwitchPort, Tagging,
};

use crate::build::*;

/// The ofport of each patch port is this, plus the number of those made before it.
const FIRST_PATCH: u32 = 100;
const MOST_ROUNDS: usize = 10;

pub struct Host {
    pub planner: Planner,
    pub plans: BTreeMap<Owner, OwnerPlan>,
    pub switch: BTreeMap<PortName, SwitchPort>,
    pub trunk_bridges: BTreeMap<PortName, plan::trunk::Bridge>,
    pub recycled: Vec<LocalVlan>,
    pub generation: Generation,
}

impl Host {
    /// A host that has heard nothing yet.
    pub fn starting(mode: Mode) -> Self {
        Self::starting_with(config(mode))
    }

    pub fn starting_with(config: Config) -> Self {
        Self {
            planner: Planner::new(config, HERE.into()),
            plans: BTreeMap::new(),
            switch: BTreeMap::new(),
            trunk_bridges: BTreeMap::new(),
            recycled: Vec::new(),
            generation: Generation::default(),
        }
    }

    /// A host whose bridges are joined, and held no flows before.
    pub fn new(mode: Mode) -> Self {
        let mut host = Self::starting(mode);
        host.hear([Fact::InheritedTunnelFlows(Vec::new())]);
        host
    }

    pub fn learn(&mut self, fact: Fact) {
        match &fact {
            Fact::SwitchPort(name, Some(port)) => {
                self.switch.insert(name.clone(), port.clone());
            }
            Fact::SwitchPort(name, None) => drop(self.switch.remove(name)),
            Fact::TrunkBridge(name, bridge) => {
                self.trunk_bridges.remove(name);
                self.trunk_bridges
                    .extend(bridge.clone().map(|bridge| (name.clone(), bridge)));
            }
            _ => {}
        }
        self.planner.learn(fact);
    }

    pub fn put(&mut self, name: PortName, port: SwitchPort) {
        self.learn(Fact::SwitchPort(name, Some(port)));
    }

    /// Learns the facts together, and carries out what follows from them.
    pub fn hear(&mut self, facts: impl IntoIterator<Item = Fact>) {
        facts.into_iter().for_each(|fact| self.learn(fact));
        for _ in 0..MOST_ROUNDS {
            self.replan();
            self.install_flows();
            if !self.apply_rows() {
                return;
            }
        }
        panic!("the plan and the switch never agree: {:#?}", self.plans);
    }

    /// Takes in a revision, holds the sum to the full plan, and returns the owners revised.
    pub fn replan(&mut self) -> Vec<Owner> {
        let revision = self.planner.replan();
        self.recycled.extend(revision.recycled);
        self.generation = self.generation.max(revision.generation);
        let revised = revision.plans.iter().map(|(owner, _)| owner.clone());
        let revised = revised.collect();
        self.plans.extend(revision.plans);
        self.plans.retain(|_, plan| !plan.is_empty());
        let full = self.planner.full_plan();
        for owner in self.plans.keys().chain(full.keys()) {
            assert_eq!(self.plans.get(owner), full.get(owner), "{owner:?}");
        }
        assert_eq!(self.planner.leaked_owners(), [] as [&Owner; 0]);
        revised
    }

    pub fn install_flows(&mut self) {
        self.learn(Fact::Installed(self.generation));
        self.replan();
        while let Some(vlan) = self.planner.awaited_zone() {
            self.learn(Fact::ZoneFlushed(vlan));
        }
        self.replan();
    }

    /// Returns whether the switch changed.
    pub fn apply_rows(&mut self) -> bool {
        let mut changes = Vec::new();
        let mut patch = OfPort(FIRST_PATCH);
        for (owner, plan) in &self.plans {
            for (name, row) in &plan.rows {
                let old = self.switch.get(name).cloned();
                let new = match (row, owner) {
                    (Row::Bridge(_) | Row::Veth { .. } | Row::TapRecord(_), _) => continue,
                    (Row::DeadPatch { .. } | Row::Mirror { .. }, _) => {
                        Some(crate::taas::made(self, name, row))
                    }
                    (Row::Trunk(wiring), _) => {
                        changes.extend(crate::trunks::wired(self, name, wiring));
                        continue;
                    }
                    (Row::NoTrunkBridge, _) => {
                        changes.push(Fact::TrunkBridge(name.clone(), None));
                        continue;
                    }
                    (Row::Patch { bridge, peer }, _) => {
                        let peer = peer.to_string();
                        patch.0 += 1;
                        Some(switch_port(*bridge, patch.0 - 1, PortRole::Patch { peer }))
                    }
                    (Row::Tunnel { .. }, Owner::Peer(peer)) => Some(match old.clone() {
                        Some(port) if port.ofport != OfportState::Pending => port,
                        _ => tunnel(*peer).1,
                    }),
                    (Row::Tunnel { .. }, _) => panic!("{owner} plans a tunnel"),
                    (Row::Absent, _) => None,
                    (Row::Representor(wanted), _) => {
                        Some(crate::smart_nic::plugged(wanted.mac.into_array()[5].into()))
                    }
                    (Row::Dead | Row::Access { .. }, _) => old.clone().map(|old| tagged(old, row)),
                };
                if new != old {
                    changes.push(Fact::SwitchPort(name.clone(), new));
                }
            }
        }
        let changed = !changes.is_empty();
        changes.into_iter().for_each(|fact| self.learn(fact));
        changed
    }

    /// Tells of a network with one segment of the same number, and of a port on it.
    pub fn describe(&mut self, number: u16, on: u16, segment_type: SegmentType) {
        let segment = segment(on, segment_type);
        self.learn(known(port(number, on, segment.clone())));
        self.learn(network(on, vec![segment]));
    }

    pub fn boot(&mut self, number: u16, on: u16, segment_type: SegmentType) {
        self.describe(number, on, segment_type);
        self.hear([Fact::SwitchPort(tap(number), Some(new_vif(number)))]);
    }

    pub fn unplug(&mut self, number: u16) {
        self.hear([Fact::SwitchPort(tap(number), None)]);
    }

    pub fn plan(&self, number: u16) -> &OwnerPlan {
        &self.plans[&Owner::Port(tap(number))]
    }

    pub fn state(&self, number: u16) -> PortState {
        self.plan(number).status.clone().unwrap().state
    }

    pub fn tagging(&self, number: u16) -> Tagging {
        self.switch[&tap(number)].tagging
    }

    /// A bridge's flows as ovs-ofctl writes them, sorted, without those that the bridges own.
    pub fn flows(&self, bridge: BridgeId) -> Vec<String> {
        let plans = self.plans.iter();
        let mut flows: Vec<_> = plans
            .filter(|(owner, _)| !matches!(owner, Owner::Bridge(_)))
            .flat_map(|(_, plan)| &plan.flows)
            .filter(|(on, _)| *on == bridge)
            .map(|(_, flow)| flow)
            .collect();
        flows.sort();
        flows.into_iter().map(ToString::to_string).collect()
    }

    pub fn tunnel_table(&self, table: u8) -> Vec<String> {
        let mut flows = self.flows(BridgeId::Tunnel);
        flows.retain(|flow| flow.starts_with(&format!("table={table},")));
        flows
    }

    /// The far ends of the tunnel ports on the switch.
    pub fn tunnels(&self) -> Vec<Peer> {
        let peer_of = |port: &SwitchPort| match port.role {
            PortRole::Tunnel { peer, .. } => Some(peer),
            _ => None,
        };
        self.switch.values().filter_map(peer_of).collect()
    }

    pub fn holds(&self, scope: HoldScope) -> bool {
        self.plans.values().any(|plan| plan.holds.contains(&scope))
    }
}

fn tagged(mut port: SwitchPort, row: &Row) -> SwitchPort {
    (port.tagging, port.settled) = (Tagging::Dead, true);
    if let (
        Row::Access {
            record, migrated, ..
        },
        PortRole::Vif(vif),
    ) = (row, &mut port.role)
    {
        vif.migrated |= migrated;
        port.tagging = Tagging::Access(record.vlan);
        vif.record = Some(record.clone());
    }
    port
}
