//! The `dns_forwarder` extension: guests resolve names through their host.

use openflow::ip_proto::{TCP, UDP};

use super::{Asked, Guest, neighbour_flows};
use crate::Service;
use crate::features::prelude::*;
use crate::pipeline::integration::SERVICES;
use crate::service::DnsClient;

#[derive(Default)]
pub(crate) struct DnsForwarder;

impl Feature for DnsForwarder {
    fn name() -> Option<&'static str> {
        Some("dns_forwarder")
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration {
            for &address in &view.config().services.dns_addresses {
                plan.br_int([
                    Asked::Dns.sort_to(address, UDP, Field::UdpDst),
                    Asked::Dns.sort_to(address, TCP, Field::TcpDst),
                ]);
            }
            plan.br_int(neighbour_flows(view.config(), Asked::Dns));
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let Some(guest) = Guest::of(view, port) else {
            return;
        };
        let addresses = guest.port.fixed_ips.to_vec();
        let first = addresses.iter().min_by_key(|it| it.is_ipv6());
        let client = DnsClient {
            port: guest.port.id,
            network: guest.port.network,
            domain: view.config().services.dns_domain.clone(),
            mtu: guest.packet_limit(),
            name: first.and_then(|&it| guest.name(it, &view.config().services.dns_domain)),
            addresses,
        };
        plan.br_int([Asked::Dns.take(SERVICES, guest.ofport, Match::any())]);
        plan.services
            .push((guest.ofport, Service::Dns(client.into())));
    }
}
