//! Going on without a physical bridge that does not connect, or rejects its flows.
//!
//! Until such a bridge has once taken this agent's flows, it may translate any local VLAN for a
//! network that is long gone. So its link is fenced: the `trunks` column keeps the highest VLANs
//! off it, and other networks take those. Agents count up from 1, so a fence that is left behind
//! is in no other's way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use neutron::Carrier;
use ovsdb::{Port, Replica};
use plan::{BridgeId, Config, Fact, LocalVlan, Planner, Tagging, VlanRecord};

use super::bridges::Bridges;
use super::observer::tagging;
use crate::agent::Turn;

/// A bridge dials in again within a second.
const PATIENCE: Duration = Duration::from_secs(3);
const FIRST_FENCED: u16 = 3584;

#[derive(Default)]
pub(super) struct Lags {
    failing_since: BTreeMap<BridgeId, Instant>,
    /// Each with the VLANs that its link may carry, if it needs a fence.
    lagging: BTreeMap<BridgeId, Option<Vec<u16>>>,
    swept: BTreeSet<BridgeId>,
    fenced: BTreeSet<LocalVlan>,
}

impl Lags {
    pub fn has(&self, bridge: BridgeId) -> bool {
        self.lagging.contains_key(&bridge)
    }

    pub fn fence(&self, bridge: BridgeId) -> Option<&[u16]> {
        self.lagging.get(&bridge)?.as_deref()
    }

    /// Returns the bridges that began or ceased to lag.
    pub fn step(
        &mut self,
        bridges: &Bridges,
        replica: &Replica,
        planner: &mut Planner,
        turn: &mut Turn,
    ) -> Vec<BridgeId> {
        let (config, mut changed) = (planner.config(), Vec::new());
        // Trouble with the whole switch is no single bridge's.
        let switch_works = bridges.takes_flows(BridgeId::Integration);
        for (id, name) in config.bridges() {
            if bridges.takes_flows(id) {
                self.swept.insert(id);
                self.failing_since.remove(&id);
                if self.lagging.remove(&id).is_some() {
                    tracing::info!("Bridge {name} has taken its flows");
                    changed.push(id);
                }
            } else if !switch_works || !bridges.awaited(replica).any(|other| other == id) {
                self.failing_since.remove(&id);
            } else if matches!(id, BridgeId::Physical(_))
                && !self.has(id)
                && turn.is_due(*self.failing_since.entry(id).or_insert(turn.now) + PATIENCE)
            {
                tracing::error!(
                    "Bridge {name} does not connect, or rejects its flows: new ports on its networks wait"
                );
                let fence = (!self.swept.contains(&id)).then(|| fence(id, replica, config));
                self.lagging.insert(id, fence);
                changed.push(id);
            }
        }
        for &id in &changed {
            planner.learn(Fact::BridgeLags(id, self.has(id)));
        }
        changed
    }

    /// Call only while all bridges that do not lag have this agent's flows.
    pub fn share_fences(&mut self, replica: &Replica, planner: &mut Planner) {
        let mut fenced: Option<BTreeSet<LocalVlan>> = None;
        for &id in self.lagging.keys() {
            let Some(fence) = self.fence(id) else {
                continue;
            };
            let link = plan::near_end(planner.config(), id);
            let is_up = link
                .and_then(|name| replica.port_named(&name))
                .is_some_and(|(_, port)| {
                    port.trunks.iter().eq(fence) || tagging(port) == Tagging::Dead
                });
            let highest = (FIRST_FENCED..=LocalVlan::HIGHEST).filter_map(LocalVlan::new);
            (fenced.get_or_insert_with(|| highest.collect()))
                .retain(|vlan| is_up && fence.binary_search(&vlan.tag()).is_err());
        }
        let fenced = fenced.unwrap_or_default();
        if fenced != self.fenced {
            self.fenced.clone_from(&fenced);
            planner.learn(Fact::Fenced(fenced));
        }
    }
}

pub(super) fn is_fenced(link: &Port) -> bool {
    link.trunks.range(..FIRST_FENCED).count() == usize::from(FIRST_FENCED)
}

/// Ports that already forward through the bridge go on doing so, whatever their VLAN.
fn fence(bridge: BridgeId, replica: &Replica, config: &Config) -> Vec<u16> {
    let is_behind = |carrier: &Carrier| config.uplink(carrier) == Some(bridge);
    let in_use = replica.ports().filter_map(|(_, port)| {
        let record = VlanRecord::read(&port.other_config, tagging(port))?;
        let tag = tagging(port).vlan()?.tag();
        is_behind(&record.carrier).then_some(tag)
    });
    Vec::from_iter(BTreeSet::from_iter((0..FIRST_FENCED).chain(in_use)))
}
