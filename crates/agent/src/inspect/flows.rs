//! Flows with their tables' names and their owners.

use std::collections::BTreeSet;

use plan::Owner;
use plan::pipeline::table_name;

use super::matching::{is_prefix, only};
use crate::agent::Agent;
use crate::report::{Flow, FlowFilter};

impl Agent {
    pub fn flows(&self, filter: &FlowFilter) -> Result<Vec<Flow>, String> {
        Ok(match filter {
            FlowFilter::All => self.list_flows(|_| true),
            FlowFilter::Port(text) => {
                let port = Owner::Port(self.find_port(text)?.name.into());
                self.flows_of(|owner| *owner == port)
            }
            FlowFilter::Network(text) => {
                let ids = BTreeSet::from_iter(self.planner.segments().map(|it| it.network));
                let ids = ids.into_iter().filter(|id| is_prefix(text, id));
                let network = only("network", text, ids.collect(), ToString::to_string)?;
                let is_its =
                    |vlan| (self.planner.segment_on(vlan)).is_some_and(|it| it.network == network);
                self.flows_of(|owner| match owner {
                    Owner::Network(vlan)
                    | Owner::RemoteMac(vlan, _)
                    | Owner::ArpEntry(vlan, _)
                    | Owner::Multicast(vlan, _) => is_its(*vlan),
                    Owner::Port(name) => self.intended_vlan_of(name).is_some_and(is_its),
                    _ => false,
                })
            }
            FlowFilter::Group(text) => {
                let ids = self
                    .ports()
                    .into_iter()
                    .flat_map(|port| port.security_groups)
                    .flatten();
                let ids = BTreeSet::from_iter(ids.filter(|id| is_prefix(text, id)));
                let id = only(
                    "security group",
                    text,
                    Vec::from_iter(ids),
                    ToString::to_string,
                )?;
                let sets = BTreeSet::from_iter(
                    self.planner.group(id).into_iter().flat_map(|it| it.sets()),
                );
                self.flows_of(|owner| match owner {
                    Owner::Rule(group, _) => *group == id,
                    Owner::Set(set) | Owner::Member(set, _) => sets.contains(set),
                    _ => false,
                })
            }
        })
    }

    pub(super) fn flows_of(&self, is_wanted: impl Fn(&Owner) -> bool) -> Vec<Flow> {
        self.list_flows(|owners| owners.iter().any(|owner| is_wanted(owner)))
    }

    fn list_flows(&self, is_wanted: impl Fn(&[&Owner]) -> bool) -> Vec<Flow> {
        let mut flows = Vec::new();
        for (id, bridge) in self.planner.config().bridges() {
            flows.extend(
                self.targets
                    .flows
                    .table(id)
                    .into_iter()
                    .flat_map(|table| table.list(&is_wanted))
                    .map(|listed| Flow {
                        bridge: bridge.to_owned(),
                        table: listed.flow.key.table,
                        table_name: table_name(id, listed.flow.key.table).map(str::to_owned),
                        flow: listed.flow.to_string(),
                        owners: listed.owners.iter().map(ToString::to_string).collect(),
                        installed: listed.is_installed,
                    }),
            );
        }
        flows
    }
}
