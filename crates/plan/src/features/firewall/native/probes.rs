//! The flows that ask for probes on a port that came by live migration. docs/firewall.md says why.

use std::num::NonZeroU32;

use openflow::ip_proto::TCP;
use openflow::{Meter, MeterId, MeterUnit, PacketIn};

use super::verdicts::{ARRIVING, LEAVING, Leg, tracked, unsigned};
use super::{fragment, new_connection, of_port, with_family};
use crate::FIRST_PROBE_METER;
use crate::features::prelude::*;

const SYN: u128 = 0x02;
const RST: u128 = 0x04;
const ACK: u128 = 0x10;

const METER: Meter = Meter {
    unit: MeterUnit::Packets,
    rate: NonZeroU32::new(netfilter::PROBE_RATE).unwrap(),
    burst: NonZeroU32::new(netfilter::PROBE_BURST),
};

/// How the switch is to send a probe.
#[derive(Debug, PartialEq)]
pub struct ProbeRoute {
    pub from: OfPort,
    pub actions: Vec<Action>,
}

impl ProbeRoute {
    /// `None` unless the packet calls for a probe.
    pub fn of(packet: &PacketIn<'_>) -> Option<Self> {
        let port = OfPort(packet.fields.get_reg(PORT_REGISTER.number)?);
        (packet.table == ARRIVING.table).then(|| Self {
            from: OfPort::CONTROLLER,
            actions: vec![Action::Output(port)],
        })
    }
}

pub(super) fn plan_port(ofport: OfPort, plan: &mut OwnerPlan) {
    let meter = MeterId(FIRST_PROBE_METER + ofport.0);
    plan.meters.push((meter, METER));
    for family in FAMILIES {
        let with_only = |flag| {
            let tcp = fragment(with_family(of_port(ofport), family), false).ip_proto(TCP);
            tcp.masked(Field::TcpFlags, flag, SYN | RST | ACK)
        };
        plan.br_int([
            ARRIVING.reconsider(new_connection(with_only(ACK))),
            // A peer on this host has the entry, from when the guest was on another.
            ARRIVING.reconsider(unsigned(tracked(with_only(ACK), Leg::Reply))),
            // The userspace datapath would take the answer to a forged segment's probe for an opening.
            (LEAVING.table).drop(priority::STRAY_RESET, new_connection(with_only(RST))),
        ]);
    }
    let ask = [
        Action::Meter(meter),
        Action::Controller(SNOOPING_CONTROLLER),
    ];
    let matches = ARRIVING.may_be_reply(of_port(ofport));
    plan.br_int([ARRIVING.table.flow(priority::PROBE, matches, ask)]);
}
