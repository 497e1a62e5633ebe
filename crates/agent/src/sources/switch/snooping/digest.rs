//! What guests have sent in IGMP and MLD, gathered off the control path.

use std::collections::BTreeMap;
use std::time::Duration;

use openflow::{Membership, MembershipFrame, OfPort};
use plan::{Listener, LocalVlan};

/// How many messages and records one listener may send in a [`BUDGET_PERIOD`].
pub(super) const BUDGET: usize = 1000;
pub(super) const BUDGET_PERIOD: Duration = Duration::from_secs(10);

/// Each listener has room of its own, so none can crowd out another.
#[derive(Debug, Default)]
pub struct Digest(pub(super) BTreeMap<Listener, Messages>);

#[derive(Debug, Default)]
pub(super) struct Messages {
    /// Above [`BUDGET`], records may be missing.
    pub cost: usize,
    pub records: Vec<Membership>,
}

impl Digest {
    /// Takes a packet-in. Only an uplink's come with a tag.
    pub fn add(&mut self, ofport: OfPort, frame: &[u8]) {
        let Some(frame) = MembershipFrame::read(frame) else {
            return;
        };
        let listener = LocalVlan::new(frame.vlan).map_or(Listener::Port(ofport), Listener::Uplink);
        let messages = self.0.entry(listener).or_default();
        if messages.cost <= BUDGET {
            let records = frame.records().unwrap_or_default();
            messages.cost += 1 + records.len();
            messages.records.extend(records.into_iter().take(BUDGET));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
