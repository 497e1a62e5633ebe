//! Trunks: a bridge in front of the guest sorts its frames by tag onto one patch pair a port.
//!
//! ```text
//! guest - tbr-ID -+- tptID = tpiID -+- br-int
//!                 +- sptID = spiID -+
//! ```
//!
//! The trunk makes both ends of a pair, and removes only the outer one. The inner end is a port like
//! any other, with its own VLAN, filters and status, and it goes once the outer end is gone.

mod rarp;

use std::collections::{BTreeMap, BTreeSet};

use model::{Known, Port, PortId, Subport, Trunk};

use crate::features::prelude::*;
use crate::port::{binding, life_cycle};
use crate::trunk::{self, Bridge, End, Guest, Pair, ParentBinding, State, Wiring, WiringState};

#[derive(Default)]
pub(super) struct Trunks {
    bridges: Tracked<PortName, Bridge>,
    /// Each outer end with its bridge. An end that moves is on two until both have been read.
    ends: BTreeSet<(PortName, PortName)>,
    /// Vacant bridges that no guest is expected on.
    abandoned: BTreeSet<PortName>,
}

impl Feature for Trunks {
    fn is_on(config: &Config) -> bool {
        config.trunks
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        let bridges = self.bridges.untracked();
        match fact {
            Fact::TrunkBridge(name, bridge) => self.set_bridge(name, bridge.as_ref(), stale),
            Fact::TrunkAbandoned(name) if bridges.get(name).is_some_and(|it| it.vacant) => {
                self.abandoned.insert(name.clone());
                stale.owners.insert(Owner::Trunk(name.clone()));
            }
            _ => {}
        }
    }

    /// An inner end that has lost its outer one.
    fn removes(&self, view: &View<'_>, name: &PortName, vif: &Vif) -> Option<DownReason> {
        let outer = outer_end_of(name, vif, true).or_else(|| outer_end_of(name, vif, false))?;
        let is_lost = self.outer_end(view, &outer).is_none();
        is_lost.then_some(DownReason::LeftTrunk)
    }

    /// Only its parent tells whether an earlier agent's subport is migrating.
    fn gate(&self, view: &View<'_>, port: &BoundPort<'_>) -> Gate {
        if port.last_opened.is_none()
            && port.switch.inherited_vlan().is_some()
            && let Some(bridge) = self.bridge_of(view, port.name, port.vif, false)
            && let Some(guest) = &bridge.guest
            && *view.get::<Port>(guest.id) == Known::Unknown
        {
            return Gate::Wait(Awaited::Port);
        }
        Gate::Open
    }

    /// Nova waits for a parent to go down and up when its guest's interface is replaced, though the
    /// patch pair stays.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        self.repeat_rarp(view, port, plan);
        if let Some(bridge) = self.bridge_of(view, port.name, port.vif, true)
            && let Some(status) = &mut plan.status
        {
            status.incarnation.guest = bridge.guest.as_ref().map(|guest| guest.incarnation);
        }
    }

    fn plan_owner(&self, view: &View<'_>, all: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        let Owner::Trunk(name) = owner else { return };
        let Some(bridge) = self.bridges.untracked().get(name) else {
            return;
        };
        let mut want = |row| plan.rows.push((name.clone(), row));
        if self.abandoned.contains(name) && bridge.guest.is_none() {
            return want(Row::NoTrunkBridge);
        }
        let Some(guest) = &bridge.guest else {
            // The bridge itself stays: it is made before its guest's port is added.
            return want(Row::Trunk(Wiring::default()));
        };
        let mut state = State {
            parent: guest.id,
            home: ParentBinding::Elsewhere,
            unbound: Vec::new(),
            progress: WiringState::Building,
        };
        match view.get::<Trunk>(guest.id) {
            Known::Unknown => {}
            Known::Is(trunk) if trunk::bridge_name(trunk.id) == *name => {
                let mut wired = TrunkWiring {
                    trunks: self,
                    features: all,
                    view,
                    name,
                    bridge,
                    wiring: Wiring::default(),
                    building: !bridge.settled || guest.ofport.valid().is_none(),
                };
                wired.plan_trunk(trunk, guest, &mut state);
                want(Row::Trunk(wired.wiring));
            }
            _ => {
                state.progress = WiringState::NoTrunk;
                want(Row::Trunk(Wiring::default()));
            }
        }
        plan.trunk = Some(state.into());
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        Vec::from_iter(self.bridges.untracked().keys().cloned().map(Owner::Trunk))
    }
}

impl Planner {
    /// The ports that have a patch pair on the trunk bridge of `parent`, which is one of them.
    pub fn trunked_with(&self, parent: PortId) -> impl Iterator<Item = PortId> {
        let trunks = self.feature::<Trunks>();
        let found = trunks.and_then(|it| it.bridge_with(&trunk::outer_name(parent, true)));
        let ends = found.into_iter().flat_map(|(_, it)| it.ends.values());
        ends.filter_map(|end| end.port)
    }

    /// The guest's interface, for a trunk's port on the integration bridge.
    pub fn behind_trunk(&self, name: &str) -> Option<&PortName> {
        let outer = trunk::outer_of(name)?;
        let (_, bridge) = self.feature::<Trunks>()?.bridge_with(&outer)?;
        Some(&bridge.guest.as_ref()?.name)
    }
}

impl Trunks {
    fn set_bridge(&mut self, name: &PortName, new: Option<&Bridge>, stale: &mut Stale) {
        let old = self.bridges.untracked().get(name);
        if old == new {
            return;
        }
        let stays_vacant = (old.zip(new))
            .is_some_and(|(old, new)| new.vacant && old.incarnation == new.incarnation);
        if !stays_vacant {
            self.abandoned.remove(name);
        }
        let no_ends = BTreeMap::new();
        let [before, now] = [old, new].map(|it| it.map_or(&no_ends, |it| &it.ends));
        for end in before.keys().chain(now.keys()) {
            if before.get(end) != now.get(end) {
                let place = (end.clone(), name.clone());
                toggle(&mut self.ends, place, now.contains_key(end));
                stale.topics.insert(Topic::of::<End>(end));
            }
        }
        self.bridges.set(name.clone(), new.cloned(), stale);
        stale.owners.insert(Owner::Trunk(name.clone()));
    }

    fn bridge_with(&self, end: &PortName) -> Option<(&PortName, &Bridge)> {
        let mut from_end = self.ends.range((end.clone(), "".into())..);
        let (_, bridge) = from_end.next().filter(|(found, _)| found == end)?;
        self.bridges.untracked().get_key_value(bridge)
    }

    /// The trunk bridge that an inner end leads to.
    fn bridge_of(
        &self,
        view: &View<'_>,
        inner: &str,
        vif: &Vif,
        is_parent: bool,
    ) -> Option<&Bridge> {
        let (name, _) = self.outer_end(view, &outer_end_of(inner, vif, is_parent)?)?;
        view.read(&self.bridges, name)
    }

    /// A patch port on a trunk bridge, with the name of that bridge.
    fn outer_end(&self, view: &View<'_>, end: &PortName) -> Option<(&PortName, &End)> {
        view.note(Topic::of::<End>(end));
        let (name, bridge) = self.bridge_with(end)?;
        Some((name, bridge.ends.get(end)?))
    }
}

/// One trunk's wiring, while it is worked out.
struct TrunkWiring<'a> {
    trunks: &'a Trunks,
    features: &'a Features,
    view: &'a View<'a>,
    name: &'a PortName,
    bridge: &'a Bridge,
    wiring: Wiring,
    building: bool,
}

impl TrunkWiring<'_> {
    fn plan_trunk(&mut self, trunk: &Trunk, guest: &Guest, state: &mut State) {
        let host = self.view.host();
        self.wiring.noted_on = Some((guest.clone(), trunk.id));
        let failure = self.wire(Pair {
            port: guest.id,
            mac: guest.mac,
            vlan: 0,
        });
        let mut degradation = None;
        match self.view.get::<Port>(guest.id) {
            Known::Unknown => {
                self.building = true;
                trunk.subports.iter().for_each(|&it| self.keep(it));
            }
            // Subports are not held to a host themselves, so they go where their parent does.
            Known::Is(parent)
                if parent.concerns(host) && binding::check_host(parent, host).is_ok() =>
            {
                state.home = parent_binding(parent, host);
                for &subport in &trunk.subports {
                    let port = self.view.get::<Port>(subport.port).value();
                    let is_unbound = port.is_some_and(|port| needs_binding(port, parent, host));
                    if is_unbound {
                        state.unbound.push(subport.port);
                    }
                    let fault = self.plan_subport(subport, is_unbound);
                    degradation = degradation.or(fault.map(|fault| (subport.port, fault)));
                }
            }
            _ => self.building = true,
        }
        state.progress = match (failure, degradation) {
            (Some(down_reason), _) => WiringState::Failed(down_reason),
            _ if self.building => WiringState::Building,
            (None, Some((port, down_reason))) => WiringState::Degraded(port, down_reason),
            (None, None) => WiringState::Wired,
        };
    }

    /// Returns why the subport cannot be wired, if it cannot.
    fn plan_subport(&mut self, subport: Subport, is_unbound: bool) -> Option<DownReason> {
        let Some(vlan) = subport.vlan else {
            let reason = "its segmentation is not a VLAN from 1 to 4094";
            return Some(DownReason::Invalid(reason.into()));
        };
        let port = match self.view.get::<Port>(subport.port) {
            Known::Unknown => {
                self.building = true;
                self.keep(subport);
                return None;
            }
            Known::Absent => return Some(DownReason::UnknownToServer),
            Known::Invalid(reason) => return Some(DownReason::Invalid(reason.clone())),
            Known::Is(port) => port,
        };
        if port.segment(self.view.host()).is_none() {
            self.keep(subport);
            return (!is_unbound).then_some(DownReason::Unbound);
        }
        let was_building = self.building;
        let fault = self.wire(Pair {
            port: port.id,
            mac: port.mac,
            vlan,
        });
        if is_unbound {
            self.building = was_building;
            return None;
        }
        fault
    }

    /// Keeps a subport's pair if it has one, and makes none.
    fn keep(&mut self, Subport { port, vlan }: Subport) {
        let outer = trunk::outer_name(port, false);
        let found = self.bridge.ends.get(&outer);
        let found = found.filter(|end| end.port == Some(port));
        if let Some((mac, vlan)) = found.and_then(|end| end.mac).zip(vlan) {
            self.wiring.pairs.insert(outer, Pair { port, mac, vlan });
        }
    }

    /// Asks for the pair. Returns why its port will not forward, unless that is the user's wish.
    fn wire(&mut self, pair: Pair) -> Option<DownReason> {
        let outer = trunk::outer_name(pair.port, pair.vlan == 0);
        let found = self.trunks.outer_end(self.view, &outer);
        let namesake = match found {
            // The port has moved here from another trunk, which has yet to let go.
            Some((bridge, end)) if bridge != self.name && end.port == Some(pair.port) => {
                self.building = true;
                return None;
            }
            Some((bridge, _)) if bridge != self.name => true,
            _ => self.wiring.pairs.contains_key(&outer),
        };
        if namesake {
            return Some(DownReason::NameTaken(outer));
        }
        let is_in_place = found
            .is_some_and(|(_, end)| (end.port, end.vlan) == (Some(pair.port), Some(pair.vlan)));
        let inner = trunk::inner_of(&outer);
        self.wiring.pairs.insert(outer, pair);
        let state = match inner {
            Some(inner) if is_in_place => self.state_of(&inner, pair.port),
            _ => None,
        };
        match state {
            Some(PortState::Forwarding(_) | PortState::Closed(DownReason::AdminDown)) => None,
            Some(PortState::Closed(reason)) if reason != DownReason::OfportPending => Some(reason),
            _ => {
                self.building = true;
                None
            }
        }
    }

    fn state_of(&self, inner: &PortName, id: PortId) -> Option<PortState> {
        let port = life_cycle::decide(self.view, self.features, inner)?;
        (port.vif.id == Some(id)).then_some(port.state)
    }
}

fn parent_binding(parent: &Port, host: &str) -> ParentBinding {
    let mut bindings = parent.bindings.iter();
    if (parent.active_binding()).is_none_or(|binding| binding.host != host) {
        ParentBinding::Elsewhere
    } else if is_leaving(parent, host) || bindings.any(|binding| binding.host != host) {
        ParentBinding::Shared
    } else {
        ParentBinding::Here
    }
}

fn is_leaving(parent: &Port, host: &str) -> bool {
    parent.migrating_from() == Some(host)
}

/// A migration's target wires subports by the source's bindings, and has them bound only once the
/// guest has arrived: an earlier binding would draw their traffic away from the running guest.
fn needs_binding(subport: &Port, parent: &Port, host: &str) -> bool {
    let is_here = |port: &Port| port.active_binding().is_some_and(|it| it.host == host);
    let is_bound = subport.segment(host).is_some() && subport.device_owner.is_subport();
    // While the parent is leaving, the server binds to the target, whoever asks.
    is_here(parent) && !(is_bound && (is_here(subport) || is_leaving(parent, host)))
}

/// `None` unless `inner` is named as the inner end of the port's pair.
fn outer_end_of(inner: &str, vif: &Vif, is_parent: bool) -> Option<PortName> {
    let outer = trunk::outer_of(inner)?;
    (outer == trunk::outer_name(vif.id?, is_parent)).then_some(outer)
}
