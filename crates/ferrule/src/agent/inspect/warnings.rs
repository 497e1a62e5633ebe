//! What the server asks for a port, and the port runs without.

use std::collections::BTreeSet;

use plan::{Owner, OwnerPlan, Shaping};

use crate::agent::Agent;
use crate::report::Port;

/// Each is logged once, when it appears.
pub fn log_warnings(owner: &Owner, old: &OwnerPlan, new: &OwnerPlan) {
    let told = BTreeSet::from_iter(&old.warnings);
    for warning in new.warnings.iter().filter(|it| !told.contains(it)) {
        match new.status.as_ref().and_then(|status| status.id) {
            Some(id) => tracing::warn!("On port {id}, {warning}"),
            None => tracing::warn!("In {owner}, {warning}"),
        }
    }
}

impl Agent {
    pub(super) fn warnings_for(&self, port: &Port) -> Vec<String> {
        let own = self.plans.get(&Owner::Port(port.name.as_str().into()));
        let own = own.filter(|plan| plan.status.as_ref().is_some_and(|it| it.id == port.id));
        let groups = port.security_groups.iter().flatten();
        let groups = groups.flat_map(|&id| {
            let rules = self.planner.group(id).into_iter().flat_map(|it| &it.rules);
            let rules = rules.map(move |rule| Owner::Rule(id, rule.id));
            rules.chain([Owner::Rules(id)])
        });
        let groups = groups.filter_map(|owner| self.plans.get(&owner));
        let no_uplink = own.and_then(|plan| match &plan.shaping {
            Some(Shaping::Limits(limits)) => self.switch.uplink_warning(limits.guarantee?.bridge),
            _ => None,
        });
        let planned = own.into_iter().chain(groups).flat_map(|it| &it.warnings);
        planned.chain(no_uplink).cloned().collect()
    }
}
