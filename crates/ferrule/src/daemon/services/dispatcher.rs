//! Gives each packet of a guest to a task, within its port's share of tasks.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use openflow::{OfPort, Switch};
use plan::Service;
use plan::service::Asked;
use tokio::io::DuplexStream;
use tokio::sync::{Semaphore, mpsc, watch};

use super::dns::Forwarder;
use super::frame::{Ends, Frame, Guest};
use super::metadata::Proxy;
use super::names::Names;
use super::pace::Pace;
use super::resolvers::{Resolvers, Transport};
use super::{Table, dhcp, tcp};
use crate::daemon::packets::FairQueue;
use crate::settings::Upstreams;

/// For each port and service. What is beyond them is dropped, and the guest sends it again.
const DATAGRAMS_AT_ONCE: usize = 128;
const CONNECTIONS_AT_ONCE: usize = 16;
/// Of either, once slow upstreams hold half of the sockets. The rest then last for every port.
const WHEN_SCARCE: usize = 4;
const QUEUED_SEGMENTS: usize = 32;
/// What has ended is forgotten after this many packets.
const PACKETS_PER_SWEEP: u32 = 1024;

pub(super) struct Packet {
    pub switch: Switch,
    pub ofport: OfPort,
    pub asked: Asked,
    pub frame: Vec<u8>,
}

pub(super) struct Dispatcher {
    table: Table,
    sockets: Arc<Semaphore>,
    all_sockets: usize,
    packet_rate: Option<NonZeroU32>,
    paces: BTreeMap<OfPort, Arc<Pace>>,
    forwarder: Forwarder,
    proxy: Option<Arc<Proxy>>,
    connections: BTreeMap<(model::PortId, OfPort, Ends), mpsc::Sender<Vec<u8>>>,
    /// By whether they are for connections.
    shares: BTreeMap<(OfPort, Asked, bool), Arc<()>>,
}

impl Dispatcher {
    pub fn new(table: Table, names: Names, sockets: Arc<Semaphore>) -> Self {
        Self {
            forwarder: Forwarder {
                resolvers: Resolvers::new(&Default::default(), sockets.clone()).into(),
                names,
            },
            proxy: None,
            all_sockets: sockets.available_permits(),
            packet_rate: None,
            paces: BTreeMap::new(),
            connections: BTreeMap::new(),
            shares: BTreeMap::new(),
            table,
            sockets,
        }
    }

    pub async fn run(
        mut self,
        queue: Arc<FairQueue<Packet>>,
        mut upstreams: watch::Receiver<Upstreams>,
    ) {
        upstreams.mark_changed();
        loop {
            for _ in 0..PACKETS_PER_SWEEP {
                tokio::select! {
                    biased;
                    Ok(()) = upstreams.changed() => self.configure(&upstreams.borrow_and_update()),
                    packet = queue.pop() => drop(self.dispatch(packet)),
                }
                // Otherwise a full queue would use up the ports' shares before any task has run.
                tokio::task::coop::consume_budget().await;
            }
            self.connections.retain(|_, it| !it.is_closed());
            self.shares.retain(|_, it| Arc::strong_count(it) > 1);
            self.paces
                .retain(|&it, _| self.table.find(it, |_| Some(())).is_some());
        }
    }

    fn configure(&mut self, upstreams: &Upstreams) {
        self.packet_rate = upstreams.packet_rate;
        self.paces.clear();
        self.forwarder.resolvers =
            Resolvers::new(&upstreams.resolvers, self.sockets.clone()).into();
        self.proxy = upstreams.nova.as_ref().and_then(|nova| {
            let proxy = Proxy::new(nova.clone(), self.sockets.clone());
            let report =
                |error: &_| tracing::error!("Cannot reach Nova's metadata service: {error}");
            proxy
                .inspect_err(report)
                .map(Arc::new)
                .ok()
                .or(self.proxy.take())
        });
    }

    fn dispatch(&mut self, packet: Packet) -> Option<()> {
        let Packet { ofport, asked, .. } = packet;
        let service = (self.table).find(ofport, |it| it.answers(asked).then(|| it.clone()))?;
        let rate = self.packet_rate?;
        let pace = (self.paces.entry(ofport)).or_insert_with(|| Pace::new(rate).into());
        let guest = Guest {
            pace: pace.clone(),
            switch: packet.switch,
            table: self.table.clone(),
            ofport,
            port: service.port(),
        };
        let forwarder = self.forwarder.clone();
        let datagram = (ofport, asked, false);
        match (Frame::read(&packet.frame)?, service) {
            (Frame::Neighbour(answer), _) => {
                self.spawn(datagram, async move { guest.send(&answer).await })
            }
            (Frame::Udp(ends, request), Service::Dhcp(lease)) => self.spawn(datagram, async move {
                if let Some((ends, answer)) = dhcp::answer(&lease, ends, &request) {
                    guest.send_udp(ends, &answer).await;
                }
            }),
            (Frame::Udp(ends, query), Service::Dns(client)) => self.spawn(datagram, async move {
                if let Some(answer) = forwarder.answer(&client, &query, Transport::Udp).await {
                    guest.send_udp(ends, &answer).await;
                }
            }),
            (Frame::Tcp(ends, segment), Service::Dns(client)) => {
                let pace = guest.pace.clone();
                let serve = |stream| forwarder.serve(client, pace, stream);
                self.connect(guest, asked, ends, segment, serve)
            }
            (Frame::Tcp(ends, segment), Service::Metadata(_)) => {
                let (proxy, asker) = (self.proxy.clone()?, guest.clone());
                let serve = move |stream| proxy.serve(asker, ends.guest, stream);
                self.connect(guest, asked, ends, segment, serve)
            }
            _ => None,
        }
    }

    fn connect<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        guest: Guest,
        asked: Asked,
        ends: Ends,
        segment: Vec<u8>,
        serve: impl FnOnce(DuplexStream) -> F + Send + 'static,
    ) -> Option<()> {
        let key = (guest.port, guest.ofport, ends);
        if let Some(open) = self.connections.get(&key).filter(|it| !it.is_closed()) {
            return open.try_send(segment).ok();
        }
        let (sender, segments) = mpsc::channel(QUEUED_SEGMENTS);
        sender.try_send(segment).ok()?;
        let share = (guest.ofport, asked, true);
        let send = move |packet| guest.clone().send_ip(ends, packet);
        self.spawn(
            share,
            tcp::accept(ends.service.address, segments, send, serve),
        )?;
        self.connections.insert(key, sender);
        Some(())
    }

    fn spawn(
        &mut self,
        share: (OfPort, Asked, bool),
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Option<()> {
        let most = match share {
            _ if self.sockets.available_permits() < self.all_sockets / 2 => WHEN_SCARCE,
            (_, _, true) => CONNECTIONS_AT_ONCE,
            (_, _, false) => DATAGRAMS_AT_ONCE,
        };
        let share = self.shares.entry(share).or_default();
        let place = (Arc::strong_count(share) <= most).then(|| share.clone())?;
        tokio::spawn(async move { (work.await, drop(place)) });
        Some(())
    }
}
