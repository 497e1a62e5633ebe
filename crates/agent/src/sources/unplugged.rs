//! Finding ports that the server shows up on this host, though they are not on its switch: those
//! unplugged while no agent ran, and those whose last report was lost or overtaken.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::{Known, Port, PortId};
use neutron::ResourceType;
use neutron::api::{Filter, Reply, Request};

use super::resync::Resync;
use super::source::{Shared, Source};
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::support::job::Job;

/// The server's news of a port and the switch's may come in either order.
const GRACE: Duration = Duration::from_secs(3);
/// The server can make a port ACTIVE before it is plugged, and the L3 agent takes its time.
const GRACE_FOR_NEW_PORTS: Duration = Duration::from_secs(90);

pub(super) struct Unplugged {
    listing: Job<()>,
    has_audited: bool,
    /// Those that only a listing has named, until their objects come.
    listed: BTreeSet<PortId>,
    suspects: BTreeMap<PortId, Timer>,
}

impl Unplugged {
    pub fn new() -> Self {
        let mut listing = Job::new(1);
        listing.add(());
        Self {
            listing,
            has_audited: false,
            listed: BTreeSet::new(),
            suspects: BTreeMap::new(),
        }
    }
}

impl Source for Unplugged {
    fn port_changed(
        &mut self,
        id: PortId,
        port: &Known<Port>,
        shared: &Shared<'_>,
        cx: &mut StepContext,
    ) {
        if shared.statuses.is_plugged(id) {
            return;
        }
        let was_listed = self.listed.remove(&id);
        let Some(port) = port.value().filter(|port| port.is_active_on(shared.host)) else {
            self.suspects.remove(&id);
            return;
        };
        let grace = if was_listed && !port.device_owner.is_trusted() {
            GRACE
        } else {
            GRACE_FOR_NEW_PORTS
        };
        self.suspects.entry(id).or_insert_with(|| cx.timer(grace));
    }

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        let Some((batch, ())) = self.listing.finish(answer.id) else {
            return;
        };
        match answer.read(Reply::try_as_objects_ref) {
            Ok(ports) => {
                let ids = ports.0.iter().map(|port| PortId(port.id));
                self.listed = ids.filter(|&id| shared.objects.cache.look_up(id)).collect();
            }
            Err(error) => {
                tracing::warn!("Cannot list this host's active ports: {error}");
                self.listing.retry(batch, error.blame(), cx);
            }
        }
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        // Only a live switch tells which ports are plugged.
        if shared.switch_is_alive {
            for (id, _) in self
                .suspects
                .extract_if(.., |_, timer| timer.has_expired(cx))
            {
                let port = shared.objects.cache.port(id);
                if port.is_some_and(|port| port.is_active_on(shared.host))
                    && !shared.statuses.is_plugged(id)
                {
                    shared.statuses.report_missing(id);
                }
            }
        }
        if shared.is_registered
            && !shared.objects.is_busy()
            && let Some(batch) = self.listing.take(cx, 1, |()| true)
        {
            let request = Request::Pull {
                kind: ResourceType::Port,
                version: None,
                filter: Filter::ActiveOnHost,
            };
            self.listing.call(batch, (), request, cx);
        }
    }

    fn reset_backoff(&mut self) {
        self.listing.reset_backoff();
    }

    /// An earlier agent's report may have been handled after the first listing. Any later one is
    /// this agent's, about a port that the cache keeps.
    fn resync(&mut self, resync: Resync, _: &mut Shared<'_>, _: &mut StepContext) {
        if resync == Resync::Audit && !std::mem::replace(&mut self.has_audited, true) {
            self.listing.add(());
        }
    }
}
