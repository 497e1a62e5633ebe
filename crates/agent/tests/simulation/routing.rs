//! Distributed routing: routers and hosts that come and go, and the MACs on routed frames.

use openflow::Field;

use crate::models::cloud::{HERE, Port};
use crate::policy::Policy;
use crate::probe::{Content, Exit, Origin, Prober};
use crate::users::{self, Deed, OTHER_HOSTS};
use crate::world::{TUNNELS, World};

pub const EXERCISES: &[&str] = &[
    "a routed frame that leaves by a tunnel",
    "a routed frame that leaves by the uplink",
    "a routed frame that gets its router's MAC back",
    "a routed frame on a network without a router here",
    "a frame from a host that has no DVR MAC",
];

pub const DEEDS: &[Deed] = &[add_router, toggle_host_mac];

pub fn begin(world: &mut World) {
    for host in OTHER_HOSTS {
        world.server.set_host_mac(host, world.rng.u8(..4) > 0);
    }
    add_router(world);
    add_router(world);
}

/// Gives a network a router port if it has none. Other deeds unplug, close and delete it.
fn add_router(world: &mut World) {
    let Some(port) = users::draft_any_port(world) else {
        return;
    };
    let mut ports = world.server.cloud.ports.values();
    if ports.any(|other| other.is_router && other.network == port.network && !other.deleted) {
        return;
    }
    let number = port.number;
    world.server.create_port(Port {
        is_guest: false,
        is_router: true,
        port_security: false,
        groups: [].into(),
        host: Some(HERE),
        ..port
    });
    users::bring_up(world, number);
}

pub fn toggle_host_mac(world: &mut World) {
    let host = OTHER_HOSTS[world.rng.usize(..2)];
    let present = world.server.cloud.routing_hosts.contains(&host);
    world.server.set_host_mac(host, !present);
}

/// A routed frame has the host's MAC between hosts, where no tunnel learns it, and the router's on them.
pub fn check(world: &World) -> Result<(), String> {
    if !world.setup.features.distributed_routing {
        return Ok(());
    }
    let (cloud, prober) = (&world.server.cloud, Prober::new(world, &world.switch));
    let policy = Policy::of(cloud);
    let router_of = |network| {
        let mut ports = prober.guests.keys().map(|&number| prober.port(number));
        ports.find(|port| port.is_router && port.network == network && policy.opens(port.number))
    };
    for probe in prober.probes() {
        let Content::Tcp { to, .. } = probe.content else {
            continue;
        };
        let is_routed = match probe.origin {
            Origin::Guest(sender) => prober.port(sender).is_router,
            Origin::Routed(..) => true,
            _ => false,
        };
        if !is_routed {
            continue;
        }
        if let Origin::Routed(host, _) = probe.origin
            && cloud.routing_hosts.contains(&host)
            && let Some((_, flow, ..)) = prober
                .send(probe)
                .1
                .learned
                .iter()
                .find(|(bridge, ..)| bridge == TUNNELS)
        {
            return Err(format!(
                "no tunnel learns a host's MAC, yet {probe:?} gives {flow}"
            ));
        }
        for (exit, packet) in prober.arrivals(probe) {
            let (expected, exercise) = match (probe.origin, exit) {
                (Origin::Guest(_), Exit::Tunnel(..)) => {
                    (HERE.mac_bits(), "a routed frame that leaves by a tunnel")
                }
                (Origin::Guest(_), Exit::Uplink(_)) => {
                    (HERE.mac_bits(), "a routed frame that leaves by the uplink")
                }
                (Origin::Routed(host, _), _) if !cloud.routing_hosts.contains(&host) => {
                    (host.mac_bits(), "a frame from a host that has no DVR MAC")
                }
                (Origin::Routed(host, network), _) if exit == Exit::Guest(to) => {
                    match router_of(network)
                        .filter(|router| router.has_ipv6 || probe.source.is_ipv4())
                    {
                        Some(router) => (
                            router.mac_bits(),
                            "a routed frame that gets its router's MAC back",
                        ),
                        None => (
                            host.mac_bits(),
                            "a routed frame on a network without a router here",
                        ),
                    }
                }
                _ => continue,
            };
            let source = packet.get(Field::EthSrc);
            if source != expected {
                return Err(format!(
                    "{probe:?} comes out at {exit:?} from {source:012x}, not {expected:012x}"
                ));
            }
            world.exercise(exercise);
        }
    }
    Ok(())
}
