//! Addresses that ports gain and lose with a SLAAC subnet, though nobody changes the ports.

use anyhow::Result;
use lab::{Guest, Network, Neutron, Port, json};

use super::packet::{Packet, TCP};
use super::wire::{Probe, Wire};

/// `server` may send anything, and admits SSH over IPv6 from the group of `member`. That port is on
/// the second network, and on no host.
pub fn addresses_come_and_go_with_their_subnet(
    neutron: &Neutron,
    networks: [&Network; 2],
    [server, router]: [&Guest; 2],
    member: &Port,
) -> Result<()> {
    let slaac = json!({"enable_dhcp": true, "ipv6_address_mode": "slaac"});
    let own_subnet = neutron.subnet(networks[0], "2001:db8:a:1::/64", slaac.clone())?;
    let members_subnet = neutron.subnet(networks[1], "2001:db8:a:2::/64", slaac)?;
    let near = (
        server.mac(),
        neutron.port(&server.port().id)?.ipv6()?.into(),
    );
    let far = (router.mac(), neutron.port(&member.id)?.ipv6()?.into());
    let mut wire = Wire::new([server, router])?;
    let mut expect = |what, is_admitted: bool, may_send: bool| {
        wire.check_soon(what, || {
            let ssh = |from, to| [Packet::to_port(from, to, TCP, 22).frame()];
            vec![
                Probe::new("the member", (router, server), ssh(far, near), is_admitted),
                Probe::new("the server", (server, router), ssh(near, far), may_send),
            ]
        })
    };
    expect("new subnets' addresses to work", true, true)?;
    neutron.delete(&format!("subnets/{members_subnet}"))?;
    expect("a member to lose its address", false, true)?;
    neutron.delete(&format!("subnets/{own_subnet}"))?;
    expect("a local port to lose its address", false, false)
}
