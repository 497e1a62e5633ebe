//! The full mesh. A tunnel's ofport is the number of its host.

use model::TunnelType::{Gre, Vxlan};
use plan::{Awaited, BridgeId, DatapathType, Fact, Owner, Planner, PortState, Row};

use crate::build::*;
use crate::host::Host;

const FLOOD: u8 = 22;

fn floods_to(outputs: &str) -> [String; 1] {
    [format!(
        "table=22,priority=1,dl_vlan=1 actions=pop_vlan,set_field:0x7->tun_id,{outputs}"
    )]
}

fn answer(hosts: &[u8]) -> Fact {
    Fact::Mesh(Vxlan, hosts.iter().copied().map(address).collect())
}

#[test]
fn a_port_is_up_once_the_mesh_is_built() {
    let mut host = Host::new(Mode::Mesh);
    host.boot(1, 1, vxlan(7));
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Mesh(Vxlan)));
    host.learn(answer(&[OWN, 2, 3]));
    host.replan();
    assert_eq!(host.state(1), PortState::Awaiting(Awaited::Mesh(Vxlan)));
    host.hear([]);
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
    assert_eq!(
        host.flows(BridgeId::Tunnel),
        [
            "table=0,priority=1,in_port=2 actions=goto_table:4",
            "table=0,priority=1,in_port=3 actions=goto_table:4",
            "table=4,priority=1,tun_id=0x7 actions=push_vlan:0x8100,set_field:4097->vlan_vid,goto_table:10",
            "table=22,priority=1,dl_vlan=1 actions=pop_vlan,set_field:0x7->tun_id,output:2,output:3",
        ]
    );

    host.learn(Fact::MeshPeer(peer(4), true));
    host.replan();
    let state = host.state(1);
    assert_eq!(
        state,
        PortState::Forwarding(local(1)),
        "a later peer holds up no port"
    );
    host.hear([Fact::MeshPeer(peer(2), false)]);
    assert_eq!(host.tunnels(), [peer(3), peer(4)]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:3,output:4"));
}

#[test]
fn inherited_tunnels_serve_until_the_list_comes() {
    let mut host = Host::new(Mode::Mesh);
    for (name, port) in [2, 3].map(peer).map(tunnel) {
        host.put(name, port);
    }
    host.boot(1, 1, vxlan(7));
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:2,output:3"));
    host.hear([answer(&[3])]);
    assert_eq!(host.tunnels(), [peer(3)]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:3"));
}

#[test]
fn no_tunnel_is_made_that_cannot_work() {
    let mut host = Host::new(Mode::Mesh);
    let useless = ["0.0.0.0", "2001:db8::2"].map(|text| text.parse().unwrap());
    host.hear([
        Fact::Mesh(Vxlan, [&useless[..], &[address(OWN), address(2)]].concat()),
        Fact::Mesh(model::TunnelType::Geneve, vec![address(2)]),
    ]);
    assert_eq!(host.tunnels(), [peer(2)]);
}

#[test]
fn l2population_makes_no_mesh() {
    let mut host = Host::new(Mode::L2population);
    host.boot(1, 1, vxlan(7));
    host.hear([answer(&[2]), Fact::MeshPeer(peer(3), true)]);
    assert_eq!(host.tunnels(), []);
}

#[test]
fn gre_has_no_checksum_where_the_kernel_would_drop_it() {
    for (datapath, kind, checksummed) in [
        (DatapathType::System, Gre, false),
        (DatapathType::System, Vxlan, true),
        (DatapathType::Netdev, Gre, true),
    ] {
        let (mut config, mut host) = (config(Mode::Mesh), Host::starting(Mode::Mesh));
        config.datapath_type = datapath;
        config.tunnels.as_mut().unwrap().checksum = true;
        host.planner = Planner::new(config, HERE.into());
        let peer = model::Peer { kind, ..peer(2) };
        host.hear([Fact::MeshPeer(peer, true)]);
        let rows = &host.plans[&Owner::Peer(peer)].rows;
        let [(_, Row::Tunnel { options, .. })] = &rows[..] else {
            panic!("{rows:?}");
        };
        assert_eq!(
            options.contains_key("csum"),
            checksummed,
            "{kind:?} on {datapath:?}"
        );
    }
}
