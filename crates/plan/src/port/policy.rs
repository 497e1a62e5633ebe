//! A port's security policy: the one model from which both firewall drivers plan.

use model::{GroupId, Port, PortId, RuleId, RuleSpec, Service};
use openflow::ip_proto::{SCTP, TCP, UDP};

use super::phase::{Policy, Unbound};
use crate::engine::View;
use crate::{Awaited, DownReason, Enforcer, FirewallConfig, FirewallDriver, names};

impl Enforcer {
    /// iptables sees only what crosses a Linux bridge, so any other port needs flows.
    pub(crate) fn of(config: &FirewallConfig, switch_port: &str, id: PortId) -> Option<Self> {
        match config.enforcer() {
            FirewallDriver::Noop => None,
            FirewallDriver::Hybrid if names::leads_to_linux_bridge(switch_port, id) => {
                Some(Self::Iptables)
            }
            FirewallDriver::Hybrid | FirewallDriver::Native => Some(Self::Flows),
        }
    }
}

/// Why the enforcer cannot express a rule that makes sense.
pub(crate) fn obstacle(spec: &RuleSpec, enforcer: Enforcer) -> Option<String> {
    match (&spec.service, enforcer) {
        (Service::Ports(protocol, _), Enforcer::Flows) if ![TCP, UDP, SCTP].contains(protocol) => {
            Some(format!(
                "Open vSwitch cannot match the ports of IP protocol {protocol}; allow the whole protocol instead"
            ))
        }
        // Hop-by-hop, routing, fragment, authentication and destination options.
        (Service::Protocol(header @ (0 | 43 | 44 | 51 | 60)), Enforcer::Iptables)
            if spec.family == model::Family::V6 =>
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
    let enforcers = view.own_enforcers();
    if enforcers.is_empty() {
        return Vec::new();
    }
    let rules = view.group(id).into_iter().flat_map(|group| &group.rules);
    let warnings = rules.filter_map(|rule| {
        let reason = match &rule.allows {
            Ok(spec) => enforcers.iter().find_map(|&it| obstacle(spec, it))?,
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
    let port = view.get::<Port>(id).value();
    let pairs = port.into_iter().flat_map(|port| &port.address_pairs);
    let reasons = pairs.filter_map(|pair| pair.as_ref().err());
    Vec::from_iter(reasons.map(|reason| format!("an address pair is left out: {reason}")))
}

/// `None` for a port that security groups do not apply to.
pub(crate) fn of_port<'a>(
    view: &View<'a>,
    name: &str,
    port: &Port,
) -> Result<Option<Policy<'a>>, Unbound> {
    let enforcer = Enforcer::of(&view.config().firewall, name, port.id);
    let (Some(enforcer), true) = (enforcer, port.is_filtered()) else {
        return Ok(None);
    };
    let unknown = || Unbound::Unknown(Awaited::SecurityGroups);
    let groups = view.port_groups(port.id).ok_or_else(unknown)?;
    // The server does not let a port mix the two kinds of group.
    let mut stateful = groups.is_empty();
    for &group in groups {
        let summary = view.group_summary(group).ok_or_else(unknown)?;
        if let Some(fault) = &summary.fault {
            return Err(Unbound::Refused(DownReason::Policy(fault.clone())));
        }
        stateful |= summary.stateful;
    }
    Ok(Some(Policy {
        groups,
        stateful,
        enforcer,
    }))
}
