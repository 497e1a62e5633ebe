//! What a start would do to this host's ports, found by running the real agent on what is there, with
//! none of its effects carried out but pulls.

pub(crate) mod changes;
pub(crate) mod findings;
mod ports;
pub(crate) mod predecessor;
pub(crate) mod server;
mod traffic;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron::api::Request;
use neutron::trunk;
use oslo::messaging::Bus;

use self::findings::Findings;
use self::findings::Outcome::{Change, Problem};
use self::predecessor::Predecessor;
use self::server::pull;
pub(crate) use self::traffic::capture::serve as serve_multicast;
use crate::daemon::database;
use crate::settings::Settings;
use agent::{
    Agent, DatabaseEvent, Effect, Event, NetfilterEvent, Refusal, ServerEvent, StepContext,
};

pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(300);

/// OVSDB, as one reading found it.
pub(crate) struct Snapshot {
    update: ovsdb::Update,
    pub replica: ovsdb::Replica,
}

impl Snapshot {
    pub async fn read(settings: &Settings) -> Result<Self, ovsdb::Error> {
        let (_client, mut updates) =
            ovsdb::Client::connect(&settings.ovsdb, settings.ovsdb_timeout, None).await?;
        let update = database::snapshot(&mut updates).await?;
        let mut replica = ovsdb::Replica::default();
        replica.apply(update.clone());
        Ok(Self { update, replica })
    }
}

pub(crate) struct Rehearsal<'a> {
    pub settings: &'a Settings,
    pub switch: &'a Snapshot,
    pub filters: Vec<NetfilterEvent>,
    /// `None` if what it enforced is unknown.
    pub predecessor: Option<Predecessor<'a>>,
    /// How long to listen for multicast.
    pub listen: Duration,
}

impl Rehearsal<'_> {
    /// Fails if the agent would not start.
    pub async fn run(mut self, bus: Option<&Bus>, findings: &mut Findings) -> Result<(), Refusal> {
        let (agent, edits) = self.start_agent(bus, findings).await?;
        let (settings, predecessor) = (self.settings, self.predecessor.as_ref());
        ports::judge(&agent, predecessor, findings);
        findings.add_each("takeover", Change, &Vec::from_iter(edits));
        let is_takeover = predecessor.is_some_and(Predecessor::is_stock);
        changes::judge_datapath(settings, &self.switch.replica, is_takeover, findings);
        if let Some(bus) = bus {
            let replica = &self.switch.replica;
            let traffic = traffic::Traffic {
                agent: &agent,
                predecessor,
                replica,
                bus,
            };
            traffic.judge(settings, self.listen, findings).await;
        }
        // What an operator accepted of a takeover says nothing about a later upgrade.
        if is_takeover {
            findings.accept(&settings.accept_on_takeover);
        }
        Ok(())
    }

    /// Returns the agent once it is at rest, and its edits of OVSDB in words.
    async fn start_agent(
        &mut self,
        bus: Option<&Bus>,
        findings: &mut Findings,
    ) -> Result<(Agent, BTreeSet<String>), Refusal> {
        let (settings, Snapshot { update, replica }) = (self.settings, self.switch);
        let mut agent = Agent::new(&settings.agent);
        let mut cx = StepContext::new(Instant::now(), 0);
        let deadline = cx.now + TIME_LIMIT;
        let mut events = Vec::from_iter(self.filters.drain(..).map(Event::Netfilter));
        events.push(Event::Database(DatabaseEvent::Update(update.clone())));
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
                    (Effect::Stop(refusal), _) => return Err(refusal),
                    (Effect::Call(id, request), Some(bus)) if only_reads(&request) => {
                        if Instant::now() > deadline {
                            let detail = format!("its answers took over {TIME_LIMIT:?} in all");
                            findings.add("server", Problem, detail);
                            return Ok((agent, edits));
                        }
                        let result = pull(bus, &settings.agent.host, &request).await;
                        if let Err(error) = &result {
                            findings.add("server", Problem, format!("a pull failed: {error}"));
                            return Ok((agent, edits));
                        }
                        events.push(Event::Server(ServerEvent::Answered(id, result)));
                    }
                    (Effect::Transact(transaction), _) => edits.extend(
                        (transaction.into_operations())
                            .filter_map(|it| changes::describe(&it, replica, settings)),
                    ),
                    _ => {}
                }
            }
        }
        Ok((agent, edits))
    }
}

/// The calls for tunnels, devices and DVR all write.
fn only_reads(request: &Request) -> bool {
    matches!(
        request,
        Request::Pull { .. } | Request::Trunk(trunk::Request::Pull(_))
    )
}
