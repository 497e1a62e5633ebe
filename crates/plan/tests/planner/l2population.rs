//! l2population and its races. A tunnel's ofport is the number of its host.

use std::net::IpAddr;

use model::{AddressChange, FdbEntries, FdbEntry};
use plan::{BridgeId, Fact, HoldScope, PortState};

use crate::build::*;
use crate::host::Host;

const UNICAST: u8 = 20;
const ARP_RESPONDER: u8 = 21;
const FLOOD: u8 = 22;
const NONE: [&str; 0] = [];

fn entries(entries: &[(IpAddr, FdbEntry)]) -> FdbEntries {
    fdb(1, vxlan(7), entries)
}

fn with_table(table: &[(IpAddr, FdbEntry)]) -> Host {
    let mut host = Host::new(Mode::ArpResponder);
    host.boot(1, 1, vxlan(7));
    host.hear([Fact::FdbTable(entries(table))]);
    host
}

fn floods_to(outputs: &str) -> [String; 1] {
    [format!(
        "table=22,priority=1,dl_vlan=1 actions=pop_vlan,set_field:0x7->tun_id,{outputs}"
    )]
}

fn sends(guest: u8, host: u8) -> String {
    format!(
        "table=20,priority=2,dl_vlan=1,dl_dst=fa:16:3e:00:00:{guest:02x} \
         actions=pop_vlan,set_field:0x7->tun_id,output:{host}"
    )
}

fn answers(guest: u8, address: u8) -> String {
    let mac = format!("fa:16:3e:00:00:{guest:02x}");
    format!(
        "table=21,priority=1,arp,dl_vlan=1,arp_tpa=10.0.0.{address},arp_op=1 \
         actions=move:NXM_OF_ETH_SRC[]->NXM_OF_ETH_DST[],move:NXM_NX_ARP_SHA[]->NXM_NX_ARP_THA[],\
         move:NXM_OF_ARP_SPA[]->NXM_OF_ARP_TPA[],\
         set_field:{mac}->eth_src,set_field:{mac}->arp_sha,set_field:10.0.0.{address}->arp_spa,\
         set_field:2->arp_op,IN_PORT"
    )
}

fn is_incomplete(host: &Host) -> bool {
    host.planner.incomplete_fdb_tables().next().is_some()
}

#[test]
fn entries_make_and_remove_their_flows_and_tunnels() {
    let mut host = with_table(&[]);
    let alone = host.plans.clone();
    host.hear([Fact::FdbAdd(entries(&[flood(2), station(2, 20)]))]);
    assert_eq!(
        host.flows(BridgeId::Tunnel),
        [
            "table=0,priority=1,in_port=2 actions=goto_table:4",
            "table=4,priority=1,tun_id=0x7 actions=push_vlan:0x8100,set_field:4097->vlan_vid,goto_table:10",
            &sends(20, 2),
            &answers(20, 20),
            &floods_to("output:2")[0],
        ]
    );
    host.hear([Fact::FdbRemove(entries(&[flood(2)]))]);
    assert_eq!(host.tunnels(), [peer(2)], "a station still needs it");
    host.hear([Fact::FdbRemove(entries(&[station(2, 20)]))]);
    assert_eq!(host.tunnels(), []);
    assert_eq!(host.plans, alone);
}

#[test]
fn readiness_does_not_wait_for_the_table() {
    let mut host = Host::new(Mode::L2population);
    host.boot(1, 1, vxlan(7));
    assert!(is_incomplete(&host));
    assert_eq!(host.state(1), PortState::Forwarding(local(1)));
}

#[test]
fn entries_of_other_segments_and_of_this_host_are_ignored() {
    let mut host = with_table(&[]);
    let before = host.plans.clone();
    host.hear([
        Fact::FdbAdd(fdb(2, vxlan(7), &[flood(2)])),
        Fact::FdbAdd(fdb(1, vxlan(8), &[flood(2)])),
        Fact::FdbAdd(entries(&[flood(OWN), station(OWN, 1)])),
    ]);
    assert_eq!(host.plans, before);
}

#[test]
fn a_removal_from_the_old_host_does_not_undo_a_move() {
    let mut host = with_table(&[flood(2), station(2, 20)]);
    host.hear([Fact::FdbAdd(entries(&[flood(3), station(3, 20)]))]);
    host.hear([Fact::FdbRemove(entries(&[flood(2), station(2, 20)]))]);
    assert_eq!(host.tunnel_table(UNICAST), [sends(20, 3)]);
    assert_eq!(host.tunnel_table(ARP_RESPONDER), [answers(20, 20)]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:3"));
    assert_eq!(host.tunnels(), [peer(3)]);
}

#[test]
fn a_port_that_moves_here_loses_its_remote_entries() {
    let mut host = with_table(&[station(2, 20)]);
    host.hear([Fact::FdbAdd(entries(&[station(OWN, 20)]))]);
    assert_eq!(host.tunnel_table(UNICAST), NONE);
    assert_eq!(host.tunnel_table(ARP_RESPONDER), NONE);
}

#[test]
fn an_address_that_went_to_another_port_outlasts_its_old_owners_removal() {
    let mut host = with_table(&[station(2, 20)]);
    let heir = (address(3), FdbEntry::Unicast(mac(30), guest_ip(20)));
    host.hear([Fact::FdbAdd(entries(&[heir]))]);
    host.hear([Fact::FdbRemove(entries(&[station(2, 20)]))]);
    assert_eq!(host.tunnel_table(ARP_RESPONDER), [answers(30, 20)]);
}

#[test]
fn a_changed_address_is_answered_for_in_place_of_the_old() {
    let mut host = with_table(&[station(2, 20)]);
    host.hear([Fact::FdbUpdate(AddressChange {
        network: network_id(1),
        host: address(2),
        before: vec![(mac(20), guest_ip(20))],
        after: vec![(mac(20), guest_ip(21))],
    })]);
    assert_eq!(host.tunnel_table(ARP_RESPONDER), [answers(20, 21)]);
    assert_eq!(host.tunnel_table(UNICAST), [sends(20, 2)]);
}

#[test]
fn a_whole_table_replaces_all_that_was_heard_before_it() {
    let mut host = Host::new(Mode::ArpResponder);
    host.boot(1, 1, vxlan(7));
    host.hear([Fact::PartialFdbTable(entries(&[flood(2), station(2, 20)]))]);
    assert!(is_incomplete(&host));
    host.hear([Fact::FdbTable(entries(&[station(3, 30)]))]);
    assert!(!is_incomplete(&host));
    assert_eq!(host.tunnel_table(UNICAST), [sends(30, 3)]);
    assert_eq!(host.tunnels(), [peer(3)]);
}

#[test]
fn a_host_is_flooded_to_for_as_long_as_it_has_a_station() {
    let mut host = with_table(&[station(2, 20)]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:2"));
    // What is in force is carried over into the next table, if it is a gateway's.
    let in_force = host.planner.fdb_entries(local(1)).unwrap();
    host.hear([Fact::FdbTable(in_force)]);
    host.hear([Fact::FdbRemove(entries(&[station(2, 20)]))]);
    assert_eq!(host.tunnels(), []);
}

#[test]
fn a_partial_table_removes_nothing() {
    let mut host = with_table(&[flood(2)]);
    host.hear([Fact::PartialFdbTable(entries(&[flood(3)]))]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:2,output:3"));
}

/// As after a restart: VLAN 1 flooded to hosts 2 and 3, and the tunnel to host 4 was idle.
fn restarted() -> Host {
    let mut host = Host::starting(Mode::L2population);
    host.put(tap(1), inherited_vif(1, 1, vxlan(7), 1));
    for (name, port) in [2, 3, 4].map(peer).map(tunnel) {
        host.put(name, port);
    }
    host.hear([]);
    assert_eq!(host.tunnels().len(), 3, "the flows have not been read");
    host.hear([Fact::InheritedTunnelFlows(vec![flood_flow(1, &[2, 3])])]);
    assert_eq!(host.tunnels(), [peer(2), peer(3)]);
    assert!(host.holds(HoldScope::Remote(local(1))));
    host
}

#[test]
fn an_inherited_flood_list_is_kept_until_the_table_comes() {
    let mut host = restarted();
    host.describe(1, 1, vxlan(7));
    host.hear([]);
    host.hear([Fact::FdbAdd(entries(&[flood(5)]))]);
    assert_eq!(
        host.tunnel_table(FLOOD),
        floods_to("output:2,output:3,output:5")
    );
    assert!(host.holds(HoldScope::Remote(local(1))));

    host.hear([Fact::FdbTable(entries(&[flood(3), flood(5)]))]);
    assert_eq!(host.tunnel_table(FLOOD), floods_to("output:3,output:5"));
    assert_eq!(host.tunnels(), [peer(3), peer(5)]);
    assert!(!host.holds(HoldScope::Remote(local(1))));
    assert_eq!(host.recycled, []);
}

#[test]
fn a_tunnel_that_only_an_inherited_unicast_entry_uses_is_kept() {
    let mut host = Host::starting(Mode::L2population);
    host.put(tap(1), inherited_vif(1, 1, vxlan(7), 1));
    let (name, port) = tunnel(peer(4));
    host.put(name, port);
    let mut unicast = flood_flow(1, &[4]);
    (unicast.key.table, unicast.key.priority) = (plan::pipeline::tunnel::UNICAST.number, 2);
    host.hear([Fact::InheritedTunnelFlows(vec![unicast])]);
    assert_eq!(host.tunnels(), [peer(4)]);
}

#[test]
fn an_inherited_flood_list_goes_with_its_last_port() {
    let mut host = restarted();
    host.unplug(1);
    assert_eq!(host.tunnels(), []);
}

#[test]
fn a_network_that_returns_starts_with_an_empty_table() {
    let mut host = with_table(&[flood(2), station(2, 20)]);
    host.unplug(1);
    assert_eq!(host.flows(BridgeId::Tunnel), NONE);
    assert_eq!(host.tunnels(), []);
    host.boot(1, 1, vxlan(7));
    assert!(is_incomplete(&host));
    assert_eq!(host.tunnel_table(UNICAST), NONE);
}

#[test]
fn a_port_that_a_table_lists_at_two_hosts_stays_where_it_was_announced() {
    let both = [station(2, 20), station(3, 20), station(3, 30)];
    for announced in [2, 3] {
        let mut host = with_table(&[station(announced, 20)]);
        host.hear([Fact::FdbTable(entries(&both))]);
        assert_eq!(
            host.tunnel_table(UNICAST),
            [sends(20, announced), sends(30, 3)]
        );
    }
    assert_eq!(with_table(&both).tunnel_table(UNICAST), [sends(30, 3)]);
}
