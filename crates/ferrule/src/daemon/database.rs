//! The OVSDB connection, made again whenever it is lost.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use ovsdb::{Client, Endpoint, Replica, Update, Updates};
use tokio::sync::mpsc::error::SendError;
use tokio::sync::oneshot;

use super::input::{Input, Inputs};
use crate::settings::Settings;
use agent::{DatabaseEvent, Event, Refusal};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// The OVSDB lock that the agent on a switch holds.
const LOCK: &str = "ferrule_agent";
const LOCK_PATIENCE_AT_START: Duration = Duration::from_secs(1);
/// Longer than ovsdb-server takes to give up a silent connection, which may be this agent's last.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// What the database held at first. The agent hears nothing of the database until this is dropped.
pub(super) struct Admitted {
    pub replica: Replica,
    _pause: oneshot::Sender<()>,
}

/// Returns once the switch has been reached, and has no other agent.
pub(super) async fn start(settings: &Settings, inputs: Inputs) -> Result<Admitted, Refusal> {
    let (admit, admitted) = oneshot::channel();
    tokio::spawn(stay_connected(
        settings.ovsdb.clone(),
        settings.ovsdb_timeout,
        settings.agent.plan.clone(),
        admit,
        inputs,
    ));
    admitted.await.expect("the task answers before it ends")
}

/// Connects, takes the lock and reads the database.
async fn connect(
    endpoint: &Endpoint,
    timeout: Duration,
) -> Result<(Client, Updates, Update), ovsdb::Error> {
    let (client, mut updates) = Client::connect(endpoint, timeout, Some(LOCK)).await?;
    let snapshot = snapshot(&mut updates).await?;
    Ok((client, updates, snapshot))
}

pub(crate) async fn snapshot(updates: &mut Updates) -> Result<Update, ovsdb::Error> {
    loop {
        if let ovsdb::Event::Update(snapshot) = updates.next().await? {
            return Ok(snapshot);
        }
    }
}

/// The stock agent takes no lock, but it is a controller that listens on this host.
fn rival_controller(replica: &Replica, config: &plan::Config) -> Option<String> {
    let (_, bridge) = replica.bridge_named(&config.integration_bridge)?;
    let controllers = bridge
        .controller
        .iter()
        .filter_map(|&uuid| replica.controller(uuid));
    let own = config.controller_target.rsplit_once(':')?.1;
    let is_taken = |target: &str| {
        let address: SocketAddr = target.strip_prefix("tcp:")?.parse().ok()?;
        let refusal = TcpListener::bind(address).err()?;
        Some(refusal.kind() == io::ErrorKind::AddrInUse && address.port().to_string() != own)
    };
    let rival = controllers
        .map(|found| &found.target)
        .find(|target| is_taken(target) == Some(true))?;
    Some(format!(
        "it listens on {rival:?}, a controller of {}",
        bridge.name
    ))
}

async fn stay_connected(
    endpoint: Endpoint,
    timeout: Duration,
    config: plan::Config,
    admit: oneshot::Sender<Result<Admitted, Refusal>>,
    inputs: Inputs,
) -> Result<(), SendError<Input>> {
    let tell = |event| inputs.send(Input::Event(Event::Database(event)));

    let (mut pause, mut last_complaint, mut admit) = (FIRST_RETRY, None, Some(admit));
    let mut locked_since = None;
    loop {
        let lock_patience = if admit.is_some() {
            LOCK_PATIENCE_AT_START
        } else {
            LOCK_PATIENCE
        };
        match connect(&endpoint, timeout).await {
            Ok((client, mut updates, snapshot)) => {
                locked_since = None;
                if let Some(admit) = admit.take() {
                    let mut replica = Replica::default();
                    replica.apply(snapshot.clone());
                    let rival = rival_controller(&replica, &config).map(Refusal::SecondAgent);
                    let (_pause, mut resumed) = oneshot::channel();
                    let admitted = Admitted { replica, _pause };
                    admit.send(rival.map_or(Ok(admitted), Err)).ok();
                    // The lock is kept meanwhile. If the snapshot gets stale, another is read.
                    let mut is_stale = false;
                    let mut is_open = true;
                    loop {
                        tokio::select! {
                            biased;
                            _ = &mut resumed => break,
                            next = updates.next(), if is_open => {
                                (is_stale, is_open) = (true, next.is_ok());
                            }
                        }
                    }
                    if is_stale {
                        continue;
                    }
                }
                tracing::info!("Connected to OVSDB at {endpoint}");
                pause = FIRST_RETRY;
                last_complaint = None;
                inputs.send(Input::DatabaseConnected(client)).await?;
                tell(DatabaseEvent::Update(snapshot)).await?;
                let error = loop {
                    let event = match updates.next().await {
                        Ok(ovsdb::Event::Update(update)) => DatabaseEvent::Update(update),
                        Ok(ovsdb::Event::Done(result)) => DatabaseEvent::Transacted(result),
                        Err(error) => break error,
                    };
                    tell(event).await?;
                };
                tracing::warn!("Lost OVSDB: {error}");
                tell(DatabaseEvent::Lost).await?;
            }
            // For a moment, the server may still count a connection that has just ended.
            Err(ovsdb::Error::Locked)
                if locked_since.get_or_insert_with(Instant::now).elapsed() < lock_patience => {}
            Err(ovsdb::Error::Locked) => {
                let refusal = Refusal::SecondAgent(format!("it holds the OVSDB lock {LOCK}"));
                let Some(admit) = admit else {
                    return inputs.send(Input::Refused(refusal)).await;
                };
                admit.send(Err(refusal)).ok();
                return Ok(());
            }
            Err(error) => {
                let complaint = error.to_string();
                if last_complaint.as_ref() != Some(&complaint) {
                    tracing::error!(
                        "{complaint}; trying again. ovsdb-server must listen where [ovs] ovsdb_connection says \
                         (for tcp, see ovs-vsctl set-manager)"
                    );
                }
                last_complaint = Some(complaint);
            }
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}
