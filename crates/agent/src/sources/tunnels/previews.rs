//! A migration's target gets a network's table only after the activation, when the other hosts
//! begin to send to it. So it makes its tunnels ahead, from a pull of the network's ports.

use std::collections::BTreeSet;

use model::{FdbEntries, FdbEntry, Known, Port};
use neutron::api::{Filter, Reply, Request};
use neutron::{Body, ResourceType};
use plan::{Fact, LocalVlan, Planner, VlanRecord};

use super::endpoints::Endpoints;
use super::fdb_sync::warn_of_failed_pull;
use crate::sources::source::Shared;
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::support::job::Job;

pub(super) struct Previews {
    pulls: Job<LocalVlan, VlanRecord>,
    /// Each is pulled once.
    wanted: BTreeSet<LocalVlan>,
}

fn wanted(planner: &Planner) -> impl Iterator<Item = &VlanRecord> {
    (planner.incomplete_fdb_tables()).filter(|it| planner.expects_guest(it.vlan))
}

impl Previews {
    pub fn new() -> Self {
        Self {
            pulls: Job::new(1),
            wanted: BTreeSet::new(),
        }
    }

    pub fn reset_backoff(&mut self) {
        self.pulls.reset_backoff();
    }

    pub fn step(&mut self, shared: &Shared<'_>, cx: &mut StepContext) {
        let now = BTreeSet::from_iter(wanted(shared.planner).map(|it| it.vlan));
        now.difference(&self.wanted)
            .for_each(|&vlan| self.pulls.add(vlan));
        self.wanted = now;
        while let Some(batch) = self.pulls.take(cx, 1, |_| true) {
            if let Some(record) = wanted(shared.planner).find(|it| Some(it.vlan) == batch.first()) {
                let kind = ResourceType::Port;
                let request = Request::Pull {
                    kind,
                    version: shared.objects.versions.for_pull(kind),
                    filter: Filter::ActiveOnNetwork(record.network),
                };
                self.pulls.call(batch, record.clone(), request, cx);
            }
        }
    }

    /// Returns whether `tunnel_sync` must be called.
    pub fn answered(
        &mut self,
        answer: &Answer,
        endpoints: &mut Endpoints,
        shared: &Shared<'_>,
        cx: &mut StepContext,
    ) -> bool {
        let Some((batch, record)) = self.pulls.finish(answer.id) else {
            return false;
        };
        let objects = match answer.read(Reply::try_as_objects_ref) {
            Ok(objects) => objects,
            Err(error) => {
                warn_of_failed_pull(record.network, &error);
                self.pulls.retry(batch, error.blame(), cx);
                return false;
            }
        };
        self.pulls.succeeded();
        if !wanted(shared.planner).any(|it| *it == record) {
            return false;
        }
        let hosts = objects.0.iter().filter_map(|object| match &object.body {
            Body::Port(Known::Is(port)) => home_on(port, &record),
            _ => None,
        });
        let hosts = BTreeSet::from_iter(hosts);
        let addresses = hosts.iter().filter_map(|host| endpoints.of(host));
        let entries = addresses.map(|it| (it, FdbEntry::Flood)).collect();
        cx.learn(Fact::PartialFdbTable(FdbEntries {
            network: record.network,
            segment_type: record.segment_type.clone(),
            entries,
        }));
        let is_seeking = endpoints.seek(hosts.into_iter());
        if is_seeking {
            self.pulls.add(record.vlan);
        }
        is_seeking
    }
}

/// The port's host, if it is on the segment there.
fn home_on<'a>(port: &'a Port, segment: &VlanRecord) -> Option<&'a str> {
    let host = &port.active_binding()?.host;
    (port.segment(host)?.segment_type.as_ref() == Ok(&segment.segment_type)).then_some(host)
}
