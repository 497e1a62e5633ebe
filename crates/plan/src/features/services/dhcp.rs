//! The `dhcp` extension: what each guest is leased by its own host.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net};
use model::{Family, Known, Subnet, Subnets};

use super::extra_options::{self, labels, octets, route};
use super::{Asked, Guest, on_link_addresses};
use crate::features::prelude::*;
use crate::pipeline::integration::{DHCPV6, SERVICES};
use crate::service::{DhcpOption, Lease, LeaseV4, LeaseV6, METADATA_V4};
use crate::{Extension, Service};

const DHCP: Extension = Extension("dhcp");
const DNS_PORT: u16 = 53;

mod v4 {
    pub const NETMASK: u16 = 1;
    pub const ROUTER: u16 = 3;
    pub const NAME_SERVERS: u16 = 6;
    pub const HOST_NAME: u16 = 12;
    pub const DOMAIN: u16 = 15;
    pub const MTU: u16 = 26;
    pub const BROADCAST: u16 = 28;
    pub const ROUTES: u16 = 121;
    pub const WINDOWS_ROUTES: u16 = 249;
}

mod v6 {
    pub const NAME_SERVERS: u16 = 23;
    pub const SEARCH_LIST: u16 = 24;
    pub const CLIENT_NAME: u16 = 39;
    /// The server looks after the name's records, whatever the client asked for.
    pub const NAME_FLAGS: u8 = 3;
}

#[derive(Default)]
pub(crate) struct Dhcp;

impl Feature for Dhcp {
    fn name() -> Option<&'static str> {
        Some(DHCP.name())
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        let is_ours = matches!(found.table, SERVICES | DHCPV6) && Asked::of(found)? == Asked::Dhcp;
        is_ours.then_some(HoldScope::ExtensionPort(DHCP, found.port()?))
    }

    fn gate(&self, view: &View<'_>, bound: &BoundPort<'_>) -> Gate {
        match view.get::<Subnets>(bound.port.id) {
            Known::Unknown => Gate::NotUp(Awaited::Subnets),
            _ => Gate::Open,
        }
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration
            && let Some(config) = &view.config().services.dhcp
        {
            let v4 = Asked::Dhcp.sort(dhcp_request(Family::V4), SERVICES);
            let v6 = Asked::Dhcp.sort(dhcp_request(Family::V6), DHCPV6);
            plan.br_int([v4].into_iter().chain(config.ipv6.then_some(v6)));
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let guest = Guest::of(view, port);
        let subnets = guest.as_ref().and_then(|it| it.subnets(view));
        if (port.keeps_flows || (guest.is_some() && subnets.is_none()))
            && let Some(ofport) = port.switch.ofport.valid()
        {
            plan.holds.push(HoldScope::ExtensionPort(DHCP, ofport));
        }
        let (Some(guest), Some(subnets), Some(config)) =
            (guest, subnets, view.config().services.dhcp)
        else {
            return;
        };
        let leased = Vec::from_iter(guest.port.fixed_ips.allocations().filter_map(
            |(id, address)| {
                let subnet = subnets.0.iter().find(|it| it.id == id && it.enable_dhcp)?;
                Some((address, &**subnet))
            },
        ));
        let extras = |family, warnings: &mut _| extra_options::of(guest.port, family, warnings);
        let extras_v4 = extras(Family::V4, &mut plan.warnings);
        let v4 = Vec::from_iter(leased.iter().filter_map(|&(address, subnet)| {
            lease_v4(view.config(), &guest, (address, subnet), &extras_v4)
        }));
        let mut v6 = lease_v6(view.config(), &guest, &leased).filter(|_| config.ipv6);
        if let Some(lease) = &mut v6 {
            lease.options.extend(extras(Family::V6, &mut plan.warnings));
        }
        // Any other MAC behind the port may have a server of its own.
        for (table, is_leased) in [(SERVICES, !v4.is_empty()), (DHCPV6, v6.is_some())] {
            let take = |&mac| Asked::Dhcp.take(table, guest.ofport, Match::any().eth_src(mac));
            plan.br_int(guest.macs.iter().filter(|_| is_leased).map(take));
        }
        let lease = Lease {
            port: guest.port.id,
            mtu: guest.packet_limit(),
            macs: guest.macs,
            config,
            v4,
            v6,
        };
        plan.services
            .push((guest.ofport, Service::Dhcp(lease.into())));
    }
}

fn lease_v4(
    config: &Config,
    guest: &Guest<'_>,
    (ip, subnet): (IpAddr, &Subnet),
    extras: &[DhcpOption],
) -> Option<LeaseV4> {
    let (address, IpNet::V4(cidr)) = (as_v4(ip)?, subnet.cidr) else {
        return None;
    };
    let gateway = subnet.gateway.and_then(as_v4);
    let domain = &config.services.dns_domain;
    let extra = |code| {
        extras
            .iter()
            .rfind(|it| it.code == code && it.for_ipxe.is_none())
    };
    let router = extra(v4::ROUTER).map_or(gateway, |it| {
        it.value.first_chunk().copied().map(Ipv4Addr::from_octets)
    });
    let routes =
        extra(v4::ROUTES).map_or_else(|| routes(config, subnet, router), |it| it.value.clone());
    let mtu = guest.mtu.into_iter().flat_map(u16::to_be_bytes);
    let options = [
        (v4::NETMASK, cidr.netmask().octets().into()),
        (
            v4::ROUTER,
            gateway.iter().flat_map(Ipv4Addr::octets).collect(),
        ),
        (
            v4::NAME_SERVERS,
            name_servers(config, &[subnet], Family::V4),
        ),
        (
            v4::HOST_NAME,
            guest.name(ip, domain).unwrap_or_default().into(),
        ),
        (v4::DOMAIN, domain.as_bytes().into()),
        (v4::MTU, mtu.collect()),
        (v4::BROADCAST, cidr.broadcast().octets().into()),
        (v4::ROUTES, routes.clone()),
        (v4::WINDOWS_ROUTES, routes),
    ];
    Some(LeaseV4 {
        address,
        server: gateway.unwrap_or(METADATA_V4),
        options: [&for_every_client(options), extras].concat(),
    })
}

/// A client that takes these ignores the router option, so they hold the default route too.
fn routes(config: &Config, subnet: &Subnet, router: Option<Ipv4Addr>) -> Vec<u8> {
    let gateway = subnet.gateway.and_then(as_v4);
    let mut routes = BTreeMap::from_iter(router.map(|it| (Ipv4Net::default(), it)));
    routes.extend(gateway.map(|it| (METADATA_V4.into(), it)));
    // A lease outlasts a move to a stock agent, which tells the MAC of the metadata address alone.
    let on_link =
        on_link_addresses(config).filter(|&(it, _)| it == Asked::Metadata || gateway.is_none());
    let on_link = on_link.filter_map(|(_, address)| as_v4(address));
    routes.extend(on_link.map(|address| (address.into(), Ipv4Addr::UNSPECIFIED)));
    for route in &subnet.host_routes {
        if let (IpNet::V4(to), IpAddr::V4(next_hop)) = *route {
            routes.insert(to, next_hop);
        }
    }
    // A next hop may be reachable only by a route on the link.
    let mut routes = Vec::from_iter(routes);
    routes.sort_by_key(|(_, next_hop)| !next_hop.is_unspecified());
    routes
        .into_iter()
        .flat_map(|(to, hop)| route(to, hop))
        .collect()
}

fn lease_v6(config: &Config, guest: &Guest<'_>, leased: &[(IpAddr, &Subnet)]) -> Option<LeaseV6> {
    let leased = leased
        .iter()
        .filter_map(|&(address, subnet)| match address {
            IpAddr::V6(address) => Some((address, subnet)),
            IpAddr::V4(_) => None,
        });
    let (first, _) = leased.clone().next()?;
    let subnets = Vec::from_iter(leased.clone().map(|(_, subnet)| subnet));
    let domain = &config.services.dns_domain;
    let name = guest.name(first.into(), domain).and_then(|it| labels(&it));
    let name = name.map(|labels| [vec![v6::NAME_FLAGS], labels].concat());
    let options = [
        (v6::NAME_SERVERS, name_servers(config, &subnets, Family::V6)),
        (v6::SEARCH_LIST, labels(domain).unwrap_or_default()),
        (v6::CLIENT_NAME, name.unwrap_or_default()),
    ];
    let stateful = leased.filter(|(_, subnet)| !subnet.autoconfigured);
    Some(LeaseV6 {
        addresses: stateful.map(|(address, _)| address).collect(),
        options: for_every_client(options),
    })
}

/// The subnets' own, or else the forwarder. An unspecified address is the API's way to ask for none.
fn name_servers(config: &Config, subnets: &[&Subnet], family: Family) -> Vec<u8> {
    let of_family = |it: &IpAddr| Family::of((*it).into()) == family;
    let own = subnets
        .iter()
        .flat_map(|it| it.name_servers.iter().copied());
    let mut servers = Vec::from_iter(own.filter(of_family));
    if servers.is_empty() {
        let forwarder = config.services.dns_addresses.iter();
        let forwarder = forwarder.filter(|it| it.port() == DNS_PORT);
        servers.extend(forwarder.map(SocketAddr::ip).filter(of_family));
    }
    servers.dedup();
    servers.retain(|it| !it.is_unspecified());
    servers.into_iter().flat_map(octets).collect()
}

fn for_every_client(options: impl IntoIterator<Item = (u16, Vec<u8>)>) -> Vec<DhcpOption> {
    let option = |(code, value)| DhcpOption {
        code,
        value,
        for_ipxe: None,
    };
    options.into_iter().map(option).collect()
}

fn as_v4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(it) => Some(it),
        IpAddr::V6(_) => None,
    }
}
