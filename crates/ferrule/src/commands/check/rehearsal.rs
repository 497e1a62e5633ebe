//! Running the real agent on what is there, with none of its effects carried out but pulls.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron::api::Request;
use neutron::trunk;
use oslo::messaging::Bus;

use super::findings::Findings;
use super::server::pull;
use super::takeover;
use crate::settings::Settings;
use agent::report::Outcome::{self, Change, NotChecked, Notice, Problem};
use agent::report::State;
use agent::{Agent, DatabaseEvent, Effect, Event, NetfilterEvent, ServerEvent, StepContext};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Returns the agent as it then stands, unless it would not start.
pub(super) async fn run(
    settings: &Settings,
    snapshot: ovsdb::Update,
    replica: &ovsdb::Replica,
    filters: Vec<NetfilterEvent>,
    bus: Option<&Bus>,
    findings: &mut Findings,
) -> Option<Agent> {
    let mut agent = Agent::new(&settings.agent);
    let mut cx = StepContext::new(Instant::now(), 0);
    let deadline = cx.now + TIME_LIMIT;
    let mut events = Vec::from_iter(filters.into_iter().map(Event::Netfilter));
    events.push(Event::Database(DatabaseEvent::Update(snapshot)));
    if bus.is_some() {
        events.push(Event::Server(ServerEvent::Connected));
    }
    let mut edits = BTreeSet::new();
    while !events.is_empty() {
        for event in events.drain(..) {
            agent.handle(event, &mut cx);
        }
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
                    let result = pull(bus, &settings.agent.host, &request).await;
                    if let Err(error) = &result {
                        findings.add("server", Problem, format!("a pull failed: {error}"));
                    }
                    events.push(Event::Server(ServerEvent::Answered(id, result)));
                }
                (Effect::Transact(transaction), _) => {
                    edits.extend(
                        transaction
                            .into_operations()
                            .filter_map(|it| takeover::describe(&it, replica, settings)),
                    );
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
    findings.add_each("takeover", Change, &Vec::from_iter(edits));
    takeover::judge_flows_and_options(settings, replica, findings);
    Some(agent)
}

/// The calls for tunnels, devices and DVR all write.
fn only_reads(request: &Request) -> bool {
    matches!(
        request,
        Request::Pull { .. } | Request::Trunk(trunk::Request::Pull(_))
    )
}

fn judge_ports(agent: &Agent, findings: &mut Findings) {
    let mut unchanged = 0;
    for it in agent.ports() {
        let (port, reason) = (it.label(), &it.reason);
        let (now, planned) = (agent.vlan_of(&it.name), agent.intended_vlan_of(&it.name));
        let (outcome, detail) = match (it.state, now, planned) {
            (State::Down, Some(_), _) if it.ofport.is_some() => (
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
    let detail = format!("{unchanged} port(s) would stay open, with the same tags");
    findings.add("ports", Outcome::Ok, detail);
}
