//! `ferrule run`: one task owns the [`Agent`], and small I/O tasks feed it and carry out its effects.

pub(crate) mod admin;
mod broker;
mod database;
mod listener;
mod monitoring;
mod netfilter;
mod openflow;
pub(crate) mod preflight;
mod saved_facts;
mod snooping;
mod state_dir;
mod supervisor;
mod veth;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use admin::Desk;
use broker::Broker;
use database::Database;
use saved_facts::Keeper;
use state_dir::StateDir;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::netfilter::Netfilter;
pub use self::netfilter::{forget_revoked, run_helper};
use self::openflow::Connections;
use crate::agent::{Agent, DiskEvent, Effect, Event, Options, Refusal, SavedFacts, Turn};
use crate::cli::ConfigArgs;
use crate::settings::{self, Settings, SettingsError};

/// An agent that starts this soon after its host, on an empty switch, is the first since then.
const BOOT_TIME: Duration = Duration::from_secs(10 * 60);
const QUEUED_INPUTS: usize = 256;
const QUEUED_QUESTIONS: usize = 16;
/// Events that are waiting are taken together, so that they share a bundle, but not without end.
const EVENTS_PER_STEP: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(#[from] SettingsError),
    #[error("cannot start logging: {0}")]
    Log(String),
    #[error("cannot start: {0}")]
    Runtime(#[from] io::Error),
    #[error(
        "cannot listen for OpenFlow on {address}: {cause}. If another agent runs on this host, stop it; \
         otherwise see [ovs] of_listen_address and of_listen_port"
    )]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot subscribe to the server's messages: {0}")]
    Subscribe(#[from] oslo::messaging::Error),
    #[error("the iptables_hybrid firewall cannot work: {0}")]
    Netfilter(::netfilter::Error),
    #[error("cannot forget the revoked connections: {0}")]
    Forget(::netfilter::Error),
    #[error(
        "the iptables_hybrid firewall cannot work: {cause}. The agent needs that helper because it lacks \
         {missing}: add that to its ambient capabilities, or let [agent] root_helper run the helper as root \
         (for neutron-rootwrap, install ferrule.filters)"
    )]
    Helper {
        missing: String,
        cause: ::netfilter::Error,
    },
    #[error("cannot serve the agent's request: {0}")]
    Request(io::Error),
    #[error("{0}")]
    Refused(#[from] Refusal),
    #[error(
        "cannot reach the agent at {}: {cause}. It must be running with this [DEFAULT] state_path, \
         and only its user and root may ask",
        socket.display()
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    #[error("{0}")]
    Declined(String),
    #[error(
        "cannot ask ovs-vswitchd by its control socket in {dir:?}: {cause}. That usually needs root; see also --ovs-rundir"
    )]
    Switch { dir: PathBuf, cause: io::Error },
    #[error("cannot write the output: {0}")]
    Output(io::Error),
}

/// What the I/O tasks send to the one that owns the state.
enum Input {
    Event(Event),
    DatabaseConnected(ovsdb::Client),
    BridgeConnected(crate::agent::ConnectionId, ::openflow::Switch),

    Refused(Refusal),
}

type Inputs = mpsc::Sender<Input>;

/// Runs until SIGTERM or SIGINT, and leaves the switch forwarding.
pub fn run(args: &ConfigArgs) -> Result<(), Error> {
    let settings = Settings::load(args)?;
    settings.check_host()?;
    let log = oslo::log::init(&settings.log).map_err(|error| Error::Log(error.to_string()))?;
    tracing::info!(
        "Ferrule {} is starting on host {}",
        env!("CARGO_PKG_VERSION"),
        settings.host
    );
    settings
        .notices
        .iter()
        .for_each(|notice| tracing::warn!("{notice}"));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(settings, || reload_logging(args, &log)));
    // A name lookup may be blocking a thread, and must not hold up the exit.
    runtime.shutdown_background();
    outcome.inspect_err(|error| tracing::error!("{error}"))
}

fn reload_logging(args: &ConfigArgs, log: &oslo::log::Handle) {
    let options = settings::load_log_options(args).map_err(|error| error.to_string());
    match options.and_then(|options| log.reload(&options).map_err(|error| error.to_string())) {
        Ok(()) => tracing::info!("Reloaded the logging options"),
        Err(error) => tracing::error!("Keeping the logging options as they were: {error}"),
    }
}

async fn serve(settings: Settings, reload_logging: impl Fn()) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let (sender, mut inputs) = mpsc::channel(QUEUED_INPUTS);
    // The port is ours before any bridge is pointed at it.
    let connections = Connections::listen(&settings, sender.clone()).await?;
    let started = Instant::now();
    let (desk, mut questions) = mpsc::channel(QUEUED_QUESTIONS);
    let desk = Desk(desk);
    let dir = claim_state_dir(&settings, &desk)?;
    if let Some(address) = settings.metrics_address {
        tokio::spawn(monitoring::listen(address, dir.clone(), desk.clone()));
    }
    supervisor::keep_informed(desk);
    let (keeper, found) = keep_facts(dir.clone(), &settings).await.unzip();
    let agent = Agent::new(&Options {
        mark: keeper.as_ref().map(Keeper::mark),
        placement: settings::name_hypervisors(settings.placement.clone()),
        just_booted: nix::sys::sysinfo::sysinfo().is_ok_and(|host| {
            let has_run_since = found
                .iter()
                .flatten()
                .any(|facts| facts.age < host.uptime());
            host.uptime() < BOOT_TIME && !has_run_since
        }),
        ..agent_options(&settings)
    });
    // A second agent is refused before it can take a message that was meant for the first.
    let starting = async {
        let netfilter = Netfilter::start(&settings, sender.clone()).await?;
        Ok::<_, Error>((
            netfilter,
            Database::connect(&settings, sender.clone()).await?,
        ))
    };
    let answering = async {
        while let Some((request, respond)) = questions.recv().await {
            respond
                .send(admin::answer(&agent, &request, started, None))
                .ok();
        }
        std::future::pending().await
    };
    let ((netfilter, first_events), database) = tokio::select! {
        started = starting => started?,
        never = answering => never,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };

    let (broker, mut messages) = Broker::connect(&settings, agent.first_topics(), sender).await?;
    let turn = Turn::new(Instant::now(), fastrand::u64(..));
    let mut daemon = Daemon {
        agent,
        turn,
        connections,
        database,
        broker,
        netfilter,
        keeper,
        started,
        refusal: None,
    };
    if let Some(facts) = found.flatten() {
        daemon.handle(Event::Disk(DiskEvent::Found(facts.into())));
    }
    first_events
        .into_iter()
        .for_each(|event| daemon.handle(Event::Netfilter(event)));

    let outcome = loop {
        let wake_at = match daemon.step().await {
            Ok(wake_at) => wake_at,
            Err(refusal) => break Err(refusal.into()),
        };
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hangup.recv() => reload_logging(),
            Some(input) = inputs.recv() => daemon.take(input),
            Some(message) = messages.recv() => daemon.take_message(message),
            // Whoever has stopped waiting has been told that the agent did not answer.
            Some((request, respond)) = questions.recv() => if !respond.is_closed() {
                respond.send(daemon.answer(&request)).ok();
            },
            () = sleep_until(wake_at) => {}
        }
        std::iter::from_fn(|| inputs.try_recv().ok())
            .take(EVENTS_PER_STEP)
            .for_each(|input| daemon.take(input));
        std::iter::from_fn(|| messages.try_recv().ok())
            .take(EVENTS_PER_STEP)
            .for_each(|message| daemon.take_message(message));
    };
    tracing::info!("Stopping; the switch goes on forwarding");
    daemon.stop().await;
    outcome
}

/// Without the folder the agent still runs, as it must on a read-only file system.
fn claim_state_dir(settings: &Settings, desk: &Desk) -> Result<Option<Arc<StateDir>>, Refusal> {
    let path = StateDir::path_under(&settings.state_path);
    let dir = match StateDir::claim(&settings.state_path) {
        Ok(dir) => dir,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            return Err(Refusal::SecondAgent(format!("it holds {}", path.display())));
        }
        Err(error) => {
            tracing::warn!(
                "Cannot use {}: {error}. No facts are saved and `ferrule status` and the like do not work, \
                 until [DEFAULT] state_path is a folder that this user can write",
                path.display()
            );
            return Ok(None);
        }
    };
    if let Err(error) = admin::listen(&dir, desk.clone()) {
        tracing::warn!(
            "`ferrule status` and the like do not work: cannot listen in {}: {error}",
            path.display()
        );
    }
    Ok(Some(dir.into()))
}

/// The keeper of saved facts, if any are to be saved, and those that an earlier run left.
async fn keep_facts(
    dir: Option<Arc<StateDir>>,
    settings: &Settings,
) -> Option<(Keeper, Option<SavedFacts>)> {
    let keeper = Keeper::start(dir?);
    let found = match settings.saved_facts_max_age {
        Duration::ZERO => keeper.forget().await.map(|()| None),
        _ => keeper.load().map(Some),
    };
    let found = found.inspect_err(report_stuck).ok()??;
    Some((keeper, found))
}

fn report_stuck(error: &io::Error) {
    tracing::error!(
        "Cannot remove the saved facts: {error}. None are saved until the agent restarts, \
         and the mark that lets them be used is being taken off the switch"
    );
}

async fn make_veth(pair: plan::VethPair) {
    if let Err(error) = veth::ensure(&pair).await {
        tracing::error!(
            "Cannot set up the veth pair {:?}: {error}. That needs CAP_NET_ADMIN; \
             or turn off [ovs] use_veth_interconnection to use patch ports",
            pair.ends
        );
    }
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}

/// The part of the settings that the [`Agent`] needs.
pub fn agent_options(settings: &Settings) -> Options {
    Options {
        host: settings.host.clone(),
        plan: settings.plan.clone(),
        drop_flows_on_start: settings.drop_flows_on_start,
        report_interval: settings.report_interval,
        log_agent_heartbeats: settings.log_agent_heartbeats,
        status_batch: settings.status_batch,
        vhostuser_socket_dir: settings.vhostuser_socket_dir.clone(),
        resync_window: settings.resync_window,
        audit_interval: settings.audit_interval,
        saved_facts_max_age: settings.saved_facts_max_age,
        placement: settings.placement.clone(),
        mark: None,
        just_booted: false,
    }
}

struct Daemon {
    agent: Agent,
    turn: Turn,
    connections: Connections,
    database: Database,
    broker: Broker,
    netfilter: Netfilter,
    keeper: Option<Keeper>,
    started: Instant,
    refusal: Option<Refusal>,
}

impl Daemon {
    fn take(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle(event),
            Input::DatabaseConnected(client) => self.database.connected(client),

            Input::Refused(refusal) => self.refusal = Some(refusal),
            Input::BridgeConnected(id, switch) => {
                let event = self.connections.connected(id, switch);
                self.handle(event);
            }
        }
    }

    fn answer(&mut self, request: &admin::Request) -> admin::Response {
        if let admin::Request::Pause { seconds } = *request {
            self.handle(Event::Pause(Duration::from_secs(seconds)));
            return admin::response(());
        }
        admin::answer(&self.agent, request, self.started, self.broker.condition())
    }

    fn take_message(&mut self, message: oslo::messaging::Event) {
        if let Some(event) = self.broker.read(message) {
            self.handle(Event::Server(event));
        }
    }

    fn handle(&mut self, event: Event) {
        self.connections.note(&event);
        self.turn.now = Instant::now();
        self.agent.handle(event, &mut self.turn);
    }

    /// Lets the agent act, and returns when it wants to act again.
    async fn step(&mut self) -> Result<Option<Instant>, Refusal> {
        while self.refusal.is_none() {
            self.turn.now = Instant::now();
            self.agent.step(&mut self.turn);
            if !self.carry_out().await {
                break;
            }
        }
        self.refusal
            .take()
            .map_or(Ok(self.turn.take_wake_time()), Err)
    }

    async fn stop(mut self) {
        self.turn.now = Instant::now();
        self.agent.stop(&mut self.turn);
        self.carry_out().await;
        let saving = async {
            if let Some(keeper) = self.keeper {
                keeper.finish().await;
            }
        };
        tokio::join!(saving, self.broker.shutdown(), self.netfilter.finish());
    }

    /// Returns whether an effect gave the agent more to act on.
    async fn carry_out(&mut self) -> bool {
        let mut has_news = false;
        for effect in std::mem::take(&mut self.turn.effects) {
            match effect {
                Effect::Transact(transaction) => self.database.submit(transaction),
                Effect::Dump(id) => self.connections.dump(id),
                Effect::Commit(id, changes) => self.connections.commit(id, changes),
                Effect::FlushZone(id, zone) => self.connections.flush_zone(id, zone),
                Effect::ChangeMeters(id, changes) => self.connections.change_meters(id, changes),
                Effect::Disconnect(id) => self.connections.disconnect(id),
                Effect::Call(purpose, request) => self.broker.call(purpose, request),
                Effect::Subscribe(topics) => self.broker.subscribe(topics),
                Effect::Netfilter(request) => self.netfilter.submit(request),
                Effect::SaveFacts(facts) => {
                    if let Some(keeper) = &self.keeper {
                        keeper.save(*facts);
                    }
                }
                Effect::ForgetFacts => {
                    if let Some(keeper) = &self.keeper
                        && let Err(error) = keeper.forget().await
                    {
                        report_stuck(&error);
                        self.handle(Event::Disk(DiskEvent::Stuck));
                        has_news = true;
                    }
                }
                Effect::MakeVeth(pair) => drop(tokio::spawn(make_veth(pair))),
                Effect::Stop(refusal) => {
                    self.refusal = Some(refusal);
                    break;
                }
            }
        }
        has_news
    }
}
