//! The `taas` extension: what is copied, and where to.

use model::{
    MirrorKind, Tap, TapDirection, TapFlow, TapKey, TapMirror, TapRole, Taps, TunnelType, Uuid,
};
use plan::taps::TapFacts;
use plan::{
    BridgeId, Config, DatapathType, Fact, HoldScope, Owner, PortName, PortRole, Row, SwitchPort,
    Tagging,
};
use proptest::prelude::*;
use proptest::sample::select;

use crate::build::*;
use crate::host::Host;

const THERE: &str = "there";
const FAR: u8 = 2;
const KEY: u32 = 3900;
const COLLECTOR: u8 = 9;

/// The port that the switch makes for a row. Mirrors' ports are numbered from 70.
pub fn made(host: &Host, name: &PortName, row: &Row) -> SwitchPort {
    let on_bridge = host.switch.keys().filter(|it| it.starts_with("tm_"));
    let new = match row {
        Row::DeadPatch { peer } => SwitchPort {
            tagging: Tagging::Dead,
            ..switch_port(
                BridgeId::Integration,
                99,
                PortRole::Patch {
                    peer: peer.to_string(),
                },
            )
        },
        _ => switch_port(
            BridgeId::Tap,
            70 + on_bridge.count() as u32,
            PortRole::Other,
        ),
    };
    host.switch.get(name).cloned().unwrap_or(new)
}

fn key() -> TapKey {
    KEY.try_into().unwrap()
}

fn id(number: u8) -> Uuid {
    Uuid::from_bytes([number; 16])
}

fn on(port: u16, host: &str, role: TapRole) -> Tap {
    Tap {
        port: port_id(port),
        host: host.into(),
        role,
    }
}

/// Its id is that of the number of its port.
fn service(port: u16, host: &str) -> (Uuid, Tap) {
    (id(port as u8), on(port, host, TapRole::Service(key())))
}

fn flow(source: (u16, &str), direction: TapDirection, monitor: (u16, &str)) -> (Uuid, Tap) {
    let flow = TapFlow {
        direction,
        key: key(),
        service: id(monitor.0 as u8),
        service_port: port_id(monitor.0),
        service_host: monitor.1.into(),
    };
    (
        id(100 + source.0 as u8),
        on(source.0, source.1, TapRole::Flow(flow)),
    )
}

fn mirror(port: u16, collector: u8) -> (Uuid, Tap) {
    let mirror = TapMirror {
        kind: MirrorKind::Gre,
        collector: address(collector),
        tunnels: [(TapDirection::Out, 7)].into(),
    };
    (
        id(0xa0 + port as u8),
        on(port, HERE, TapRole::Mirror(mirror)),
    )
}

fn facts(taps: impl IntoIterator<Item = (Uuid, Tap)>) -> TapFacts {
    let taps = Taps {
        by_id: taps.into_iter().collect(),
        addresses: [(THERE.into(), address(FAR))].into(),
        free_keys: [(key(), TunnelType::ALL.into())].into(),
        ..Taps::default()
    };
    TapFacts {
        host: HERE.into(),
        keys_in_use: taps.by_id.values().filter_map(Tap::key).collect(),
        taps,
        knows_all_mirrors: true,
        ..TapFacts::default()
    }
}

fn told(facts: TapFacts) -> Fact {
    Fact::Taps(facts.into())
}

pub fn no_taps() -> Fact {
    told(facts([]))
}

pub fn any_taps() -> impl Strategy<Value = Fact> {
    let end = || (0..6u16, select(&[HERE, THERE][..]));
    let direction = select(&[TapDirection::In, TapDirection::Out, TapDirection::Both][..]);
    let tap = prop_oneof![
        end().prop_map(|(port, host)| service(port, host)),
        (end(), direction, end()).prop_map(|(source, way, monitor)| flow(source, way, monitor)),
        (0..6u16, 2..5u8).prop_map(|(port, collector)| mirror(port, collector)),
    ];
    proptest::collection::vec(tap, 0..8).prop_map(|taps| told(facts(taps)))
}

/// Ports 1 and 2 share a network, and 3 has another.
fn host() -> Host {
    let mut host = Host::new(Mode::Taas);
    host.hear([no_taps(), Fact::Mesh(TunnelType::Gre, vec![address(FAR)])]);
    host.boot(1, 1, vxlan(7));
    host.boot(2, 1, vxlan(7));
    host.boot(3, 2, vxlan(8));
    host
}

fn flows(host: &Host, bridge: BridgeId, part: &str) -> Vec<String> {
    let flows = host.plans[&Owner::Taps].flows.iter();
    let flows = flows.filter(|it| it.0 == bridge).map(|it| it.1.to_string());
    flows.filter(|it| it.contains(part)).collect()
}

/// Those that send a copy somewhere.
fn copies(host: &Host) -> Vec<String> {
    let mut flows = flows(host, BridgeId::Integration, "table=62,");
    flows.retain(|it| it.contains("output:"));
    flows
}

fn warnings(host: &Host) -> String {
    host.plans[&Owner::Taps].warnings.join("\n")
}

#[test]
fn a_tap_copies_by_network_and_changes_no_other_plan() {
    let mut host = host();
    let mut before = host.plans.clone();
    let taps = [
        service(3, HERE),
        flow((1, HERE), TapDirection::Both, (3, HERE)),
    ];
    host.hear([told(facts(taps))]);
    assert_eq!(
        copies(&host),
        [
            "table=62,priority=102,reg4=0x500,reg5=0x3e9 actions=output:1003",
            "table=62,priority=102,reg4=0x600,reg6=0x1,dl_dst=fa:16:3e:00:00:01 actions=output:1003",
            "table=62,priority=101,reg4=0x600,reg6=0x1,dl_dst=01:00:00:00:00:00/01:00:00:00:00:00 actions=output:1003",
        ]
    );
    // From the port, and for it from the uplink and from each port of its network.
    assert_eq!(flows(&host, BridgeId::Integration, "clone(").len(), 4);
    assert_eq!(flows(&host, BridgeId::Integration, "in_port=1003"), [""; 0]);
    for (bridge, flow) in &host.plans[&Owner::Taps].flows {
        assert!(flow.key.table != 62 || HoldScope::of(*bridge, flow).is_none());
    }
    before.insert(Owner::Taps, host.plans[&Owner::Taps].clone());
    assert_eq!(host.plans, before);

    host.unplug(3);
    assert_eq!(flows(&host, BridgeId::Integration, "table=6"), [""; 0]);
}

#[test]
fn a_flow_does_not_feed_another_service_that_has_its_key() {
    let mut host = host();
    let taps = [
        service(2, HERE),
        flow((1, HERE), TapDirection::Out, (3, HERE)),
    ];
    host.hear([told(facts(taps))]);
    assert_eq!(copies(&host), [""; 0]);
}

#[test]
fn a_flow_gets_a_tunnel_of_a_type_in_which_no_network_has_its_key() {
    let mut host = host();
    let mut taps = facts([flow((1, HERE), TapDirection::Out, (3, THERE))]);
    host.hear([told(taps.clone())]);
    assert_eq!(host.tunnels(), [peer(FAR)]);
    assert_eq!(flows(&host, BridgeId::Tunnel, "output:2").len(), 1);

    taps.taps.free_keys = [(key(), [TunnelType::Gre].into())].into();
    host.hear([told(taps.clone())]);
    assert_eq!(
        Vec::from_iter(host.tunnels().iter().map(|it| it.kind)),
        [TunnelType::Gre]
    );
    assert_eq!(flows(&host, BridgeId::Tunnel, "output:52").len(), 1);

    taps.taps.free_keys = [(key(), [].into())].into();
    host.hear([told(taps)]);
    assert_eq!((host.tunnels(), copies(&host)), (vec![], vec![]));
    assert!(warnings(&host).contains("has key 3900 free"));
}

#[test]
fn a_local_network_takes_its_key_from_a_service_though_the_server_has_not_told_of_it() {
    let mut host = host();
    let taps = [
        service(3, HERE),
        flow((5, THERE), TapDirection::Out, (3, HERE)),
    ];
    host.hear([told(facts(taps))]);
    // An offer and a direct copy, from the flow's host alone.
    assert_eq!(flows(&host, BridgeId::Tunnel, "in_port=2").len(), 2);
    assert_eq!(flows(&host, BridgeId::Tunnel, "").len(), 2);
    host.boot(4, 3, vxlan(KEY));
    assert_eq!(flows(&host, BridgeId::Tunnel, "actions=drop").len(), 3);
    assert_eq!(flows(&host, BridgeId::Tunnel, "output"), [""; 0]);
}

#[test]
fn a_recorded_flow_to_another_host_waits_for_the_server_unless_its_port_is_held() {
    let mut taps = facts([flow((1, HERE), TapDirection::Out, (3, THERE))]);
    taps.unconfirmed = taps.taps.by_id.keys().copied().collect();
    let mut rebooted = host();
    rebooted.hear([told(taps.clone())]);
    assert_eq!(copies(&rebooted), [""; 0]);

    let mut restarted = Host::new(Mode::Taas);
    let held = Fact::SwitchPort(tap(1), Some(inherited_vif(1, 1, vxlan(7), 5)));
    restarted.hear([held, told(taps.clone())]);
    assert_eq!(copies(&restarted).len(), 1);

    for (running, count) in [(vec![key()], 1), (vec![], 0)] {
        taps.running_keys = Some(running.into_iter().collect());
        restarted.hear([told(taps.clone())]);
        assert_eq!(copies(&restarted).len(), count);
    }
}

#[test]
fn only_flows_between_hosts_show_a_key_as_running() {
    for (source, monitor, running) in [
        (HERE, THERE, vec![key()]),
        (THERE, HERE, vec![key()]),
        (HERE, HERE, vec![]),
    ] {
        let mut host = host();
        let taps = [
            service(3, monitor),
            flow((1, source), TapDirection::Out, (3, monitor)),
        ];
        host.hear([told(facts(taps))]);
        let flows = host.plans[&Owner::Taps].flows.iter();
        let flows = flows.filter(|it| it.0 == BridgeId::Integration);
        let keys = flows.flat_map(|it| plan::taps::keys_on_link(&it.1, openflow::OfPort(99)));
        assert_eq!(Vec::from_iter(keys), running);
    }
}

#[test]
fn a_frame_that_is_seen_keeps_the_other_bits_of_its_register() {
    let mut host = host();
    let taps = [
        service(3, HERE),
        flow((1, HERE), TapDirection::Both, (3, HERE)),
    ];
    host.hear([told(facts(taps))]);
    for (bit, count) in [(8, 1), (9, 3)] {
        let hooks = flows(
            &host,
            BridgeId::Integration,
            &format!("reg4=0/{:#x},", 1 << bit),
        );
        let mark = format!("),load:0x1->NXM_NX_REG4[{bit}],resubmit(,60)");
        assert_eq!(hooks.len(), count);
        assert!(hooks.iter().all(|it| it.ends_with(&mark)), "{hooks:?}");
    }
}

#[test]
fn a_port_is_explained_by_the_taps_at_either_end() {
    let taps = facts([
        service(3, HERE),
        flow((1, HERE), TapDirection::In, (3, HERE)),
        mirror(1, COLLECTOR),
    ]);
    let lines = |port| Vec::from_iter(taps.taps.describe(port_id(port)));
    let (flow, from, to) = (id(101), port_id(1), port_id(3));
    assert_eq!(
        lines(1),
        [
            format!("tap flow {flow} copies its traffic (in) to port {to}"),
            format!(
                "tap mirror {} copies its traffic (out) to {}",
                id(0xa1),
                address(COLLECTOR)
            ),
        ]
    );
    assert_eq!(lines(2), [""; 0]);
    assert_eq!(
        lines(3),
        [
            format!("tap service {} takes copies, with taas_id 3900", id(3)),
            format!("tap flow {flow} brings it the traffic (in) of port {from}"),
        ]
    );
}

#[test]
fn a_mirror_has_a_port_unless_it_points_at_a_hypervisor() {
    let mut host = host();
    host.hear([told(facts([mirror(1, COLLECTOR), mirror(2, FAR)]))]);
    let ports = |host: &Host| {
        Vec::from_iter(
            host.switch
                .keys()
                .filter(|it| it.starts_with("tm_"))
                .cloned(),
        )
    };
    assert_eq!(ports(&host), [PortName::from("tm_out_a1a1a1")]);
    assert_eq!(
        copies(&host),
        ["table=62,priority=102,reg4=0x500,reg5=0x3e9 actions=set_field:0x46->pkt_mark,output:99"]
    );
    assert!(warnings(&host).contains("is a hypervisor's GRE endpoint"));

    host.hear([told(TapFacts {
        knows_all_mirrors: false,
        ..facts([])
    })]);
    assert_eq!(ports(&host).len(), 1);
    host.hear([no_taps()]);
    assert_eq!(ports(&host), []);
}

#[test]
fn erspan_is_kept_from_a_userspace_switch_that_may_have_gre_networks() {
    for (datapath_type, is_made) in [(DatapathType::System, true), (DatapathType::Netdev, false)] {
        let config = Config {
            datapath_type,
            ..config(Mode::Taas)
        };
        let mut host = Host::starting_with(config);
        let (id, mut tap) = mirror(1, COLLECTOR);
        if let TapRole::Mirror(mirror) = &mut tap.role {
            mirror.kind = MirrorKind::ErspanV1;
        }
        host.hear([
            Fact::Mesh(TunnelType::Gre, vec![]),
            told(facts([(id, tap)])),
        ]);
        assert_eq!(host.switch.contains_key("tm_out_a1a1a1"), is_made);
        assert_eq!(warnings(&host).contains("cut off GRE"), !is_made);
    }
}
