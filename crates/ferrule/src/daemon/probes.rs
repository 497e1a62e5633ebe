//! Sends the probes that a bridge's flows ask for. The agent hears nothing of them.

use openflow::Switch;
use plan::ProbeRoute;
use tokio::sync::mpsc;

/// The switch meters each port, so this holds the whole bursts of ten.
const QUEUED_PROBES: usize = 10 * netfilter::PROBE_BURST as usize;

/// Its task ends when this is dropped.
pub(super) struct Probes(mpsc::Sender<(ProbeRoute, Vec<u8>)>);

impl Probes {
    pub fn start(switch: Switch) -> Self {
        let (sender, mut queue) = mpsc::channel::<(ProbeRoute, Vec<u8>)>(QUEUED_PROBES);
        tokio::spawn(async move {
            while let Some((route, probe)) = queue.recv().await {
                if let Err(error) = switch.send_packet(route.from, &route.actions, &probe).await {
                    tracing::debug!("Cannot send a probe: {error}");
                }
            }
        });
        Self(sender)
    }

    /// One that finds no room is made good when the segment is sent again.
    pub fn send_for(&self, segment: &[u8], route: ProbeRoute) {
        if let Some(probe) = netfilter::probe_for(segment) {
            self.0.try_send((route, probe)).ok();
        }
    }
}
