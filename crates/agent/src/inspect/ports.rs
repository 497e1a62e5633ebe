//! Finding a port, and saying how it stands.

use std::net::IpAddr;
use std::time::Instant;

use model::{MacAddr, PortId};
use plan::{LocalVlan, Owner, PortName, PortState, PortStatus, Tagging};

use super::matching::{is_prefix, only};
use crate::agent::Agent;
use crate::report::{Explanation, Group, Port, Rule, State};

impl Agent {
    pub(super) fn port_statuses(&self) -> impl Iterator<Item = (&PortName, &PortStatus)> {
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

    fn describe(&self, name: &str, status: &PortStatus) -> Port {
        let state = self.state_of(name, status);
        let port = status.id.and_then(|id| self.planner.port(id));
        let vif = self.planner.switch_port(name).and_then(|port| port.vif());
        let vlan = self.vlan_of(name);
        let segment = vlan.and_then(|vlan| self.planner.segment_on(vlan));
        let mac = port.map(|port| port.mac).or_else(|| vif?.attached_mac);
        Port {
            id: status.id,
            name: name.to_owned(),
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
            network: port
                .map(|port| port.network)
                .or(segment.map(|it| it.network)),
            segment: segment.map(|segment| segment.segment_type.to_string()),
            mac: mac.map(mac_text),
            addresses: port.map(|port| port.fixed_ips.to_vec()).unwrap_or_default(),
            device_owner: port.map(|port| port.device_owner.to_string()),
            active_on_server: port.map(|port| port.active),
            security_groups: port.and_then(|port| self.planner.groups_of(name, port)),
        }
    }

    /// The ports that have this name, MAC or address, or else an id that starts so.
    pub(super) fn ports_fitting(&self, text: &str, ports: Vec<Port>) -> Vec<Port> {
        let address = text.parse::<IpAddr>().ok();
        let mac = text.parse().ok().map(mac_text);
        // Nova names every device of a port with three letters and the start of its id.
        let stem = ["tap", "qvo", "qvb", "qbr", "vhu"]
            .iter()
            .find_map(|lead| text.strip_prefix(lead));
        let (exact, others): (Vec<_>, Vec<_>) = ports.into_iter().partition(|port| {
            port.name == text
                || (mac.is_some() && port.mac == mac)
                || address.is_some_and(|address| port.addresses.contains(&address))
        });
        let by_id = |port: &Port| {
            port.id
                .is_some_and(|id| is_prefix(stem.unwrap_or(text), id))
        };
        if exact.is_empty() {
            others.into_iter().filter(by_id).collect()
        } else {
            exact
        }
    }

    pub(super) fn find_port(&self, text: &str) -> Result<Port, String> {
        only(
            "port",
            text,
            self.ports_fitting(text, self.ports()),
            Port::label,
        )
    }

    pub fn explain(&self, text: &str, now: Instant) -> Result<Explanation, String> {
        let history = &self.server.statuses.history;
        let mut found = self.ports_fitting(text, self.ports());
        let is_plugged = !found.is_empty();
        if !is_plugged {
            let removed = history.removed_ports().map(|(id, name)| removed(id, name));
            found = self.ports_fitting(text, removed.collect());
        }
        let port = only("port", text, found, Port::label).map_err(|error| {
            match text.parse().ok().and_then(|id| self.planner.port(id)) {
                Some(_) if !is_plugged => format!(
                    "port {text} is bound to this host, but no interface on the switch has it as its \
                     iface-id, with an attached-mac: it has not been plugged"
                ),
                _ => error,
            }
        })?;
        let groups = port.security_groups.iter().flatten().filter_map(|&id| {
            let group = self.planner.group(id)?;
            Some(Group {
                id,
                stateful: group.stateful,
                rules: group.rules.iter().map(|it| rule(it)).collect(),
            })
        });
        let owner = Owner::Port(port.name.as_str().into());
        Ok(Explanation {
            warnings: self.warnings_for(&port),
            groups: groups.collect(),
            history: port.id.map(|id| history.of(id, now)).unwrap_or_default(),
            flows: self.flows_of(|other| *other == owner && port.state != State::Removed),
            port,
        })
    }
}

pub(super) fn mac_text(mac: MacAddr) -> String {
    mac.to_string().to_lowercase()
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

fn removed(id: PortId, name: &str) -> Port {
    Port {
        id: Some(id),
        name: name.to_owned(),
        state: State::Removed,
        reason: "it is no longer on the switch".into(),
        ofport: None,
        local_vlan: None,
        network: None,
        segment: None,
        mac: None,
        addresses: Vec::new(),
        device_owner: None,
        active_on_server: None,
        security_groups: None,
    }
}
