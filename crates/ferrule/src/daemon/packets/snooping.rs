//! IGMP and MLD packet-ins, of which the agent gets only a digest, and at a steady pace.

use std::convert::Infallible;
use std::time::Duration;

use openflow::PacketIn;
use tokio::sync::watch;

use crate::daemon::input::{Input, Inputs};
use agent::{Digest, Event};

const DIGEST_GAP: Duration = Duration::from_millis(100);

/// Where connections put their packet-ins.
#[derive(Clone)]
pub(super) struct Inbox(watch::Sender<Digest>);

impl Inbox {
    pub fn open(inputs: Inputs) -> Self {
        let inbox = Self(watch::Sender::default());
        tokio::spawn(inbox.clone().pass_on(inputs));
        inbox
    }

    pub fn add(&self, packet: &PacketIn<'_>) {
        if let Some(ofport) = packet.fields.get_in_port() {
            self.0.send_modify(|it| it.add(ofport, packet.frame));
        }
    }

    async fn pass_on(self, inputs: Inputs) -> Option<Infallible> {
        let mut news = self.0.subscribe();
        loop {
            news.wait_for(|digest| !digest.is_empty()).await.ok()?;
            let event = Event::Snooped(self.0.send_replace(Digest::default()));
            inputs.send(Input::Event(event)).await.ok()?;
            tokio::time::sleep(DIGEST_GAP).await;
        }
    }
}
