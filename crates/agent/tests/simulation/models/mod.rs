//! What surrounds the agent, without time or faults. Nothing here knows how the agent plans.

pub mod cloud;
pub mod database;
pub mod flows;
pub mod iptables;
pub mod packet;
pub mod qos;
pub mod server;
pub mod switch;
pub mod trunks;

/// Ids that differ from their first character on, since names are cut from them.
pub fn uuid(kind: u8, number: u64) -> model::Uuid {
    let scattered = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 44;
    let front = u64::from(kind) << 60 | (number & 0xfff) << 48 | scattered << 20;
    model::Uuid::from_u64_pair(front, number)
}
