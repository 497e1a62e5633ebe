//! The `taas` extension: copies of a port's traffic for another port, or for a collector.
//!
//! Copies go by ways of their own, and a frame then goes on as if it were not tapped. All is planned
//! from the taps and the switch's rows, so a port that is held stays tapped.

mod copies;
mod links;
mod mirrors;
mod scene;
mod tunnels;

use std::sync::Arc;

use model::{TapFlow, TapRole};

use self::copies::{Copies, Target};
use self::links::Links;
use self::mirrors::GreEndpoints;
use self::scene::{LocalPort, Scene};
use crate::features::prelude::*;
use crate::taps::{TAAS, TapFacts};
use crate::{HostItem, names};

#[derive(Default)]
pub(super) struct Taas {
    /// Unset until the switch's record is read.
    facts: Option<Arc<TapFacts>>,
    scene: Scene,
    endpoints: GreEndpoints,
}

impl Feature for Taas {
    fn name() -> Option<&'static str> {
        Some(TAAS.name())
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        (found.table == integration::COPIES && found.matches.get(TAP_REGISTER.field()).is_some())
            .then_some(HoldScope::Never)
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        if let Fact::Taps(facts) = fact {
            self.facts = Some(facts.clone());
            stale.owners.insert(Owner::Taps);
        } else if self.endpoints.learn(fact) {
            stale.owners.insert(Owner::Taps);
        }
    }

    fn settle(&mut self, facts: &Facts, _: &Changes, stale: &mut Stale) {
        let scene = (self.facts.as_ref()).map_or_else(Scene::default, |it| Scene::of(facts, it));
        if scene != self.scene {
            self.scene = scene;
            stale.owners.insert(Owner::Taps);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        let (Owner::Taps, Some(facts)) = (owner, &self.facts) else {
            return;
        };
        let links = Links::plan(view, plan);
        plan.rows.push((
            "the record of taps".into(),
            Row::TapRecord(facts.taps.clone().into()),
        ));
        let mut copies = Copies::default();
        let mut far = tunnels::FarEnds::default();
        for (&id, tap) in &facts.taps.by_id {
            let TapRole::Flow(flow) = &tap.role else {
                continue;
            };
            let monitor = self.monitor_of(facts, flow, view.host());
            let source = self
                .scene
                .port(tap.port)
                .filter(|_| tap.host == view.host());
            // What was not flowing when the agent started waits for the server's word.
            let was_running = (facts.running_keys.as_ref()).is_none_or(|it| it.contains(&flow.key));
            let may_travel = |port: &LocalPort| {
                (port.inherited && was_running) || !facts.unconfirmed.contains(&id)
            };
            match (source, monitor) {
                (Some(source), Some(monitor)) => {
                    copies.add(source, flow.direction, Target::Port(monitor.ofport));
                }
                (Some(source), None) if may_travel(source) => {
                    let tunnels = self.scene.tunnels_for(view, facts, id, tap, plan);
                    if far.send(flow.key, tunnels) {
                        copies.add(source, flow.direction, Target::Service(flow.key));
                    }
                }
                (None, Some(monitor)) if may_travel(monitor) => {
                    let tunnels = self.scene.tunnels_for(view, facts, id, tap, plan);
                    far.receive(flow.key, monitor.ofport, tunnels);
                }
                _ => {}
            }
        }
        let services = facts.taps.by_id.values();
        let services = services.filter(|it| matches!(it.role, TapRole::Service(_)));
        (plan.host).extend(services.filter_map(|it| hub_of(self.scene.port(it.port)?)));

        mirrors::plan(view, facts, &self.scene, &self.endpoints, &mut copies, plan);
        copies.plan(view, &self.scene, links.near, plan);
        far.plan(&links, plan);
        tunnels::guard_networks(&self.scene, plan);
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        vec![Owner::Taps]
    }
}

impl Taas {
    /// The port of the flow's service, if that is here. It goes by the service's id, since the
    /// server gives a deleted service's key to the next.
    fn monitor_of(&self, facts: &TapFacts, flow: &TapFlow, host: &str) -> Option<&LocalPort> {
        let service = facts.taps.by_id.get(&flow.service)?;
        let is_here = service.role == TapRole::Service(flow.key) && service.host == host;
        self.scene.port(service.port).filter(|_| is_here)
    }
}

/// A Linux bridge that had learned both ends' MACs from the copies would pass on no more of them.
fn hub_of(monitor: &LocalPort) -> Option<HostItem> {
    let rest = monitor.name.strip_prefix(names::HYBRID_PREFIX)?;
    names::leads_to_linux_bridge(&monitor.name, monitor.id).then(|| HostItem::Hub {
        bridge: format!("qbr{rest}"),
    })
}
