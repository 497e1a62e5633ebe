//! Random flows that Open vSwitch accepts.

use fastrand::Rng;
use openflow::{
    Action, Ct, CtZone, Field, Flow, Learn, LearnSource, LearnSpec, Match, OfPort, Subfield,
    eth_type, ip_proto,
};

/// Seeded from `TEST_SEED`, or else always alike.
pub fn rng() -> Rng {
    let seed = std::env::var("TEST_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    Rng::with_seed(seed)
}

/// Flows with distinct keys, in order.
pub fn flows(rng: &mut Rng, count: u16) -> Vec<Flow> {
    let mut flows: Vec<_> = (0..count).map(|priority| flow(rng, priority)).collect();
    flows.sort();
    flows
}

fn flow(rng: &mut Rng, priority: u16) -> Flow {
    let table = rng.u8(..200);
    let matches = matches(rng);
    let actions = actions(rng, table, &matches);
    Flow::new(table, priority, matches, actions)
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn bits(rng: &mut Rng, count: u16) -> u128 {
    let random = rng.u128(..);
    pick(rng, &[0, u128::MAX, random, random, random]) >> (128 - count)
}

fn value(rng: &mut Rng, field: Field) -> u128 {
    match field {
        Field::InPort => pick(rng, &[1, 77, 0xfeff, OfPort::LOCAL.0]).into(),
        Field::ArpOp => bits(rng, 8),
        _ => bits(rng, field.full_mask().count_ones() as u16),
    }
}

fn some_exact(rng: &mut Rng, mut matches: Match, fields: &[Field]) -> Match {
    for &field in fields {
        if rng.u8(..3) == 0 {
            matches = matches.exact(field, value(rng, field));
        }
    }
    matches
}

fn some_masked(rng: &mut Rng, mut matches: Match, fields: &[Field]) -> Match {
    for &field in fields {
        let prefix = u128::MAX << rng.u32(..40);
        // ovs-ofctl takes an IPv6 mask that starts with a digit for a prefix length.
        let scattered = rng.u128(..) | 0xf << 124;
        let mask = pick(rng, &[u128::MAX, prefix, scattered]);
        if rng.u8(..3) == 0 {
            matches = matches.masked(field, value(rng, field), mask);
        }
    }
    matches
}

fn matches(rng: &mut Rng) -> Match {
    use Field::*;
    let mut matches = some_exact(rng, Match::any(), &[InPort, Field::CtZone, ConjId]);
    let registers = [Reg(rng.u8(..16)), Reg(rng.u8(..16))];
    matches = some_masked(rng, matches, &registers);
    matches = some_masked(
        rng,
        matches,
        &[EthSrc, EthDst, TunnelId, PktMark, CtMark, CtLabel],
    );
    if rng.bool() {
        // OVS refuses to commit a connection that is matched as invalid.
        let set = rng.u8(..) & !openflow::CtState::INVALID.0;
        let unset = pick(rng, &[0, 0x11, 0xff]) & !set;
        matches = matches.ct_state(openflow::CtState(set), openflow::CtState(unset));
    }
    matches = match rng.u8(..9) {
        0 => matches.vlan(rng.u16(..4096)),
        1 => matches.untagged(),
        2 => matches.tagged(),
        3 => matches.vlan_id_bits(rng.u16(..4096)),
        4 => matches.exact(VlanTci, 0x1000 | bits(rng, 16)),
        5 => matches.masked(VlanTci, 0x1000 | bits(rng, 16), 0xf0f0),
        _ => matches,
    };
    match rng.u8(..7) {
        0 => matches,
        1 => matches.eth_type(0x88cc),
        2 => {
            matches = matches.eth_type(pick(rng, &[eth_type::ARP, eth_type::RARP]));
            matches = some_exact(rng, matches, &[ArpOp]);
            some_masked(rng, matches, &[ArpSpa, ArpTpa, ArpSha, ArpTha])
        }
        3 | 4 => {
            matches = some_masked(rng, matches.eth_type(eth_type::IPV4), &[Ipv4Src, Ipv4Dst]);
            ip_payload(rng, matches, ip_proto::ICMP)
        }
        _ => {
            matches = some_masked(rng, matches.eth_type(eth_type::IPV6), &[Ipv6Src, Ipv6Dst]);
            ip_payload(rng, matches, ip_proto::ICMPV6)
        }
    }
}

fn ip_payload(rng: &mut Rng, matches: Match, icmp: u8) -> Match {
    use Field::*;
    use ip_proto::*;
    let mut matches = some_exact(rng, matches, &[IpDscp]);
    let is_new = |(state, _)| state & u128::from(openflow::CtState::NEW.0) != 0;
    if matches.get(CtState).is_some_and(is_new) {
        // OVS leaves all three out of a dump unless the protocol is matched, and not zero.
        matches = matches.exact(CtProto, rng.u8(1..).into());
        matches = some_masked(rng, matches, &[CtSrcPort, CtDstPort]);
    }
    if rng.u8(..5) == 0 {
        // The pairs that ovs-ofctl has words for.
        let (value, mask) = pick(rng, &[(0, 0), (0, 3), (1, 1), (1, 3), (3, 3), (0, 2)]);
        return matches.masked(IpFrag, value, mask);
    }
    let protocol = pick(rng, &[TCP, UDP, SCTP, 112, icmp, icmp]);
    let matches = matches.ip_proto(protocol);
    match protocol {
        TCP => some_masked(rng, matches, &[TcpSrc, TcpDst, TcpFlags]),
        UDP => some_masked(rng, matches, &[UdpSrc, UdpDst]),
        SCTP => some_masked(rng, matches, &[SctpSrc, SctpDst]),
        ICMP => some_exact(rng, matches, &[IcmpType, IcmpCode]),
        ICMPV6 => match rng.u8(..3) {
            0 => some_masked(rng, matches.icmpv6(135), &[NdTarget, NdSll]),
            1 => some_masked(rng, matches.icmpv6(136), &[NdTarget, NdTll]),
            _ => some_exact(rng, matches, &[Icmpv6Type, Icmpv6Code]),
        },
        _ => matches,
    }
}

fn actions(rng: &mut Rng, table: u8, matches: &Match) -> Vec<Action> {
    if rng.u8(..10) == 0 {
        let conjunction = |_| Action::Conjunction {
            id: rng.u32(..),
            clause: rng.u8(1..=2),
            clauses: rng.u8(2..=64),
        };
        return (0..3).map(conjunction).collect();
    }
    let mut writable = vec![Field::Reg(rng.u8(..16)), Field::EthSrc, Field::EthDst];
    writable.extend([Field::TunnelId, Field::PktMark]);
    // A field that is matched has its prerequisites.
    writable.extend(matches.fields().map(|(field, ..)| field).filter(|field| {
        use Field::*;
        let packet_header = *field > EthDst;
        packet_header && !matches!(field, IpProto | IpFrag | TcpFlags)
    }));
    let is_ip = [eth_type::IPV4, eth_type::IPV6]
        .map(|ip| Some(ip.into()))
        .contains(&matches.get_exact(Field::EthType));

    let mut actions = Vec::new();
    if rng.u8(..3) == 0 {
        actions.extend([Action::PushVlan, Action::set_vlan(rng.u16(..4096))]);
        if rng.bool() {
            actions.push(Action::PopVlan);
        }
    }
    for _ in 0..rng.u8(..5) {
        let field = pick(rng, &writable);
        let dst = part_of(rng, field);
        actions.push(match rng.u8(..10) {
            0 => Action::Output(OfPort(rng.u32(1..0xff00))),
            1 => Action::Output(pick(rng, &SPECIAL_PORTS)),
            2 => Action::set(field, value(rng, field)),
            3 if field != Field::ArpOp => Action::Load {
                value: bits(rng, dst.len) as u64,
                dst,
            },
            4 => Action::Move {
                src: Subfield::bits(Field::TunnelId, 64 - dst.len, dst.len),
                dst,
            },
            5 => Action::Resubmit(rng.u8(..254)),
            6 => learn(rng).into(),
            7 if is_ip => ct(rng).into(),
            8 => Action::OutputFrom(Subfield::whole(Field::Reg(rng.u8(..16)))),
            _ if rng.bool() => Action::Clone(Box::new([
                Action::copy(Field::Reg(rng.u8(..16)), Field::InPort),
                Action::Resubmit(rng.u8(..254)),
            ])),
            _ => Action::CtClear,
        });
    }
    actions.extend(
        rng.bool()
            .then(|| Action::GotoTable(rng.u8(table + 1..254))),
    );
    actions
}

const SPECIAL_PORTS: [OfPort; 6] = [
    OfPort::IN_PORT,
    OfPort::NORMAL,
    OfPort::FLOOD,
    OfPort::ALL,
    OfPort::CONTROLLER,
    OfPort::LOCAL,
];

/// At most 64 bits.
fn part_of(rng: &mut Rng, field: Field) -> Subfield {
    let width = Subfield::whole(field).len;
    let len = rng.u16(1..=2 * width).min(width).min(64);
    Subfield::bits(field, rng.u16(..=width - len), len)
}

fn ct(rng: &mut Rng) -> Ct {
    let commit = rng.bool();
    let register = Subfield::bits(Field::Reg(rng.u8(..16)), rng.u16(..=16), 16);
    let zones = [CtZone::Value(rng.u16(..)), CtZone::Field(register)];
    let field = pick(rng, &[Field::CtMark, Field::CtLabel]);
    let mark = Action::Load {
        value: 1,
        dst: part_of(rng, field),
    };
    let nat = rng.bool().then_some(Action::Nat(None));
    Ct {
        commit,
        force: commit && rng.bool(),
        table: rng.bool().then(|| rng.u8(..254)),
        zone: pick(rng, &zones),
        exec: nat
            .into_iter()
            .chain((commit && rng.bool()).then_some(mark))
            .collect(),
    }
}

fn learn(rng: &mut Rng) -> Learn {
    use Field::*;
    let spec = |rng: &mut Rng| {
        let field = pick(rng, &[EthDst, VlanTci, TunnelId, Reg(3), PktMark]);
        let dst = part_of(rng, field);
        let sources = [
            LearnSource::Value(bits(rng, dst.len)),
            LearnSource::Field(dst),
            LearnSource::Field(Subfield::bits(TunnelId, 0, dst.len)),
        ];
        let src = pick(rng, &sources);
        match rng.u8(..5) {
            0 | 1 => LearnSpec::Match { src, dst },
            2 | 3 => LearnSpec::Load { src, dst },
            _ => LearnSpec::Output(Subfield::whole(InPort)),
        }
    };
    Learn {
        // Apart from the flows under test, which `DELETE_LEARNED` could take along.
        table: rng.u8(200..254),
        priority: rng.u16(..),
        idle_timeout: pick(rng, &[0, 60]),
        hard_timeout: pick(rng, &[0, 300]),
        cookie: bits(rng, 63) as u64,
        flags: rng.u16(..4),
        limit: pick(rng, &[0, 1024]),
        specs: (0..rng.u8(..6)).map(|_| spec(rng)).collect(),
    }
}
