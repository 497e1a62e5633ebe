//! Finding ports that the server shows up on this host, though they are not on its switch: those
//! unplugged while no agent ran, and those whose last report was lost or overtaken.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use neutron::api::{Filter, Reply, Request};
use neutron::{Cache, Port, PortId, ResourceType};

use super::statuses::Statuses;
use super::{Purpose, expect};
use crate::agent::backlog::{Backlog, Batch};
use crate::agent::{CallError, Effect, Turn};

/// The server's news of a port and the switch's may come in either order.
const GRACE: Duration = Duration::from_secs(3);
/// The server can make a port ACTIVE before it is plugged, and the L3 agent takes its time.
const GRACE_FOR_NEWCOMERS: Duration = Duration::from_secs(90);

pub(super) struct Unplugged {
    listing: Backlog<()>,
    has_audited: bool,
    /// Those that only a listing has named, until their objects come.
    listed: BTreeSet<PortId>,
    suspects: BTreeMap<PortId, Instant>,
}

impl Unplugged {
    pub fn new() -> Self {
        let mut listing = Backlog::default();
        listing.add(());
        Self {
            listing,
            has_audited: false,
            listed: BTreeSet::new(),
            suspects: BTreeMap::new(),
        }
    }

    pub fn hurry(&mut self) {
        self.listing.hurry();
    }

    /// An earlier agent's report may have been handled after the first listing. Any later one is
    /// this agent's, about a port that the cache keeps.
    pub fn audit(&mut self) {
        if !std::mem::replace(&mut self.has_audited, true) {
            self.listing.add(());
        }
    }

    /// Takes each change of a port that is not plugged.
    pub fn changed(&mut self, id: PortId, port: Option<&Port>, host: &str, turn: &Turn) {
        let was_listed = self.listed.remove(&id);
        let Some(port) = port.filter(|port| port.is_active_on(host)) else {
            self.suspects.remove(&id);
            return;
        };
        let grace = match was_listed && !port.is_trusted() {
            true => GRACE,
            false => GRACE_FOR_NEWCOMERS,
        };
        self.suspects.entry(id).or_insert(turn.now + grace);
    }

    pub fn list(&mut self, turn: &mut Turn) {
        if let Some(batch) = self.listing.take(turn, 1, |_| true) {
            let request = Request::Pull {
                kind: ResourceType::Port,
                version: None,
                filter: Filter::ActiveOnHost,
            };
            (turn.effects).push(Effect::Call(Purpose::ActivePorts(batch), request));
        }
    }

    pub fn listed(
        &mut self,
        batch: Batch<()>,
        result: Result<Reply, CallError>,
        cache: &mut Cache,
        turn: &mut Turn,
    ) {
        match expect(result, Reply::into_objects) {
            Ok(ports) => {
                let ids = ports.0.iter().map(|port| PortId(port.id));
                self.listed = ids.filter(|&id| cache.look_up(id)).collect();
            }
            Err(error) => {
                tracing::warn!("Cannot list this host's active ports: {error}");
                self.listing.retry(turn, batch, error.blame());
            }
        }
    }

    /// Call only while the switch's ports are known.
    pub fn report(&mut self, cache: &Cache, host: &str, statuses: &mut Statuses, turn: &mut Turn) {
        for (id, _) in self.suspects.extract_if(.., |_, time| turn.is_due(*time)) {
            if cache.port(id).is_some_and(|port| port.is_active_on(host))
                && !statuses.is_plugged(id)
            {
                statuses.report_missing(id);
            }
        }
    }
}
