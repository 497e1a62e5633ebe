#[path = "../../tests/ovs/generate.rs"]
mod generate;

use bytes::BufMut;

use super::flow::{put_change, read_dump};
use super::message::Frame;
use super::{EncodeError, Writer, decode_actions};
use crate::{Action, Ct, CtState, Field, Flow, FlowMod, InstalledFlow, Match, Subfield};

fn encode(flow: &Flow) -> Result<Vec<u8>, EncodeError> {
    let (mut out, flow) = (Vec::new(), flow.clone());
    put_change(&mut out, 1, 1, &FlowMod::Add { flow, cookie: 7 })?;
    Ok(out)
}

/// The entry that a switch would dump for a flow that we sent.
fn dump_entry(flow: &Flow) -> Vec<u8> {
    let messages = encode(flow).unwrap();
    let mut last = messages.as_slice();
    while let Some(rest @ [_, ..]) = last.get(u16::from_be_bytes([last[2], last[3]]).into()..) {
        last = rest;
    }
    let flow_mod = &last[16..];
    let mut entry = Vec::new();
    entry.put_u16(flow_mod.len() as u16);
    entry.push(flow_mod[24]); // Table.
    entry.put_bytes(0, 9);
    entry.extend(&flow_mod[30..32]); // Priority.
    entry.put_bytes(0, 10);
    entry.extend(&flow_mod[8..16]); // Cookie.
    entry.put_bytes(0, 16);
    entry.extend(&flow_mod[48..]);
    entry
}

fn decode(bytes: &[u8]) -> Option<Vec<InstalledFlow>> {
    let mut flows = Vec::new();
    read_dump(bytes, &mut flows)?;
    Some(flows.into_iter().map(|it| it.installed).collect())
}

#[test]
fn flows_decode_as_they_were_encoded() {
    for flow in generate::flows(&mut generate::rng(), 3000) {
        let decoded = decode(&dump_entry(&flow)).unwrap();
        assert_eq!((&decoded[0].flow, decoded[0].cookie), (&flow, 7));
    }
}

#[test]
fn a_cut_dump_is_an_error() {
    for flow in generate::flows(&mut generate::rng(), 200) {
        let entry = dump_entry(&flow);
        assert!((1..entry.len()).all(|len| decode(&entry[..len]).is_none()));
    }
}

#[test]
fn damaged_flows_decode_print_and_encode_without_a_panic() {
    let mut rng = generate::rng();
    let mut survivors = 0;
    for flow in generate::flows(&mut rng, 1000) {
        let mut entry = dump_entry(&flow);
        for _ in 0..10 {
            let position = rng.usize(48..entry.len());
            entry[position] = if rng.bool() { rng.u8(..) } else { 0 };
            for damaged in decode(&entry).unwrap_or_default() {
                assert!(damaged.to_string().contains(" actions="));
                survivors += usize::from(encode(&damaged.flow).is_ok());
            }
        }
    }
    assert!(survivors > 1000, "the damage hid the decoder: {survivors}");
}

#[test]
fn arbitrary_messages_decode_without_a_panic() {
    let mut rng = generate::rng();
    let mut decoded = 0;
    for _ in 0..50_000 {
        let len = rng.u8(8..100);
        let mut message = vec![5, rng.u8(..35), 0, len];
        let byte = |_| [0, 0, 1, 13, 0xff, rng.u8(..)][rng.usize(..6)];
        message.extend((4..len).map(byte));
        let cut = &message[..rng.usize(..message.len())];
        assert!(Frame::take(&mut &*cut).unwrap().is_none());
        let frame = Frame::take(&mut message.as_slice()).unwrap().unwrap();
        decoded += usize::from(frame.decode().is_ok()) + usize::from(frame.check_hello().is_ok());
    }
    assert!(decoded > 0);
}

#[test]
fn a_match_has_at_most_256_fields() {
    let with_fields = |count: u16| {
        let mut entry = dump_entry(&Flow::new(0, 0, Match::any(), []));
        entry.truncate(48);
        let start = entry.begin(1);
        (0..count).for_each(|class| entry.extend([0x40, class as u8, 0, 1, 7]));
        entry.end(start).unwrap();
        entry.pad_from(start);
        let len = entry.len() as u16;
        entry[..2].copy_from_slice(&len.to_be_bytes());
        decode(&entry)
    };
    assert!(with_fields(256).is_some());
    assert!(with_fields(257).is_none());
}

#[test]
fn a_flow_that_outgrows_a_message_is_not_sent() {
    let flow = Flow::new(0, 0, Match::any(), vec![Action::PopVlan; 8192]);
    assert_eq!(encode(&flow), Err(EncodeError::TooLong));
}

#[test]
fn nesting_stops_at_one_level() {
    let around = |exec| {
        Action::from(Ct {
            exec,
            ..Ct::default()
        })
    };
    let flow = |action| Flow::new(0, 0, Match::any(), [action]);
    let mut inner = dump_entry(&flow(around(vec![])))[64..].to_vec();
    for _ in 0..2500 {
        inner = dump_entry(&flow(around(vec![Action::Unknown(inner.into())])))[64..].to_vec();
    }
    let deep = flow(around(vec![Action::Unknown(inner.into())]));
    assert!(decode(&dump_entry(&deep)).unwrap()[0].flow == deep);
    let nested = flow(around(vec![around(vec![])]));
    assert_eq!(encode(&nested), Err(EncodeError::Nested));
}

#[test]
fn the_length_limit_of_an_output_matters_only_towards_the_controller() {
    let output = |port: [u8; 4]| {
        let apply = [0, 4, 0, 24, 0, 0, 0, 0, 0, 0, 0, 16];
        decode_actions::instructions(&[&apply[..], &port, &[0xff, 0xe5], &[0; 6]].concat())
    };
    assert_eq!(output([0, 0, 0, 9]), [Action::Output(crate::OfPort(9))]);
    assert!(matches!(
        output([255, 255, 255, 253])[..],
        [Action::Unknown(_)]
    ));
}

#[test]
fn what_the_switch_would_misread_is_not_sent() {
    let any = Match::any;
    for matches in [
        any().vlan(4101),
        any().vlan_id_bits(4101),
        any().reg(16, 1),
        any().exact(Field::TcpDst, 0x1_0016),
        any().ct_state(CtState::NEW, CtState::NEW),
    ] {
        let flow = Flow::new(0, 0, matches.arp(), []);
        assert_eq!(encode(&flow), Err(EncodeError::Match), "{flow}");
    }
    let load = |value, offset, len| Action::Load {
        value,
        dst: Subfield::bits(Field::Reg(0), offset, len),
    };
    for (action, error) in [
        (Action::set_vlan(4101), EncodeError::Value),
        (Action::set_reg(16, 1), EncodeError::Value),
        (load(2, 0, 1), EncodeError::Value),
        (load(0, 0, 0), EncodeError::Subfield),
        (load(0, 31, 2), EncodeError::Subfield),
        (
            Action::copy(Field::EthSrc, Field::Reg(0)),
            EncodeError::Subfield,
        ),
        (Action::Resubmit(255), EncodeError::Table),
        (Action::GotoTable(1), EncodeError::GotoNotLast),
    ] {
        let flow = Flow::new(0, 0, any(), [action, Action::CtClear]);
        assert_eq!(encode(&flow), Err(error), "{flow}");
    }
    assert_eq!(
        encode(&Flow::new(255, 0, any(), [])),
        Err(EncodeError::Table)
    );
    let (flow, cookie) = (Flow::new(0, 0, any(), []), u64::MAX);
    let outcome = put_change(&mut Vec::new(), 1, 1, &FlowMod::Add { flow, cookie });
    assert_eq!(outcome, Err(EncodeError::Cookie));
}

#[test]
fn the_order_of_building_a_match_does_not_matter() {
    let mut rng = generate::rng();
    for flow in generate::flows(&mut rng, 1000) {
        let mut fields: Vec<_> = flow.key.matches.fields().collect();
        rng.shuffle(&mut fields);
        let set = |matches: Match, (field, value, mask): (Field, u128, u128)| {
            matches.exact(field, 0).masked(field, value | !mask, mask)
        };
        assert_eq!(fields.into_iter().fold(Match::any(), set), flow.key.matches);
    }
}
