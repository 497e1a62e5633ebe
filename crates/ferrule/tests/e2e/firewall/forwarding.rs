//! A connection that crosses the switch twice, as through a router with one arm.

use anyhow::{Context, Result};
use lab::{Agent, Cloud, NetworkType, json};

use super::Driver;
use super::packet::{Packet, TCP};
use super::support::{Egress, State, boot, ends, group, on, port_rules, silence, unfiltered_on};
use super::wire::{Probe, Wire};

const SERVICE: u16 = 8000;

/// Under iptables each port has a conntrack zone of its own, so only the flows can confuse them.
pub fn replies_reach_the_client_of_a_forwarded_connection(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = Driver::Native.host(cloud, Agent::Ferrule).start()?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let service = port_rules("ingress", SERVICE, SERVICE);
    let group = group(neutron, State::Stateful, Egress::Open, &service)?;
    let mut routing = on(&host, &[&group]);
    routing["allowed_address_pairs"] = json!([{"ip_address": "0.0.0.0/0"}]);
    let fields = [
        on(&host, &[&group]),
        on(&host, &[&group]),
        routing,
        unfiltered_on(&host),
    ];
    let guests = boot(neutron, &[&host], &network, fields)?;
    guests.iter().try_for_each(silence)?;
    let mut wire = Wire::new(&guests)?;
    let [client, server, filtered, unfiltered] = &guests;
    for (kind, router) in [("a filtered", filtered), ("an unfiltered", unfiltered)] {
        let request = Packet::to_port(ends(client)?[0], ends(server)?[0], TCP, SERVICE);
        let reply = request.reply().context("no reply")?;
        for (what, packet, from, to) in [
            ("a request to", &request, client, router),
            ("a request from", &request, router, server),
            ("a reply that bypasses", &reply, server, client),
        ] {
            let mut hop = packet.clone();
            (hop.from.0, hop.to.0) = (from.mac(), to.mac());
            let what = format!("{what} {kind} router");
            wire.check(&[Probe::new(what, (from, to), [hop.frame()], true)])?;
        }
    }
    Ok(())
}
