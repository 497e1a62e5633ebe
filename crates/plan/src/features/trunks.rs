//! Trunks: a bridge in front of the guest sorts its frames by tag onto one patch pair a port.
//!
//! ```text
//! guest - tbr-ID -+- tptID = tpiID -+- br-int
//!                 +- sptID = spiID -+
//! ```
//!
//! The trunk makes both ends of a pair, and removes only the outer one. The inner end is a port like
//! any other, with its own VLAN, filters and status, and it goes once the outer end is gone.

use neutron::trunk::{SUBPORT_OWNER, Subport, Trunk};
use neutron::{Known, Port, PortId};

use super::ports;
use crate::binding;
use crate::trunk::{self, Bridge, Guest, Home, Pair, Progress, Standing, Wiring};
use crate::view::View;
use crate::{Closure, OwnerPlan, PortName, PortState, Row, Vif};

pub(super) fn plan(view: &View<'_>, name: &PortName, plan: &mut OwnerPlan) {
    let Some(bridge) = view.trunk_bridge(name) else {
        return;
    };
    let mut want = |row| plan.rows.push((name.clone(), row));
    let Some(guest) = &bridge.guest else {
        // The bridge itself stays: it is made before its guest's port is added.
        return want(match view.is_own_trunk_bridge_abandoned(name) {
            true => Row::NoTrunkBridge,
            false => Row::Trunk(Wiring::default()),
        });
    };
    let mut standing = Standing {
        parent: guest.id,
        home: Home::Elsewhere,
        unbound: Vec::new(),
        progress: Progress::Building,
    };
    match view.trunk_of(guest.id) {
        Known::Unknown => {}
        Known::Is(trunk) if trunk::bridge_name(trunk.id) == *name => {
            let mut draft = Draft {
                view,
                name,
                bridge,
                wiring: Wiring::default(),
                building: !bridge.settled || guest.ofport.valid().is_none(),
            };
            draft.plan_trunk(trunk, guest, &mut standing);
            want(Row::Trunk(draft.wiring));
        }
        _ => {
            standing.progress = Progress::NoTrunk;
            want(Row::Trunk(Wiring::default()));
        }
    }
    plan.trunk = Some(standing.into());
}

struct Draft<'a, 'v> {
    view: &'v View<'a>,
    name: &'v PortName,
    bridge: &'a Bridge,
    wiring: Wiring,
    building: bool,
}

impl Draft<'_, '_> {
    fn plan_trunk(&mut self, trunk: &Trunk, guest: &Guest, standing: &mut Standing) {
        let host = self.view.host();
        self.wiring.noted_on = Some((guest.clone(), trunk.id));
        let failure = self.wire(Pair {
            port: guest.id,
            mac: guest.mac,
            vlan: 0,
        });
        let mut degradation = None;
        match self.view.port(guest.id) {
            Known::Unknown => {
                self.building = true;
                trunk.subports.iter().for_each(|&it| self.keep(it));
            }
            // Subports are not held to a host themselves, so they go where their parent does.
            Known::Is(parent)
                if parent.concerns(host) && binding::check_host(parent, host).is_ok() =>
            {
                standing.home = home(parent, host);
                for &subport in &trunk.subports {
                    let port = self.view.port(subport.port).value();
                    let is_unbound = port.is_some_and(|port| needs_binding(port, parent, host));
                    standing.unbound.extend(is_unbound.then_some(subport.port));
                    let fault = self.plan_subport(subport, is_unbound);
                    degradation = degradation.or(fault.map(|fault| (subport.port, fault)));
                }
            }
            _ => self.building = true,
        }
        standing.progress = match (failure, degradation) {
            (Some(closure), _) => Progress::Failed(closure),
            _ if self.building => Progress::Building,
            (None, Some((port, closure))) => Progress::Degraded(port, closure),
            (None, None) => Progress::Wired,
        };
    }

    /// Returns why the subport cannot be wired, if it cannot.
    fn plan_subport(&mut self, subport: Subport, is_unbound: bool) -> Option<Closure> {
        let Some(vlan) = subport.vlan else {
            let reason = "its segmentation is not a VLAN from 1 to 4094";
            return Some(Closure::Invalid(reason.into()));
        };
        let port = match self.view.port(subport.port) {
            Known::Unknown => {
                self.building = true;
                self.keep(subport);
                return None;
            }
            Known::Absent => return Some(Closure::UnknownToServer),
            Known::Invalid(reason) => return Some(Closure::Invalid(reason.clone())),
            Known::Is(port) => port,
        };
        if port.segment(self.view.host()).is_none() {
            self.keep(subport);
            return (!is_unbound).then_some(Closure::Unbound);
        }
        let was_building = self.building;
        let fault = self.wire(Pair {
            port: port.id,
            mac: port.mac,
            vlan,
        });
        if is_unbound {
            self.building = was_building;
        }
        fault.filter(|_| !is_unbound)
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
    fn wire(&mut self, pair: Pair) -> Option<Closure> {
        let outer = trunk::outer_name(pair.port, pair.vlan == 0);
        let found = self.view.outer_end(&outer);
        let namesake = match found {
            // The port has moved here from another trunk, which has yet to let go.
            Some((home, end)) if home != self.name && end.port == Some(pair.port) => {
                self.building = true;
                return None;
            }
            Some((home, _)) if home != self.name => true,
            _ => self.wiring.pairs.contains_key(&outer),
        };
        if namesake {
            return Some(Closure::NameTaken(outer));
        }
        let is_in_place = found
            .is_some_and(|(_, end)| (end.port, end.vlan) == (Some(pair.port), Some(pair.vlan)));
        let inner = trunk::inner_of(&outer).filter(|_| is_in_place);
        self.wiring.pairs.insert(outer, pair);
        match inner.and_then(|inner| ports::prospect(self.view, &inner, pair.port)) {
            Some(PortState::Forwarding(_) | PortState::Closed(Closure::AdminDown)) => None,
            Some(PortState::Closed(closure)) => Some(closure),
            _ => {
                self.building = true;
                None
            }
        }
    }
}

fn home(parent: &Port, host: &str) -> Home {
    let mut bindings = parent.bindings.iter();
    if (parent.active_binding()).is_none_or(|binding| binding.host != host) {
        Home::Elsewhere
    } else if is_leaving(parent, host) || bindings.any(|binding| binding.host != host) {
        Home::Shared
    } else {
        Home::Here
    }
}

fn is_leaving(parent: &Port, host: &str) -> bool {
    parent.migrating_from() == Some(host)
}

/// A migration's target wires subports by the source's bindings, and has them bound only once the
/// guest has arrived: an earlier binding would draw their traffic away from the running guest.
fn needs_binding(subport: &Port, parent: &Port, host: &str) -> bool {
    let is_here = |port: &Port| port.active_binding().is_some_and(|it| it.host == host);
    let is_bound = subport.segment(host).is_some() && subport.device_owner == SUBPORT_OWNER;
    // While the parent is leaving, the server binds to the target, whoever asks.
    is_here(parent) && !(is_bound && (is_here(subport) || is_leaving(parent, host)))
}

/// Whether a port of the integration bridge is an inner end that has lost its outer one.
pub(super) fn is_orphan(view: &View<'_>, name: &str, vif: &Vif) -> bool {
    outer_end_of(view, name, vif.id).is_some_and(|outer| view.outer_end(&outer).is_none())
}

/// Of a parent's inner end, the incarnation of its guest's interface. Nova waits for the port to go
/// down and up when that is replaced, though the patch pair stays.
pub(super) fn guest_incarnation(view: &View<'_>, name: &str, vif: &Vif) -> Option<u128> {
    let outer = outer_end_of(view, name, vif.id)?;
    vif.id.filter(|&id| outer == trunk::outer_name(id, true))?;
    let (home, _) = view.outer_end(&outer)?;
    Some(view.trunk_bridge(home)?.guest.as_ref()?.incarnation)
}

fn outer_end_of(view: &View<'_>, inner: &str, id: Option<PortId>) -> Option<PortName> {
    let (outer, id) = trunk::outer_of(inner)
        .filter(|_| view.config().trunks)
        .zip(id)?;
    let mut names = [true, false]
        .into_iter()
        .map(|it| trunk::outer_name(id, it));
    names.find(|name| *name == outer)
}
