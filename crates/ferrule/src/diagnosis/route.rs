//! The way between two ends as Neutron has it: on one network, or by routers.

use std::net::IpAddr;
use std::sync::Arc;

use agent::diagnosis::{Cause, Fault, Station};
use model::{NetworkId, Port, SegmentType, VifType};
use neutron::lookup::{self, PortFilter};

use super::directory::Directory;
use super::ends::{End, Ends};

/// Two stations on one network.
pub type Leg = [Station; 2];

#[derive(Default)]
pub struct Route {
    /// One, or those before and after a router.
    pub legs: Vec<Leg>,
    pub gap: Option<Gap>,
}

pub enum Gap {
    /// Nothing leads on from this port.
    NoRoute(Arc<Port>, Fault),
    /// A part that no agent can see.
    Unseen(String),
    /// The server could not be asked, so even the legs may be wrong.
    Unknown(String),
}

/// Whom a port gives its packets for an address.
enum Hop {
    Port(Arc<Port>, IpAddr),
    /// No port has this address, though something may. The text says what.
    Stranger(IpAddr, String),
    Nobody(String),
}

/// The host whose switch a port is on. `None` too for a router's that several have, and for one
/// that another driver has bound, as SR-IOV does.
pub fn host_of(port: &Port) -> Option<&str> {
    let (owner, binding) = (&port.device_owner, port.active_binding()?);
    let is_shared = owner.is_roaming() || owner.is_distributed_router_interface();
    let is_others = binding.vif_type == VifType::Other && !is_unbound(port);
    (!is_shared && !is_others && !binding.host.is_empty()).then_some(&binding.host)
}

/// A binding that failed has no segment either.
pub fn is_unbound(port: &Port) -> bool {
    port.levels.is_empty() && !port.device_owner.is_router()
}

/// Whether the port only keeps an address for another's use, as a virtual or floating address's does.
pub fn is_reservation(port: &Port) -> bool {
    is_unbound(port) && !port.device_owner.is_compute()
}

pub fn is_on_provider(port: &Port) -> bool {
    let segment = port.segment(host_of(port).unwrap_or_default());
    segment.is_none_or(|it| {
        !matches!(
            it.segment_type,
            Ok(SegmentType::Local | SegmentType::Tunnel { .. })
        )
    })
}

/// Whether the port's guest may do as it likes: use any address, or be a router or a DHCP server.
pub fn is_unchecked(port: &Port) -> bool {
    !port.port_security && !port.device_owner.is_trusted()
}

fn station(port: Option<&Port>, address: IpAddr, on_link: IpAddr) -> Station {
    Station {
        port: port.map(|port| port.id),
        mac: port.map(|port| port.mac),
        address,
        on_link,
        host: port.and_then(host_of).map(str::to_owned),
        endpoint: None,
    }
}

impl End {
    pub fn station(&self) -> Station {
        station(self.port.as_deref(), self.address, self.address)
    }
}

impl Hop {
    /// The station that stands for `address` on the network.
    fn station(&self, address: IpAddr) -> Option<Station> {
        match self {
            Self::Port(port, own) => Some(station(Some(port), address, *own)),
            Self::Stranger(own, _) => Some(station(None, address, *own)),
            Self::Nobody(_) => None,
        }
    }
}

pub async fn find(ends: &Ends, directory: &Directory) -> Route {
    let Ends { from, to, doubt } = ends;
    let found = match doubt {
        Some(doubt) => Err(doubt.clone()),
        None => between(from, to, directory).await,
    };
    found.unwrap_or_else(|why| {
        let stranger = |end: &End| station(None, end.address, end.address);
        let first = from.port.as_ref().map(|_| [from.station(), stranger(to)]);
        let last = to.port.as_ref().map(|_| [stranger(from), to.station()]);
        Route {
            legs: first.into_iter().chain(last).collect(),
            gap: Some(Gap::Unknown(why)),
        }
    })
}

/// Gives the stations their hosts' tunnel addresses, but for those of `known_host`.
pub async fn locate(
    legs: &mut [Leg],
    known_host: Option<&str>,
    directory: &Directory,
) -> Result<(), String> {
    for station in legs.iter_mut().flatten() {
        if let Some(host) = station
            .host
            .as_deref()
            .filter(|&host| Some(host) != known_host)
        {
            station.endpoint = directory
                .agent_of(host)
                .await?
                .and_then(|it| it.tunnel_address());
        }
    }
    Ok(())
}

async fn between(from: &End, to: &End, directory: &Directory) -> Result<Route, String> {
    let mut route = Route::default();
    if let (Some(sender), Some(receiver)) = (&from.port, &to.port)
        && sender.network == receiver.network
    {
        route.legs.push([from.station(), to.station()]);
        return Ok(route);
    }
    let mut hops = [None, None];
    for (hop, (end, other)) in hops.iter_mut().zip([(from, to), (to, from)]) {
        let Some(port) = &end.port else {
            continue;
        };
        match next_hop(port, other, directory).await? {
            Hop::Nobody(why) => {
                route.gap = Some(Gap::NoRoute(port.clone(), Cause::NoRoute.because(why)));
                return Ok(route);
            }
            found => *hop = Some(found),
        }
    }
    let [first, last] = &hops;
    let router = |hop: &Option<Hop>| match hop {
        Some(Hop::Port(port, _)) if port.device_owner.is_router() => {
            Some(port.labels.device_id.clone())
        }
        _ => None,
    };
    let is_one_router = router(first).is_some() && router(first) == router(last);
    let leaving = first.as_ref().and_then(|hop| hop.station(to.address));
    route.legs.extend(leaving.map(|hop| [from.station(), hop]));
    // Between two of Neutron's routers the source may be translated, and the receiver's rules would see another.
    let keeps_source = is_one_router || first.is_none() || router(first).or(router(last)).is_none();
    let arriving = last.as_ref().filter(|_| keeps_source);
    route.legs.extend(
        arriving
            .and_then(|hop| hop.station(from.address))
            .map(|hop| [hop, to.station()]),
    );
    route.gap = Some(Gap::Unseen(
        match (
            first.as_ref().or(last.as_ref()),
            router(first).or(router(last)),
        ) {
            (Some(Hop::Stranger(_, what)), _) => what.clone(),
            (_, Some(router)) if is_one_router => {
                format!("the inside of router {router} is not traced")
            }
            (_, Some(router)) => format!("router {router}, and what lies beyond it, is not traced"),
            (Some(Hop::Port(port, _)), _) => format!(
                "what the guest of port {} does with it is not traced",
                port.id
            ),
            _ => "the other end is not traced".into(),
        },
    ));
    Ok(route)
}

/// `other` is on another network, or is no port.
async fn next_hop(port: &Port, other: &End, directory: &Directory) -> Result<Hop, String> {
    let (network, address) = (port.network, other.address);
    let is_link_local = match address {
        IpAddr::V4(it) => it.is_link_local() || it.is_broadcast(),
        IpAddr::V6(it) => it.is_unicast_link_local(),
    };
    if is_link_local || address.is_multicast() {
        return Ok(Hop::Stranger(
            address,
            format!("Neutron does not say who answers for {address}"),
        ));
    }
    let subnets = directory.ask(lookup::subnets(network)).await?;
    if let Some(subnet) = subnets.iter().find(|it| it.cidr.contains(&address)) {
        return Ok(
            match (holder(port, address, directory).await?, &other.port) {
                (Hop::Nobody(_), Some(elsewhere)) => Hop::Nobody(format!(
                    "{address} is within {}, a subnet of network {network}, so it is looked for there; but port {} is on network {}",
                    subnet.cidr, elsewhere.id, elsewhere.network
                )),
                (Hop::Stranger(_, what), Some(elsewhere)) => Hop::Stranger(
                    address,
                    format!(
                        "{what}. Port {} has that address too, on another network that cannot be reached by it",
                        elsewhere.id
                    ),
                ),
                (hop, _) => hop,
            },
        );
    }
    let own = subnets.iter().filter(|subnet| {
        subnet.cidr.addr().is_ipv4() == address.is_ipv4()
            && port.fixed_ips.iter().any(|it| subnet.cidr.contains(it))
    });
    let own = Vec::from_iter(own);
    let Some(gateway) = own.iter().find_map(|subnet| subnet.next_hop(address)) else {
        return Ok(match own.first() {
            // IPv6 guests take their routers from advertisements.
            Some(subnet) if address.is_ipv4() || !is_on_provider(port) => Hop::Nobody(format!(
                "subnet {} of port {} has no gateway and no route to {address}",
                subnet.cidr, port.id
            )),
            _ => Hop::Stranger(
                address,
                format!(
                    "Neutron does not know how port {} routes to {address}",
                    port.id
                ),
            ),
        });
    };
    match holder(port, gateway, directory).await? {
        Hop::Nobody(_) => Ok(Hop::Nobody(format!(
            "no router has the gateway address {gateway} on network {network}"
        ))),
        Hop::Port(router, _) if leads_nowhere(&router, network, directory).await? => {
            Ok(Hop::Nobody(format!(
                "router {} has no interface on any other network, and no external gateway",
                router.labels.device_id
            )))
        }
        hop => Ok(hop),
    }
}

async fn leads_nowhere(
    port: &Port,
    network: NetworkId,
    directory: &Directory,
) -> Result<bool, String> {
    let router = port.labels.device_id.as_str();
    if !port.device_owner.is_router_interface() || router.is_empty() {
        return Ok(false);
    }
    let interfaces = directory
        .ask(lookup::ports(PortFilter::DeviceId([router])))
        .await?;
    Ok(interfaces.iter().all(|it| it.network == network))
}

/// Who has `address` on the network of `port`.
async fn holder(port: &Port, address: IpAddr, directory: &Directory) -> Result<Hop, String> {
    let network = port.network;
    let found = directory.ports_with_address(address, Some(network)).await?;
    if let Some(found) = found.into_iter().find(|it| !is_reservation(it)) {
        return Ok(Hop::Port(found, address));
    }
    let stranger = |what: String| {
        Ok(Hop::Stranger(
            address,
            format!("no bound port of network {network} has {address}, though {what} may"),
        ))
    };
    if is_on_provider(port) {
        return stranger("a machine outside Neutron".into());
    }
    let is_link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    let may_have = |it: &&Arc<Port>| {
        is_link_local || is_unchecked(it) || it.pairs().any(|pair| pair.prefix.contains(&address))
    };
    match directory.ports_on(network).await?.iter().find(may_have) {
        Some(other) => stranger(format!("the guest of port {}", other.id)),
        None => Ok(Hop::Nobody(format!(
            "no bound port of network {network} has the address {address}"
        ))),
    }
}
