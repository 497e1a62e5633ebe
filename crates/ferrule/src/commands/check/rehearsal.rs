//! Running the real agent on what is there, with none of its effects carried out but pulls.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron::api::Request;
use neutron::trunk;
use oslo::messaging::Bus;

use super::findings::{Findings, SERVER_PATIENCE};
use crate::daemon::broker;
use crate::settings::Settings;
use agent::report::Outcome::{self, Change, NotChecked, Notice, Problem};
use agent::report::{Port, State};
use agent::{
    Agent, CallError, DatabaseEvent, Effect, Event, NetfilterEvent, ServerEvent, StepContext,
};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Returns the agent as it then stands, unless it would not start.
pub(super) async fn run(
    settings: &Settings,
    snapshot: ovsdb::Update,
    filters: Vec<NetfilterEvent>,
    bus: Option<&Bus>,
    findings: &mut Findings,
) -> Option<Agent> {
    let mut agent = Agent::new(&settings.agent);
    let mut cx = StepContext::new(Instant::now(), 0);
    let deadline = cx.now + TIME_LIMIT;
    let mut events = Vec::from_iter(filters.into_iter().map(Event::Netfilter));
    events.push(Event::Database(DatabaseEvent::Update(snapshot)));
    events.extend(bus.map(|_| Event::Server(ServerEvent::Connected)));
    let mut edits = BTreeSet::new();
    while !events.is_empty() {
        events
            .drain(..)
            .for_each(|event| agent.handle(event, &mut cx));
        agent.step(&mut cx);
        for effect in std::mem::take(&mut cx.effects) {
            match (effect, bus) {
                (Effect::Stop(refusal), _) => {
                    findings.add("switch", Problem, refusal);
                    findings.add("ports", NotChecked, "the agent would not start");
                    return None;
                }
                (Effect::Call(id, request), Some(bus))
                    if only_reads(&request) && Instant::now() < deadline =>
                {
                    let call = broker::exchange(bus, &settings.agent.host, &request);
                    let result = (tokio::time::timeout(SERVER_PATIENCE, call).await)
                        .unwrap_or(Err(CallError::TimedOut));
                    if let Err(error) = &result {
                        findings.add("server", Problem, format!("a pull failed: {error}"));
                    }
                    events.push(Event::Server(ServerEvent::Answered(id, result)));
                }
                (Effect::Transact(transaction), _) => {
                    edits.extend(transaction.into_operations().filter_map(|it| describe(&it)));
                }
                _ => {}
            }
        }
    }
    judge_ports(&agent, findings);
    let unfiltered = agent.ports_with_security_groups();
    if settings.agent.plan.firewall.noop_by_default && unfiltered > 0 {
        let detail = format!(
            "the security groups of {unfiltered} port(s) would not be enforced, since \
             [securitygroup] firewall_driver is not set: check its spelling and its section, or \
             set it to noop if that is meant"
        );
        findings.add("ports", Problem, detail);
    }
    edits
        .into_iter()
        .for_each(|edit| findings.add("takeover", Change, edit));
    let flows = match settings.agent.drop_flows_on_start {
        true => {
            "drop_flows_on_start is set, so all flows go at start and traffic stops until the server has answered"
        }
        false => "another agent's flows are replaced, as each port's facts come",
    };
    findings.add("takeover", Change, flows);
    findings.add("takeover", NotChecked, "the flows on the bridges; any that other programs put in the agent's tables would be deleted");
    Some(agent)
}

/// The calls for tunnels, devices and DVR all write.
fn only_reads(request: &Request) -> bool {
    matches!(
        request,
        Request::Pull { .. } | Request::Trunk(trunk::Request::Pull(_))
    )
}

/// An edit of the switch's own rows. What becomes of each port is told apart.
fn describe(operation: &serde_json::Value) -> Option<String> {
    let (table, row) = (operation["table"].as_str()?, &operation["row"]);
    match (operation["op"].as_str()?, table) {
        ("insert", "Bridge" | "Port") => Some(format!("OVSDB gains {table} {}", row["name"])),
        ("insert" | "update", "Bridge" | "Controller") => {
            Some(format!("a {table} row in OVSDB gets {row}"))
        }
        _ => None,
    }
}

fn judge_ports(agent: &Agent, findings: &mut Findings) {
    let mut unchanged = 0;
    for Port {
        id,
        name,
        state,
        reason,
        ofport,
        ..
    } in agent.ports()
    {
        let port = id.map_or_else(|| name.clone(), |id| format!("{id} ({name})"));
        let (outcome, detail) = match (state, agent.vlan_of(&name), agent.intended_vlan_of(&name)) {
            (State::Down, Some(_), _) if ofport.is_some() => (
                Problem,
                format!("{port} is open and would be closed: {reason}"),
            ),
            (State::Down, ..) => (
                Notice,
                format!("{port} would be closed, and is not open now: {reason}"),
            ),
            (_, now, Some(planned)) if now != Some(planned) => {
                (Change, format!("{port} would be put on {planned}"))
            }
            (State::Waiting, _, None) => (NotChecked, format!("{port}: {reason}")),
            _ => {
                unchanged += 1;
                continue;
            }
        };
        findings.add("ports", outcome, detail);
    }
    findings.add(
        "ports",
        Outcome::Ok,
        format!("{unchanged} port(s) would stay open, with the same tags"),
    );
}
