//! Finding a port, and saying how it stands.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use model::PortId;
use plan::{LocalVlan, Owner, PortName, PortState, PortStatus, Row, Tagging};

use super::matching::{is_prefix, only};
use crate::agent::Agent;
use crate::changes::Subject;
pub(super) use crate::naming::mac_text;
use crate::naming::{self, PortNames, label};
use crate::report::{Explanation, Group, Port, Rule, State};

const UNPLUGGED: &str = "it is bound here, awaiting the plug: no interface on the switch has it as its \
    iface-id, with an attached-mac";

impl Agent {
    pub fn port_statuses(&self) -> impl Iterator<Item = (&PortName, &PortStatus)> {
        let plans = self.plans.range(Owner::Port("".into())..);
        let ports = plans.map_while(|(owner, plan)| match owner {
            Owner::Port(name) => Some((name, plan)),
            _ => None,
        });
        ports.filter_map(|(name, plan)| Some((name, plan.status.as_ref()?)))
    }

    pub(super) fn state_of(&self, name: &str, status: &PortStatus) -> State {
        let awaits_flows = |id| self.server.statuses.awaits_flows(id, name);
        match status.state {
            PortState::Closed(_) => State::Down,
            PortState::Awaiting(_) => State::Waiting,
            _ if status.id.is_some_and(awaits_flows) => State::Waiting,
            _ => State::Up,
        }
    }

    /// The VLAN that the port is on now.
    pub fn vlan_of(&self, name: &str) -> Option<LocalVlan> {
        match self.planner.switch_port(name)?.tagging {
            Tagging::Access(vlan) => Some(vlan),
            _ => None,
        }
    }

    /// The VLAN that the port is on, or will be once its flows and filters are in.
    pub fn intended_vlan_of(&self, name: &str) -> Option<LocalVlan> {
        self.planner.vlan_for(&name.into())
    }

    pub fn ports(&self) -> Vec<Port> {
        let ports = self.port_statuses();
        ports
            .map(|(name, status)| self.describe(name, status))
            .collect()
    }

    pub(super) fn describe(&self, name: &str, status: &PortStatus) -> Port {
        let state = self.state_of(name, status);
        let port = status.id.and_then(|id| self.planner.port(id));
        let vif = self.planner.switch_port(name).and_then(|port| port.vif());
        let vlan = self.vlan_of(name);
        let segment = vlan.and_then(|vlan| self.planner.segment_on(vlan));
        let mac = port.map(|port| port.mac).or_else(|| vif?.attached_mac);
        let known = off_the_switch(status.id, name, port);
        Port {
            state,
            reason: match &status.state {
                PortState::Closed(down_reason) => down_reason.to_string(),
                PortState::Awaiting(awaited) => format!("it awaits {awaited}"),
                _ if state == State::Waiting => "it awaits the switch to take its flows".into(),
                PortState::Forwarding(vlan) => format!("it forwards on {vlan}"),
                PortState::Ancillary => "it is on an ancillary bridge".into(),
            },
            ofport: status.ofport.map(|ofport| ofport.0),
            local_vlan: vlan.map(LocalVlan::tag),
            network: known.network.or(segment.map(|it| it.network)),
            segment: segment.map(|segment| segment.segment_type.to_string()),
            mac: mac.map(mac_text),
            security_groups: port.and_then(|port| self.planner.groups_of(name, port)),
            ..known
        }
    }

    /// The ports that `text` names best.
    pub(super) fn ports_fitting(&self, text: &str, ports: Vec<Port>) -> Vec<Port> {
        naming::fitting(text, ports, |port| port.into())
    }

    /// The ports that are plugged or bound here, and that `text` may mean.
    pub fn port_ids_fitting(&self, text: &str) -> Vec<PortId> {
        let ports = self.ports_fitting(text, [self.ports(), self.absent_ports()].concat());
        let ids = ports.into_iter().filter_map(|port| port.id);
        Vec::from_iter(BTreeSet::from_iter(
            ids.filter(|&id| self.planner.port(id).is_some()),
        ))
    }

    pub fn find_port(&self, text: &str) -> Result<Port, String> {
        only(
            "port",
            text,
            self.ports_fitting(text, self.ports()),
            Port::label,
        )
    }

    /// The ports that are bound here and not plugged, and then those that are only remembered.
    fn absent_ports(&self) -> Vec<Port> {
        let mut gone = BTreeMap::from_iter(self.server.statuses.history.removed_ports());
        let bound = self.server.unplugged_ports().map(|port| {
            let name = gone.remove(&port.id);
            let known = off_the_switch(Some(port.id), name.map_or("", |it| it), Some(port));
            let (state, reason) = match name {
                Some(_) => (
                    State::Removed,
                    format!("{}, and is bound here, awaiting the plug", known.reason),
                ),
                None => (State::Waiting, UNPLUGGED.into()),
            };
            Port {
                state,
                reason,
                security_groups: self.planner.groups_of(&known.name, port),
                ..known
            }
        });
        let mut ports = Vec::from_iter(bound);
        ports.extend(
            gone.into_iter()
                .map(|(id, name)| off_the_switch(Some(id), name, None)),
        );
        ports
    }

    /// As [`Self::find_port`], but it may be one that is not on the switch.
    pub(super) fn find_any_port(&self, text: &str) -> Result<Port, String> {
        let mut found = self.ports_fitting(text, [self.ports(), self.absent_ports()].concat());
        let is_plugged = |port: &Port| port.state != State::Removed && !port.name.is_empty();
        // Of an instance's ports, the one that is not plugged may be the one that is looked for.
        let is_instances = |port: &Port| {
            port.device_id
                .as_ref()
                .is_some_and(|id| is_prefix(text, id))
        };
        if found.iter().any(is_plugged) {
            found.retain(|port| is_plugged(port) || is_instances(port));
        }
        let is_missing = found.is_empty();
        only("port", text, found, Port::label).map_err(|error| {
            match is_missing.then(|| self.whereabouts(text)).flatten() {
                Some(whereabouts) => format!("{error}; {whereabouts}"),
                None => error,
            }
        })
    }

    /// A port with its groups and their sets, whose changes concern it.
    pub fn subject(&self, text: &str) -> Result<Subject, String> {
        let port = self.find_any_port(text)?;
        let groups = port.security_groups.iter().flatten().copied();
        Ok(Subject::new(PortNames::from(&port), groups, &self.planner))
    }

    pub fn explain(&self, text: &str, now: Instant) -> Result<Explanation, String> {
        let history = &self.server.statuses.history;
        let port = self.find_any_port(text)?;
        let groups = port.security_groups.iter().flatten().filter_map(|&id| {
            let group = self.planner.group(id)?;
            Some(Group {
                id,
                stateful: group.stateful,
                rules: group.rules.iter().map(|it| rule(it)).collect(),
            })
        });
        let owner = Owner::Port(port.name.as_str().into());
        let services = self
            .plans
            .get(&owner)
            .into_iter()
            .flat_map(|it| &it.services);
        let mut services = Vec::from_iter(services.map(|(_, it)| it.to_string()));
        for (_, row) in self
            .plans
            .get(&Owner::Taps)
            .into_iter()
            .flat_map(|it| &it.rows)
        {
            if let (Row::TapRecord(taps), Some(id)) = (row, port.id) {
                services.extend(taps.describe(id));
            }
        }
        Ok(Explanation {
            services,
            iptables: None,
            warnings: self.warnings_for(&port),
            groups: groups.collect(),
            history: port.id.map(|id| history.of(id, now)).unwrap_or_default(),
            flows: self.flows_of(|other| *other == owner && port.state != State::Removed),
            port,
        })
    }
}

pub(super) fn rule(rule: &model::Rule) -> Rule {
    Rule {
        id: rule.id,
        group: rule.group,
        text: match &rule.allows {
            Ok(spec) => spec.to_string(),
            Err(reason) => format!("makes no sense: {reason}"),
        },
    }
}

/// A port with no more than the server says of it.
fn off_the_switch(id: Option<PortId>, name: &str, port: Option<&model::Port>) -> Port {
    Port {
        id,
        name: name.to_owned(),
        port_name: port.and_then(|port| label(&port.labels.name)),
        device_id: port.and_then(|port| label(&port.labels.device_id)),
        project_id: port.and_then(|port| label(&port.labels.project)),
        state: State::Removed,
        reason: "it is no longer on the switch".into(),
        ofport: None,
        local_vlan: None,
        network: port.map(|port| port.network),
        segment: None,
        mac: port.map(|port| mac_text(port.mac)),
        addresses: port.map(|port| port.fixed_ips.to_vec()).unwrap_or_default(),
        device_owner: port.map(|port| port.device_owner.to_string()),
        active_on_server: port.map(|port| port.active),
        security_groups: None,
    }
}
