//! The `log` extension: copies to the agent of what a port's filter accepts and drops.
//!
//! Each copy is made after the verdict, by a flow that then lets the packet go on as it would have.
//! So none of these flows, however old, allows or stops anything. The two firewalls have a part each.

mod published;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::Arc;

use model::{Decision, Direction, GroupId, Known, Member, PolicyChange, PortLogs, SetId, Verdict};
use netfilter::LogLimit;
use openflow::{Meter, MeterId, MeterUnit, PacketIn};

pub use self::published::LoggedPort;
use super::firewall::{iptables, native};
use crate::features::prelude::*;
use crate::pipeline::integration::{ACCEPTED, DROPPED};
use crate::shaping::FIRST_LOG_METER;
use crate::{Extension, Service};

const LOG: Extension = Extension("log");

impl Config {
    pub fn has_log(&self) -> bool {
        Log::is_on(self)
    }
}

/// `[network_log]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LogConfig {
    /// Events a second, for each port and verdict.
    pub rate: u32,
    pub burst: u32,
    /// Whether the lines say which rules allowed a connection.
    pub names_rules: bool,
}

impl LogConfig {
    /// A bucket is filled once a clock tick, so one that is too small would lower the rate.
    pub(crate) fn bucket(self) -> u32 {
        self.burst.max(self.rate / 100)
    }

    fn safe_rate(self) -> u32 {
        LogLimit::new(self.rate, self.bucket()).safe_rate()
    }
}

/// What is to be logged for a port.
pub(crate) struct Wanted<'a> {
    logs: &'a Arc<PortLogs>,
    /// The port's groups whose connections are logged.
    pub groups: Vec<GroupId>,
    pub drops: bool,
}

impl<'a> Wanted<'a> {
    pub fn of(view: &View<'a>, port: &BoundPort<'_>) -> Option<Self> {
        Self::asked(view, port).filter(|_| obstacle(view, port).is_none())
    }

    fn asked(view: &View<'a>, port: &BoundPort<'_>) -> Option<Self> {
        let policy = port.policy.as_ref().filter(|_| Log::is_on(view.config()))?;
        let logs = view.get::<PortLogs>(port.port.id).value()?;
        let is_logged = |group: &GroupId| {
            (logs.of(Verdict::Accept)).any(|log| log.group.is_none_or(|it| it == *group))
        };
        let groups = Vec::from_iter(policy.groups.iter().copied().filter(is_logged));
        let drops = logs.of(Verdict::Drop).next().is_some();
        (drops || !groups.is_empty()).then_some(Self {
            logs,
            groups,
            drops,
        })
    }
}

/// Why a port's logs cannot be followed.
fn obstacle<'a>(view: &View<'a>, port: &BoundPort<'_>) -> Option<&'a str> {
    if view.is_forwarded_by_nic(port.port) {
        return Some("a copy would take its traffic off the NIC");
    }
    view.extras_refusal(port.name)
}

#[derive(Default)]
pub(super) struct Log {
    /// One copy of a set's members for all the ports that publish it, until they change.
    members: RefCell<BTreeMap<SetId, Arc<BTreeSet<Member>>>>,
}

impl Feature for Log {
    fn name() -> Option<&'static str> {
        Some(LOG.name())
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        let ofport = is_own(found).then(|| found.port())??;
        Some(HoldScope::ExtensionPort(LOG, ofport))
    }

    fn learn(&mut self, fact: &Fact, config: &Config, stale: &mut Stale) {
        if let &Fact::Policy(PolicyChange::Member(set, ..)) = fact
            && config.log.names_rules
        {
            self.members.get_mut().remove(&set);
            stale.topics.insert(Topic::of::<Self>(set));
        }
    }

    fn has_extras(&self, view: &View<'_>, port: &BoundPort<'_>) -> bool {
        Wanted::asked(view, port).is_some() && !view.is_forwarded_by_nic(port.port)
    }

    /// No port waits for its logs.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let is_unknown = match port.open() {
            Some(open) => matches!(view.get::<PortLogs>(open.bound.port.id), Known::Unknown),
            None => !port.phase.is_closed(),
        };
        if is_unknown && let Some(ofport) = port.switch.ofport.valid() {
            plan.holds.push(HoldScope::ExtensionPort(LOG, ofport));
        }
        let Some(open) = port.open() else {
            return;
        };
        let (bound, ofport) = (&open.bound, open.ofport);
        let Some(wanted) = Wanted::asked(view, bound) else {
            return;
        };
        if let Some(reason) = obstacle(view, bound) {
            return plan.warnings.push(format!("nothing is logged: {reason}"));
        }
        let config = view.config().log;
        if !wanted.groups.is_empty() && bound.policy_in(Enforcer::Flows).is_some() {
            let copy = copy(config, ofport, Verdict::Accept, plan);
            plan.br_int(native::logging::copies(ofport, copy));
        }
        // The switch checks the ARP of a port that iptables filters.
        if wanted.drops {
            let copy = copy(config, ofport, Verdict::Drop, plan);
            plan.br_int(drops::logged(ofport, copy));
        }
        let mut logged = LoggedPort {
            id: bound.port.id,
            tap: iptables::filtered_tap(bound),
            logs: wanted.logs.clone(),
            safe_rate: config.safe_rate(),
            groups: Vec::new(),
            members: BTreeMap::new(),
        };
        if config.names_rules {
            let groups = wanted.groups.iter().filter_map(|&id| view.shared_group(id));
            logged.groups = groups.cloned().collect();
            let sets = logged.deciding_sets().into_iter();
            logged.members = sets.map(|set| (set, self.members(view, set))).collect();
        }
        plan.services.push((ofport, Service::Log(logged.into())));
    }
}

impl Log {
    fn members(&self, view: &View<'_>, set: SetId) -> Arc<BTreeSet<Member>> {
        view.note(Topic::of::<Self>(set));
        let mut shared = self.members.borrow_mut();
        let read = || Arc::new(view.unnoted_members(set).collect::<BTreeSet<_>>());
        let members = shared.get(&set).cloned().unwrap_or_else(read);
        // No change would take an empty one out again.
        if !members.is_empty() {
            shared.insert(set, members.clone());
        }
        members
    }
}

pub(crate) fn is_own(found: &FoundFlow<'_>) -> bool {
    let tables = [
        integration::EGRESS_RULES,
        integration::INGRESS_RULES,
        ACCEPTED,
        DROPPED,
    ];
    tables.contains(&found.table)
        && matches!(found.priority, priority::LOG | priority::UNLOGGED_FLOOD)
}

/// Plans a meter, and returns the action that copies behind it.
fn copy(config: LogConfig, ofport: OfPort, verdict: Verdict, plan: &mut OwnerPlan) -> Action {
    let id = MeterId(FIRST_LOG_METER + 2 * ofport.0 + verdict as u32);
    let meter = Meter {
        unit: MeterUnit::Packets,
        rate: NonZeroU32::new(config.rate).unwrap_or(NonZeroU32::MIN),
        burst: NonZeroU32::new(config.bucket()),
    };
    plan.meters.push((id, meter));
    // The stock agent cannot read this action, and would sweep no table that has it. It does not
    // look into a clone.
    Action::Clone([Action::MeteredController(CONTROLLER, id)].into())
}

/// Whose events a meter limits, if it is one of this extension's.
pub fn logged_by(meter: MeterId) -> Option<(OfPort, Verdict)> {
    let index = meter.0.checked_sub(FIRST_LOG_METER)?;
    let ofport = u16::try_from(index / 2).ok()?;
    Some((OfPort(ofport.into()), Verdict::ALL[index as usize % 2]))
}

/// `None` unless the packet was copied for the log.
pub fn logged_decision(packet: &PacketIn<'_>) -> Option<(OfPort, Decision)> {
    let verdict = match packet.table {
        table if table == ACCEPTED => Verdict::Accept,
        table if table == DROPPED => Verdict::Drop,
        _ => return None,
    };
    let ofport = OfPort(packet.fields.get_reg(PORT_REGISTER.number)?);
    let register = |field| packet.fields.get(field).map_or(0, |(value, _)| value);
    let decision = Decision {
        verdict,
        direction: match packet.fields.get_in_port() {
            Some(sender) if sender == ofport => Direction::Egress,
            _ => Direction::Ingress,
        },
        reason: drops::labelled(register).map(|(_, reason)| reason),
    };
    Some((ofport, decision))
}
