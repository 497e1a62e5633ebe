//! The OpenFlow listener, and the connections that bridges make to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use openflow::{CommitError, FlowEvent, FlowMod, MeterMod, Switch, Timeouts};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};

use super::input::{Input, Inputs};
use super::packets::{Packets, Watches};
use super::services::Services;
use crate::error::Error;
use crate::settings::Settings;
use agent::{BridgeEvent, BridgeIdentity, ConnectionId, Event};

const MOST_CONNECTIONS: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// The connections, for tasks that question a bridge themselves.
pub(super) type Switches = watch::Receiver<BTreeMap<ConnectionId, Switch>>;

pub(super) struct Connections {
    switches: watch::Sender<BTreeMap<ConnectionId, Switch>>,
    pub watches: Watches,
    inputs: Inputs,
}

impl Connections {
    pub async fn listen(
        settings: &Settings,
        inputs: Inputs,
        services: Services,
    ) -> Result<Self, Error> {
        let address = settings.of_listen;
        // Tokio sets SO_REUSEADDR, so the leftovers of an earlier run do not fail this.
        let listener = TcpListener::bind(address)
            .await
            .map_err(|cause| Error::Listen { address, cause })?;
        let probe = Some(settings.agent.plan.inactivity_probe).filter(|probe| !probe.is_zero());
        let request = settings.of_request_timeout;
        let timeouts = Timeouts { request, probe };
        let watches = Watches::default();
        let packets = Packets::new(inputs.clone(), watches.clone(), services);
        tokio::spawn(accept(listener, timeouts, inputs.clone(), packets));
        Ok(Self {
            switches: watch::Sender::default(),
            watches,
            inputs,
        })
    }

    pub fn switches(&self) -> Switches {
        self.switches.subscribe()
    }

    pub fn connected(&mut self, id: ConnectionId, switch: Switch) -> Event {
        let identity = identity_of(&switch);
        self.switches.send_modify(|it| drop(it.insert(id, switch)));
        Event::Bridge(id, BridgeEvent::Connected(identity))
    }

    pub fn disconnect(&mut self, id: ConnectionId) {
        self.switches.send_modify(|switches| {
            if let Some(switch) = switches.remove(&id) {
                switch.close();
            }
        });
    }

    pub fn dump(&self, id: ConnectionId) {
        self.request(id, |switch| async move {
            switch.dump_flows().await.map(BridgeEvent::Dumped)
        });
    }

    pub fn flush_zone(&self, id: ConnectionId, zone: u16) {
        self.request(id, |switch| async move {
            switch.flush_conntrack_zone(zone).await?;
            Ok(BridgeEvent::ZoneFlushed)
        });
    }

    pub fn commit(&self, id: ConnectionId, changes: Vec<FlowMod>) {
        self.request(id, |switch| async move {
            match switch.commit(&changes).await {
                Ok(()) => Ok(BridgeEvent::Committed),
                Err(CommitError::Rejected { index, reason }) => {
                    Ok(BridgeEvent::Rejected { index, reason })
                }
                Err(CommitError::Failed(error)) => Err(error),
            }
        });
    }

    pub fn change_meters(&self, id: ConnectionId, changes: Vec<MeterMod>) {
        self.request(id, |switch| async move {
            let refusal = match switch.change_meters(&changes).await {
                Ok(()) => None,
                Err(openflow::Error::Refused { reason, .. }) => Some(reason),
                Err(error) => return Err(error),
            };
            Ok(BridgeEvent::Meters(switch.dump_meters().await?, refusal))
        });
    }

    /// A request that fails ends the connection: the bridge dials in again and is read afresh.
    fn request<F>(&self, id: ConnectionId, request: impl FnOnce(Switch) -> F)
    where
        F: Future<Output = Result<BridgeEvent, openflow::Error>> + Send + 'static,
    {
        let Some(switch) = self.switches.borrow().get(&id).cloned() else {
            return;
        };
        let (request, inputs) = (request(switch), self.inputs.clone());
        tokio::spawn(async move {
            let event = request.await.unwrap_or_else(|error| BridgeEvent::Closed {
                reason: error.to_string(),
            });
            let input = Input::Event(Event::Bridge(id, event));
            inputs.send(input).await.ok();
        });
    }
}

pub(super) fn identity_of(switch: &Switch) -> BridgeIdentity {
    BridgeIdentity {
        datapath_id: switch.datapath_id(),
        local_port: switch.local_port_name().map(str::to_owned),
    }
}

async fn accept(listener: TcpListener, timeouts: Timeouts, inputs: Inputs, packets: Packets) {
    let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    for id in (0..).map(ConnectionId) {
        let Ok(place) = room.clone().acquire_owned().await else {
            return;
        };
        match listener.accept().await {
            Ok((stream, _)) => {
                let attending = attend(id, stream, timeouts, inputs.clone(), packets.clone());
                tokio::spawn(async move { (attending.await, place) });
            }
            Err(error) => {
                tracing::error!("Cannot accept an OpenFlow connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn attend(
    id: ConnectionId,
    stream: TcpStream,
    timeouts: Timeouts,
    inputs: Inputs,
    packets: Packets,
) {
    let switch = match Switch::handshake(stream, timeouts).await {
        Ok(switch) => switch,
        Err(error) => return tracing::warn!("Refused an OpenFlow connection: {error}"),
    };
    // Nothing comes until flows send it, which a reload can bring about.
    if let Err(error) = packets.attend(&switch).await {
        // The probes' task would keep it open.
        switch.close();
        return tracing::warn!("Cannot ask a bridge for the packets that flows copy: {error}");
    }
    let tell = |event| inputs.send(Input::Event(Event::Bridge(id, event)));
    // The watch begins before the bridge is first dumped, so that no change falls between the two.
    let watch = switch.watch_flows().await;
    if let Err(openflow::Error::Refused { .. }) = watch {
        tell(BridgeEvent::Unwatched).await.ok();
    }
    let connected = Input::BridgeConnected(id, switch.clone());
    inputs.send(connected).await.ok();
    if let Ok(mut watch) = watch {
        while let Some(news) = watch.next().await {
            let flow = match news {
                FlowEvent::Changed(flow) => Some(flow),
                FlowEvent::Missed => None,
            };
            tell(BridgeEvent::Disturbed(flow)).await.ok();
        }
    }
    let reason = switch.closed().await.to_string();
    tell(BridgeEvent::Closed { reason }).await.ok();
}
