//! `ferrule trace`: the switch's verdict on a packet, in Neutron's terms.

mod vswitchd;

use std::path::Path;

use model::{Direction, Family, Packet, Probe};
use plan::pipeline::integration::{EGRESS_RULES, INGRESS_RULES};
use plan::pipeline::{drop_reason, is_rule, skips_group, table_name};
use serde::Serialize;
use vswitchd::Trace;

use super::output::{Page, or_dash, show};
use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::error::Error;
use agent::report::{End, Leg, Rule, State, TracePlan};

/// An ephemeral port, as a client would pick.
const SOURCE_PORT: u16 = 49152;

#[derive(Default, Serialize)]
struct Verdict {
    packet: String,
    allowed: bool,
    /// Where it arrives, or what drops it.
    outcome: String,
    /// The rules that let it out of the sender and into the receiver.
    rules: Vec<Rule>,
    notes: Vec<String>,
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    bridge: String,
    table: u8,
    table_name: Option<&'static str>,
    flow: String,
}

pub fn trace(
    query: &QueryArgs,
    from: String,
    to: String,
    probe: Probe,
    run_dir: &Path,
) -> Result<bool, Error> {
    let plan: TracePlan = ask(&query.config, &Request::Trace { from, to, probe })?;
    let ask_switch = |command, arguments: &[&str]| {
        vswitchd::ask(run_dir, command, arguments).map_err(|cause| Error::Switch {
            dir: run_dir.to_owned(),
            cause,
        })
    };
    let datapath = ask_switch("dpif/show", &[])?;
    let mut verdict = Verdict {
        packet: plan.packet.to_string(),
        notes: caveats(&plan),
        ..Verdict::default()
    };
    for leg in &plan.legs {
        let bridge = plan.bridges.first().map_or("", |(_, name)| name);
        let trace_to = |mac| {
            let frame = frame(leg, mac, &plan.packet);
            ask_switch("ofproto/trace", &[bridge, &frame]).map(|text| Trace::read(&text))
        };
        let mut trace = trace_to(&leg.destination_mac)?;
        // Subnets are not known here, so the router is tried only if nothing else takes the frame.
        if let (None, Some((_, mac))) = (&leg.receiver, &leg.router)
            && arrival(leg, &trace, &datapath).is_none()
        {
            trace = trace_to(mac)?;
        }
        let outcome = verdict.follow(&plan, leg, &trace, &datapath);
        verdict.allowed = outcome.is_ok();
        verdict.outcome = outcome.unwrap_or_else(|reason| reason);
        if !verdict.allowed {
            break;
        }
    }
    show(query, &verdict, draw)?;
    Ok(verdict.allowed)
}

/// The frame in the switch's syntax.
fn frame(leg: &Leg, destination_mac: &str, packet: &Packet) -> String {
    let (ethertype, ip, icmp) = match packet.family() {
        Family::V4 => ("ip", "nw", "icmp"),
        Family::V6 => ("ipv6", "ipv6", "icmpv6"),
    };
    let vlan = leg
        .vlan
        .map(|tag| format!("dl_vlan={tag},"))
        .unwrap_or_default();
    let service = match (packet.probe, packet.message()) {
        (Probe::Port { protocol, port }, _) => {
            let name = model::protocol_name(protocol);
            format!("{name}_src={SOURCE_PORT},{name}_dst={port}")
        }
        (_, message) => {
            let (kind, code) = message.unwrap_or_default();
            format!("{icmp}_type={kind},{icmp}_code={code}")
        }
    };
    format!(
        "in_port={},{vlan}dl_src={},dl_dst={destination_mac},{ethertype},nw_proto={},nw_ttl=64,{ip}_src={},{ip}_dst={},{service}",
        leg.in_port,
        leg.source_mac,
        packet.protocol(),
        packet.source,
        packet.destination,
    )
}

/// What the trace cannot show.
fn caveats(plan: &TracePlan) -> Vec<String> {
    let mut ends = (plan.legs.iter()).flat_map(|leg| leg.sender.iter().chain(&leg.receiver));
    let mut notes = Vec::new();
    let mut note = |text: &str| notes.push(text.to_owned());
    if plan.legs.len() > 1 {
        note("The ports are on different networks, and the router between them is not traced.");
    }
    if ends.any(|end| end.is_filtered_by_iptables) {
        note("iptables is not traced: its verdict is worked out from the security groups.");
    }
    if plan.legs.last().is_some_and(|leg| leg.receiver.is_none()) {
        note("The receiver is not on this host, so its filters are not traced.");
    }
    if plan.legs.first().is_some_and(|leg| leg.sender.is_none()) {
        note("The sender is not on this host, so its filters are not traced.");
    }
    notes.extend_from_slice(&plan.notes);
    notes
}

impl Verdict {
    /// Where the packet arrives, or what drops it.
    fn follow(
        &mut self,
        plan: &TracePlan,
        leg: &Leg,
        trace: &Trace,
        datapath: &str,
    ) -> Result<String, String> {
        let bridge_id = |name: &str| Some(plan.bridges.iter().find(|known| known.1 == name)?.0);
        let telling = (trace.steps.iter()).filter(|step| !skips_group(step.table, step.priority));
        self.steps.extend(telling.map(|step| Step {
            bridge: step.bridge.clone(),
            table: step.table,
            table_name: bridge_id(&step.bridge).and_then(|id| table_name(id, step.table)),
            flow: step.text.clone(),
        }));
        let mut pass = |end: &Option<End>, direction| match end {
            Some(end) => self.pass_filter(end, direction, trace),
            None => Ok(()),
        };
        pass(&leg.sender, Direction::Egress)?;
        if let Some(place) = arrival(leg, trace, datapath) {
            return pass(&leg.receiver, Direction::Ingress).map(|()| place);
        }

        let mut ends = leg.sender.iter().chain(&leg.receiver).map(|end| &end.port);
        if let Some(port) = ends.find(|port| port.state != State::Up) {
            return Err(format!("port {} is {}", or_dash(port.id), port.condition()));
        }
        // A flood also tries bridges that have nothing to do with the network.
        let is_on_its_way = |step: &&vswitchd::Step| {
            step.bridge == trace.steps[0].bridge
                || (leg.receiver.is_none() && Some(&step.bridge) == leg.uplink.as_ref())
        };
        let last = trace.steps.iter().rfind(is_on_its_way);
        let last = last.ok_or("the switch has no flow for it")?;
        let place = format!("table {} of {}", last.table, last.bridge);
        let dropping_end = match last.table {
            table if table == EGRESS_RULES => &leg.sender,
            table if table == INGRESS_RULES => &leg.receiver,
            _ => &None,
        };
        if let Some(rule) = dropping_end.as_ref().and_then(|end| end.allowing.first()) {
            self.notes.push(format!(
                "Rule {} would allow it, but that flow comes first.",
                rule.id
            ));
        }
        let reason =
            bridge_id(&last.bridge).and_then(|id| drop_reason(id, last.table, last.priority));
        Err(match reason {
            Some(reason) if last.is_the_agents => format!("{reason} ({place})"),
            _ => format!(
                "it goes no further than the flow {:?} in {place}",
                last.text
            ),
        })
    }

    /// Notes the rule that lets the packet through a port's filter. Only iptables can refuse here.
    fn pass_filter(
        &mut self,
        end: &End,
        direction: Direction,
        trace: &Trace,
    ) -> Result<(), String> {
        let (table, side) = match direction {
            Direction::Egress => (EGRESS_RULES, "egress rule of the sender's"),
            Direction::Ingress => (INGRESS_RULES, "ingress rule of the receiver's"),
        };
        if end.port.security_groups.is_none() {
            self.notes
                .push(format!("No security group applies to {}.", end.port.name));
        } else if end.is_filtered_by_iptables {
            match (end.fixed_verdict, end.allowing.first()) {
                (Some(true), _) => {}
                (Some(false), _) => {
                    return Err("port security: no guest may send such a packet (iptables)".into());
                }
                (None, Some(rule)) => self.rules.push(rule.clone()),
                (None, None) => {
                    return Err(format!("no {side} security groups allows it (iptables)"));
                }
            }
        } else if (trace.steps.iter()).any(|step| step.table == table && is_rule(step.priority)) {
            self.rules.extend(end.allowing.first().cloned());
        }
        Ok(())
    }
}

fn arrival(leg: &Leg, trace: &Trace, datapath: &str) -> Option<String> {
    let reaches = |device: &str| {
        vswitchd::datapath_port(datapath, device).is_some_and(|port| trace.outputs.contains(&port))
    };
    if let Some(End { port, device, .. }) = &leg.receiver {
        return reaches(device).then(|| format!("it reaches port {} ({device})", or_dash(port.id)));
    }
    let exit = (trace.steps.iter()).rfind(|step| Some(&step.bridge) == leg.uplink.as_ref());
    if trace.enters_tunnel {
        Some("it leaves this host by a tunnel".into())
    } else if let Some(exit) = exit.filter(|exit| exit.switches && !trace.outputs.is_empty()) {
        Some(format!("it leaves this host by {}", exit.bridge))
    } else {
        let (router, _) = leg.router.as_ref().filter(|(router, _)| reaches(router))?;
        Some(format!("it reaches the router's interface {router}"))
    }
}

fn draw(page: &mut Page, verdict: &Verdict) {
    let word = if verdict.allowed {
        "allowed"
    } else {
        "dropped"
    };
    page.line(format!("{} is {word}: {}", verdict.packet, verdict.outcome));
    for Rule { id, group, text } in &verdict.rules {
        page.line(format!("  Rule {id} of group {group}: {text}"));
    }
    for note in &verdict.notes {
        page.line(format!("  {note}"));
    }
    page.section("Flows that it met");
    for step in &verdict.steps {
        page.row(&[
            &format_args!("  {}", step.bridge),
            &step.table,
            &or_dash(step.table_name),
            &step.flow,
        ]);
    }
}
