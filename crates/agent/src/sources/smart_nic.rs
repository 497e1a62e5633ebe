//! Finding the ports that were bound to a smart NIC while its agent did not listen. Nobody else plugs
//! them, so nothing on the switch would have them asked for.

use model::PortId;
use neutron::ResourceType;
use neutron::api::{Filter, Reply, Request};

use super::resync::Resync;
use super::source::{Shared, Source};
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::support::job::Job;

pub(super) struct SmartNicPorts {
    listing: Job<()>,
}

impl SmartNicPorts {
    pub fn new() -> Self {
        let mut listing = Job::new(1);
        listing.add(());
        Self { listing }
    }
}

impl Source for SmartNicPorts {
    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        let Some((batch, ())) = self.listing.finish(answer.id) else {
            return;
        };
        match answer.read(Reply::try_as_objects_ref) {
            Ok(ports) => {
                self.listing.succeeded();
                for port in &ports.0 {
                    shared.objects.cache.look_up(PortId(port.id));
                }
            }
            Err(error) => {
                tracing::warn!("Cannot list the ports that are bound to this smart NIC: {error}");
                self.listing.retry(batch, error.blame(), cx);
            }
        }
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if shared.planner.config().smart_nic
            && let Some(batch) = self.listing.take(cx, 1, |()| true)
        {
            let request = Request::Pull {
                kind: ResourceType::Port,
                version: None,
                filter: Filter::OnHost,
            };
            self.listing.call(batch, (), request, cx);
        }
    }

    fn reset_backoff(&mut self) {
        self.listing.reset_backoff();
    }

    fn resync(&mut self, resync: Resync, _: &mut Shared<'_>, _: &mut StepContext) {
        if matches!(resync, Resync::OwnPolicy | Resync::Audit) {
            self.listing.add(());
        }
    }
}
