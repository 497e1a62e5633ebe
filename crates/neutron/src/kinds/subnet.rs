//! Subnets. Their deletions are heard with or without the extension that keeps them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use model::{Known, Network, Port, Subnet, SubnetId, Subnets};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};
use crate::wire::child::{children, write_children};

#[derive(Deserialize)]
pub(crate) struct WireSubnet {
    id: SubnetId,
    cidr: IpNet,
    gateway_ip: Option<IpAddr>,
    enable_dhcp: Option<bool>,
    ipv6_address_mode: Option<String>,
    ipv6_ra_mode: Option<String>,
    #[serde(default, deserialize_with = "children::<NameServer, _, _>")]
    dns_nameservers: Vec<NameServer>,
    #[serde(default, deserialize_with = "children::<Route, _, _>")]
    host_routes: Vec<Route>,
}

#[derive(Deserialize)]
struct NameServer {
    address: String,
    #[serde(default)]
    order: i64,
}

#[derive(Deserialize)]
struct Route {
    destination: IpNet,
    nexthop: IpAddr,
}

impl From<WireSubnet> for Subnet {
    fn from(mut wire: WireSubnet) -> Self {
        wire.dns_nameservers.sort_by_key(|it| it.order);
        let name_servers = wire.dns_nameservers.iter();
        let mode = wire.ipv6_address_mode.or(wire.ipv6_ra_mode);
        let routes = wire.host_routes.iter();
        let routes = BTreeSet::from_iter(routes.map(|it| (it.destination.trunc(), it.nexthop)));
        Self {
            id: wire.id,
            cidr: wire.cidr,
            gateway: wire.gateway_ip,
            enable_dhcp: wire.enable_dhcp.unwrap_or_default(),
            autoconfigured: matches!(mode.as_deref(), Some("slaac" | "dhcpv6-stateless")),
            name_servers: (name_servers.filter_map(|it| it.address.parse().ok())).collect(),
            host_routes: routes.into_iter().collect(),
        }
    }
}

impl Kind for Subnet {
    const NAME: &str = "Subnet";
    const MINORS: RangeInclusive<u16> = 1..=2;
    const EXTENSION: Option<&str> = Some("dhcp");
    const SAVED_AS: SavedAs = SavedAs::Map("subnets");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Port;
    type Published = Subnets;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        WireSubnet::deserialize(data).map(Self::from)
    }

    fn encode(&self) -> Value {
        let Self {
            id,
            cidr,
            gateway,
            enable_dhcp,
            autoconfigured,
            name_servers,
            host_routes,
        } = self;
        let route = |(to, hop): &(IpNet, IpAddr)| json!({"destination": to, "nexthop": hop});
        json!({
            "id": id,
            "cidr": cidr,
            "gateway_ip": gateway,
            "enable_dhcp": enable_dhcp,
            "ipv6_address_mode": autoconfigured.then_some("slaac"),
            "dns_nameservers": write_children(name_servers, |it| json!({"address": it})),
            "host_routes": write_children(host_routes, route),
        })
    }

    fn needed_by(port: &Port, _: Option<&Network>) -> Option<Vec<Uuid>> {
        let is_served = !port.device_owner.is_trusted();
        let subnets = port.fixed_ips.allocations().filter(|_| is_served);
        Some(Vec::from_iter(BTreeSet::from_iter(
            subnets.map(|(id, _)| id.0),
        )))
    }

    /// One that has gone or makes no sense gives no lease, and spoils no other's.
    fn publish(subnets: Vec<Known<Self>>) -> Known<Subnets> {
        let subnets = subnets.iter().filter_map(|it| it.value().cloned());
        Known::Is(Subnets(subnets.collect()).into())
    }
}
