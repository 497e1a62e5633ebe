//! Packets that flows copy to the agent. None reaches the task that owns the agent: a connection's
//! task only puts each in the bounded queue of the task that it is for.

mod fair_queue;
mod keep_alives;
mod snooping;
mod watches;

use openflow::{PacketIn, Switch};
use plan::ProbeRoute;
use plan::pipeline::{CONTROLLER, watch};
use plan::service::Asked;

pub(super) use self::fair_queue::FairQueue;
use self::keep_alives::KeepAlives;
use self::snooping::Inbox;
pub(crate) use self::watches::{Caught, Watch, Watches};
use super::input::Inputs;
use super::services::Services;

#[derive(Clone)]
pub(super) struct Packets {
    snooping: Inbox,
    watches: Watches,
    services: Services,
}

impl Packets {
    pub fn new(inputs: Inputs, watches: Watches, services: Services) -> Self {
        let snooping = Inbox::open(inputs);
        Self {
            snooping,
            watches,
            services,
        }
    }

    /// Takes a bridge's packets for as long as its connection lasts.
    pub async fn attend(self, switch: &Switch) -> Result<(), openflow::Error> {
        let keep_alives = KeepAlives::start(switch.clone());
        let own = switch.clone();
        let sort = move |packet: PacketIn<'_>| {
            if watch::has_cookie(packet.cookie) {
                self.watches.offer(&packet);
            } else if let Some((ofport, asked)) = Asked::by(&packet) {
                self.services.offer(&own, ofport, asked, packet.frame);
            } else if let Some((ofport, decision)) = plan::logged_decision(&packet) {
                self.services.log.offer(ofport, decision, packet.frame);
            } else if let Some(route) = ProbeRoute::of(&packet) {
                keep_alives.send_for(packet.frame, route);
            } else {
                self.snooping.add(&packet);
            }
        };
        switch.handle_packets(CONTROLLER, sort).await
    }
}
