//! IGMP and MLD snooping for the networks that flows switch. docs/multicast.md describes it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use openflow::{Action, Field, Flow, MacAddr, Match, OfPort, eth_type, ip_proto};

use super::firewall::switching::{FROM_UPLINK, IPV4_GROUPS, IPV6_GROUPS, Stage, flood, on_vlan};
use crate::pipeline::icmpv6::MLD;
use crate::pipeline::integration::{EGRESS_SWITCHING, SWITCHING};
use crate::pipeline::{
    GROUP_BIT, PORT_REGISTER, SNOOPING_CONTROLLER, SNOOPING_REGISTER, from_port, priority,
};
use crate::view::View;
use crate::{BridgeId, Listener, LocalVlan, OwnerPlan};

/// Always flooded: hosts need these whether or not a querier keeps their memberships alive.
const LINK_LOCAL_GROUPS: [IpNet; 2] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 24)),
    IpNet::V6(Ipv6Net::new_assert(
        Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0),
        16,
    )),
];

#[derive(Clone, Copy)]
enum Flag {
    /// In SWITCHING: the agent has its copy, or is to get none.
    Copied = 1,
    /// In EGRESS_SWITCHING.
    LinkLocal = 2,
}

impl Flag {
    fn lacking(self, matches: Match) -> Match {
        matches.masked(Field::Reg(SNOOPING_REGISTER), 0, self as u128)
    }

    /// A flow that does `first`, and has the frame look at its table again with the flag set.
    fn raise(self, table: u8, priority: u16, matches: Match, first: Option<Action>) -> Flow {
        let again = [
            Action::set_reg(SNOOPING_REGISTER, self as u32),
            Action::Resubmit(table),
        ];
        Flow::new(
            table,
            priority,
            self.lacking(matches),
            first.into_iter().chain(again),
        )
    }
}

/// Whether only the group's members get it.
pub fn is_snooped(group: IpAddr) -> bool {
    group.is_multicast() && !LINK_LOCAL_GROUPS.iter().any(|net| net.contains(&group))
}

/// Every network's messages are copied, so that its members are known by the time that flows
/// switch it.
pub(super) fn plan_bridge(view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
    if !view.config().snoops() {
        return;
    }
    if bridge != BridgeId::Integration {
        let patch = view.link_ofports(bridge).0;
        let copies = patch
            .into_iter()
            .flat_map(|it| copies(from_port(it).tagged()));
        return plan.add(BridgeId::Integration, copies);
    }
    // What a guest tags is dropped, unless the tag is 0.
    plan.add(bridge, copies(Match::any().vlan_id_bits(0)));
    let link_local = LINK_LOCAL_GROUPS.map(|groups| {
        let matches = Stage::Flood.matching(Match::any().ip_dst(groups));
        Flag::LinkLocal.raise(EGRESS_SWITCHING, priority::LINK_LOCAL_GROUP, matches, None)
    });
    plan.add(bridge, link_local);
}

fn copies(senders: Match) -> impl Iterator<Item = Flow> {
    // The group bit keeps the other matches out of the datapath's flows for unicast.
    let multicast = senders.eth_dst_masked(GROUP_BIT, GROUP_BIT);
    let mld = MLD.map(|kind| multicast.clone().icmpv6(kind));
    let igmp = multicast.eth_type(eth_type::IPV4).ip_proto(ip_proto::IGMP);
    mld.into_iter().chain([igmp]).map(|matches| {
        let copy = Action::Controller(SNOOPING_CONTROLLER);
        Flag::Copied.raise(SWITCHING, priority::COPY_REPORTS, matches, Some(copy))
    })
}

pub(super) fn plan_network(view: &View<'_>, vlan: LocalVlan, plan: &mut OwnerPlan) {
    let Some(igmp) = view.config().igmp.filter(|_| view.config().snoops()) else {
        return;
    };
    let mut listeners = view.own_listeners().of_everything(vlan);
    let muted = listeners.iter().filter(|(_, muted)| **muted);
    let mutes = muted.filter_map(|(&listener, _)| {
        let sender = match listener {
            Listener::Port(ofport) => from_port(ofport),
            Listener::Uplink(_) => from_port(view.uplink_of(vlan)?).vlan(vlan.tag()),
        };
        Some(Flag::Copied.raise(SWITCHING, priority::MUTE_REPORTS, sender, None))
    });
    plan.add(BridgeId::Integration, mutes);
    if !view.needs_snooping(vlan) {
        return;
    }

    if igmp.flood {
        listeners.insert(Listener::Uplink(vlan), false);
    }
    let every_group = Flow::new(
        EGRESS_SWITCHING,
        priority::EVERY_GROUP,
        Stage::EveryGroup.matching(on_vlan(vlan)),
        send(view, vlan, listeners.into_keys(), plan).concat(),
    );
    plan.add(BridgeId::Integration, [every_group]);
    if !igmp.flood_unregistered {
        let unregistered = [IPV4_GROUPS, IPV6_GROUPS].map(|groups| {
            let matches = Flag::LinkLocal.lacking(addressed_to(vlan, groups));
            let actions = Stage::EveryGroup.enter();
            Flow::new(
                EGRESS_SWITCHING,
                priority::UNREGISTERED_GROUP,
                matches,
                actions,
            )
        });
        plan.add(BridgeId::Integration, unregistered);
    }
}

/// Those that get every group have a flow of their own, so a change among them changes no group's.
pub(super) fn group_flow(
    view: &View<'_>,
    vlan: LocalVlan,
    group: IpAddr,
    plan: &mut OwnerPlan,
) -> Option<Flow> {
    let members = view.own_listeners().members(vlan, group)?.iter().copied();
    let igmp = view.config().igmp.filter(|_| view.needs_snooping(vlan))?;
    let members = members.filter(|member| !(igmp.flood && *member == Listener::Uplink(vlan)));
    let mut members = members.peekable();
    members.peek()?;
    let [unfiltered, filtered] = send(view, vlan, members, plan);
    // A starting stock agent's flows must not take the last addressee for the sender.
    let actions = (unfiltered.into_iter())
        .chain([Action::set_reg(PORT_REGISTER, FROM_UPLINK.0)])
        .chain(Stage::EveryGroup.enter())
        .chain(filtered);
    let matches = addressed_to(vlan, group.into());
    Some(Flow::new(
        EGRESS_SWITCHING,
        priority::JOINED_GROUP,
        matches,
        actions,
    ))
}

/// Under any other MAC, such as the broadcast one, a group's packet is flooded.
fn addressed_to(vlan: LocalVlan, groups: IpNet) -> Match {
    let (prefix, mask) = match groups {
        IpNet::V4(_) => ([1, 0, 0x5e, 0, 0, 0], [0xff, 0xff, 0xff, 0, 0, 0]),
        IpNet::V6(_) => ([0x33, 0x33, 0, 0, 0, 0], [0xff, 0xff, 0, 0, 0, 0]),
    };
    let matches = Stage::Flood.matching(on_vlan(vlan)).ip_dst(groups);
    matches.eth_dst_masked(MacAddr::from(prefix), MacAddr::from(mask))
}

/// Two parts that each leave the frame untagged. The second, for the filtered ports, must go last.
fn send(
    view: &View<'_>,
    vlan: LocalVlan,
    listeners: impl Iterator<Item = Listener>,
    plan: &mut OwnerPlan,
) -> [Vec<Action>; 2] {
    let (mut uplink, mut plain, mut filtered) = (None, Vec::<OfPort>::new(), Vec::new());
    for listener in listeners {
        match listener {
            Listener::Uplink(_) => uplink = view.uplink_of(vlan),
            Listener::Port(ofport) if view.is_filtered_by_flows(vlan, ofport) => {
                filtered.push(ofport)
            }
            Listener::Port(ofport) => plain.push(ofport),
        }
    }
    let untag = uplink.filter(|_| plain.is_empty()).map(|_| Action::PopVlan);
    let unfiltered = flood(vlan, plain, uplink, plan).into_iter().chain(untag);
    [unfiltered.collect(), flood(vlan, filtered, None, plan)]
}
