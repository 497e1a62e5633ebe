//! What holds once faults have stopped and the agent has had its time.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::models::cloud::{HERE, Port, SegmentType};
use crate::models::switch::Vlans;
use crate::policy::{Policy, is_open_here};
use crate::probe::{ANNOUNCEMENT, Content, Exit, Origin, Probe, Prober};
use crate::world::{CLOCK, World};

/// The switch passes what the server's present data allows, all of it and nothing else.
pub fn traffic(world: &World) -> Result<(), String> {
    traffic_except(world, |_| false)
}

/// The ports that `may_wait` need not pass anything.
pub fn traffic_except(world: &World, may_wait: fn(&Port) -> bool) -> Result<(), String> {
    let (policy, prober) = (
        Policy::of(&world.server.cloud),
        Prober::new(world, &world.switch),
    );
    for probe in prober.probes() {
        let (exits, _) = prober.send(probe);
        for &exit in &exits {
            if let Some(objection) = prober.objection(&policy, probe, exit) {
                return Err(format!(
                    "{objection}, yet {probe:?} still comes out at {exit:?}"
                ));
            }
        }
        let is_astray = |exit: &&Exit| match (probe.content, **exit) {
            (Content::Tcp { to, .. }, Exit::Guest(at)) => at != to && prober.has_flow_filter(at),
            _ => false,
        };
        if let Some(exit) = exits.iter().find(is_astray) {
            return Err(format!(
                "it is another's, yet {probe:?} comes out at {exit:?}"
            ));
        }
        if matches!(probe.origin, Origin::Guest(sender) if may_wait(prober.port(sender))) {
            continue;
        }
        for exit in destinations(&prober, probe) {
            if matches!(exit, Exit::Guest(receiver) if may_wait(prober.port(receiver))) {
                continue;
            }
            if probe.source.is_ipv6() {
                note_ipv6(&prober, &policy, probe, exit);
            }
            if !exits.contains(&exit) && prober.objection(&policy, probe, exit).is_none() {
                return Err(format!(
                    "it is allowed, yet {probe:?} comes out at {exits:?} and not at {exit:?}"
                ));
            }
        }
    }
    for (&number, (_, port)) in &prober.guests {
        if !policy.opens(number) && port.vlans != Vlans::Trunk(vec![4095]) {
            return Err(format!(
                "it is closed, yet port {number} is not on the dead VLAN"
            ));
        }
    }
    Ok(())
}

pub const IPV6_EXERCISES: &[&str] = &[
    "IPv6 that a rule in flows allows",
    "IPv6 that a rule in iptables allows",
    "IPv6 that no rule allows",
    "a forged IPv6 source",
    "a forged neighbour advertisement",
];

fn note_ipv6(prober: &Prober<'_>, policy: &Policy, probe: Probe, exit: Exit) {
    let is_tcp = probe.content != Content::Advertisement;
    let what = match (prober.objection(policy, probe, exit), exit) {
        (Some("its source is forged"), _) if is_tcp => "a forged IPv6 source",
        (Some("its source is forged"), _) => "a forged neighbour advertisement",
        (Some(objection), _) if objection.starts_with("no rule") => "IPv6 that no rule allows",
        (None, Exit::Guest(to)) if is_tcp && prober.has_flow_filter(to) => {
            "IPv6 that a rule in flows allows"
        }
        (None, Exit::Guest(to))
            if is_tcp
                && prober.port(to).port_security
                && prober.guests[&to].1.name.starts_with("qvo") =>
        {
            "IPv6 that a rule in iptables allows"
        }
        _ => return,
    };
    prober.world.exercise(what);
}

/// Where a probe must come out if the policy allows it.
pub fn destinations(prober: &Prober<'_>, probe: Probe) -> Vec<Exit> {
    let cloud = &prober.world.server.cloud;
    let is_local = |port: &Port| prober.guests.contains_key(&port.number);
    let is_migrating = |port: &Port| is_local(port) && port.host != Some(HERE);
    let outward = |port: &Port| {
        let host = port.running_on().filter(|host| *host != HERE)?;
        match cloud.networks[port.network].segment_type {
            segment_type @ SegmentType::Vxlan(_) => {
                has_table(prober, port.network).then_some(Exit::Tunnel(host, segment_type))
            }
            segment_type => Some(Exit::Uplink(segment_type)),
        }
    };
    let ports = cloud.ports.values();
    match (probe.origin, probe.content) {
        (Origin::Wire(SegmentType::Vxlan(_)), _) => Vec::new(),
        (Origin::Wire(_), _) => prober.guests.keys().copied().map(Exit::Guest).collect(),
        (Origin::Guest(sender), ANNOUNCEMENT | Content::Advertisement) => {
            let others = prober.guests.keys().filter(|&&other| other != sender);
            others
                .copied()
                .map(Exit::Guest)
                .chain(ports.filter_map(outward))
                .collect()
        }
        (_, Content::Arp { .. } | Content::Advertisement) => Vec::new(),
        (Origin::Remote(sender), _) if outward(prober.port(sender)).is_none() => Vec::new(),
        (Origin::Routed(..), _) if !prober.can_enter(probe) => Vec::new(),
        (_, Content::Tcp { to, .. }) => match prober.port(to) {
            to if is_migrating(to) => Vec::new(),
            to if is_local(to) => vec![Exit::Guest(to.number)],
            to => outward(to).into_iter().collect(),
        },
    }
}

/// The server gives a network's table only to a host on which one of its ports is bound, up
/// and staying.
fn has_table(prober: &Prober<'_>, network: usize) -> bool {
    let mut ports = prober.guests.keys().map(|&number| prober.port(number));
    !prober.world.setup.l2_population
        || ports.any(|port| {
            let is_at_home = port.host == Some(HERE) && !port.is_leaving();
            port.network == network && is_at_home && is_open_here(port)
        })
}

/// Floods go to the hosts that need them and no others. With l2population, so does unicast, and
/// ARP is answered for exactly the ports that are up elsewhere.
pub fn tunnels(world: &World) -> Result<(), String> {
    let (cloud, prober) = (&world.server.cloud, Prober::new(world, &world.switch));
    let policy = Policy::of(cloud);
    for from in prober
        .guests
        .keys()
        .map(|&number| prober.port(number))
        .filter(|port| is_open_here(port))
    {
        let segment_type = cloud.networks[from.network].segment_type;
        if !matches!(segment_type, SegmentType::Vxlan(_)) || !has_table(&prober, from.network) {
            continue;
        }
        let probe = |content| Probe {
            origin: Origin::Guest(from.number),
            source: from.address.into(),
            content,
        };
        let expect = |content, expected: BTreeSet<Exit>| {
            let exits = prober.send(probe(content)).0.into_iter();
            let exits = BTreeSet::from_iter(exits.filter(|exit| !matches!(exit, Exit::Guest(_))));
            let complaint = || {
                format!(
                    "the tunnels are wrong: {:?} comes out at {exits:?}, not {expected:?}",
                    probe(content)
                )
            };
            (exits == expected).then_some(()).ok_or_else(complaint)
        };
        let neighbours = || {
            cloud
                .ports
                .values()
                .filter(|port| port.network == from.network)
        };
        let hosts = match world.setup.l2_population {
            true => neighbours().filter_map(Port::running_on).collect(),
            false => cloud.endpoints.clone(),
        };
        let flood: BTreeSet<_> = hosts
            .into_iter()
            .filter(|host| *host != HERE)
            .map(|host| Exit::Tunnel(host, segment_type))
            .collect();
        expect(ANNOUNCEMENT, flood.clone())?;
        // A port that is bound elsewhere has been probed from there, so its answers may go there.
        if !world.setup.l2_population || from.host != Some(HERE) {
            continue;
        }
        for to in neighbours() {
            // Each host's own copy of a router answers.
            if to.is_router && prober.guests.contains_key(&to.number) && is_open_here(to) {
                expect(
                    Content::Arp {
                        asking: to.address,
                        tag: None,
                    },
                    BTreeSet::new(),
                )?;
                continue;
            }
            let Some(host) = to.running_on().filter(|host| *host != HERE) else {
                expect(
                    Content::Arp {
                        asking: to.address,
                        tag: None,
                    },
                    flood.clone(),
                )?;
                continue;
            };
            let outcome = if world.setup.answers_arp() {
                [Exit::Answer(to.mac_bits())].into()
            } else {
                flood.clone()
            };
            expect(
                Content::Arp {
                    asking: to.address,
                    tag: None,
                },
                outcome,
            )?;
            let (unicast, exit) = (
                Content::Tcp {
                    to: to.number,
                    service: 22,
                    is_reply: false,
                },
                Exit::Tunnel(host, segment_type),
            );
            if !prober.guests.contains_key(&to.number)
                && prober.objection(&policy, probe(unicast), exit).is_none()
            {
                expect(unicast, [exit].into())?;
            }
        }
    }
    Ok(())
}

/// The server shows up exactly the ports that forward here, but for those that are migrating away.
pub fn statuses(world: &World) -> Result<(), String> {
    let prober = Prober::new(world, &world.switch);
    let ports = world.server.cloud.ports.values();
    for port in ports.filter(|port| port.host == Some(HERE) && !port.deleted && !port.garbled) {
        let forwards = prober.guests.contains_key(&port.number) && is_open_here(port);
        // No pull finds a router's port by its host, so it stays up if it went while no agent ran.
        if port.is_router && !prober.guests.contains_key(&port.number) {
            continue;
        }
        if port.active != forwards && !(forwards && port.is_leaving()) {
            return Err(format!(
                "the status is wrong: the server shows port {} with active: {}",
                port.number, port.active
            ));
        }
    }
    Ok(())
}

/// A new agent plans everything from the server's present data. If it finds nothing to write, the
/// switch holds that full plan, and a restart is harmless.
pub fn fresh_agent_writes_nothing(world: &World) -> Result<(), String> {
    tracing::info!("--- on a copy of the host, a fresh agent starts");
    let mut copy = world.without_agent();
    copy.record.writes = Some(Vec::new());
    copy.start_agent();
    copy.run(Duration::from_secs(25));
    CLOCK.set(world.now);
    tracing::info!("--- the copy is dropped");
    match copy.record.writes.unwrap_or_default().first() {
        Some(write) => Err(format!(
            "nothing has changed, yet a fresh agent writes {write:.600}"
        )),
        None => Ok(()),
    }
}
