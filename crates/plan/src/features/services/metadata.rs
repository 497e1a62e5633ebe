//! The `metadata_path` extension: guests reach Nova's metadata service through their host.
//!
//! The agent ends the guest's connection itself, so the port that a packet came in by is its identity.

use openflow::ip_proto::TCP;

use super::{Asked, Guest, METADATA_ADDRESSES, neighbour_flows};
use crate::Service;
use crate::features::prelude::*;
use crate::pipeline::integration::SERVICES;
use crate::service::{Instance, METADATA_PORT};

#[derive(Default)]
pub(crate) struct MetadataPath;

impl Feature for MetadataPath {
    fn name() -> Option<&'static str> {
        Some("metadata_path")
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration {
            plan.br_int(METADATA_ADDRESSES.map(|address| {
                Asked::Metadata.sort_to((address, METADATA_PORT).into(), TCP, Field::TcpDst)
            }));
            plan.br_int(neighbour_flows(view.config(), Asked::Metadata));
        }
    }

    /// A port that is no instance's is served too: it needs the address's MAC for the forwarder.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let Some(guest) = Guest::of(view, port) else {
            return;
        };
        let labels = &guest.port.labels;
        let is_instance = !guest.port.device_owner.is_subport() && !labels.device_id.is_empty();
        let instance = Instance {
            port: guest.port.id,
            id: is_instance.then(|| labels.device_id.clone()),
            project: labels.project.clone(),
            addresses: guest.port.fixed_ips.to_vec(),
            macs: guest.macs,
        };
        plan.br_int([Asked::Metadata.take(SERVICES, guest.ofport, Match::any())]);
        plan.services
            .push((guest.ofport, Service::Metadata(instance.into())));
    }
}
