//! From IGMP and MLD messages to the planner's facts about who listens to what.
//!
//! The rules are those of Open vSwitch's own snooping, whose table steers only NORMAL. A listener
//! whose groups are in doubt gets all multicast, so that nothing it has joined is lost.

pub mod digest;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use digest::{BUDGET, BUDGET_PERIOD, Digest};
use openflow::{Membership, OfPort};
use ovsdb::{Replica, Uuid};
use plan::{Config, Fact, Listener, LocalVlan, MulticastFilter};

use crate::support::context::{StepContext, Timer};
use crate::support::ovsdb_rows::{ofport, sole_interface, tagging};

const AGEING_KEY: &str = "mcast-snooping-aging-time";
const DEFAULT_AGEING: Duration = Duration::from_secs(300);
const ROUTER_AGEING: Duration = Duration::from_secs(180);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const MOST_GROUPS: usize = 128;
const MUTE: Duration = Duration::from_secs(60);

/// Each port's interface, and its VLAN if it is on one.
type Ports = BTreeMap<OfPort, (Uuid, Option<LocalVlan>)>;

/// Every time here is the end of what it stands for.
#[derive(Default)]
struct Entry {
    groups: BTreeMap<IpAddr, Instant>,
    everything: Option<Instant>,
    muted: Option<Instant>,
    /// What it has spent of its budget in this period.
    spent: Option<(usize, Instant)>,
}

#[derive(Default)]
pub(super) struct Snooper {
    ports: Ports,
    ageing: Option<Duration>,
    entries: BTreeMap<Listener, Entry>,
    /// What the planner has been told, and where that may be out of date.
    published: BTreeMap<Listener, (LocalVlan, MulticastFilter)>,
    dirty: BTreeSet<Listener>,
    was_hearing: bool,
    sweep: Timer,
}

impl Snooper {
    pub fn observe(&mut self, replica: &Replica, config: &Config) {
        let Some((_, bridge)) = replica.bridge_named(&config.integration_bridge) else {
            return self.set_ports(Ports::new());
        };
        self.ageing = (bridge.other_config.get(AGEING_KEY)).and_then(|text| read_ageing(text));
        let ports = bridge.ports.iter().filter_map(|&uuid| {
            let port = replica.port(uuid)?;
            let (uuid, interface) = sole_interface(replica, port)?;
            Some((ofport(interface).valid()?, (uuid, tagging(port).vlan())))
        });
        self.set_ports(ports.collect());
    }

    fn set_ports(&mut self, ports: Ports) {
        for (&ofport, old) in &self.ports {
            if ports.get(&ofport).is_none_or(|new| new.0 != old.0) {
                self.entries.remove(&Listener::Port(ofport));
                self.dirty.insert(Listener::Port(ofport));
            }
        }
        let changed = (ports.iter()).filter(|(ofport, new)| self.ports.get(ofport) != Some(new));
        (self.dirty).extend(changed.map(|(&ofport, _)| Listener::Port(ofport)));
        self.ports = ports;
    }

    fn ageing(&self) -> Duration {
        self.ageing.unwrap_or(DEFAULT_AGEING)
    }

    /// By then, whatever a lost message said has been said again or has aged out.
    fn end_of_flooding(&self, last_loss: Instant) -> Instant {
        last_loss + self.ageing().max(ROUTER_AGEING)
    }

    pub fn hear(&mut self, digest: Digest, now: Instant) {
        let (expiry, flooding) = (now + self.ageing(), self.end_of_flooding(now + MUTE));
        for (listener, messages) in digest.0 {
            self.dirty.insert(listener);
            let entry = self.entries.entry(listener).or_default();
            entry.spent.take_if(|(_, end)| *end <= now);
            let (spent, _) = entry.spent.get_or_insert((0, now + BUDGET_PERIOD));
            *spent += messages.cost;
            if *spent > BUDGET {
                if entry.muted.replace(now + MUTE).is_none() {
                    tracing::warn!(
                        "Too much IGMP or MLD comes from {listener}, so it gets every group for a while"
                    );
                }
                entry.get_everything(flooding);
                continue;
            }
            for record in messages.records {
                match record {
                    Membership::Join(group) if plan::is_snooped(group) => entry.join(group, expiry),
                    // An uplink has other members behind it.
                    Membership::Leave(group) if matches!(listener, Listener::Port(_)) => {
                        entry.groups.remove(&group);
                    }
                    Membership::Query => entry.get_everything(now + ROUTER_AGEING),
                    Membership::Join(_) | Membership::Leave(_) => {}
                }
            }
        }
    }

    /// Returns what has changed. `hears` is whether the switch copies messages to this agent.
    pub fn step(&mut self, hears: bool, cx: &mut StepContext) -> Vec<Fact> {
        if !std::mem::replace(&mut self.was_hearing, hears) || !hears {
            self.flood_to_all(cx.now);
        }
        if self.sweep.fire(cx) {
            self.dirty.extend(self.entries.keys());
            self.entries.retain(|_, entry| entry.outlasts(cx.now));
        }
        if !self.entries.is_empty() && !self.sweep.is_set() {
            self.sweep = cx.timer(SWEEP_INTERVAL);
        }
        let dirty = std::mem::take(&mut self.dirty);
        dirty
            .into_iter()
            .filter_map(|it| self.publish(it))
            .collect()
    }

    pub fn replay(&mut self) {
        self.dirty
            .extend(std::mem::take(&mut self.published).into_keys());
    }

    fn flood_to_all(&mut self, now: Instant) {
        let end = self.end_of_flooding(now);
        let forwarding = (self.ports.iter()).filter_map(|(&ofport, &(_, vlan))| {
            Some([Listener::Port(ofport), Listener::Uplink(vlan?)])
        });
        for listener in forwarding.flatten() {
            (self.entries.entry(listener).or_default()).get_everything(end);
            self.dirty.insert(listener);
        }
    }

    fn publish(&mut self, listener: Listener) -> Option<Fact> {
        let vlan = match listener {
            Listener::Port(ofport) => self.ports.get(&ofport).and_then(|&(_, vlan)| vlan),
            Listener::Uplink(vlan) => Some(vlan),
        };
        let new = vlan.zip(self.entries.get(&listener).and_then(Entry::interest));
        let old = match new.clone() {
            Some(new) => self.published.insert(listener, new),
            None => self.published.remove(&listener),
        };
        (old != new).then_some(Fact::MulticastFilter(listener, new))
    }
}

impl Entry {
    fn join(&mut self, group: IpAddr, end: Instant) {
        if self.groups.len() < MOST_GROUPS || self.groups.contains_key(&group) {
            self.groups.insert(group, end);
        } else {
            self.get_everything(end);
        }
    }

    fn get_everything(&mut self, end: Instant) {
        self.everything = self.everything.max(Some(end));
    }

    /// Drops what has ended, and returns whether anything is left.
    fn outlasts(&mut self, now: Instant) -> bool {
        self.groups.retain(|_, end| *end > now);
        self.everything.take_if(|end| *end <= now);
        self.muted.take_if(|end| *end <= now);
        self.spent.take_if(|(_, end)| *end <= now);
        !self.groups.is_empty() || self.everything.is_some() || self.spent.is_some()
    }

    fn interest(&self) -> Option<MulticastFilter> {
        let muted = self.muted.is_some();
        match self.everything {
            Some(_) => Some(MulticastFilter::Everything { muted }),
            None if self.groups.is_empty() => None,
            None => Some(MulticastFilter::Groups(
                self.groups.keys().copied().collect(),
            )),
        }
    }
}

/// As Open vSwitch reads it.
fn read_ageing(seconds: &str) -> Option<Duration> {
    let seconds: u64 = seconds.parse().ok().filter(|&seconds| seconds != 0)?;
    Some(Duration::from_secs(seconds.clamp(15, 3600)))
}

#[cfg(test)]
mod tests;
