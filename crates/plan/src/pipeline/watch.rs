//! The flows with which an operator's command has packets copied to the agent for a while. They are
//! no part of the plan: they change no verdict, and expire by themselves.

use openflow::{Action, Field, Flow, MacAddr, Match, MeterId, OfPort, eth_type, ip_proto};

use super::integration::{DROPPED, ENTRY, PACKET_RATE};
use super::{
    CONTROLLER, MatchRegister, PORT_REGISTER, Priority, WATCHED_DROP, dhcp_ports, from_port,
    priority,
};
use crate::shaping::FIRST_WATCH_METER;

/// The ethertype of the probes that agents send each other. No bridge hands it to a guest.
pub const PATH_PROBE_TYPE: u16 = 0xfe22;
const COOKIE: u64 = 0xfe22_0a00;

/// Watches that are open together differ in cookie, priority and meters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(u8);

pub(crate) fn path_probes() -> Match {
    Match::any().eth_type(PATH_PROBE_TYPE)
}

pub fn has_cookie(cookie: u64) -> bool {
    Slot::all().any(|slot| slot.cookie() == cookie)
}

pub fn has_meter(meter: MeterId) -> bool {
    Slot::all().any(|slot| slot.meter(OfPort(0)).0 == meter.0 & !0xffff)
}

/// Lets a frame that [`Slot::dhcp_answers`] took go on, as one from a port without filters does.
pub fn resume() -> [Action; 1] {
    [PACKET_RATE.resubmit()]
}

impl Slot {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..16).map(Self)
    }

    pub fn cookie(self) -> u64 {
        COOKIE | u64::from(self.0)
    }

    /// Each port has its own, so that one's flood hides nothing of another's.
    pub fn meter(self, ofport: OfPort) -> MeterId {
        MeterId(FIRST_WATCH_METER | u32::from(self.0) << 16 | ofport.0 & 0xffff)
    }

    fn priority(self) -> Priority {
        Priority(priority::WATCH.0 + u16::from(self.0))
    }

    fn copy(self, ofport: OfPort) -> Action {
        Action::MeteredController(CONTROLLER, self.meter(ofport))
    }

    /// Takes the probes between two MACs that come from an uplink with this tag.
    pub fn probes(self, uplink: OfPort, tag: Option<u16>, [from, to]: [MacAddr; 2]) -> Flow {
        let matches = path_probes().in_port(uplink).eth_src(from).eth_dst(to);
        let matches = match tag {
            Some(tag) => matches.vlan(tag),
            None => matches.untagged(),
        };
        ENTRY.flow(self.priority(), matches, [self.copy(uplink)])
    }

    /// Takes what a DHCP server sends to one client.
    pub fn dhcp_answers(self, server: OfPort, client: MacAddr) -> Flow {
        let (port, _) = dhcp_ports(model::Family::V4);
        let matches = (from_port(server).eth_dst(client))
            .eth_type(eth_type::IPV4)
            .ip_proto(ip_proto::UDP)
            .exact(Field::UdpDst, port.into());
        ENTRY.flow(self.priority(), matches, [self.copy(server)])
    }

    /// Copies what a port's filter drops, which is counted all the same.
    pub fn drops(self, ofport: OfPort) -> Flow {
        let matches = Match::any().register(PORT_REGISTER, ofport.0);
        let actions = [self.copy(ofport)].into_iter();
        let actions = actions.chain(WATCHED_DROP.pass_again(DROPPED));
        DROPPED.flow(self.priority(), WATCHED_DROP.unset(matches), actions)
    }
}
