//! Which ports the rehearsal would close, move or leave without filters.

use std::collections::BTreeSet;

use plan::DownReason::{
    AdminDown, BoundElsewhere, LeftSmartNic, LeftTrunk, NetworkGone, Unbound, UnknownToServer,
};
use plan::PortState::Closed;
use plan::{Enforcer, FirewallDriver};

use super::findings::Findings;
use super::findings::Outcome::{self, Change, NotChecked, Notice, Problem};
use super::predecessor::Predecessor;
use crate::settings::Harm;
use agent::Agent;
use agent::report::{Port, State};

const SUBJECT: &str = "ports";

pub(super) fn judge(agent: &Agent, predecessor: Option<&Predecessor<'_>>, findings: &mut Findings) {
    let (firewall, mut unchanged) = (&agent.planner().config().firewall, 0);
    let due = due_to_close(agent);
    for it in agent.ports() {
        let (port, reason) = (it.label(), &it.reason);
        let (now, planned) = (agent.vlan_of(&it.name), agent.intended_vlan_of(&it.name));
        let is_open = now.is_some() && it.ofport.is_some();
        let known = it.id.and_then(|id| agent.planner().port(id));
        let (outcome, detail) = match it.state {
            State::Down if is_open => {
                let detail = format!("{port} is open and would be closed: {reason}");
                if !due.contains(&*it.name) {
                    findings.add_harm(Harm::ClosedPorts, it.id, detail);
                    continue;
                }
                (Change, detail)
            }
            State::Down => (
                Notice,
                format!("{port} would be closed, and is not open now: {reason}"),
            ),
            _ if is_open
                && firewall.enforcer() == FirewallDriver::Noop
                && known.is_some_and(model::Port::is_filtered)
                && predecessor.is_some_and(|now| now.is_stock() && now.filters(enforcer(&it))) =>
            {
                let detail = format!(
                    "{port} is filtered now, and would not be: see [securitygroup] firewall_driver \
                     and enable_security_group"
                );
                findings.add_harm(Harm::UnfilteredPorts, it.id, detail);
                continue;
            }
            _ => match planned {
                Some(vlan) if now != planned => (Change, format!("{port} would be put on {vlan}")),
                None if it.state == State::Waiting => (NotChecked, format!("{port}: {reason}")),
                _ => {
                    unchanged += 1;
                    continue;
                }
            },
        };
        findings.add(SUBJECT, outcome, detail);
    }
    let detail = format!("{unchanged} port(s) would stay open, with the same tags");
    findings.add(SUBJECT, Outcome::Ok, detail);
    let unfiltered = agent.ports_with_security_groups();
    if firewall.noop_by_default && unfiltered > 0 {
        let detail = format!(
            "the security groups of {unfiltered} port(s) would not be enforced, since \
             [securitygroup] firewall_driver is not set: check its spelling and its section, or \
             set it to noop if that is meant"
        );
        findings.add(SUBJECT, Problem, detail);
    }
}

/// The ports that any agent would close, for what has become of them since the last one ran.
fn due_to_close(agent: &Agent) -> BTreeSet<&str> {
    // If no port is left, the fault is more likely in `host` or `transport_url`.
    let is_own_host =
        (agent.port_statuses()).any(|(name, _)| agent.intended_vlan_of(name).is_some());
    let due = agent
        .port_statuses()
        .filter(|(_, status)| match status.state {
            Closed(AdminDown | LeftTrunk | LeftSmartNic) => true,
            Closed(UnknownToServer | NetworkGone(_) | Unbound | BoundElsewhere(_)) => is_own_host,
            _ => false,
        });
    due.map(|(name, _)| &**name).collect()
}

/// What a hybrid driver would filter the port with.
fn enforcer(port: &Port) -> Enforcer {
    match plan::is_hybrid_plug(&port.name) {
        true => Enforcer::Iptables,
        false => Enforcer::Flows,
    }
}
