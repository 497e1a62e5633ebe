//! Flows that others wrote decode, equal ours where they mean the same, and can be deleted.

use openflow::{
    Action, Ct, CtState, CtZone, Field, Flow, FlowMod, Learn, LearnSource, LearnSpec, MacAddr,
    Match, OfPort, Subfield, eth_type,
};

use crate::{BRIDGE, Bridge, add, add_all, assert_holds, delete_all, sorted_dump};

const VERSIONS: [&str; 3] = ["OpenFlow10", "OpenFlow13", "OpenFlow14"];
const MAC: MacAddr = MacAddr::new(0xfa, 0x16, 0x3e, 0, 0, 1);

fn learn_remote_macs() -> Action {
    let whole = Subfield::whole;
    let vlan = Subfield::bits(Field::VlanTci, 0, 12);
    let specs = vec![
        LearnSpec::Match {
            src: LearnSource::Field(vlan),
            dst: vlan,
        },
        LearnSpec::Match {
            src: LearnSource::Field(whole(Field::EthSrc)),
            dst: whole(Field::EthDst),
        },
        LearnSpec::Load {
            src: LearnSource::Value(0),
            dst: whole(Field::VlanTci),
        },
        LearnSpec::Load {
            src: LearnSource::Field(whole(Field::TunnelId)),
            dst: whole(Field::TunnelId),
        },
        LearnSpec::Output(whole(Field::InPort)),
    ];
    Action::from(Learn {
        table: 20,
        priority: 1,
        hard_timeout: 300,
        cookie: 9,
        specs,
        ..Learn::default()
    })
}

/// The kinds of flow that Neutron's agent writes, each with our way to say it.
fn neutron_shapes() -> Vec<(&'static str, Match, Vec<Action>)> {
    let any = Match::any;
    let output = |port| Action::Output(OfPort(port));
    let zone = CtZone::Field(Subfield::bits(Field::Reg(6), 0, 16));
    let ipv4 = || any().eth_type(eth_type::IPV4);
    vec![
        (
            "vlan_tci=0x0fff/0x1fff actions=drop",
            any().exact(Field::VlanVid, 0xfff),
            vec![],
        ),
        ("dl_vlan=4095 actions=drop", any().vlan(4095), vec![]),
        (
            "in_port=1,dl_vlan=0x64 actions=mod_vlan_vid:5,normal",
            any().in_port(OfPort(1)).vlan(100),
            vec![Action::set_vlan(5), Action::Output(OfPort::NORMAL)],
        ),
        (
            "in_port=1,vlan_tci=0x0000/0x1fff actions=mod_vlan_vid:5,output:2",
            any().in_port(OfPort(1)).untagged(),
            vec![Action::PushVlan, Action::set_vlan(5), output(2)],
        ),
        (
            "in_port=2,dl_vlan=0xffff actions=drop",
            any().in_port(OfPort(2)).untagged(),
            vec![],
        ),
        (
            "in_port=3,vlan_tci=0 actions=drop",
            any().in_port(OfPort(3)).untagged(),
            vec![],
        ),
        (
            "in_port=LOCAL actions=drop",
            any().in_port(OfPort::LOCAL),
            vec![],
        ),
        (
            "dl_vlan=5,dl_dst=fa:16:3e:00:00:01 actions=strip_vlan,set_tunnel:0x2a,output:3",
            any().vlan(5).eth_dst(MAC),
            vec![Action::PopVlan, Action::set_tunnel(42), output(3)],
        ),
        (
            "in_port=4 actions=set_field:4->reg5,load:5->NXM_NX_REG6[],resubmit(,71)",
            any().in_port(OfPort(4)),
            vec![
                Action::set_reg(5, 4),
                Action::set_reg(6, 5),
                Action::Resubmit(71),
            ],
        ),
        (
            "arp,dl_vlan=5,arp_tpa=10.0.0.9 actions=load:2->NXM_OF_ARP_OP[],\
             move:NXM_NX_ARP_SHA[]->NXM_NX_ARP_THA[],load:0xfa163e000001->NXM_NX_ARP_SHA[],\
             mod_dl_src:fa:16:3e:00:00:01,in_port",
            any().vlan(5).arp_tpa("10.0.0.9/32".parse().unwrap()),
            vec![
                Action::set(Field::ArpOp, 2),
                Action::copy(Field::ArpSha, Field::ArpTha),
                Action::set_mac(Field::ArpSha, MAC),
                Action::set_mac(Field::EthSrc, MAC),
                Action::Output(OfPort::IN_PORT),
            ],
        ),
        (
            // Without the code, the kernel's datapath would not check the target.
            "icmp6,icmp_type=136,icmp_code=0,nd_target=2001:db8::7/64 actions=resubmit(,60)",
            any()
                .nd_target("2001:db8::7/64".parse().unwrap())
                .icmpv6(136),
            vec![Action::Resubmit(60)],
        ),
        (
            "tun_id=0x2a actions=learn(table=20,hard_timeout=300,priority=1,cookie=9,\
             NXM_OF_VLAN_TCI[0..11],NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[],load:0->NXM_OF_VLAN_TCI[],\
             load:NXM_NX_TUN_ID[]->NXM_NX_TUN_ID[],output:OXM_OF_IN_PORT[]),output:1",
            any().tunnel_id(42),
            vec![learn_remote_macs(), output(1)],
        ),
        (
            "ip,nw_src=0.0.0.0/0,ct_state=-trk actions=ct(table=72,zone=NXM_NX_REG6[0..15])",
            any()
                .ip_src("0.0.0.0/0".parse().unwrap())
                .ct_state(CtState::NONE, CtState::TRACKED),
            vec![Action::from(Ct {
                table: Some(72),
                zone,
                ..Ct::default()
            })],
        ),
        (
            "ip,ct_state=+est,reg5=4 actions=ct(commit,zone=NXM_NX_REG6[0..15],\
             exec(set_field:0x1->ct_mark))",
            ipv4()
                .ct_state(CtState::ESTABLISHED, CtState::NONE)
                .reg(5, 4),
            vec![Action::from(Ct {
                commit: true,
                force: false,
                table: None,
                zone,
                exec: vec![Action::set(Field::CtMark, 1)],
            })],
        ),
        (
            "ct_zone=5,ct_mark=1 actions=ct_clear",
            any().exact(Field::CtMark, 1).ct_zone(5),
            vec![Action::CtClear],
        ),
        (
            "tcp,tcp_dst=0x400/0xfc00,nw_dst=10.1.2.3/8 actions=conjunction(8,2/2)",
            any()
                .masked(Field::TcpDst, 0x400, 0xfc00)
                .ip_proto(6)
                .ip_dst("10.1.2.3/8".parse().unwrap()),
            vec![Action::Conjunction {
                id: 8,
                clause: 2,
                clauses: 2,
            }],
        ),
        (
            "conj_id=8 actions=output:4",
            any().conj_id(8),
            vec![output(4)],
        ),
        (
            "xreg1=0x100000002 actions=drop",
            any().reg(2, 1).reg(3, 2),
            vec![],
        ),
        (
            "ip,reg2=0 actions=load:1->NXM_NX_REG2[0],mod_nw_tos:32",
            ipv4().reg(2, 0),
            vec![
                Action::Load {
                    value: 1,
                    dst: Subfield::bits(Field::Reg(2), 0, 1),
                },
                Action::set(Field::IpDscp, 8),
            ],
        ),
    ]
}

#[tokio::test]
async fn neutron_flows_equal_ours_in_every_version() {
    let (bridge, switch) = Bridge::connected().await;
    let (mut lines, mut flows) = (Vec::new(), Vec::new());
    for (priority, (text, matches, actions)) in (1..).zip(neutron_shapes()) {
        lines.push(format!("priority={priority},{text}"));
        flows.push(Flow::new(0, priority, matches, actions));
    }
    for version in VERSIONS {
        bridge.load(version, &lines);
        assert_holds(&switch, &flows).await;
        switch.commit(&delete_all(&flows)).await.unwrap();
        assert_holds(&switch, &[]).await;

        bridge.load(version, &lines);
        switch.commit(&add_all(&flows)).await.unwrap();
        assert_holds(&switch, &flows).await;
        switch.commit(&delete_all(&flows)).await.unwrap();
    }
}

#[tokio::test]
async fn what_is_not_modelled_is_kept_and_can_be_deleted_or_put_back() {
    let (bridge, switch) = Bridge::connected().await;
    let meter = [
        "-OOpenFlow14",
        "add-meter",
        BRIDGE,
        "meter=1,kbps,band=type=drop,rate=9",
    ];
    bridge.ovs.ofctl(&meter).unwrap();
    let lines = [
        "tcp,tcp_flags=+syn,nw_ttl=9,metadata=5/7 actions=dec_ttl,set_queue:3,controller:128",
        "ip,ct_state=+trk+est,ct_label=9,ct_nw_src=10.0.0.1 actions=ct(table=1,nat)",
        "tcp,in_port=1 actions=ct(commit,alg=ftp),ct(commit,nat),resubmit(7,),resubmit:8",
        "in_port=2 actions=meter:1,output:1,write_metadata:1/1,goto_table:5",
        "in_port=3 actions=clear_actions,write_actions(output:1)",
        "in_port=4 actions=load:0->NXM_OF_IN_PORT[],set_field:1->xxreg0,clone(output:1)",
        "in_port=5 actions=learn(limit=5,result_dst=reg0[0],output:NXM_OF_IN_PORT[]),learn(fin_idle_timeout=1)",
        "in_port=6 actions=push_vlan:0x88a8,controller(userdata=01.02),note:01",
        "packet_type=(1,0x800),nw_dst=10.0.0.0/8 actions=drop",
        "packet_type=(0,0),in_port=7 actions=drop",
        "mpls,mpls_label=5,tun_src=10.0.0.1 actions=pop_mpls:0x800",
        "dl_type=0x894f,nsh_spi=5 actions=drop",
    ];
    bridge.load("OpenFlow14", lines);
    let (text, flows) = (
        bridge.ovs.flows(BRIDGE).unwrap(),
        sorted_dump(&switch).await,
    );
    assert_eq!(flows.len(), lines.len());

    switch.commit(&delete_all(&flows)).await.unwrap();
    assert_holds(&switch, &[]).await;
    switch.commit(&add_all(&flows)).await.unwrap();
    assert_eq!(bridge.ovs.flows(BRIDGE).unwrap(), text);
}

#[tokio::test]
async fn learned_flows_decode_and_go_by_key_or_by_vlan() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.vsctl(&format!(
        "add-port {BRIDGE} p -- set Interface p type=dummy ofport_request=1"
    ));
    let learning = Flow::new(0, 1, Match::any(), [learn_remote_macs()]);
    switch.commit(&[add(learning)]).await.unwrap();
    for vlan in [5, 6, 7] {
        let packet = format!("in_port=1,tun_id=42,dl_vlan={vlan},dl_src={MAC}");
        let trace = ["ofproto/trace", BRIDGE, &packet, "--generate"];
        bridge.ovs.appctl(&trace).unwrap();
    }
    let learned = |vlan| {
        let actions = [
            Action::set(Field::VlanTci, 0),
            Action::set_tunnel(42),
            Action::Output(OfPort(1)),
        ];
        Flow::new(20, 1, Match::any().vlan_id_bits(vlan).eth_dst(MAC), actions)
    };
    let by_vlan = FlowMod::Delete {
        table: Some(20),
        matches: Match::any().vlan_id_bits(5),
        cookie: None,
    };
    let by_key = FlowMod::DeleteStrict(learned(6).key);
    switch.commit(&[by_vlan, by_key]).await.unwrap();

    let mut flows = switch.dump_flows().await.unwrap();
    flows.retain(|it| it.flow.key.table == 20);
    let [left] = &flows[..] else {
        panic!("{}", bridge.ovs.flows(BRIDGE).unwrap());
    };
    assert_eq!(left.flow, learned(7));
    assert_eq!(left.flow.key.matches.get_vlan(), Some(7));
    assert_eq!(
        (left.cookie, left.idle_timeout, left.hard_timeout),
        (9, 0, 300)
    );
}
