//! What the server asks for a port, and the port runs without.

use plan::{Owner, Shaping};

use crate::agent::Agent;
use crate::report::{Port, State};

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
        let dead = (self.dead_device(&port.name)).filter(|_| port.state == State::Up);
        let dead = dead.map(|device| format!("its device {device} has no link, so nothing passes"));
        planned.chain(no_uplink).cloned().chain(dead).collect()
    }
}
