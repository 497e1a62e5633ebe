//! What a caller's packets teach the switch about their answers, where conntrack does not translate.
//!
//! The flows are the caller's, so that it can use up no other's allowance. What they learn is only a
//! proposal: the serving port's flows heed it while the association lasts.

use openflow::ip_proto::{ICMP, TCP, UDP};
use openflow::{Learn, LearnSource, LearnSpec, Subfield, eth_type};

use super::steps::{Step, noted};
use crate::features::prelude::*;
use crate::pipeline::integration::LOCAL_IP;

/// As the stock agent's.
const IDLE_SECONDS: u16 = 30;
/// Every call starts it anew.
const LIFETIME_SECONDS: u16 = 300;
/// For each caller.
const MOST_LEARNED: u32 = 1 << 18;
/// Each with its source and destination port.
const SESSIONS: [(u8, Field, Field); 2] = [
    (TCP, Field::TcpSrc, Field::TcpDst),
    (UDP, Field::UdpSrc, Field::UdpDst),
];

fn is(field: Field, value: impl Into<u128>) -> LearnSpec {
    has(Subfield::whole(field), value)
}

fn has(dst: Subfield, value: impl Into<u128>) -> LearnSpec {
    let src = LearnSource::Value(value.into());
    LearnSpec::Match { src, dst }
}

fn mirrors(dst: Field, from: Field) -> LearnSpec {
    LearnSpec::matching(Subfield::whole(dst), Subfield::whole(from))
}

pub(super) fn flows(caller: &AdmittedPort<'_>) -> Vec<Flow> {
    let sent = || from_port(caller.ofport).eth_type(eth_type::IPV4);
    let fragments = || {
        let answers = [has(Subfield::bits(Field::IpFrag, 0, 1), true)];
        learn(caller, priority::LEARNED_FRAGMENTS, &answers)
    };
    let with_replies = |matches, answers: &[LearnSpec]| {
        let replies = learn(caller, priority::LEARNED_REPLY, answers);
        LOCAL_IP.flow(priority::SESSION_CALL, matches, [replies, fragments()])
    };
    let mut flows = Vec::from(SESSIONS.map(|(protocol, source, destination)| {
        let reverse = [
            is(Field::IpProto, protocol),
            mirrors(source, destination),
            mirrors(destination, source),
        ];
        with_replies(Step::Called.matching(sent().ip_proto(protocol)), &reverse)
    }));
    // No port tells what an echo or a fragment answers, so the caller's last packet does.
    let reply = echo_reply(model::Family::V4);
    let echoes = [is(Field::IpProto, ICMP), is(Field::IcmpType, reply)];
    flows.extend([
        with_replies(noted(sent().ip_proto(ICMP)), &echoes),
        LOCAL_IP.flow(priority::CALL, noted(sent()), [fragments()]),
    ]);
    flows
}

/// Has such answers to the packet get the register's present value.
fn learn(caller: &AdmittedPort<'_>, priority: Priority, answers: &[LearnSpec]) -> Action {
    let tag = caller.record.vlan.tag();
    let ends = [
        has(LOCAL_IP_STEP, Step::LookUp as u8),
        is(VLAN_REGISTER.field(), tag),
        is(Field::EthType, eth_type::IPV4),
        mirrors(Field::Ipv4Src, Field::Ipv4Dst),
        mirrors(Field::Ipv4Dst, Field::Ipv4Src),
    ];
    let load = LearnSpec::Load {
        src: LearnSource::Field(LOCAL_IP_REGISTER.whole()),
        dst: LOCAL_IP_REGISTER.whole(),
    };
    Action::from(Learn {
        table: LOCAL_IP.number,
        priority: priority.0,
        idle_timeout: IDLE_SECONDS,
        hard_timeout: LIFETIME_SECONDS,
        cookie: COOKIE << 32 | u64::from(tag) << 16 | u64::from(caller.ofport.0),
        flags: Learn::DELETE_LEARNED,
        limit: MOST_LEARNED,
        specs: ends
            .into_iter()
            .chain(answers.iter().copied())
            .chain([load])
            .collect(),
    })
}
