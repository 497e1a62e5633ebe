//! A network with more local ports than one batch of a flood takes.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Guest, Mac, NetworkType};

use super::Driver;
use super::packet::{Packet, UDP};
use super::support::{Egress, State, boot, create_ports, group, on, port_rule, silence};
use super::wire::{Probe, Wire};

const PORTS_IN_A_BATCH: usize = 64;
const ALLOWED: u16 = 8000;

pub fn a_broadcast_meets_the_rules_of_every_batch(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = Driver::Native.host(cloud, Agent::Ferrule).start()?;
    let network = neutron.network(NetworkType::Vlan)?;
    let rules = [port_rule("ingress", "udp", ALLOWED, ALLOWED)];
    let stateful = group(neutron, State::Stateful, Egress::Open, &rules)?;
    let stateless = group(neutron, State::Stateless, Egress::Open, &rules)?;
    let pair = || {
        let fields = [&stateful, &stateless].map(|group| on(&host, &[group]));
        boot(neutron, &[&host], &network, fields)
    };

    // Batches follow the ofports, and so the order of plugging.
    let first = pair()?;
    let fields = vec![on(&host, &[&stateful]); PORTS_IN_A_BATCH];
    let between = create_ports(neutron, &network, &fields)?;
    host.plug_dummies(&between)?;
    for port in &between {
        neutron.wait_for_status(port, "ACTIVE")?;
    }
    let last = pair()?;
    ensure!(host.flows("br-int")?.contains("reg15="), "one batch");

    let guests = Vec::from_iter(first.iter().chain(&last));
    guests.iter().copied().try_for_each(silence)?;
    let mut wire = Wire::new(guests.iter().copied())?;
    let everyone = (Mac::broadcast(), Ipv4Addr::BROADCAST.into());
    let probe = |(from, to): (&Guest, &Guest), port| {
        let packet = Packet::to_port((from.mac(), from.port().ips[0]), everyone, UDP, port);
        let what = format!(
            "a broadcast to port {port}, from {} to {}",
            from.mac(),
            to.mac()
        );
        Probe::new(what, (from, to), [packet.frame()], port == ALLOWED)
    };
    for from in &guests {
        for to in guests.iter().filter(|to| to.mac() != from.mac()) {
            wire.check(&[ALLOWED, ALLOWED + 1].map(|port| probe((from, to), port)))?;
        }
    }
    Ok(())
}
