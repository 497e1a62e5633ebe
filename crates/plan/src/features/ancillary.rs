//! Ports on ancillary bridges. They are only reported up and down: the bridge is someone else's.

use std::collections::BTreeMap;

use crate::features::prelude::*;
use crate::{AncillaryPort, Incarnation, OfportState, PortStatus};

#[derive(Default)]
pub(super) struct Ancillary {
    ports: BTreeMap<PortName, AncillaryPort>,
}

impl Feature for Ancillary {
    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        if let Fact::AncillaryPort(name, port) = fact {
            replace(&mut self.ports, name.clone(), *port);
            stale.owners.insert(Owner::Port(name.clone()));
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        if let Owner::Port(name) = owner
            && let Some(port) = self.ports.get(name)
            && view.switch_port(name).is_none()
        {
            plan.status = Some(PortStatus {
                id: Some(port.id),
                incarnation: Incarnation::of(port.incarnation),
                ofport: port.ofport.valid(),
                state: match port.ofport {
                    OfportState::Valid(_) => PortState::Ancillary,
                    OfportState::Pending => PortState::Closed(DownReason::OfportPending),
                    OfportState::Failed => PortState::Closed(DownReason::OfportFailed),
                },
                is_held: false,
            });
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        self.ports.keys().cloned().map(Owner::Port).collect()
    }
}
