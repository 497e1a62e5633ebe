//! A packet's way through the bridges: actions, patch ports, conntrack and NORMAL.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use openflow::{
    Action, CtState, CtZone, Field, Flow, Learn, LearnSource, LearnSpec, Match, Meter, OfPort,
    Subfield,
};

use super::switch::{Bridge, Kind, Port, Switch, Vlans};

const SLOTS: usize = 45;
const TAGGED: u64 = 0x1000;
const MOST_HOPS: u32 = 200;

/// Fields that no probe has, such as UDP's, share a slot that stays zero. An IPv6 address has its
/// lower half in its slot, and its upper half in the next.
pub fn slot(field: Field) -> usize {
    match field {
        Field::Reg(index) => index.into(),
        Field::CtState => 16,
        Field::CtZone => 17,
        Field::TunnelId => 18,
        Field::ConjId => 19,
        Field::InPort => 20,
        Field::VlanTci | Field::VlanVid => 21,
        Field::EthSrc => 22,
        Field::EthDst => 23,
        Field::EthType => 24,
        Field::ArpOp => 25,
        Field::ArpSpa => 26,
        Field::ArpTpa => 27,
        Field::ArpSha => 28,
        Field::ArpTha => 29,
        Field::Ipv4Src => 30,
        Field::Ipv4Dst => 31,
        Field::IpProto | Field::CtProto => 32,
        Field::TcpSrc => 33,
        Field::TcpDst => 34,
        Field::IpDscp => 35,
        Field::PktMark => 36,
        Field::Icmpv6Type => 37,
        Field::Ipv6Src => 38,
        Field::Ipv6Dst => 40,
        Field::NdTarget => 42,
        _ => SLOTS - 1,
    }
}

#[derive(Clone)]
pub struct Packet {
    pub slots: [u64; SLOTS],
    inner_tag: u64,
    /// It answers a connection that conntrack knows, in whichever zone it is asked.
    pub is_reply: bool,
    /// Those that have counted it. None ever drops it.
    pub meters: Vec<Meter>,
    pub queue: u32,
}

impl Packet {
    pub fn new(is_reply: bool) -> Self {
        Self {
            slots: [0; SLOTS],
            inner_tag: 0,
            is_reply,
            meters: Vec::new(),
            queue: 0,
        }
    }

    pub fn get(&self, field: Field) -> u64 {
        self.slots[slot(field)]
    }

    pub fn set(&mut self, field: Field, value: u64) {
        assert!(slot(field) < SLOTS - 1, "setting {field:?} is not modelled");
        self.slots[slot(field)] = value;
    }

    pub fn set_address(&mut self, field: Field, address: IpAddr) {
        match address {
            IpAddr::V4(address) => self.set(field, address.to_bits().into()),
            IpAddr::V6(address) => {
                self.set(field, address.to_bits() as u64);
                self.slots[slot(field) + 1] = (address.to_bits() >> 64) as u64;
            }
        }
    }

    pub fn address(&self, field: Field) -> IpAddr {
        if matches!(field, Field::Ipv4Src | Field::Ipv4Dst) {
            return Ipv4Addr::from_bits(self.get(field) as u32).into();
        }
        let upper = u128::from(self.slots[slot(field) + 1]);
        Ipv6Addr::from_bits(upper << 64 | u128::from(self.get(field))).into()
    }

    pub fn vlan(&self) -> Option<u16> {
        let tag = self.get(Field::VlanVid);
        (tag & TAGGED != 0).then_some(tag as u16 & 0xfff)
    }

    pub fn set_vlan(&mut self, vlan: Option<u16>) {
        self.set(
            Field::VlanVid,
            vlan.map_or(0, |vlan| TAGGED | u64::from(vlan)),
        );
    }

    fn read(&self, part: Subfield) -> u64 {
        self.get(part.field) >> part.offset & ones(part.len)
    }

    fn write(&mut self, part: Subfield, value: u64) {
        let rest = self.get(part.field) & !(ones(part.len) << part.offset);
        self.set(part.field, rest | value << part.offset);
    }

    fn untrack(&mut self) {
        self.set(Field::CtState, 0);
        self.set(Field::CtZone, 0);
    }
}

fn ones(count: u16) -> u64 {
    !u64::MAX.unbounded_shl(count.into())
}

/// All that became of one packet.
pub struct Journey<'a> {
    switch: &'a Switch,
    hops: u32,
    /// The ports that it left the switch by.
    pub exits: Vec<(&'a Port, Packet)>,
    /// The bridges that it reached by a patch port.
    pub crossed_to: Vec<&'a str>,
    /// The conntrack zones that it was looked up in, and those that it was committed to.
    pub tracked: Vec<u16>,
    pub committed: Vec<u16>,
    /// Flows that `learn` made, with their bridge, cookie and timeout.
    pub learned: Vec<(String, Flow, u64, u16)>,
}

impl<'a> Journey<'a> {
    pub fn of(switch: &'a Switch, bridge: &'a Bridge, port: &Port, mut packet: Packet) -> Self {
        let mut journey = Self::nowhere(switch);
        packet.set(Field::InPort, port.ofport.into());
        journey.table(bridge, 0, &mut packet);
        journey
    }

    pub fn nowhere(switch: &'a Switch) -> Self {
        Self {
            switch,
            hops: 0,
            exits: Vec::new(),
            crossed_to: Vec::new(),
            tracked: Vec::new(),
            committed: Vec::new(),
            learned: Vec::new(),
        }
    }

    fn table(&mut self, bridge: &'a Bridge, table: u8, packet: &mut Packet) {
        // Open vSwitch gives up on a loop too.
        self.hops += 1;
        if self.hops > MOST_HOPS {
            return;
        }
        for action in bridge.flows.look_up(table, packet).unwrap_or_default() {
            self.act(bridge, action, packet);
        }
    }

    fn act(&mut self, bridge: &'a Bridge, action: &Action, packet: &mut Packet) {
        match *action {
            Action::Output(OfPort::NORMAL) => self.flood(bridge, packet),
            Action::Output(OfPort::IN_PORT) => {
                self.leave(bridge, packet.get(Field::InPort), packet)
            }
            Action::Output(OfPort(ofport)) => self.output(bridge, ofport.into(), packet),
            Action::OutputFrom(part) => self.output(bridge, packet.read(part), packet),
            Action::PushVlan => {
                packet.inner_tag = packet.get(Field::VlanVid);
                packet.set_vlan(Some(0));
            }
            Action::PopVlan => {
                let inner = std::mem::take(&mut packet.inner_tag);
                packet.set(Field::VlanVid, inner);
            }
            Action::SetField { field, value } => packet.set(field, value as u64),
            Action::Load { value, dst } => packet.write(dst, value),
            Action::Move { src, dst } => packet.write(dst, packet.read(src)),
            Action::Resubmit(table) | Action::GotoTable(table) => self.table(bridge, table, packet),
            Action::Learn(ref learn) => {
                let flow = learned(learn, packet);
                self.learned
                    .push((bridge.name.clone(), flow, learn.cookie, learn.hard_timeout));
            }
            Action::Meter(id) => packet.meters.extend(bridge.meters.get(&id)),
            Action::SetQueue(queue) => packet.queue = queue,
            Action::Controller(_) => {}
            Action::Clone(ref actions) => {
                let mut copy = packet.clone();
                (actions.iter()).for_each(|action| self.act(bridge, action, &mut copy));
            }
            Action::CtClear => packet.untrack(),
            Action::Ct(ref ct) => {
                let zone = match ct.zone {
                    CtZone::Value(zone) => zone,
                    CtZone::Field(part) => packet.read(part) as u16,
                };
                self.tracked.push(zone);
                self.committed.extend(ct.commit.then_some(zone));
                if let Some(table) = ct.table {
                    let state = if packet.is_reply {
                        CtState::ESTABLISHED | CtState::REPLY
                    } else {
                        CtState::NEW
                    };
                    let mut tracked = packet.clone();
                    tracked.set(Field::CtState, (state | CtState::TRACKED).0.into());
                    tracked.set(Field::CtZone, zone.into());
                    self.table(bridge, table, &mut tracked);
                }
                packet.untrack();
            }
            ref other => panic!("the action {other:?} is not modelled"),
        }
    }

    /// NORMAL with nothing learned, which reaches every port that it ever could.
    fn flood(&mut self, bridge: &'a Bridge, packet: &Packet) {
        let Some(from) = bridge.ports.get(&(packet.get(Field::InPort) as u32)) else {
            return;
        };
        let vlan = match (&from.vlans, packet.vlan().unwrap_or(0)) {
            (Vlans::Access(vlan), 0) => *vlan,
            (trunk @ Vlans::Trunk(_), vlan) if trunk.carry(vlan) => vlan,
            _ => return,
        };
        for port in bridge.ports.values().filter(|port| port.vlans.carry(vlan)) {
            let mut copy = packet.clone();
            copy.set_vlan(
                Some(vlan).filter(|_| vlan != 0 && matches!(port.vlans, Vlans::Trunk(_))),
            );
            self.output(bridge, port.ofport.into(), &copy);
        }
    }

    fn output(&mut self, bridge: &'a Bridge, ofport: u64, packet: &Packet) {
        if ofport != packet.get(Field::InPort) {
            self.leave(bridge, ofport, packet);
        }
    }

    fn leave(&mut self, bridge: &'a Bridge, ofport: u64, packet: &Packet) {
        let Some(port) = bridge.ports.get(&(ofport as u32)) else {
            return;
        };
        let Kind::Patch(peer) = &port.kind else {
            return self.exits.push((port, packet.clone()));
        };
        let Some((bridge, peer)) = self.switch.port(peer) else {
            return;
        };
        if matches!(&peer.kind, Kind::Patch(back) if *back == port.name) {
            let mut packet = packet.clone();
            packet.slots[..slot(Field::InPort)].fill(0);
            packet.set(Field::InPort, peer.ofport.into());
            self.crossed_to.push(&bridge.name);
            self.table(bridge, 0, &mut packet);
        }
    }
}

fn learned(learn: &Learn, packet: &Packet) -> Flow {
    let value = |source| match source {
        LearnSource::Field(part) => packet.read(part),
        LearnSource::Value(value) => value as u64,
    };
    let (mut matches, mut actions) = (Match::any(), Vec::new());
    for spec in &learn.specs {
        match *spec {
            LearnSpec::Match { src, dst } => {
                let (value, mask) = (value(src) << dst.offset, ones(dst.len) << dst.offset);
                matches = matches.masked(dst.field, value.into(), mask.into());
            }
            LearnSpec::Load { src, dst } => actions.push(Action::Load {
                value: value(src),
                dst,
            }),
            LearnSpec::Output(part) => {
                actions.push(Action::Output(OfPort(packet.read(part) as u32)))
            }
        }
    }
    Flow::new(learn.table, learn.priority, matches, actions)
}
