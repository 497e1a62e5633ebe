//! Into and out of the firewall, and the switching around it. docs/dev/pipeline.md has the whole path.
//!
//! NORMAL hands what it floods to every port of a VLAN, past the filters, and knows one port for
//! each MAC. So a network that has a port filtered by flows, a MAC that ports may share or a
//! migrating guest is switched by flows. Any other is left to NORMAL.

mod learning;
mod lists;
mod migrating;
mod network;
mod ports;

use model::Family;
use openflow::Subfield;
use openflow::ip_proto::IGMP;

pub(crate) use self::lists::flood;
pub(super) use self::network::SwitchedPorts;
pub(super) use self::ports::port_flows;
pub(crate) use self::ports::{Delivery, borrowed_macs, roams};

use super::verdicts::commit_switched;
use super::{new_connection, reassembled};
use crate::features::prelude::*;
use crate::pipeline::icmpv6::*;
use crate::pipeline::integration::{EGRESS_SWITCHING, NORMAL_OUTPUT, SWITCHING};

/// In place of a sender's ofport.
pub(crate) const FROM_UPLINK: OfPort = OfPort(0);

/// How far a frame has come in EGRESS_SWITCHING, which it passes several times: the stock agent
/// sweeps no spare table. The odd stages are those in which its addressees are looked for.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Arrived = 0,
    /// Its network is switched by flows.
    Switched = 1,
    /// So it is, and its source has been learned.
    Learned = 3,
    /// It is for all the ports of its network.
    Flood = 2,
    /// It is left to NORMAL after all.
    Normal = 4,
    /// It is for the port in reg5.
    Deliver = 6,
    /// It is for a batch of ports, after a recirculation.
    Recirculate = 10,
    Batch = 12,
    /// A list's last port has had it.
    Delivered = 14,
    /// With snooping, it is for those that get every multicast group.
    EveryGroup = 8,
}

impl Stage {
    pub fn matching(self, matches: Match) -> Match {
        matches.register(STAGE_REGISTER, self as u32)
    }

    fn set(self) -> Action {
        STAGE_REGISTER.set(self as u32)
    }

    pub fn enter(self) -> [Action; 2] {
        [self.set(), again()]
    }
}

fn again() -> Action {
    EGRESS_SWITCHING.resubmit()
}

/// Frames whose addressees flows look for.
fn switched(matches: Match) -> Match {
    matches.masked(STAGE_REGISTER.field(), 1, 1)
}

fn multicast(matches: Match) -> Match {
    switched(matches).eth_dst_masked(GROUP_BIT, GROUP_BIT)
}

pub(crate) fn on_vlan(vlan: LocalVlan) -> Match {
    Match::any().register(VLAN_REGISTER, vlan.tag().into())
}

/// A packet can arrive with the conntrack state of another zone, as from a Linux bridge.
fn label(ofport: OfPort, vlan: LocalVlan) -> [Action; 3] {
    [
        Action::CtClear,
        VLAN_REGISTER.set(vlan.tag().into()),
        PORT_REGISTER.set(ofport.0),
    ]
}

fn flow(priority: Priority, matches: Match, actions: impl IntoIterator<Item = Action>) -> Flow {
    EGRESS_SWITCHING.flow(priority, matches, actions)
}

/// The VLAN, if this is one of the flows that switch a network as a whole.
pub fn switched_vlan(bridge: BridgeId, flow: &Flow) -> Option<LocalVlan> {
    network_of(&FoundFlow::new(bridge, flow)?)
}

pub(super) fn network_of(found: &FoundFlow<'_>) -> Option<LocalVlan> {
    use priority::*;

    match (found.table, found.priority) {
        (
            SWITCHING,
            LEARN_FROM_UPLINK | SHARED_FROM_UPLINK | priority::FROM_UPLINK | NOT_FROM_UPLINK,
        )
        | (SWITCHING, ARRIVAL | ARRIVAL_RARP)
        | (tunnel::OUTBOUND, _) => found.matched_vlan(),
        (
            EGRESS_SWITCHING,
            BATCH | SWITCHED_NETWORK | SHARED_MAC | IP_MULTICAST | FLOOD | UNKNOWN_UNICAST,
        )
        | (EGRESS_SWITCHING, LOCATE_MIGRATING | MIGRATING_FROM_UPLINK | AT_OTHER_END) => {
            found.labelled_vlan()
        }
        _ => None,
    }
}

pub(super) fn fixed_flows(config: &FirewallConfig, datapath: DatapathType) -> Vec<Flow> {
    let normal = || Action::Output(OfPort::NORMAL);
    let copy_vlan = Action::Move {
        src: VLAN_REGISTER.bits(0, 12),
        dst: Subfield::bits(Field::VlanTci, 0, 12),
    };
    let retag = [Action::PushVlan, copy_vlan, normal()];
    let at = |stage: Stage| stage.matching(Match::any());

    let mut flows = vec![
        EGRESS_SWITCHING.default_drop(),
        flow(priority::GONE_PORT, at(Stage::Deliver), []),
        // A guest takes a frame of VLAN 0 for untagged, and NORMAL drops any other tag of a guest's.
        flow(
            priority::PRIORITY_TAG,
            switched(Match::any().vlan(0)),
            [Action::PopVlan, again()],
        ),
        flow(priority::GUEST_TAG, switched(Match::any().tagged()), []),
        flow(
            priority::REASSEMBLED,
            reassembled(),
            [Action::CtClear, again()],
        ),
        flow(priority::UNSWITCHED, at(Stage::Arrived), [normal()]),
        flow(priority::UNSWITCHED, at(Stage::Normal), [normal()]),
        flow(
            priority::RETAG,
            at(Stage::Normal).register(PORT_REGISTER, FROM_UPLINK.0),
            retag,
        ),
    ];
    // A connection to a local filtered port is committed only once that port has accepted it too.
    flows.extend(FAMILIES.map(|family| {
        let actions = [commit_switched(), again()];
        flow(priority::COMMIT, new_connection(ip(family)), actions)
    }));
    // What a trunk's bridge leaves of a frame with two tags. NORMAL drops it too.
    flows.extend(TAG_TYPES.map(|inner| {
        let matches = Match::any().untagged().eth_type(inner);
        SWITCHING.drop(priority::HIDDEN_TAG, matches)
    }));
    // A starting stock agent can send frames to this table before it fills it. Its hybrid driver
    // neither uses nor sweeps the table.
    if config.driver == FirewallDriver::Native {
        let matches = Match::any();
        flows.push(NORMAL_OUTPUT.flow(priority::PLAIN, matches, [normal()]));
    }
    flows.extend(lists::fixed_flows(datapath));
    flows.extend(sort_multicast(config));
    flows
}

/// Whatever is IP, or may hide IP behind a tag, is flooded by flows. NORMAL keeps the rest, and the
/// messages that no rule may stop.
fn sort_multicast(config: &FirewallConfig) -> impl Iterator<Item = Flow> {
    let discovery = (DISCOVERY.into_iter()).chain([ROUTER_ADVERTISEMENT, NEIGHBOUR_ADVERTISEMENT]);
    let ipv6_groups = || Match::any().ip_dst(IPV6_GROUPS);
    let mut flooded = Vec::from(TAG_TYPES.map(|inner| Match::any().eth_type(inner)));
    flooded.push(ip(Family::V6));
    let mut exempt = Vec::new();
    if config.stock_multicast {
        // A subnet's broadcast address looks like any other, so each port claims its own.
        exempt.push(ipv6_groups());
    } else {
        flooded.push(ip(Family::V4));
        exempt.extend(discovery.map(|kind| ipv6_groups().icmpv6(kind)));
        exempt.extend(FAMILIES.map(dhcp_reply));
        exempt.push(Match::any().ip_dst(IPV4_GROUPS).ip_proto(IGMP));
    }
    let sort = |priority, stage: Stage| {
        move |matches: Match| flow(priority, multicast(matches), stage.enter())
    };
    let rest = sort(priority::OTHER_MULTICAST, Stage::Normal)(Match::any());
    let exempt = (exempt.into_iter()).map(sort(priority::EXEMPT_MULTICAST, Stage::Normal));
    let flooded = (flooded.into_iter()).map(sort(priority::IP_MULTICAST, Stage::Flood));
    exempt.chain(flooded).chain([rest])
}
