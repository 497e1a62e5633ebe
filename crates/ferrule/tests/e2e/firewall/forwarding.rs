//! A connection that crosses the switch twice, as through a router with one arm.

use anyhow::{Context, Result};
use lab::{Agent, Cloud, NetworkType, json};

use super::Driver;
use super::packet::{Packet, TCP, UDP};
use super::support::{
    Egress, State, boot, dual, ends, group, on, port_rules, silence, unfiltered_on,
};
use super::wire::{Probe, Wire};

const SERVICE: u16 = 8000;

/// Under iptables each port has a conntrack zone of its own, so only the flows can confuse them.
pub fn replies_reach_the_client_of_a_forwarded_connection(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = Driver::Native.host(cloud, Agent::Ferrule).start()?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let service = port_rules("ingress", SERVICE, SERVICE);
    let anything = dual(json!({"direction": "ingress"}));
    let anything = group(neutron, State::Stateful, Egress::Open, &anything)?;
    let group = group(neutron, State::Stateful, Egress::Open, &service)?;
    let mut routing = on(&host, &[&anything]);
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
    let straight = [(client, server)];
    for (what, protocol, there, back) in [
        (
            "a filtered router",
            TCP,
            &[(client, filtered), (filtered, server)][..],
            &[(server, client)][..],
        ),
        (
            "an unfiltered router",
            TCP,
            &[(client, unfiltered), (unfiltered, server)],
            &[(server, client)],
        ),
        (
            "a router on the way back",
            UDP,
            &straight,
            &[(server, filtered), (filtered, client)],
        ),
    ] {
        let request = Packet::to_port(ends(client)?[0], ends(server)?[0], protocol, SERVICE);
        let reply = request.reply().context("no reply")?;
        for (leg, packet, hops) in [("request", request, there), ("reply", reply, back)] {
            for &(from, to) in hops {
                let mut hop = packet.clone();
                (hop.from.0, hop.to.0) = (from.mac(), to.mac());
                let what = format!("the {leg}, with {what}");
                wire.check(&[Probe::new(what, (from, to), [hop.frame()], true)])?;
            }
        }
    }
    Ok(())
}
