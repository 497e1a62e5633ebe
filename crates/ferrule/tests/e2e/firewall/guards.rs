//! What no rule can allow, what needs no rule, and the ports that are not filtered.

use anyhow::Result;
use lab::{Agent, Cloud, Mac, NetworkType, json};

use super::Driver;
use super::guard_cases::{Cases, PAIRS};
use super::support::{
    Egress, State, create_ports, dual, group, on, plug_all, silence, unfiltered_on,
};
use super::wire::{Expect, Wire};

pub fn guests_cannot_lie_and_can_always_find_their_network(
    cloud: &Cloud,
    driver: Driver,
) -> Result<()> {
    let neutron = cloud.neutron();
    let host = driver.host(cloud, Agent::Ferrule).start()?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let anything = dual(json!({"direction": "ingress"}));
    let mut fields = Vec::new();
    for (index, state) in [(0, State::Stateful), (1, State::Stateless)] {
        let mut open = on(&host, &[&group(neutron, state, Egress::Open, &anything)?]);
        let pair =
            |prefix| json!({"ip_address": prefix, "mac_address": pair_mac(index).to_string()});
        open["allowed_address_pairs"] = PAIRS.map(pair).to_vec().into();
        fields.push(open);
        fields.push(on(&host, &[&group(neutron, state, Egress::Closed, &[])?]));
    }
    fields.extend([unfiltered_on(&host), fields[1].clone()]);
    let ports = create_ports(neutron, &network, &fields)?;
    // Created with this owner, it would have neither port security nor groups.
    neutron.update_port(&ports[5], json!({"device_owner": "network:probe"}))?;
    let guests = plug_all(neutron, &[&host], &ports)?;
    guests.iter().try_for_each(silence)?;
    let mut wire = Wire::new(&guests)?;
    let (witness, trusted) = (&guests[4], &guests[5]);

    let mut cases = Cases::default();
    for (index, name) in [(0, "stateful"), (1, "stateless")] {
        let (open, sealed) = (&guests[2 * index], &guests[2 * index + 1]);
        // The rogue server's answer is to look like the reply of a tracked connection.
        let mut requests = Cases::default();
        requests.between(name, witness, open)?.dhcp_requests();
        wire.check(&requests.0)?;

        let mut sent = cases.between(&format!("{name}, open"), open, witness)?;
        sent.lies(Expect::Drop);
        sent.rogue_servers(Expect::Drop);
        sent.fragmented_lies();
        sent.address_pairs(pair_mac(index as u8))?;
        sent.ordinary(Expect::Pass);
        sent.client_messages();
        let mut sent = cases.between(&format!("{name}, no rules"), sealed, witness)?;
        sent.lies(Expect::Drop);
        sent.ordinary(Expect::Drop);
        sent.client_messages();
        let mut received = cases.between(&format!("to {name}, no rules"), witness, sealed)?;
        received.ordinary(Expect::Drop);
        received.disguised_unicast();
        received.multicast(Expect::Drop);
        received.fragmented_multicast(Expect::Incomplete);
        received.server_messages();
        let mut received = cases.between(&format!("to {name}, open"), witness, open)?;
        received.ordinary(Expect::Pass);
        received.multicast(Expect::Pass);
        // Linux can reassemble the copies on all the ports' bridges as one packet.
        if driver == Driver::Native {
            received.fragmented_multicast(Expect::Pass);
        }
    }
    wire.check(&cases.0)?;

    // Last, since these lies arrive and mislead the switch.
    for (name, from, to) in [
        ("no port security", witness, trusted),
        ("network:*", trusted, witness),
    ] {
        let mut cases = Cases::default();
        let mut sent = cases.between(name, from, to)?;
        sent.ordinary(Expect::Pass);
        sent.rogue_servers(Expect::Pass);
        sent.lies(Expect::Pass);
        if driver == Driver::Hybrid && lab::on_kernel_datapath() {
            // Linux reassembles the copies on all the ports' bridges as one packet.
            let flooded = "IPv4 DHCP offer to all, in fragments";
            cases.0.retain(|case| !case.what.ends_with(flooded));
        }
        wire.check(&cases.0)?;
    }
    Ok(())
}

fn pair_mac(index: u8) -> Mac {
    Mac::new(2, 0, 0, 0, 0xaa, index)
}
