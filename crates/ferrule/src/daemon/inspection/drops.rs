//! What the filters drop: how much, and while it is followed, which packets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use agent::Attachment;
use agent::diagnosis::packets::{Headers, KEPT_BYTES};
use model::{DropReason, Family, PortId};
use openflow::PacketIn;
use plan::BridgeId;
use plan::pipeline::drops;
use plan::pipeline::integration::DROPPED;
use tokio::sync::Mutex;

use super::Inspector;
use super::iptables_drops::Following;
use crate::admin::protocol::{DropCount, DroppedPacket};
use crate::daemon::packets::{Caught, Watch};
use crate::diagnosis::questions::Spoofing;

/// A guest that gets no answer asks again every second.
const SPOOFING_WATCH: Duration = Duration::from_millis(2400);
const POLL: Duration = Duration::from_millis(200);
const SPOOFED_PAIRS: usize = 8;

pub(super) struct Follower {
    /// All, if `None`.
    port: Option<PortId>,
    watch: Watch,
    /// The ports that are followed, and when they were listed.
    ports: Mutex<Option<(Instant, Vec<Attachment>)>>,
    iptables: Mutex<Option<Following>>,
}

fn catch(packet: &PacketIn<'_>) -> Option<Caught> {
    let register = |field| packet.fields.get(field).map_or(0, |(value, _)| value);
    let (port, reason) = drops::labelled(register).filter(|_| packet.table == DROPPED)?;
    let is_own_flood =
        reason == DropReason::IngressRule && packet.fields.get_in_port() == Some(port);
    (!is_own_flood).then(|| Caught {
        port,
        reason: Some(reason),
        frame: packet.frame.iter().copied().take(KEPT_BYTES).collect(),
        length: packet.frame.len(),
    })
}

impl Inspector {
    pub async fn drops(&self) -> Result<Vec<DropCount>, String> {
        self.count_drops().await?;
        let counters = self.counters.lock().await;
        let counts = counters.drops().map(|(port, reason, packets)| DropCount {
            port,
            reason,
            packets,
        });
        Ok(counts.collect())
    }

    async fn follower(&self, port: Option<PortId>) -> Result<Follower, String> {
        let switch = self.switch(BridgeId::Integration).await?;
        Ok(Follower {
            port,
            watch: self.watches.open(switch, catch)?,
            ports: Mutex::default(),
            iptables: Mutex::default(),
        })
    }

    /// Those since the last call with this token.
    pub async fn follow_drops(
        &self,
        token: u64,
        port: Option<PortId>,
    ) -> Result<Vec<DroppedPacket>, String> {
        let follower = match self.followers.renew(token) {
            Some(follower) => follower,
            None => self.followers.begin(token, self.follower(port).await?),
        };
        self.poll(&follower).await
    }

    pub async fn stop_following(&self, token: u64) {
        if let Some(follower) = self.followers.end(token) {
            follower.close().await;
        }
    }

    async fn poll(&self, follower: &Follower) -> Result<Vec<DroppedPacket>, String> {
        let (mut listed, mut iptables) =
            (follower.ports.lock().await, follower.iptables.lock().await);
        let ports = match &mut *listed {
            Some((at, ports)) if at.elapsed() < Watch::RENEWAL => ports,
            stale => {
                let mut ports = self.read(|it| it.attachments()).await?;
                ports.retain(|it| follower.port.is_none_or(|id| id == it.id));
                let ofports = ports.iter().filter_map(|it| it.ofport);
                let flows = ofports.map(|it| (it, follower.watch.slot.drops(it)));
                follower.watch.install(flows.collect()).await?;
                if iptables.is_none() && ports.iter().any(|it| it.tap.is_some()) {
                    *iptables = Some(self.iptables_drops.follow(&self.iptables).await?);
                }
                &stale.insert((Instant::now(), ports)).1
            }
        };
        let dropped = |port: Option<&Attachment>, reason, frame: &[u8]| {
            Some(DroppedPacket {
                port: port?.id,
                reason,
                headers: Headers::read(frame)?,
            })
        };
        let in_flows = std::iter::from_fn(|| follower.watch.try_next()).filter_map(|it| {
            let port = ports.iter().find(|port| port.ofport == Some(it.port));
            dropped(port, it.reason?, &it.frame)
        });
        let mut packets = Vec::from_iter(in_flows);
        if let Some(following) = &mut *iptables {
            packets.extend(
                following
                    .dropped_packets()
                    .await?
                    .into_iter()
                    .filter_map(|it| {
                        let port = ports.iter().find(|port| port.tap == Some(it.guest));
                        dropped(port, it.reason, &it.frame)
                    }),
            );
        }
        Ok(packets)
    }

    /// Whether the guest sends from addresses that are not its port's. If it ever has, this listens
    /// for a while.
    pub(super) async fn spoofing(&self, port: PortId, family: Family) -> Result<Spoofing, String> {
        let reason = match family {
            Family::V4 => DropReason::SpoofedSource,
            Family::V6 => DropReason::SpoofedIpv6Source,
        };
        self.count_drops().await?;
        let (packets, is_recent) =
            self.counters
                .lock()
                .await
                .drops_of(port, reason, Instant::now());
        let mut seen = BTreeSet::new();
        if packets > 0 {
            let (follower, start) = (self.follower(Some(port)).await?, Instant::now());
            while start.elapsed() < SPOOFING_WATCH {
                tokio::time::sleep(POLL.min(start.elapsed())).await;
                let spoofed = self
                    .poll(&follower)
                    .await?
                    .into_iter()
                    .filter(|it| it.reason == reason);
                let pairs = spoofed.filter_map(|it| it.headers.source.zip(it.headers.destination));
                // A guest that has no address yet asks whether one is free.
                let pairs = pairs.filter(|(source, _)| !source.is_unspecified());
                seen.extend(pairs.take(SPOOFED_PAIRS - seen.len()));
            }
            follower.close().await;
        }
        Ok(Spoofing {
            packets,
            is_recent,
            seen: seen.into_iter().collect(),
        })
    }
}

impl Follower {
    async fn close(&self) {
        if let Some(following) = self.iptables.lock().await.take() {
            following.stop().await;
        }
        self.watch.close().await;
    }
}
