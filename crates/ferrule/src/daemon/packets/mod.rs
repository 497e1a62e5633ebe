//! Packets that flows copy to the agent. None reaches the task that owns the agent: a connection's
//! task only puts each in the bounded queue of the task that it is for.

mod fair_queue;
mod keep_alives;
mod snooping;
mod watches;

use openflow::{PacketIn, Switch};
use plan::ProbeRoute;
use plan::pipeline::{CONTROLLER, watch};

use self::keep_alives::KeepAlives;
use self::snooping::Inbox;
pub(crate) use self::watches::{Caught, Watch, Watches};
use super::input::Inputs;

#[derive(Clone)]
pub(super) struct Packets {
    snooping: Inbox,
    watches: Watches,
}

impl Packets {
    pub fn new(inputs: Inputs, watches: Watches) -> Self {
        let snooping = Inbox::open(inputs);
        Self { snooping, watches }
    }

    /// Takes a bridge's packets for as long as its connection lasts.
    pub async fn attend(self, switch: &Switch) -> Result<(), openflow::Error> {
        let keep_alives = KeepAlives::start(switch.clone());
        let sort = move |packet: PacketIn<'_>| {
            if watch::has_cookie(packet.cookie) {
                self.watches.offer(&packet);
            } else if let Some(route) = ProbeRoute::of(&packet) {
                keep_alives.send_for(packet.frame, route);
            } else {
                self.snooping.add(&packet);
            }
        };
        switch.handle_packets(CONTROLLER, sort).await
    }
}
