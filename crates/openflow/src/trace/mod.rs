//! Following a packet through the flows that bridges have dumped.
//!
//! `ofproto/trace` would need ovs-vswitchd's control socket, which the agent's user cannot usually
//! open, and knows nothing of a connection's earlier packets.

mod bridge;
mod conntrack;
mod packet;

use std::collections::BTreeSet;

pub use self::bridge::{Bridge, Port, Vlans};
pub use self::conntrack::Conntrack;
pub use self::packet::Packet;
use crate::{Action, CountedFlow, Ct, CtZone, Field, MacAddr, OfPort};

/// Open vSwitch's own limits.
const MOST_STEPS: usize = 4096;
const DEEPEST: usize = 64;

/// A bridge's index, and one of its ports.
pub type Place = (usize, OfPort);

pub struct Step<'a> {
    pub bridge: usize,
    pub table: u8,
    /// `None` if the table has none for the packet.
    pub flow: Option<&'a CountedFlow>,
    /// As it came to the table.
    pub packet: Packet,
}

/// A frame that was left to `NORMAL`.
pub struct Switching {
    pub bridge: usize,
    /// `None` if the port that it came by does not carry its VLAN.
    pub vlan: Option<u16>,
    pub destination: MacAddr,
    pub outputs: Vec<OfPort>,
}

/// All that became of one packet.
#[derive(Default)]
pub struct Trace<'a> {
    pub steps: Vec<Step<'a>>,
    /// The ports by which it left the bridges.
    pub exits: Vec<(Place, Packet)>,
    pub switchings: Vec<Switching>,
    /// The steps whose flows have a match or an action that is not modelled.
    pub doubts: Vec<usize>,
}

pub struct Tracer<'a, 'b> {
    pub bridges: &'a [Bridge],
    pub conntrack: &'b mut Conntrack,
    pub is_reply: bool,
    /// The ports on the way to a MAC. What `NORMAL` has learned cannot be dumped, so it is
    /// taken to send to those of these that carry the VLAN.
    pub toward: &'b dyn Fn(MacAddr) -> BTreeSet<Place>,
}

impl<'a> Tracer<'a, '_> {
    pub fn trace(self, from: Place, packet: Packet) -> Trace<'a> {
        let mut run = Run {
            tracer: self,
            trace: Trace::default(),
            depth: 0,
        };
        run.enter(from, packet);
        run.trace
    }
}

struct Run<'a, 'b> {
    tracer: Tracer<'a, 'b>,
    trace: Trace<'a>,
    depth: usize,
}

impl Run<'_, '_> {
    fn enter(&mut self, (bridge, ofport): Place, packet: Packet) {
        self.table(bridge, 0, &mut packet.with(Field::InPort, ofport.0));
    }

    fn table(&mut self, bridge: usize, table: u8, packet: &mut Packet) {
        let step = self.trace.steps.len();
        if step == MOST_STEPS || self.depth == DEEPEST {
            // The switch drops the packet then, whatever it had decided before.
            return self.trace.doubts.push(step - 1);
        }
        let found = self.tracer.bridges.get(bridge);
        let flow = found.and_then(|it| it.look_up(table, packet));
        self.trace.steps.push(Step {
            bridge,
            table,
            flow,
            packet: packet.clone(),
        });
        let Some(flow) = flow.map(|it| &it.installed.flow) else {
            return;
        };
        if flow.key.matches.has_unknown_field() {
            self.trace.doubts.push(step);
        }
        self.depth += 1;
        self.apply(step, &flow.actions, packet);
        self.depth -= 1;
    }

    fn apply(&mut self, step: usize, actions: &[Action], packet: &mut Packet) {
        let bridge = self.trace.steps[step].bridge;
        for action in actions {
            match *action {
                Action::Output(ofport) => self.output(step, ofport, packet),
                Action::OutputFrom(part) => {
                    self.output(step, OfPort(packet.read(part) as u32), packet)
                }
                Action::PushVlan => packet.push_vlan(),
                Action::PopVlan => packet.pop_vlan(),
                Action::SetField { field, value } => packet.set(field, value),
                Action::Load { value, dst } => packet.write(dst, value.into()),
                Action::Move { src, dst } => packet.write(dst, packet.read(src)),
                Action::Resubmit(table) | Action::GotoTable(table) => {
                    self.table(bridge, table, packet)
                }
                Action::Clone(ref actions) => self.apply(step, actions, &mut packet.clone()),
                Action::Nat(Some(address)) => packet.set(Field::Ipv4Dst, address.to_bits().into()),
                Action::CtClear => packet.untrack(),
                Action::Ct(ref ct) => self.track(step, ct, packet),
                Action::Unknown(_) | Action::UnknownInstruction(_) => self.trace.doubts.push(step),
                // A meter lets a first packet pass.
                Action::Meter(_)
                | Action::SetQueue(_)
                | Action::Nat(None)
                | Action::Learn(_)
                | Action::Conjunction { .. }
                | Action::Controller(_)
                | Action::MeteredController(..) => {}
            }
        }
    }

    fn track(&mut self, step: usize, ct: &Ct, packet: &mut Packet) {
        let zone = match ct.zone {
            CtZone::Value(zone) => zone,
            CtZone::Field(part) => packet.read(part) as u16,
        };
        let mut tracked = (self.tracer.conntrack).track(packet, zone, self.tracer.is_reply);
        self.apply(step, &ct.exec, &mut tracked);
        if ct.commit {
            self.tracer.conntrack.commit(&tracked, zone);
        }
        if let Some(table) = ct.table {
            self.table(self.trace.steps[step].bridge, table, &mut tracked);
        }
        packet.untrack();
    }

    fn output(&mut self, step: usize, ofport: OfPort, packet: &Packet) {
        let bridge = self.trace.steps[step].bridge;
        let in_port = OfPort(packet.get(Field::InPort) as u32);
        match ofport {
            OfPort::NORMAL => self.switch((bridge, in_port), packet),
            OfPort::IN_PORT => self.leave((bridge, in_port), packet.clone()),
            OfPort::FLOOD | OfPort::ALL => self.trace.doubts.push(step),
            _ if ofport == in_port => {}
            _ => self.leave((bridge, ofport), packet.clone()),
        }
    }

    fn switch(&mut self, (bridge, in_port): Place, packet: &Packet) {
        let ports = &self.tracer.bridges[bridge].ports;
        let vlan = (ports.get(&in_port)).and_then(|port| port.vlans.admit(packet.vlan()));
        let toward = (self.tracer.toward)(packet.mac(Field::EthDst));
        let is_output = |(ofport, port): &(&OfPort, &Port)| {
            **ofport != in_port
                && toward.contains(&(bridge, **ofport))
                && vlan.is_some_and(|vlan| port.vlans.carries(vlan))
        };
        let outputs = Vec::from_iter(ports.iter().filter(is_output));
        self.trace.switchings.push(Switching {
            bridge,
            vlan,
            destination: packet.mac(Field::EthDst),
            outputs: outputs.iter().map(|(ofport, _)| **ofport).collect(),
        });
        for (&ofport, port) in outputs {
            let tag = vlan.and_then(|vlan| port.vlans.tag_for(vlan));
            self.leave((bridge, ofport), packet.clone().with_vlan(tag));
        }
    }

    fn leave(&mut self, (bridge, ofport): Place, mut packet: Packet) {
        match self.tracer.bridges[bridge].ports.get(&ofport) {
            Some(&Port {
                peer: Some(peer), ..
            }) => {
                packet.clear_metadata();
                self.enter(peer, packet);
            }
            Some(_) => self.trace.exits.push(((bridge, ofport), packet)),
            None => {}
        }
    }
}
