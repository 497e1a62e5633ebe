//! What a start of this agent would change on the switch, in plain words.

use agent::Mark;
use ovsdb::{Bridge, Replica};
use serde_json::Value;

use super::findings::Findings;
use super::findings::Outcome::{self, Change, NotChecked, Notice};
use crate::admin::client;
use crate::admin::protocol::Request;
use crate::settings::{Harm, Resolved, Settings, differences};

const SUBJECT: &str = "takeover";

/// One of the rehearsal's edits of OVSDB. What becomes of each Neutron port is told apart.
pub(super) fn describe(
    operation: &Value,
    replica: &Replica,
    settings: &Settings,
) -> Option<String> {
    let (table, row) = (operation["table"].as_str()?, &operation["row"]);
    let uuid = operation["where"][0][2][1]
        .as_str()
        .and_then(|it| it.parse().ok());
    let target = &settings.agent.plan.controller_target;
    match (operation["op"].as_str()?, table) {
        ("insert", "Bridge") => Some(format!("bridge {} is created", row["name"].as_str()?)),
        // A new bridge's own port goes without saying.
        ("insert", "Port") => {
            let name = row["name"].as_str()?;
            let mut bridges = settings.agent.plan.bridges();
            (!bridges.any(|(_, bridge)| bridge == name)).then(|| format!("port {name} is created"))
        }
        ("update", "Bridge") => {
            let (column, value) = row.as_object()?.iter().next()?;
            let words = match (column.as_str(), value.as_str()) {
                ("controller", _) => format!("gets the agent as its only controller, at {target}"),
                ("datapath_type", _) => return None,
                (_, Some(text)) => format!("gets {column}={text}"),
                (_, None) => format!("gets {column}={value}"),
            };
            Some(format!("bridge {} {words}", replica.bridge(uuid?)?.name))
        }
        ("update", "Controller") => {
            let (uuid, wanted) = (uuid?, settings.agent.plan.inactivity_probe);
            let (_, bridge) = replica
                .bridges()
                .find(|(_, it)| it.controller.contains(&uuid))?;
            // The rehearsal saves no facts, so it lacks the mark that a Ferrule leaves here.
            let probe = replica.controller(uuid)?.inactivity_probe;
            let is_as_wanted = probe.is_some_and(|probe| Mark::is_added_to(probe, wanted));
            (!is_as_wanted).then(|| {
                format!(
                    "bridge {}'s controller gets the agent's timeouts",
                    bridge.name
                )
            })
        }
        _ => None,
    }
}

/// Open vSwitch makes such a bridge anew, and a vhost-user port cannot follow it to the kernel.
pub(super) fn judge_datapath(
    settings: &Settings,
    replica: &Replica,
    is_takeover: bool,
    findings: &mut Findings,
) {
    let config = &settings.agent.plan;
    let wanted = config.datapath_type.as_str();
    for (_, bridge) in config
        .bridges()
        .filter_map(|(_, name)| replica.bridge_named(name))
    {
        let (name, kind) = (&bridge.name, &bridge.datapath_type);
        if kind != wanted && !(kind.is_empty() && wanted == "system") {
            let detail = format!(
                "bridge {name} moves to the {wanted} datapath, which interrupts its traffic: see \
                 [ovs] datapath_type"
            );
            match is_takeover && !bridge.controller.is_empty() {
                true => _ = findings.add_harm(Harm::StoppedTraffic, None, detail),
                false => findings.add(SUBJECT, Change, detail),
            }
        }
    }
}

pub(crate) fn judge_flows_and_options(
    settings: &Settings,
    is_takeover: bool,
    findings: &mut Findings,
) {
    let running = client::exchange::<Vec<Resolved>>(&settings.state_path, &Request::Config);
    let running = running.ok().and_then(Result::ok);
    for (written, running) in
        differences(&settings.resolved, running.as_deref().unwrap_or_default())
    {
        findings.add(SUBJECT, Change, option_change(written, running));
    }
    let (outcome, flows) = if settings.agent.drop_flows_on_start {
        (
            Change,
            "drop_flows_on_start is set, so all flows go at start and traffic stops until the server has answered",
        )
    } else if !is_takeover {
        (
            Outcome::Ok,
            "the flows are Ferrule's already, and only those that differ would be written",
        )
    } else {
        (
            Change,
            "another agent's flows are replaced, as each port's facts come",
        )
    };
    findings.add(SUBJECT, outcome, flows);
    findings.add(SUBJECT, NotChecked, "the flows on the bridges; any that other programs put in the agent's tables would be deleted");
}

fn option_change(written: &Resolved, running: &Resolved) -> String {
    let (key, new, old) = (&written.key, &written.value, &running.value);
    let consequence = match key.as_str() {
        _ if new == old => return format!("{key} gets another secret than the running agent has"),
        "agent.vxlan_udp_port" => {
            ": VXLAN then passes only to and from hosts that use the same port"
        }
        "agent.l2_population" if *new == true => {
            ": tunnels are then built only as the server announces them, which takes its l2population driver"
        }
        "agent.l2_population" => {
            ": this host then floods to every other, whether or not it has the network"
        }
        _ => "",
    };
    format!("{key} becomes {new}, and the running agent has {old}{consequence}")
}

/// Some sites add the uplink later, so its lack is no problem.
pub(crate) fn judge_uplinks(settings: &Settings, replica: &Replica, findings: &mut Findings) {
    for (physnet, name) in &settings.agent.plan.bridge_mappings {
        if replica
            .bridge_named(name)
            .is_some_and(|(_, bridge)| !has_uplink(bridge, replica))
        {
            let detail = format!(
                "bridge {name} has no uplink port with a link, so {physnet} reaches no other host"
            );
            findings.add("switch", Notice, detail);
        }
    }
}

/// A device, a bond or a patch to a further bridge will do.
fn has_uplink(bridge: &Bridge, replica: &Replica) -> bool {
    let ports = bridge.ports.iter().filter_map(|&uuid| replica.port(uuid));
    let ports = ports.filter(|port| !port.name.starts_with(plan::PHYSICAL_PREFIX));
    let mut interfaces = ports.flat_map(|port| &port.interfaces);
    interfaces.any(|&uuid| {
        replica
            .interface(uuid)
            .is_some_and(|it| it.kind != "internal" && it.link_state.as_deref() != Some("down"))
    })
}
