//! A port's security policy: the one model from which both firewall drivers plan.

use std::sync::Arc;

use neutron::{Allowance, Group, GroupId, Known, Port, PortId, RuleId, Service};
use openflow::ip_proto::{SCTP, TCP, UDP};

use crate::binding::Verdict;
use crate::features::hybrid;
use crate::view::View;
use crate::{Awaited, Closure, FirewallConfig, FirewallDriver};

/// What filters a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enforcer {
    Flows,
    Iptables,
}

impl Enforcer {
    pub(crate) const ALL: [Self; 2] = [Self::Flows, Self::Iptables];

    /// iptables sees only what crosses a Linux bridge, so any other port needs flows.
    pub(crate) fn of(config: &FirewallConfig, switch_port: &str, id: PortId) -> Option<Self> {
        match config.enforcer() {
            FirewallDriver::Noop => None,
            FirewallDriver::Hybrid if hybrid::has_linux_bridge(switch_port, id) => {
                Some(Self::Iptables)
            }
            FirewallDriver::Hybrid | FirewallDriver::Native => Some(Self::Flows),
        }
    }
}

/// A packet passes if any rule of any group allows it. `View::rules` has a group's rules.
pub(crate) struct Policy<'a> {
    pub groups: &'a [GroupId],
    /// Whether the answers to what is allowed are allowed too.
    pub stateful: bool,
    pub enforcer: Enforcer,
}

/// What a port's plan needs of a group, so that a changed rule need not plan its ports again.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Summary {
    stateful: bool,
    /// Why the group itself cannot be read.
    fault: Option<Arc<str>>,
}

impl Summary {
    pub fn of(id: GroupId, group: &Known<Group>, config: &FirewallConfig) -> Option<Self> {
        let (stateful, fault) = match group {
            Known::Unknown => return None,
            // Its deletion can overtake the push that takes it off its last port.
            Known::Absent => (true, None),
            Known::Invalid(reason) => (
                true,
                Some(format!("security group {id} makes no sense: {reason}")),
            ),
            Known::Is(group) => (group.stateful, None),
        };
        let honoured = config.driver != FirewallDriver::Native || config.native_stateless;
        Some(Self {
            stateful: stateful || !honoured,
            fault: fault.map(Into::into),
        })
    }
}

/// Why the enforcer cannot express a rule that makes sense.
pub(crate) fn obstacle(allowance: &Allowance, enforcer: Enforcer) -> Option<String> {
    match (&allowance.service, enforcer) {
        (Service::Ports(protocol, _), Enforcer::Flows) if ![TCP, UDP, SCTP].contains(protocol) => {
            Some(format!(
                "Open vSwitch cannot match the ports of IP protocol {protocol}; allow the whole protocol instead"
            ))
        }
        // Hop-by-hop, routing, fragment, authentication and destination options.
        (Service::Protocol(header @ (0 | 43 | 44 | 51 | 60)), Enforcer::Iptables)
            if allowance.family == neutron::Family::V6 =>
        {
            Some(format!(
                "{header} is an IPv6 extension header, which iptables looks past; allow the protocol behind it instead"
            ))
        }
        _ => None,
    }
}

/// The rules of a group in use that allow nothing here. That grants less, and keeps its ports open.
pub(crate) fn rules_left_out(view: &View<'_>, id: GroupId) -> Vec<String> {
    let mut enforcers = Vec::from(Enforcer::ALL);
    enforcers.retain(|&enforcer| view.enforces(enforcer, id));
    let group = enforcers.first().and_then(|_| view.group(id));
    let rules = group.into_iter().flat_map(|group| &group.rules);
    let warnings = rules.filter_map(|rule| {
        let reason = match &rule.allows {
            Ok(allowance) => enforcers.iter().find_map(|&it| obstacle(allowance, it))?,
            Err(reason) => reason.clone(),
        };
        Some(left_out(rule.id, &reason))
    });
    warnings.collect()
}

pub(crate) fn left_out(rule: RuleId, reason: &str) -> String {
    format!("rule {rule} is left out: {reason}")
}

pub(crate) fn pairs_left_out(view: &View<'_>, id: PortId) -> Vec<String> {
    let port = view.port(id).value();
    let pairs = port.into_iter().flat_map(|port| &port.address_pairs);
    let reasons = pairs.filter_map(|pair| pair.as_ref().err());
    Vec::from_iter(reasons.map(|reason| format!("an address pair is left out: {reason}")))
}

/// `None` for a port that security groups do not apply to.
pub(crate) fn of_port<'a>(
    view: &View<'a>,
    name: &str,
    port: &Port,
) -> Result<Option<Policy<'a>>, Verdict<'a>> {
    let enforcer = Enforcer::of(&view.config().firewall, name, port.id);
    let Some(enforcer) = enforcer.filter(|_| port.is_filtered()) else {
        return Ok(None);
    };
    let unknown = || Verdict::Unknown(Awaited::SecurityGroups);
    let groups = view.port_groups(port.id).ok_or_else(unknown)?;
    // The server does not let a port mix the two kinds of group.
    let mut stateful = groups.is_empty();
    for &group in groups {
        let summary = view.group_summary(group).ok_or_else(unknown)?;
        if let Some(fault) = &summary.fault {
            return Err(Verdict::Refused(Closure::Policy(fault.clone())));
        }
        stateful |= summary.stateful;
    }
    Ok(Some(Policy {
        groups,
        stateful,
        enforcer,
    }))
}
