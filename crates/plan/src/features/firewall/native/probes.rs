//! The flows that ask for probes on a port that came by live migration. docs/dev/firewall.md says why.

use std::num::NonZeroU32;

use openflow::ip_proto::TCP;
use openflow::{Meter, MeterId, MeterUnit, PacketIn};

use super::switching::Stage;
use super::verdicts::{ARRIVING, LEAVING, Leg, tracked, unsigned};
use super::{deliver, fragment, new_connection, of_port};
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
    /// The one whose filter asked for it.
    pub port: OfPort,
    pub from: OfPort,
    pub actions: Vec<Action>,
}

impl ProbeRoute {
    /// `None` unless the packet calls for a probe.
    pub fn of(packet: &PacketIn<'_>) -> Option<Self> {
        let get = |register: Register| packet.fields.get_reg(register.number);
        let port = get(PORT_REGISTER)?;
        let actions = if packet.table == ARRIVING.table {
            vec![Action::Output(OfPort(port))]
        } else if packet.table == LEAVING.table {
            // It is switched as if the port's rules had allowed it, and meets the addressee's.
            let vlan = get(VLAN_REGISTER)?;
            let label = [
                VLAN_REGISTER.set(vlan),
                PORT_REGISTER.set(port),
                PROBE_REGISTER.set(1),
            ];
            label.into_iter().chain(Stage::Switched.enter()).collect()
        } else {
            return None;
        };
        let from = OfPort::CONTROLLER;
        let port = OfPort(port);
        Some(Self {
            port,
            from,
            actions,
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
        // A peer on this host has the entry, from when the guest was on another.
        plan.br_int([ARRIVING.reconsider(unsigned(tracked(with_only(ACK), Leg::Reply)))]);
        for side in [ARRIVING, LEAVING] {
            plan.br_int([
                side.reconsider(new_connection(with_only(ACK))),
                // The userspace datapath would take the answer to a forged segment's probe for an opening.
                (side.table).drop(priority::STRAY_RESET, new_connection(with_only(RST))),
            ]);
        }
    }
    plan.br_int([ARRIVING, LEAVING].map(|side| {
        let ask = [Action::Meter(meter), Action::Controller(CONTROLLER)];
        (side.table).flow(priority::PROBE, side.may_be_reply(of_port(ofport)), ask)
    }));
    // A local peer shares the zone, where an entry would make the guest the connection's opener.
    let admitted = ARRIVING.allowed(Match::any().register(PROBE_REGISTER, 1), Leg::Opening);
    plan.br_int([(ARRIVING.table).flow(priority::ACCEPT_PROBE, admitted, [deliver()])]);
}
