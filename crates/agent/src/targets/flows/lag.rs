//! Going on without a physical bridge that does not connect, or rejects its flows.
//!
//! Until such a bridge has once taken this agent's flows, it may translate any local VLAN for a
//! network that is long gone. So its link is fenced: the `trunks` column keeps the highest VLANs
//! off it, and other networks take those. Agents count up from 1, so a fence that is left behind
//! is in no other's way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::SegmentType;
use ovsdb::{Port, Replica};
use plan::{BridgeId, Config, Fact, LocalVlan, Tagging, VlanRecord};

use super::bridge::Bridge;
use crate::support::context::{StepContext, Timer};
use crate::support::ovsdb_rows::tagging;

/// A bridge dials in again within a second.
const PATIENCE: Duration = Duration::from_secs(3);
const FIRST_FENCED: u16 = 3584;

#[derive(Clone)]
pub(crate) struct Lag {
    /// The VLANs that the bridge's link may carry, if it needs a fence.
    pub fence: Option<Vec<u16>>,
}

#[derive(Default)]
pub(super) struct Lags {
    /// Runs out when a failing bridge is no longer waited for.
    failing: BTreeMap<BridgeId, Timer>,
    lagging: BTreeMap<BridgeId, Lag>,
    once_programmed: BTreeSet<BridgeId>,
    fenced: BTreeSet<LocalVlan>,
}

impl Lags {
    pub fn has(&self, bridge: BridgeId) -> bool {
        self.lagging.contains_key(&bridge)
    }

    /// Returns the bridges that began or ceased to lag.
    pub fn step(
        &mut self,
        bridges: &BTreeMap<BridgeId, Bridge>,
        replica: &Replica,
        config: &Config,
        cx: &mut StepContext,
    ) -> Vec<(BridgeId, Option<Lag>)> {
        let mut changed = Vec::new();
        // Trouble with the whole switch is no single bridge's.
        let switch_works = bridges
            .get(&BridgeId::Integration)
            .is_some_and(Bridge::takes_flows);
        for (&id, bridge) in bridges {
            let name = &bridge.name;
            if bridge.takes_flows() {
                self.once_programmed.insert(id);
                self.failing.remove(&id);
                if self.lagging.remove(&id).is_some() {
                    tracing::info!("Bridge {name} has taken its flows");
                    changed.push((id, None));
                }
            } else if !switch_works || !bridge.is_awaited(replica) {
                self.failing.remove(&id);
            } else if matches!(id, BridgeId::Physical(_))
                && !self.has(id)
                && self
                    .failing
                    .entry(id)
                    .or_insert_with(|| cx.timer(PATIENCE))
                    .has_expired(cx)
            {
                tracing::error!(
                    "Bridge {name} does not connect, or rejects its flows: new ports on its networks wait"
                );
                let fence =
                    (!self.once_programmed.contains(&id)).then(|| fence(id, replica, config));
                self.lagging.insert(
                    id,
                    Lag {
                        fence: fence.clone(),
                    },
                );
                changed.push((id, Some(Lag { fence })));
            }
        }
        for (id, lag) in &changed {
            cx.learn(Fact::BridgeLags(*id, lag.is_some()));
        }
        changed
    }

    /// Call only while all bridges that do not lag have this agent's flows.
    pub fn publish_fences(&mut self, replica: &Replica, config: &Config, cx: &mut StepContext) {
        let mut fenced: Option<BTreeSet<LocalVlan>> = None;
        for (&id, lag) in &self.lagging {
            let Some(fence) = &lag.fence else {
                continue;
            };
            let link = plan::near_end(config, id);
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
            cx.learn(Fact::Fenced(fenced));
        }
    }
}

pub(crate) fn is_fenced(link: &Port) -> bool {
    link.trunks.range(..FIRST_FENCED).count() == usize::from(FIRST_FENCED)
}

/// Ports that already forward through the bridge go on doing so, whatever their VLAN.
fn fence(bridge: BridgeId, replica: &Replica, config: &Config) -> Vec<u16> {
    let is_behind = |segment_type: &SegmentType| config.uplink(segment_type) == Some(bridge);
    let in_use = replica.ports().filter_map(|(_, port)| {
        let record = VlanRecord::read(&port.other_config, tagging(port))?;
        let tag = tagging(port).vlan()?.tag();
        is_behind(&record.segment_type).then_some(tag)
    });
    Vec::from_iter(BTreeSet::from_iter((0..FIRST_FENCED).chain(in_use)))
}
