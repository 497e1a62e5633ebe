//! Sends the TCP probes that a bridge's flows ask for on migrated ports.

use std::sync::Arc;

use openflow::Switch;
use plan::ProbeRoute;
use tokio_util::task::AbortOnDropHandle;

use super::fair_queue::FairQueue;

/// The switch meters each port, so this holds the whole bursts of ten.
const QUEUED_PROBES: usize = 10 * netfilter::PROBE_BURST as usize;

pub(super) struct KeepAlives {
    queue: Arc<FairQueue<(ProbeRoute, Vec<u8>)>>,
    _task: AbortOnDropHandle<()>,
}

impl KeepAlives {
    pub fn start(switch: Switch) -> Self {
        let queue = Arc::new(FairQueue::<(ProbeRoute, Vec<u8>)>::new(QUEUED_PROBES));
        let waiting = queue.clone();
        let task = tokio::spawn(async move {
            loop {
                let (route, probe) = waiting.pop().await;
                if let Err(error) = switch.send_packet(route.from, &route.actions, &probe).await {
                    tracing::debug!("Cannot send a probe: {error}");
                }
            }
        });
        let _task = AbortOnDropHandle::new(task);
        Self { queue, _task }
    }

    /// One that finds no room is made good when the segment is sent again.
    pub fn send_for(&self, segment: &[u8], route: ProbeRoute) {
        if let Some(probe) = netfilter::probe_for(segment) {
            self.queue.push(route.port, (route, probe));
        }
    }
}
