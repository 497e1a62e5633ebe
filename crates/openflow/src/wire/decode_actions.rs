//! Bytes to actions.
//!
//! Nothing here fails: what does not fit the model is kept as bytes, and so never equals a flow
//! that does something else.

use super::{
    CT_COMMIT, CT_FORCE, ETH_TYPE_VLAN, NICIRA, NO_TABLE, REASON_ACTION, RESUBMIT_SAME_PORT,
    Reader, WHOLE_PACKET, action_type, instruction_type, learn_spec, nicira_action,
};
use crate::field::{FieldCode, low_bits, number};
use crate::matches::Entry;
use crate::{Action, Ct, CtZone, Field, Learn, LearnSource, LearnSpec, MeterId, OfPort, Subfield};

/// A ct or clone inside another stays bytes, which bounds the recursion.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Flow,
    Nested,
}

pub fn instructions(bytes: &[u8]) -> Vec<Action> {
    let mut reader = Reader(bytes);
    let mut actions = Vec::new();
    while !reader.is_empty() {
        let Some((kind, block)) = reader.block() else {
            actions.push(Action::UnknownInstruction(reader.0.into()));
            break;
        };
        match (kind, &block[4..]) {
            (instruction_type::GOTO_TABLE, &[table, _, _, _]) => {
                actions.push(Action::GotoTable(table));
            }
            (instruction_type::METER, &[a, b, c, d]) => {
                actions.push(Action::Meter(MeterId(u32::from_be_bytes([a, b, c, d]))));
            }
            (instruction_type::APPLY_ACTIONS, [_, _, _, _, list @ ..]) => {
                push_actions(&mut actions, list, Place::Flow);
            }
            _ => actions.push(Action::UnknownInstruction(block.into())),
        }
    }
    actions
}

fn push_actions(actions: &mut Vec<Action>, bytes: &[u8], place: Place) {
    let mut reader = Reader(bytes);
    while !reader.is_empty() {
        let Some((kind, block)) = reader.block() else {
            actions.push(Action::Unknown(reader.0.into()));
            break;
        };
        let known = action(kind, Reader(&block[4..]), place);
        actions.push(known.unwrap_or_else(|| Action::Unknown(block.into())));
    }
}

fn action(kind: u16, mut body: Reader, place: Place) -> Option<Action> {
    match kind {
        action_type::OUTPUT => {
            let (port, max_len) = (OfPort(body.u32()?), body.u16()?);
            (port != OfPort::CONTROLLER || max_len == WHOLE_PACKET).then_some(Action::Output(port))
        }
        action_type::PUSH_VLAN => (body.u16()? == ETH_TYPE_VLAN).then_some(Action::PushVlan),
        action_type::POP_VLAN => Some(Action::PopVlan),
        action_type::SET_QUEUE => body.u32().map(Action::SetQueue),
        action_type::SET_FIELD => set_field(body),
        action_type::EXPERIMENTER if body.u32()? == NICIRA => nicira(body.u16()?, body, place),
        _ => None,
    }
}

fn nicira(subtype: u16, mut body: Reader, place: Place) -> Option<Action> {
    match subtype {
        nicira_action::MOVE => {
            let (len, src_offset, dst_offset) = (body.u16()?, body.u16()?, body.u16()?);
            let src = subfield(body.u32()?, src_offset, len)?;
            let dst = subfield(body.u32()?, dst_offset, len)?;
            Some(Action::Move { src, dst })
        }
        nicira_action::LOAD => {
            let range = body.u16()?;
            let dst = packed_subfield(body.u32()?, range)?;
            let value = body.u64()?;
            Some(Action::Load { value, dst })
        }
        nicira_action::LOAD_MASKED => set_field(body),
        nicira_action::RESUBMIT => {
            let (port, table) = (body.u16()?, body.u8()?);
            (port == RESUBMIT_SAME_PORT && table != NO_TABLE).then_some(Action::Resubmit(table))
        }
        nicira_action::OUTPUT_FROM => {
            let range = body.u16()?;
            let src = packed_subfield(body.u32()?, range).filter(|src| src.len <= 32)?;
            (body.u16()? == WHOLE_PACKET).then_some(Action::OutputFrom(src))
        }
        nicira_action::LEARN => learn(body, false).map(Action::from),
        nicira_action::LEARN_WITH_LIMIT => learn(body, true).map(Action::from),
        nicira_action::CONTROLLER => {
            let (max_len, id, reason) = (body.u16()?, body.u16()?, body.u8()?);
            (max_len == WHOLE_PACKET && reason == REASON_ACTION).then_some(Action::Controller(id))
        }
        nicira_action::CONTROLLER2 => {
            body.skip(6)?;
            let mut property = |wanted| {
                let (kind, value) = body.padded_block()?;
                (kind == wanted).then_some(Reader(value))
            };
            let id = property(super::controller_property::ID)?.u16()?;
            let meter = MeterId(property(super::controller_property::METER)?.u32()?);
            (body.is_empty()).then_some(Action::MeteredController(id, meter))
        }
        nicira_action::CONJUNCTION => Some(Action::Conjunction {
            clause: body.u8()?.wrapping_add(1),
            clauses: body.u8()?,
            id: body.u32()?,
        }),
        nicira_action::CT if place == Place::Flow => ct(body).map(Action::from),
        nicira_action::CLONE if place == Place::Flow => {
            let mut actions = Vec::new();
            push_actions(&mut actions, body.0.get(6..)?, Place::Nested);
            Some(Action::Clone(actions.into()))
        }
        nicira_action::NAT => match (body.u16()?, body.u16()?, body.u16()?) {
            (0, 0, 0) => Some(Action::Nat(None)),
            (0, super::nat::DESTINATION, super::nat::ONE_IPV4_ADDRESS) => {
                Some(Action::Nat(Some(body.u32()?.into())))
            }
            _ => None,
        },
        nicira_action::CT_CLEAR => Some(Action::CtClear),
        _ => None,
    }
}

fn set_field(mut body: Reader) -> Option<Action> {
    let (field, value, mask) = Entry::take(&mut body.0)?.known()?;
    let mask = mask & field.full_mask();
    if mask == field.full_mask() {
        return Some(Action::set(field, value));
    }
    let (offset, len) = (mask.trailing_zeros(), mask.count_ones() as u16);
    let dst = Subfield::bits(field, offset as u16, len);
    let one_run = len <= 64 && mask.checked_shr(offset)? == low_bits(len);
    let value = ((value & mask) >> offset) as u64;
    (one_run && dst.is_valid()).then_some(Action::Load { value, dst })
}

fn ct(mut body: Reader) -> Option<Ct> {
    let (flags, zone_header, zone, table) = (body.u16()?, body.u32()?, body.u16()?, body.u8()?);
    body.skip(3)?;
    let application_gateway = body.u16()?;
    if flags & !(CT_COMMIT | CT_FORCE) != 0 || application_gateway != 0 {
        return None;
    }
    let mut exec = Vec::new();
    push_actions(&mut exec, body.0, Place::Nested);
    Some(Ct {
        commit: flags & CT_COMMIT != 0,
        force: flags & CT_FORCE != 0,
        table: (table != NO_TABLE).then_some(table),
        zone: match zone_header {
            0 => CtZone::Value(zone),
            _ => CtZone::Field(packed_subfield(zone_header, zone)?),
        },
        exec,
    })
}

fn learn(mut body: Reader, has_limit: bool) -> Option<Learn> {
    let mut learn = Learn {
        idle_timeout: body.u16()?,
        hard_timeout: body.u16()?,
        priority: body.u16()?,
        cookie: body.u64()?,
        flags: body.u16()?,
        table: body.u8()?,
        limit: 0,
        specs: Vec::new(),
    };
    body.skip(1)?;
    let timeouts_after_fin = body.u32()?;
    if has_limit {
        learn.limit = body.u32()?;
        let stores_outcome = body.u32()? != 0
            || learn.flags & !(Learn::SEND_FLOW_REMOVED | Learn::DELETE_LEARNED) != 0;
        if learn.limit == 0 || stores_outcome {
            return None;
        }
    }
    // A word of zeros starts the padding.
    while let Some(word @ 1..) = body.u16() {
        learn.specs.push(spec(word, &mut body)?);
    }
    (timeouts_after_fin == 0).then_some(learn)
}

fn spec(word: u16, body: &mut Reader) -> Option<LearnSpec> {
    let len = word & learn_spec::LEN_MASK;
    let next_subfield = |body: &mut Reader| subfield(body.u32()?, body.u16()?, len);
    let src = match word & learn_spec::FROM_VALUE {
        0 => LearnSource::Field(next_subfield(body)?),
        _ => LearnSource::Value(number(body.take(usize::from(len.div_ceil(16)) * 2)?)),
    };
    match (word & !(learn_spec::LEN_MASK | learn_spec::FROM_VALUE), src) {
        (learn_spec::MATCH, _) => next_subfield(body).map(|dst| LearnSpec::Match { src, dst }),
        (learn_spec::LOAD, _) => next_subfield(body).map(|dst| LearnSpec::Load { src, dst }),
        (learn_spec::OUTPUT, LearnSource::Field(src)) => Some(LearnSpec::Output(src)),
        _ => None,
    }
}

fn subfield(header: u32, offset: u16, len: u16) -> Option<Subfield> {
    let field = Field::from_code(FieldCode::of_header(header))?;
    Some(Subfield::bits(field, offset, len)).filter(|subfield| subfield.is_valid())
}

fn packed_subfield(header: u32, range: u16) -> Option<Subfield> {
    subfield(header, range >> 6, (range & 0x3f) + 1)
}
