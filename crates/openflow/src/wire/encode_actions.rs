//! Actions to bytes.

use bytes::BufMut;

use super::{
    CT_COMMIT, CT_FORCE, ETH_TYPE_VLAN, EncodeError, NICIRA, NO_TABLE, REASON_ACTION,
    RESUBMIT_SAME_PORT, WHOLE_PACKET, Writer, action_type, instruction_type, learn_spec,
    nicira_action,
};
use crate::field::{low_bits, put_number};
use crate::{Action, Ct, CtZone, Field, Learn, LearnSource, LearnSpec, OfPort, Subfield};

type Result<T = ()> = std::result::Result<T, EncodeError>;

pub fn put_instructions(out: &mut Vec<u8>, actions: &[Action]) -> Result {
    // The switch would move it to the end, and the flow would never dump as it was planned.
    let mut all_but_last = actions.iter().rev().skip(1);
    if all_but_last.any(|action| matches!(action, Action::GotoTable(_))) {
        return Err(EncodeError::GotoNotLast);
    }
    let mut all_but_first = actions.iter().skip(1);
    if all_but_first.any(|action| matches!(action, Action::Meter(_))) {
        return Err(EncodeError::MeterNotFirst);
    }
    for run in actions.chunk_by(|a, b| !is_instruction(a) && !is_instruction(b)) {
        match run {
            [Action::UnknownInstruction(bytes)] => out.extend_from_slice(bytes),
            [Action::Meter(id)] => {
                let start = out.begin(instruction_type::METER);
                out.put_u32(id.0);
                out.end(start)?;
            }
            [Action::GotoTable(table)] => {
                let start = out.begin(instruction_type::GOTO_TABLE);
                out.extend([*table, 0, 0, 0]);
                out.end(start)?;
            }
            _ => {
                let start = out.begin(instruction_type::APPLY_ACTIONS);
                out.put_bytes(0, 4);
                run.iter().try_for_each(|action| put_action(out, action))?;
                out.end(start)?;
            }
        }
    }
    Ok(())
}

pub fn real_table(table: u8) -> Result<u8> {
    match table {
        NO_TABLE => Err(EncodeError::Table),
        _ => Ok(table),
    }
}

fn is_instruction(action: &Action) -> bool {
    matches!(
        action,
        Action::GotoTable(_) | Action::Meter(_) | Action::UnknownInstruction(_)
    )
}

pub(super) fn put_action(out: &mut Vec<u8>, action: &Action) -> Result {
    let start = out.len();
    match *action {
        Action::Output(port) => {
            out.begin(action_type::OUTPUT);
            out.put_u32(port.0);
            out.put_u16(match port {
                OfPort::CONTROLLER => WHOLE_PACKET,
                _ => 0,
            });
        }
        Action::Controller(id) => {
            begin_nicira(out, nicira_action::CONTROLLER);
            out.put_u16(WHOLE_PACKET);
            out.put_u16(id);
            out.push(REASON_ACTION);
        }
        Action::MeteredController(id, meter) => {
            begin_nicira(out, nicira_action::CONTROLLER2);
            for (kind, value) in [
                (super::controller_property::ID, &id.to_be_bytes()[..]),
                (super::controller_property::METER, &meter.0.to_be_bytes()),
            ] {
                out.pad_from(start);
                let property = out.begin(kind);
                out.extend_from_slice(value);
                out.end(property)?;
            }
        }
        Action::PushVlan => {
            out.begin(action_type::PUSH_VLAN);
            out.put_u16(ETH_TYPE_VLAN);
        }
        Action::SetQueue(queue) => {
            out.begin(action_type::SET_QUEUE);
            out.put_u32(queue);
        }
        Action::PopVlan => {
            out.begin(action_type::POP_VLAN);
        }
        Action::SetField { field, value } => {
            if !field.holds(value) {
                return Err(EncodeError::Value);
            }
            out.begin(action_type::SET_FIELD);
            out.put_u32(header(field));
            put_number(out, value, field.info().len);
        }
        Action::Load { value, dst } => {
            check_width(dst, dst.len.min(64))?;
            check_fits(value.into(), dst)?;
            begin_nicira(out, nicira_action::LOAD);
            out.put_u16(packed_range(dst));
            out.put_u32(header(dst.field));
            out.put_u64(value);
        }
        Action::Move { src, dst } => {
            check_width(src, dst.len)?;
            check_width(dst, src.len)?;
            begin_nicira(out, nicira_action::MOVE);
            out.put_u16(src.len);
            out.put_u16(src.offset);
            out.put_u16(dst.offset);
            out.put_u32(header(src.field));
            out.put_u32(header(dst.field));
        }
        Action::OutputFrom(src) => {
            check_width(src, src.len.min(32))?;
            begin_nicira(out, nicira_action::OUTPUT_FROM);
            out.put_u16(packed_range(src));
            out.put_u32(header(src.field));
            out.put_u16(WHOLE_PACKET);
        }
        Action::Resubmit(table) => {
            begin_nicira(out, nicira_action::RESUBMIT);
            out.put_u16(RESUBMIT_SAME_PORT);
            out.push(real_table(table)?);
        }
        Action::Learn(ref learn) => put_learn(out, learn)?,
        Action::Conjunction {
            id,
            clause,
            clauses,
        } => {
            begin_nicira(out, nicira_action::CONJUNCTION);
            out.extend([clause.wrapping_sub(1), clauses]);
            out.put_u32(id);
        }
        Action::Ct(ref ct) => put_ct(out, ct)?,
        Action::CtClear => begin_nicira(out, nicira_action::CT_CLEAR),
        Action::Nat(destination) => {
            begin_nicira(out, nicira_action::NAT);
            out.put_u16(0);
            if let Some(address) = destination {
                out.put_u16(super::nat::DESTINATION);
                out.put_u16(super::nat::ONE_IPV4_ADDRESS);
                out.put_u32(address.to_bits());
            }
        }
        Action::Clone(ref actions) => {
            begin_nicira(out, nicira_action::CLONE);
            out.pad_from(start);
            put_nested(out, actions)?;
        }
        Action::Unknown(ref bytes) => {
            out.extend_from_slice(bytes);
            return Ok(());
        }
        Action::GotoTable(_) | Action::Meter(_) | Action::UnknownInstruction(_) => {
            return Err(EncodeError::Nested);
        }
    }
    out.pad_from(start);
    out.end(start)
}

fn begin_nicira(out: &mut Vec<u8>, subtype: u16) {
    out.begin(action_type::EXPERIMENTER);
    out.put_u32(NICIRA);
    out.put_u16(subtype);
}

fn put_ct(out: &mut Vec<u8>, ct: &Ct) -> Result {
    begin_nicira(out, nicira_action::CT);
    let flag = |is_set, bit| if is_set { bit } else { 0 };
    out.put_u16(flag(ct.commit, CT_COMMIT) | flag(ct.force, CT_FORCE));
    match ct.zone {
        CtZone::Value(zone) => {
            out.put_u32(0);
            out.put_u16(zone);
        }
        CtZone::Field(src) => {
            check_width(src, 16)?;
            out.put_u32(header(src.field));
            out.put_u16(packed_range(src));
        }
    }
    out.push(ct.table.map_or(Ok(NO_TABLE), real_table)?);
    out.put_bytes(0, 5); // Padding, and no application gateway.
    put_nested(out, &ct.exec)
}

fn put_nested(out: &mut Vec<u8>, actions: &[Action]) -> Result {
    actions.iter().try_for_each(|action| match action {
        Action::Ct(_) | Action::Clone(_) => Err(EncodeError::Nested),
        _ => put_action(out, action),
    })
}

fn put_learn(out: &mut Vec<u8>, learn: &Learn) -> Result {
    let subtype = match learn.limit {
        0 => nicira_action::LEARN,
        _ => nicira_action::LEARN_WITH_LIMIT,
    };
    begin_nicira(out, subtype);
    out.put_u16(learn.idle_timeout);
    out.put_u16(learn.hard_timeout);
    out.put_u16(learn.priority);
    out.put_u64(learn.cookie);
    out.put_u16(learn.flags);
    out.push(real_table(learn.table)?);
    out.put_bytes(0, 5); // Padding, and no timeouts after a FIN.
    if learn.limit != 0 {
        out.put_u32(learn.limit);
        out.put_bytes(0, 4); // The outcome is stored nowhere.
    }
    learn.specs.iter().try_for_each(|spec| match *spec {
        LearnSpec::Match { src, dst } => put_learn_spec(out, learn_spec::MATCH, src, dst),
        LearnSpec::Load { src, dst } => put_learn_spec(out, learn_spec::LOAD, src, dst),
        LearnSpec::Output(src) => {
            check_width(src, src.len)?;
            out.put_u16(learn_spec::OUTPUT | src.len);
            put_learn_subfield(out, src);
            Ok(())
        }
    })
}

fn put_learn_spec(out: &mut Vec<u8>, kind: u16, src: LearnSource, dst: Subfield) -> Result {
    check_width(dst, dst.len)?;
    match src {
        LearnSource::Field(src) => {
            check_width(src, dst.len)?;
            out.put_u16(kind | dst.len);
            put_learn_subfield(out, src);
        }
        LearnSource::Value(value) => {
            check_fits(value, dst)?;
            out.put_u16(kind | learn_spec::FROM_VALUE | dst.len);
            put_number(out, value, usize::from(dst.len.div_ceil(16)) * 2);
        }
    }
    put_learn_subfield(out, dst);
    Ok(())
}

fn put_learn_subfield(out: &mut Vec<u8>, subfield: Subfield) {
    out.put_u32(header(subfield.field));
    out.put_u16(subfield.offset);
}

fn header(field: Field) -> u32 {
    let info = field.info();
    info.code.header(false, info.len)
}

/// Offset and length in one word, for a subfield of 1 to 64 bits.
fn packed_range(subfield: Subfield) -> u16 {
    subfield.offset << 6 | (subfield.len - 1)
}

fn check_width(subfield: Subfield, len: u16) -> Result {
    if !subfield.is_valid() || subfield.len != len {
        return Err(EncodeError::Subfield);
    }
    Ok(())
}

fn check_fits(value: u128, dst: Subfield) -> Result {
    if value > low_bits(dst.len) {
        return Err(EncodeError::Value);
    }
    Ok(())
}
