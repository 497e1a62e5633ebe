//! Real frames over the path that guests use: between two agents, and to a DHCP agent's server.
//!
//! They have the guests' own MACs, so the fabric forwards them as it would theirs and learns nothing
//! new. A flow on every Ferrule host keeps their ethertype from guests.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use agent::OpenPort;
use agent::diagnosis::packets::{self, SMALLEST_PAYLOAD};
use agent::diagnosis::{BridgeWiring, Station};
use model::{DeviceOwner, MacAddr, Peer, PortId, SegmentType};
use openflow::{Action, OfPort, PacketIn};
use plan::BridgeId;
use plan::pipeline::watch;
use tokio::time::{Instant, timeout_at};

use super::{Inspector, text};
use crate::daemon::packets::{Caught, Watch};

const HEARING: Duration = Duration::from_millis(300);
/// An OpenFlow message has room for no more.
const LARGEST_PAYLOAD: u16 = 60_000;
const DHCP_TRIES: usize = 3;
const DHCP_PATIENCE: Duration = Duration::from_millis(800);
const NORMAL: Action = Action::Output(OfPort::NORMAL);

pub(super) struct Listener {
    watch: Watch,
    /// The size of the largest payload that has come.
    largest: AtomicUsize,
}

struct Path {
    port: OpenPort,
    uplink: BridgeWiring,
    /// The integration bridge's end of the link to it.
    link: OfPort,
}

impl Inspector {
    async fn open_port(&self, id: PortId) -> Result<OpenPort, String> {
        let port = self.read(move |it| it.open_port(id)).await?;
        port.map_err(|fault| fault.detail)
    }

    async fn path(&self, id: PortId) -> Result<Path, String> {
        let port = self.open_port(id).await?;
        let found = self.read(move |it| {
            let planner = it.planner();
            let uplink = it.wiring(planner.config().uplink(&port.segment)?)?;
            let link = planner.uplink_ofport(planner.segment_on(port.vlan)?)?;
            Some(Path { port, uplink, link })
        });
        (found.await?).ok_or_else(|| "the port's network has no way out of this host".into())
    }

    /// Takes the probes from `sender` to a port, which are for no guest, from now on.
    pub(super) async fn listen(
        &self,
        token: u64,
        port: PortId,
        sender: MacAddr,
    ) -> Result<(), String> {
        let Path { port, uplink, link } = self.path(port).await?;
        let own = port.mac()?;
        let catch = move |packet: &PacketIn<'_>| {
            let (_, length) = packets::read_path_probe(packet.frame).filter(|it| it.0 == token)?;
            Some(Caught {
                port: link,
                reason: None,
                frame: Vec::new(),
                length,
            })
        };
        let watch = self
            .watches
            .open(self.switch(BridgeId::Integration).await?, catch)?;
        let mut tag = Some(port.vlan.tag());
        if let SegmentType::Provider { vlan, .. } = port.segment {
            tag = vlan;
            // If the guest has been silent, this tells the next switch where it is, so that no probe is
            // flooded there. That switch forwards no frame whose addressee is its sender.
            let frame = packets::path_probe([own, own], vlan, 0, SMALLEST_PAYLOAD);
            let switch = self.switch_of(uplink.connection)?;
            (switch
                .send_packet(OfPort::CONTROLLER, &[NORMAL], &frame)
                .await)
                .map_err(text)?;
        }
        watch
            .install(vec![(link, watch.slot.probes(link, tag, [sender, own]))])
            .await?;
        let largest = AtomicUsize::new(0);
        self.listeners.begin(token, Listener { watch, largest });
        Ok(())
    }

    /// One probe of the smallest size, and one of the network's MTU.
    pub(super) async fn send_probes(
        &self,
        token: u64,
        port: PortId,
        to: Station,
    ) -> Result<(), String> {
        let Path { port, uplink, .. } = self.path(port).await?;
        let macs = [port.mac()?, to.mac.ok_or("the addressee has no MAC")?];
        let (tag, actions) = match port.segment {
            SegmentType::Provider { vlan, .. } => (vlan, vec![NORMAL]),
            SegmentType::Tunnel { kind, key } => {
                // Not by br-tun's tables, which may flood it to hosts that would hand it to guests.
                let tunnel = to
                    .endpoint
                    .and_then(|address| uplink.tunnel_to(Peer { kind, address }));
                let tunnel = tunnel.ok_or("there is no tunnel to the other host")?;
                (
                    None,
                    vec![Action::set_tunnel(key.into()), Action::Output(tunnel)],
                )
            }
            SegmentType::Local => return Err("a local network reaches no other host".into()),
        };
        let full = port.mtu.map(|mtu| mtu.min(LARGEST_PAYLOAD.into()) as u16);
        let switch = self.switch_of(uplink.connection)?;
        for size in [SMALLEST_PAYLOAD].into_iter().chain(full) {
            let frame = packets::path_probe(macs, tag, token, size);
            (switch
                .send_packet(OfPort::CONTROLLER, &actions, &frame)
                .await)
                .map_err(text)?;
        }
        Ok(())
    }

    /// The largest payload so far, after a short wait for one of the size that is `wanted`.
    pub(super) async fn heard(&self, token: u64, wanted: usize) -> Result<usize, String> {
        let listener = self
            .listeners
            .renew(token)
            .ok_or("the agent has stopped listening")?;
        let (end, largest) = (Instant::now() + HEARING, &listener.largest);
        while largest.load(Ordering::Relaxed) < wanted
            && let Ok(probe) = timeout_at(end, listener.watch.next()).await
        {
            largest.fetch_max(probe.length, Ordering::Relaxed);
        }
        Ok(largest.load(Ordering::Relaxed))
    }

    pub(super) async fn stop_listening(&self, token: u64) {
        if let Some(listener) = self.listeners.end(token) {
            listener.watch.close().await;
        }
    }

    /// Whether the server behind a DHCP agent's port would make `client` an offer.
    pub(super) async fn ask_dhcp(&self, server: PortId, client: MacAddr) -> Result<bool, String> {
        let server = self.open_port(server).await?;
        if server
            .port
            .as_ref()
            .is_none_or(|it| it.device_owner.as_str() != DeviceOwner::DHCP)
        {
            return Err("only a DHCP agent's port is sent a request".into());
        }
        let (port, id) = (server.ofport, fastrand::u32(..));
        let catch = move |packet: &PacketIn<'_>| {
            let is_for_client = packet.frame.starts_with(client.as_bytes());
            (packet.fields.get_in_port() == Some(port) && is_for_client && packet.table == 0).then(
                || Caught {
                    port,
                    reason: None,
                    frame: packet.frame.to_vec(),
                    length: packet.frame.len(),
                },
            )
        };
        let watch = self
            .watches
            .open(self.switch(BridgeId::Integration).await?, catch)?;
        watch
            .install(vec![(port, watch.slot.dhcp_answers(port, client))])
            .await?;
        let discover = packets::dhcp_discover([client, server.mac()?], id);
        let mut is_answered = false;
        for round in 0..=DHCP_TRIES {
            let (switch, deliver) = (&watch.switch, [Action::Output(port)]);
            // The first only waits: a cached flow of the datapath would still hand the offer to the guest.
            if round > 0 {
                let sending = switch.send_packet(OfPort::CONTROLLER, &deliver, &discover);
                sending.await.map_err(text)?;
            }
            let end = Instant::now() + DHCP_PATIENCE;
            while !is_answered && let Ok(answer) = timeout_at(end, watch.next()).await {
                is_answered = packets::read_dhcp_id(&answer.frame) == Some(id);
                // The guest may be asking for itself meanwhile.
                if !is_answered {
                    (switch
                        .send_packet(port, &watch::resume(), &answer.frame)
                        .await)
                        .map_err(text)?;
                }
            }
            if is_answered {
                break;
            }
        }
        watch.close().await;
        Ok(is_answered)
    }
}
