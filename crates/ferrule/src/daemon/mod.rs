//! `ferrule run`: one task owns the [`Agent`], and small I/O tasks feed it and carry out its effects.

mod admin;
pub(crate) mod broker;
pub(crate) mod database;
mod effects;
mod guard;
mod handle;
mod host;
mod input;
mod inspection;
mod iptables;
mod listener;
pub(crate) mod monitoring;
pub(crate) mod netfilter;
mod openflow;
mod packets;
mod reload;
mod saved_facts;
mod services;
mod supervisor;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent::changes::{Change, Kind};
use agent::{Agent, DiskEvent, Event, Options, Refusal, SavedFacts, StepContext};
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::broker::Broker;
use self::effects::Daemon;
use self::handle::{AdminHandle, Running};
use self::host::Host;
use self::inspection::Inspector;
use self::inspection::peers::Peers;
use self::iptables::Iptables;
use self::netfilter::Netfilter;
use self::openflow::Connections;
use self::reload::Reloader;
use self::saved_facts::{FactsFile, report_stuck};
use self::services::Services;
use crate::error::Error;
use crate::journal::Journal;
use crate::settings::{self, ConfigArgs, Settings};
use crate::state_dir::StateDir;

/// An agent that starts this soon after its host, on an empty switch, is the first since then.
const BOOT_TIME: Duration = Duration::from_secs(10 * 60);
const QUEUED_INPUTS: usize = 256;
/// Events that are waiting are taken together, so that they share a bundle, but not without end.
const EVENTS_PER_STEP: usize = 64;

/// Runs until SIGTERM or SIGINT, and leaves the switch forwarding.
pub fn run(args: &ConfigArgs) -> Result<(), Error> {
    abort_on_panic();
    let settings = Settings::load(args)?;
    settings.check_host()?;
    let log = oslo::log::init(&settings.log).map_err(|error| Error::Log(error.to_string()))?;
    tracing::info!(
        "Ferrule {} is starting on host {}",
        env!("CARGO_PKG_VERSION"),
        settings.agent.host
    );
    for notice in &settings.notices {
        tracing::warn!("{notice}");
    }
    block_on(serve(args, settings, log))?.inspect_err(|error| match error {
        Error::HarmfulTakeover { .. } => {
            (error.to_string().lines()).for_each(|line| tracing::error!("{line}"));
        }
        _ => tracing::error!("{error}"),
    })
}

/// `ferrule netfilter-helper`: reads no configuration, and ends with its input.
pub fn run_netfilter_helper() -> Result<(), Error> {
    abort_on_panic();
    block_on(::netfilter::serve())?.map_err(Error::Request)
}

/// `ferrule host-helper`: the same.
pub fn run_host_helper() -> Result<(), Error> {
    abort_on_panic();
    block_on(host::serve())?.map_err(Error::Request)
}

/// `ferrule multicast-helper`: the same.
pub fn run_multicast_helper() -> Result<(), Error> {
    crate::rehearsal::serve_multicast().map_err(Error::Request)
}

/// A task that dies must take the agent with it: a half-dead agent would go stale in silence. But
/// one that serves a single request of a guest dies alone, so that no packet can stop the agent.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !services::is_serving_a_request() {
            std::process::abort();
        }
    }));
}

pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A name lookup may be blocking a thread, and must not hold up the exit.
    runtime.shutdown_background();
    Ok(outcome)
}

async fn serve(args: &ConfigArgs, settings: Settings, log: oslo::log::Handle) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let (handle, mut visits) = AdminHandle::new();
    let services = Services::start(&settings)?;
    let reloader = Reloader::new(
        args.clone(),
        settings.clone(),
        log,
        handle.clone(),
        services.clone(),
    );

    let (sender, mut inputs) = mpsc::channel(QUEUED_INPUTS);
    // The port is ours before any bridge is pointed at it.
    let connections = Connections::listen(&settings, sender.clone(), services.clone()).await?;
    let started = Instant::now();
    let inspector = Inspector::start(handle.clone(), &connections, Iptables::start(&settings)?);
    let helper = settings.helper_command("netfilter-helper")?;
    services.log.start(inspector.clone(), helper);
    let dir = claim_state_dir(&settings, &inspector, &reloader)?;
    let journal = dir.as_deref().map(start_journal);
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            reloader.reload().await.ok();
        }
    });
    if let Some(address) = settings.metrics_address {
        tokio::spawn(monitoring::listen(address, dir.clone(), inspector.clone()));
    }
    supervisor::keep_informed(handle.clone());
    let (facts_file, found) = open_facts_file(dir.clone(), &settings).await.unzip();
    let found = found.flatten();
    let agent = Agent::new(&Options {
        mark: facts_file.as_ref().map(FactsFile::mark),
        placement: settings::name_hypervisors(settings.agent.placement.clone()),
        just_booted: has_just_booted(found.as_ref()),
        ..settings.agent.clone()
    });
    let cx = StepContext::new(Instant::now(), fastrand::u64(..));
    let mut running = Running {
        agent,
        cx,
        started,
        broker: None,
        takeover_awaits: None,
    };

    // A refused agent must take no message that was meant for another.
    let mut starting = Box::pin(async {
        let database = database::start(&settings, sender.clone()).await?;
        let bridges = guard::pass(&settings, &database.replica, &handle, &mut inputs).await?;
        drop(database);
        let netfilter = Netfilter::start(&settings, sender.clone()).await?;
        Ok::<_, Error>((netfilter, bridges))
    });
    let ((netfilter, first_events), bridges) = loop {
        tokio::select! {
            started = &mut starting => break started?,
            Some(visit) = visits.recv() => visit(&mut running),
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        }
    };
    drop(starting);
    let (broker, mut messages) = Broker::connect(
        &settings,
        running.agent.first_topics(),
        sender.clone(),
        Peers::start(inspector),
    )
    .await?;
    services.names.connect(&broker.bus);
    running.broker = Some(broker);
    if let Some(facts) = found {
        running.handle(Event::Disk(DiskEvent::Found(facts.into())));
    }
    for event in first_events {
        running.handle(Event::Netfilter(event));
    }
    let (host, found) = Host::start(&settings, dir, sender.clone())?;
    running.handle(Event::Host(found));
    let mut daemon = Daemon {
        running,
        connections,
        database: None,
        netfilter,
        host,
        services,
        facts_file,
        journal,
        refusal: None,
    };
    bridges.into_iter().for_each(|input| daemon.take(input));

    let outcome = loop {
        let timer = match daemon.step().await {
            Ok(wake_at) => wake_at.map(|time| tokio::time::sleep_until(time.into())),
            Err(refusal) => break Err(refusal.into()),
        };
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            Some(input) = inputs.recv() => daemon.take(input),
            Some(message) = messages.recv() => daemon.take_message(message),
            Some(visit) = visits.recv() => visit(&mut daemon.running),
            Some(()) = OptionFuture::from(timer) => {}
        }
        for input in std::iter::from_fn(|| inputs.try_recv().ok()).take(EVENTS_PER_STEP) {
            daemon.take(input);
        }
        for message in std::iter::from_fn(|| messages.try_recv().ok()).take(EVENTS_PER_STEP) {
            daemon.take_message(message);
        }
    };
    tracing::info!("Stopping; the switch goes on forwarding");
    daemon.stop().await;
    outcome
}

fn start_journal(dir: &StateDir) -> Journal {
    let mut journal = Journal::start(dir.path());
    let text = format!("Ferrule {} started", env!("CARGO_PKG_VERSION"));
    journal.record(Change::new(Kind::Start, text));
    journal
}

fn has_just_booted(saved: Option<&SavedFacts>) -> bool {
    nix::sys::sysinfo::sysinfo().is_ok_and(|host| {
        let has_run_since = saved.is_some_and(|facts| facts.age < host.uptime());
        host.uptime() < BOOT_TIME && !has_run_since
    })
}

/// Without the folder the agent still runs, as it must on a read-only file system.
fn claim_state_dir(
    settings: &Settings,
    inspector: &Inspector,
    reloader: &Reloader,
) -> Result<Option<Arc<StateDir>>, Refusal> {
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
    if let Err(error) = admin::listen(&dir, inspector.clone(), reloader.clone()) {
        tracing::warn!(
            "`ferrule status` and the like do not work: cannot listen in {}: {error}",
            path.display()
        );
    }
    Ok(Some(dir.into()))
}

/// The file of saved facts, if any are to be saved, and those that an earlier run left.
async fn open_facts_file(
    dir: Option<Arc<StateDir>>,
    settings: &Settings,
) -> Option<(FactsFile, Option<SavedFacts>)> {
    let facts_file = FactsFile::start(dir?);
    let found = match settings.agent.saved_facts_max_age {
        Duration::ZERO => facts_file.forget().await.map(|()| None),
        _ => facts_file.load().map(Some),
    };
    let found = found.inspect_err(report_stuck).ok()??;
    Some((facts_file, found))
}
