//! The task that runs iptables, and the helper that it may need for that.

use std::time::Duration;

use netfilter::{Client, bridges_are_filtered, missing_capabilities};
use plan::FirewallDriver;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendError;
use tokio::task::JoinHandle;

use super::input::{Input, Inputs};
use crate::error::Error;
use crate::settings::Settings;
use agent::{Event, NetfilterEvent, NetfilterRequest};

/// The kernel does not announce a change of these sysctls.
const BRIDGING_POLL: Duration = Duration::from_secs(1);
/// The agent sends one request at a time, and perhaps `Close` or `LastSweep`.
const QUEUED_REQUESTS: usize = 2;
const LONGEST_STOP: Duration = Duration::from_secs(5);

pub(super) struct Netfilter {
    requests: mpsc::Sender<NetfilterRequest>,
    task: JoinHandle<Result<(), SendError<Input>>>,
}

impl Netfilter {
    /// Also returns the [`first_events`].
    pub async fn start(
        settings: &Settings,
        inputs: Inputs,
    ) -> Result<(Self, Vec<NetfilterEvent>), Error> {
        let is_hybrid = is_hybrid(settings);
        let mut client = client(settings)?;
        let first = first_events(settings, &mut client).await?;
        if let Some(NetfilterEvent::Read(Ok(snapshot))) = first.first() {
            let way = match missing_capabilities() {
                None => "with the agent's own capabilities",
                Some(_) => "through root_helper",
            };
            tracing::info!("The iptables_hybrid firewall runs iptables {way}");
            // An agent that was killed while someone followed its drops left them.
            if snapshot.has_copies
                && let Err(cause) = client.remove_copies().await
            {
                tracing::warn!("The NFLOG rules that copied dropped packets stay: {cause}");
            }
            tokio::spawn(watch_bridging(inputs.clone()));
        }
        let (requests, queue) = mpsc::channel(QUEUED_REQUESTS);
        let task = tokio::spawn(serve(client, is_hybrid, queue, inputs));
        Ok((Self { requests, task }, first))
    }

    /// Waits a little for the requests that were made.
    pub async fn finish(self) {
        drop(self.requests);
        if tokio::time::timeout(LONGEST_STOP, self.task).await.is_err() {
            warn_of_unswept(&format!("netfilter is still busy after {LONGEST_STOP:?}"));
        }
    }

    pub fn submit(&self, request: NetfilterRequest) {
        if self.requests.try_send(request).is_err() {
            tracing::error!("A request to netfilter was lost");
        }
    }
}

fn is_hybrid(settings: &Settings) -> bool {
    settings.agent.plan.firewall.enforcer() == FirewallDriver::Hybrid
}

pub(crate) fn client(settings: &Settings) -> Result<Client, Error> {
    let has_sets = is_hybrid(settings) && settings.agent.plan.firewall.ipset;
    Ok(Client::new(
        settings.helper_command("netfilter-helper")?,
        has_sets,
    ))
}

/// What the hybrid driver must know before it plans anything. Nothing is written.
pub(crate) async fn first_events(
    settings: &Settings,
    client: &mut Client,
) -> Result<Vec<NetfilterEvent>, Error> {
    if !is_hybrid(settings) {
        return Ok(Vec::new());
    }
    let snapshot = (client.read().await).map_err(|cause| match missing_capabilities() {
        None => Error::Netfilter(cause),
        Some(missing) => Error::Helper { missing, cause },
    })?;
    Ok(vec![
        NetfilterEvent::Read(Ok(snapshot)),
        NetfilterEvent::Bridging(bridges_are_filtered()),
    ])
}

async fn serve(
    mut client: Client,
    is_hybrid: bool,
    mut queue: mpsc::Receiver<NetfilterRequest>,
    inputs: Inputs,
) -> Result<(), SendError<Input>> {
    let (mut was_read, mut probe_fault) = (true, None);
    loop {
        // The rules are read regularly, and after a helper has been lost.
        if is_hybrid && was_read {
            keep_probing(&mut client, &mut probe_fault).await;
        }
        let event = match queue.recv().await {
            Some(NetfilterRequest::Read) => NetfilterEvent::Read(client.read().await),
            Some(NetfilterRequest::Apply(edits)) => {
                let outcome = client.apply(&edits).await;
                NetfilterEvent::Applied(edits, outcome)
            }
            Some(NetfilterRequest::Sweep { afresh }) => {
                NetfilterEvent::Swept(client.sweep(afresh).await)
            }
            Some(NetfilterRequest::LastSweep) => {
                let mut outcome = client.sweep(true).await;
                while outcome == Ok(None) {
                    outcome = client.sweep(false).await;
                }
                if let Err(error) = outcome {
                    warn_of_unswept(&error.to_string());
                }
                return Ok(());
            }
            Some(NetfilterRequest::Close) | None => return Ok(()),
        };
        was_read = matches!(event, NetfilterEvent::Read(Ok(_)));
        inputs.send(Input::Event(Event::Netfilter(event))).await?;
    }
}

async fn keep_probing(client: &mut Client, last_fault: &mut Option<netfilter::Error>) {
    let fault = client.send_probes().await.err();
    if let Some(fault) = fault.as_ref().filter(|_| fault != *last_fault) {
        tracing::warn!("TCP connections of guests that migrate here may hang: {fault}");
    }
    *last_fault = fault;
}

fn warn_of_unswept(cause: &str) {
    tracing::warn!(
        "Revoked connections may be left in conntrack, since {cause}. Run `ferrule forget-revoked` \
         before starting the stock agent"
    );
}

async fn watch_bridging(inputs: Inputs) -> Result<(), SendError<Input>> {
    let mut told = None;
    loop {
        tokio::time::sleep(BRIDGING_POLL).await;
        let state = bridges_are_filtered();
        if told.replace(state.clone()).as_ref() != Some(&state) {
            let event = Event::Netfilter(NetfilterEvent::Bridging(state));
            inputs.send(Input::Event(event)).await?;
        }
    }
}
