//! Noticing lost l2population messages: a port that the server shows up on another host must be in
//! its segment's table soon after.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use model::{Known, MacAddr, NetworkId, PortId};
use neutron::{Body, Object};
use plan::{LocalVlan, Planner};

use crate::support::context::{StepContext, Timer};

/// The port's entry travels by another queue than the port, so it is given 3 to 6 s.
const ENTRY_DELAY: Duration = Duration::from_secs(6);
/// Asking makes the server write to every agent, and some ports are never announced.
const COOLDOWN: Duration = Duration::from_secs(30);

struct Expected {
    network: NetworkId,
    vlan: LocalVlan,
    mac: MacAddr,
    by: Instant,
}

#[derive(Default)]
pub(super) struct MissingFdbDetector {
    expected: BTreeMap<PortId, Expected>,
    /// The earliest time in `expected`, or earlier.
    check: Timer,
    /// Tables that were asked for a short while ago.
    cooldowns: BTreeMap<LocalVlan, Instant>,
    /// Tables in whose networks a port has changed since the last audit.
    touched: BTreeSet<LocalVlan>,
    last_quiet: Option<LocalVlan>,
}

impl MissingFdbDetector {
    pub fn pushed(&mut self, object: &Object, host: &str, planner: &Planner, cx: &mut StepContext) {
        let Body::Port(port) = &object.body else {
            return;
        };
        let id = PortId(object.id);
        self.expected.remove(&id);
        let Known::Is(port) = port else {
            return;
        };
        let segments = port
            .levels
            .iter()
            .filter_map(|level| level.segment.as_ref());
        let tables = segments.filter_map(|segment| {
            planner.fdb_vlan_of(port.network, segment.segment_type.as_ref().ok()?)
        });
        self.touched.extend(tables);
        if let Some(segment_type) = port.announced_on(host)
            && let Some(vlan) = planner.fdb_vlan_of(port.network, segment_type)
        {
            let by = cx.now + cx.jitter(ENTRY_DELAY);
            self.check.expire_by(by, cx);
            let (network, mac) = (port.network, port.mac);
            self.expected.insert(
                id,
                Expected {
                    network,
                    vlan,
                    mac,
                    by,
                },
            );
        }
    }

    /// The tables to ask for. Each request makes the server write to every agent, so quiet networks
    /// take turns.
    pub fn audit(&mut self, planner: &Planner) -> impl Iterator<Item = LocalVlan> + use<> {
        let touched = std::mem::take(&mut self.touched);
        let quiet = planner.fdb_vlans().filter(|vlan| !touched.contains(vlan));
        self.last_quiet = quiet.min_by_key(|&vlan| (Some(vlan) <= self.last_quiet, vlan));
        touched.into_iter().chain(self.last_quiet)
    }

    /// Returns the tables that lack an entry.
    pub fn step(&mut self, planner: &Planner, cx: &mut StepContext) -> Vec<LocalVlan> {
        if !self.check.fire(cx) {
            return Vec::new();
        }
        let now = cx.now;
        self.cooldowns.retain(|_, until| *until > now);
        let mut asked = Vec::new();
        self.expected.retain(|id, expected| {
            if expected.by > now {
                return true;
            }
            let Expected { network, vlan, mac, .. } = *expected;
            if !planner.fdb_lacks(vlan, network, mac) || asked.contains(&vlan) {
                return false;
            }
            if let Some(&until) = self.cooldowns.get(&vlan) {
                expected.by = until;
                return true;
            }
            tracing::warn!(
                "No l2population entry has come for port {id}; asking for the table of network {network}"
            );
            self.cooldowns.insert(vlan, now + COOLDOWN);
            asked.push(vlan);
            false
        });

        // In a busy cloud something is always due, so checks are made a second's worth at a time.
        if let Some(earliest) = self.expected.values().map(|expected| expected.by).min() {
            self.check = cx.timer_at(earliest.max(now + Duration::from_secs(1)));
        }
        asked
    }
}
