//! Flows with their tables' names and their owners.

use std::collections::{BTreeMap, BTreeSet};

use plan::Owner;
use plan::pipeline::table_name;

use super::matching::only_id;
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
                let ids = self.planner.segments().map(|it| it.network);
                let network = only_id("network", text, ids)?;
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
                let groups = self.ports().into_iter().flat_map(|it| it.security_groups);
                let id = only_id("security group", text, groups.flatten())?;
                let group = self.planner.group(id);
                let sets = BTreeSet::from_iter(group.into_iter().flat_map(|it| it.sets()));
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
        let (mut flows, mut remote) = (Vec::new(), BTreeMap::new());
        let mut describe = |owner: &&Owner| {
            let mut text = owner.to_string();
            if let Owner::RemoteMac(vlan, mac) = owner
                && let ports = remote
                    .entry(*vlan)
                    .or_insert_with(|| self.remote_ports(*vlan))
                && let Some(port) = ports.get(mac)
            {
                let addresses = String::from_iter(port.addresses.iter().map(|it| format!("{it} ")));
                text += &format!(" ({addresses}at host {})", port.host);
            }
            text
        };
        for (id, bridge) in self.planner.config().bridges() {
            let Some(table) = self.targets.flows.table(id) else {
                continue;
            };
            for listed in table.list(&is_wanted) {
                flows.push(Flow {
                    bridge: bridge.to_owned(),
                    table: listed.flow.key.table,
                    table_name: table_name(id, listed.flow.key.table).map(str::to_owned),
                    flow: listed.flow.to_string(),
                    owners: listed.owners.iter().map(&mut describe).collect(),
                    installed: listed.is_installed,
                });
            }
        }
        flows
    }
}
