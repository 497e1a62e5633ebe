//! Sharing the one stream of packets that iptables drops among all who follow it.

use std::sync::Arc;

use netfilter::DroppedPacket;
use tokio::sync::{Mutex, broadcast};

use crate::daemon::iptables::Iptables;

const QUEUED_PACKETS: usize = 256;

/// The lock keeps one follower's start from crossing another's end.
#[derive(Clone, Default)]
pub(super) struct IptablesDrops(Arc<Mutex<Option<broadcast::Sender<DroppedPacket>>>>);

/// If the last is dropped and not stopped, the copying lapses by itself.
pub(super) struct Following {
    shared: IptablesDrops,
    iptables: Iptables,
    sender: broadcast::Sender<DroppedPacket>,
    packets: broadcast::Receiver<DroppedPacket>,
}

impl IptablesDrops {
    pub async fn follow(&self, iptables: &Iptables) -> Result<Following, String> {
        let mut shared = self.0.lock().await;
        iptables.follow(true).await?;
        let sender = shared.get_or_insert_with(|| broadcast::Sender::new(QUEUED_PACKETS));
        Ok(Following {
            shared: self.clone(),
            iptables: iptables.clone(),
            sender: sender.clone(),
            packets: sender.subscribe(),
        })
    }
}

impl Following {
    pub async fn dropped_packets(&mut self) -> Result<Vec<DroppedPacket>, String> {
        for packet in self.iptables.dropped_packets().await? {
            self.sender.send(packet).ok();
        }
        let waiting = 0..self.packets.len();
        Ok(waiting
            .filter_map(|_| self.packets.try_recv().ok())
            .collect())
    }

    pub async fn stop(self) {
        let mut shared = self.shared.0.lock().await;
        drop(self.packets);
        if shared.take_if(|it| it.receiver_count() == 0).is_some() {
            self.iptables.follow(false).await.ok();
        }
    }
}
