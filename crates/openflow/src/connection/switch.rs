//! Requests to a connected switch.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::{Mutex, oneshot};

use super::driver::{self, DriverHandle};
use super::session::{Command, Exchange, Replies};
use super::watch::{self, FlowWatch};
use crate::wire::flow::{dump_request, monitor_request, put_change, put_temporary};
use crate::wire::message::{self, BundleStep, Xid, kind, multipart};
use crate::wire::{meter, port};
use crate::{
    Action, CommitError, CountedFlow, Error, Flow, FlowMod, InstalledFlow, InstalledMeter,
    MeterMod, OfPort, PacketIn, PortCounters,
};

/// A bundle is encoded in pieces of about this size, so it is never in memory whole.
const CHUNK_SIZE: usize = 32 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The limit for the handshake and for each dump, commit or flush. Passing it closes the
    /// connection.
    pub request: Duration,
    /// Probe a switch that is silent for this long, and close if it stays so for as long again.
    pub probe: Option<Duration>,
}

/// One bridge's connection. It closes when the last clone is dropped.
///
/// Requests run one at a time, in the order of asking. Dropping one midway leaves the connection
/// good; a dropped commit is applied in full or not at all.
#[derive(Clone, Debug)]
pub struct Switch(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    datapath_id: u64,
    local_port_name: Option<String>,
    driver: DriverHandle,
    request_timeout: Duration,
    /// Held for the length of a request.
    next_xid: Mutex<Xid>,
}

impl Switch {
    /// Agrees on OpenFlow 1.4 with a peer that has connected, and asks for its identity.
    ///
    /// It sets neither a role nor the switch configuration: a primary role would lock other
    /// controllers out, and the configuration holds the whole bridge's fragment handling.
    pub async fn handshake(stream: TcpStream, timeouts: Timeouts) -> Result<Self, Error> {
        stream.set_nodelay(true)?;
        let mut shared = Shared {
            datapath_id: 0,
            local_port_name: None,
            driver: driver::spawn(stream, timeouts.probe),
            request_timeout: timeouts.request,
            next_xid: Mutex::new(1),
        };
        let questions = |xid| {
            let features = message::plain(kind::FEATURES_REQUEST, xid, &[]);
            let ports = message::multipart_request(xid, multipart::PORTS, &[]);
            [features, ports].concat()
        };
        let replies = shared.ask("the handshake", questions).await?;
        shared.datapath_id = replies
            .datapath_id
            .ok_or(Error::Protocol("it did not send its features"))?;
        shared.local_port_name = replies.local_port_name;
        Ok(Self(Arc::new(shared)))
    }

    pub fn datapath_id(&self) -> u64 {
        self.0.datapath_id
    }

    /// The name of the bridge's own port, which is the bridge's name cut to 15 bytes.
    pub fn local_port_name(&self) -> Option<&str> {
        self.0.local_port_name.as_deref()
    }

    /// Every flow on the bridge, in no particular order.
    pub async fn dump_flows(&self) -> Result<Vec<InstalledFlow>, Error> {
        let flows = self.count_flows(None).await?;
        Ok(flows.into_iter().map(|it| it.installed).collect())
    }

    /// The flows of one table or of all, with their counters.
    pub async fn count_flows(&self, table: Option<u8>) -> Result<Vec<CountedFlow>, Error> {
        let request = |xid| dump_request(xid, table);
        let replies = self.0.ask("a flow dump", request).await?;
        if !replies.dump_finished {
            return Err(self.0.fail(Error::Protocol("a flow dump ended early")));
        }
        Ok(replies.flows)
    }

    pub async fn count_ports(&self) -> Result<Vec<PortCounters>, Error> {
        let replies = self.0.ask("port statistics", port::statistics_request);
        Ok(replies.await?.ports)
    }

    /// Adds flows one by one, which the switch removes after `seconds`, and returns after a barrier.
    pub async fn add_temporary_flows(
        &self,
        flows: &[Flow],
        cookie: u64,
        seconds: u16,
    ) -> Result<(), Error> {
        let (request, mut unsendable) = ("a temporary flow", None);
        let messages = |xid| {
            let mut out = Vec::new();
            let put = |flow| put_temporary(&mut out, xid, flow, cookie, seconds);
            unsendable = flows.iter().try_for_each(put).err();
            unsendable.map_or(out, |_| Vec::new())
        };
        self.0.ask(request, messages).await?;
        unsendable.map_or(Ok(()), |error| {
            let reason = error.to_string();
            Err(Error::Refused { request, reason })
        })
    }

    /// Reports every later change to the flows that is not made over this connection.
    ///
    /// A second watch ends the first. Open vSwitch before 3.0 gives [`Error::Refused`], which leaves
    /// the connection good.
    pub async fn watch_flows(&self) -> Result<FlowWatch, Error> {
        let (feed, watch) = watch::channel();
        self.0.driver.send(Command::Watch(feed)).await?;
        self.0.ask("a flow monitor", monitor_request).await?;
        Ok(watch)
    }

    /// Takes the controller id `id`, and from then on hands `handler` each frame that
    /// [`Action::Controller`] copies to it.
    ///
    /// The handler runs in the connection's task, so it must be quick and never wait.
    pub async fn handle_packets(
        &self,
        id: u16,
        handler: impl FnMut(PacketIn<'_>) + Send + 'static,
    ) -> Result<(), Error> {
        let command = Command::HandlePackets(Box::new(handler));
        self.0.driver.send(command).await?;
        let request = |xid| message::set_controller_id(xid, id);
        self.0.ask("a controller id", request).await.map(drop)
    }

    /// Has the switch apply `actions` to a frame, as if it had come in by `from`. This waits for no
    /// request and for no answer, so it does not tell whether the switch did.
    pub async fn send_packet(
        &self,
        from: OfPort,
        actions: &[Action],
        frame: &[u8],
    ) -> Result<(), Error> {
        let message =
            message::packet_out(from, actions, frame).map_err(|error| Error::Refused {
                request: "a packet",
                reason: error.to_string(),
            })?;
        self.0.driver.send(Command::Send(message)).await
    }

    /// Applies all of the changes, in order and atomically, or none. Returns after a barrier.
    pub async fn commit(&self, changes: &[FlowMod]) -> Result<(), CommitError> {
        let mut next_xid = self.0.next_xid.lock().await;
        let bundle = self.0.commit(&mut next_xid, changes);
        let outcome = self.0.within_limit("a bundle", bundle).await;
        if let Err(CommitError::Failed(reason)) = &outcome {
            self.0.driver.ending.set(reason.clone());
        }
        outcome
    }

    /// Every meter on the bridge, in no particular order.
    pub async fn dump_meters(&self) -> Result<Vec<InstalledMeter>, Error> {
        let replies = self.0.ask("a meter dump", meter::dump_requests).await?;
        (replies.meters.finish())
            .ok_or_else(|| self.0.fail(Error::Protocol("a meter dump ended early")))
    }

    pub async fn count_meters(&self) -> Result<Vec<crate::MeterCounters>, Error> {
        let replies = self.0.ask("a meter dump", meter::dump_requests).await?;
        Ok(replies.meters.counters)
    }

    /// Applies each change by itself, and returns after a barrier. [`Error::Refused`] tells of the
    /// first that failed, and leaves the connection good.
    pub async fn change_meters(&self, changes: &[MeterMod]) -> Result<(), Error> {
        let request = |xid| {
            changes
                .iter()
                .flat_map(|&change| meter::change(xid, change))
                .collect()
        };
        self.0.ask("a meter change", request).await.map(drop)
    }

    /// Forgets every tracked connection in a zone, for all bridges on this one's datapath.
    pub async fn flush_conntrack_zone(&self, zone: u16) -> Result<(), Error> {
        let request = |xid| message::flush_conntrack_zone(xid, zone);
        self.0.ask("a conntrack flush", request).await.map(drop)
    }

    /// Waits for the connection to end, and says why it did. Cancel safe.
    pub async fn closed(&self) -> Error {
        self.0.driver.ending.wait().await
    }

    pub fn close(&self) {
        self.0.driver.ending.set(Error::Closed);
    }
}

impl Shared {
    /// One round trip, which fails if the switch refuses any of it.
    async fn ask(
        &self,
        request: &'static str,
        messages: impl FnOnce(Xid) -> Vec<u8>,
    ) -> Result<Replies, Error> {
        let mut next_xid = self.next_xid.lock().await;
        let exchange = reserve(&mut next_xid, 1);
        let round_trip = async {
            let replies = self.expect(exchange).await?;
            self.finish(exchange, messages(exchange.first), replies)
                .await
        };
        let replies = self.within_limit(request, round_trip).await?;
        match replies.first_refusal {
            None => Ok(replies),
            Some((_, refusal)) => Err(Error::Refused {
                request,
                reason: refusal.to_string(),
            }),
        }
    }

    /// Takes two round trips, since the commit must wait until every addition is known to be good.
    /// OVS leaves a refused addition out and would commit the rest. It also drops a bundle that
    /// is idle for 10 s, and lets the next addition start a new one under the same id.
    async fn commit(&self, next_xid: &mut Xid, changes: &[FlowMod]) -> Result<(), CommitError> {
        let filling = reserve(next_xid, changes.len() + 1);
        let committing = reserve(next_xid, 1);
        // A fresh id keeps this bundle apart from one that was abandoned.
        let bundle = filling.first;
        let control = |step| message::bundle_control(committing.first, bundle, step);

        if let Err(error) = self.fill(filling, bundle, changes).await {
            self.driver
                .send(Command::Send(control(BundleStep::Discard)))
                .await?;
            return Err(error);
        }

        // A change that fails now is reported under the id that it was added with.
        let whole = Exchange {
            first: filling.first,
            barrier: committing.barrier,
        };
        let replies = self.expect(whole).await?;
        let replies = self
            .finish(whole, control(BundleStep::Commit), replies)
            .await?;
        check_bundle(&replies, bundle, changes)?;
        if !replies.committed {
            return Err(Error::Protocol("it did not confirm a commit").into());
        }
        Ok(())
    }

    async fn fill(
        &self,
        exchange: Exchange,
        bundle: u32,
        changes: &[FlowMod],
    ) -> Result<(), CommitError> {
        let replies = self.expect(exchange).await?;
        let mut xid = exchange.first;
        let mut chunk = message::bundle_control(xid, bundle, BundleStep::Open);
        for (index, change) in changes.iter().enumerate() {
            xid = xid.wrapping_add(1);
            put_change(&mut chunk, xid, bundle, change).map_err(|error| {
                let reason = error.to_string();
                CommitError::Rejected { index, reason }
            })?;
            if chunk.len() >= CHUNK_SIZE {
                let full = std::mem::take(&mut chunk);
                self.driver.send(Command::Send(full)).await?;
            }
        }
        let replies = self.finish(exchange, chunk, replies).await?;
        check_bundle(&replies, exchange.first, changes)
    }

    async fn expect(&self, exchange: Exchange) -> Result<oneshot::Receiver<Replies>, Error> {
        let (done, replies) = oneshot::channel();
        self.driver.send(Command::Expect(exchange, done)).await?;
        Ok(replies)
    }

    /// Sends the last messages of an exchange and its barrier, and waits for the replies.
    async fn finish(
        &self,
        exchange: Exchange,
        mut messages: Vec<u8>,
        replies: oneshot::Receiver<Replies>,
    ) -> Result<Replies, Error> {
        messages.extend(message::plain(kind::BARRIER_REQUEST, exchange.barrier, &[]));
        self.driver.send(Command::Send(messages)).await?;
        match replies.await {
            Ok(replies) => Ok(replies),
            Err(_) => Err(self.driver.ending.wait().await),
        }
    }

    async fn within_limit<T, E: From<Error>>(
        &self,
        request: &'static str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let limit = self.request_timeout;
        tokio::time::timeout(limit, work)
            .await
            .unwrap_or_else(|_| Err(self.fail(Error::Timeout { request, limit }).into()))
    }

    fn fail(&self, reason: Error) -> Error {
        self.driver.ending.set(reason.clone());
        reason
    }
}

/// Takes ids for `requests` messages and the barrier after them.
fn reserve(next_xid: &mut Xid, requests: usize) -> Exchange {
    let first = *next_xid;
    let barrier = first.wrapping_add(requests as Xid);
    *next_xid = barrier.wrapping_add(1);
    Exchange { first, barrier }
}

/// Traces a refusal back to its change. The changes' ids follow that of the opening message.
fn check_bundle(replies: &Replies, opening: Xid, changes: &[FlowMod]) -> Result<(), CommitError> {
    let Some((xid, refusal)) = replies.first_refusal else {
        return Ok(());
    };
    let index = xid.wrapping_sub(opening).wrapping_sub(1) as usize;
    let reason = refusal.to_string();
    if index < changes.len() && !refusal.spares_the_flow() && !replies.committed {
        return Err(CommitError::Rejected { index, reason });
    }
    let request = "a bundle";
    Err(Error::Refused { request, reason }.into())
}
