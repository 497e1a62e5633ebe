//! What the server asks for a port, and the port runs without.

use plan::{Owner, Shaping};

use crate::agent::Agent;
use crate::report::Port;

impl Agent {
    pub(super) fn warnings_for(&self, port: &Port) -> Vec<String> {
        let own = self.plans.get(&Owner::Port(port.name.as_str().into()));
        let own = own.filter(|plan| plan.status.as_ref().is_some_and(|it| it.id == port.id));
        let groups = port.security_groups.iter().flatten();
        let groups = groups.flat_map(|&id| {
            let rules = self.planner.group(id).into_iter().flat_map(|it| &it.rules);
            let rules = rules.map(move |rule| Owner::Rule(id, rule.id));
            rules.chain([Owner::SecurityGroup(id)])
        });
        let groups = groups.filter_map(|owner| self.plans.get(&owner));
        let no_uplink = own.and_then(|plan| match &plan.shaping {
            Some(Shaping::Limits(limits)) => {
                self.targets.ovsdb.uplink_warning(limits.guarantee?.bridge)
            }
            _ => None,
        });
        let planned = own.into_iter().chain(groups).flat_map(|it| &it.warnings);
        planned.chain(no_uplink).cloned().collect()
    }
}
