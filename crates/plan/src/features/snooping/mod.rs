//! IGMP and MLD snooping for the networks that flows switch. docs/dev/multicast.md describes it.

mod listeners;

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use model::SegmentId;
use openflow::{MacAddr, eth_type, ip_proto};

use self::listeners::Listeners;
use super::firewall::native::switching::{
    Delivery, FROM_UPLINK, Stage, borrowed_macs, flood, on_vlan,
};
use crate::Listener;
use crate::features::prelude::*;
use crate::pipeline::icmpv6::MLD;
use crate::pipeline::integration::{EGRESS_SWITCHING, SWITCHING};

/// Always flooded: hosts need these whether or not a querier keeps their memberships alive.
const LINK_LOCAL_GROUPS: [IpNet; 2] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 24)),
    IPV6_LINK_GROUPS,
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
        matches.masked(SNOOPING_REGISTER.field(), 0, self as u128)
    }

    /// A flow that does `first`, and has the frame look at its table again with the flag set.
    fn raise(
        self,
        table: Table,
        priority: Priority,
        matches: Match,
        first: Option<Action>,
    ) -> Flow {
        let again = [SNOOPING_REGISTER.set(self as u32), table.resubmit()];
        let actions = first.into_iter().chain(again);
        table.flow(priority, self.lacking(matches), actions)
    }
}

/// Whether only the group's members get it.
pub fn is_snooped(group: IpAddr) -> bool {
    group.is_multicast() && !LINK_LOCAL_GROUPS.iter().any(|net| net.contains(&group))
}

#[derive(Default)]
pub(super) struct Snooping {
    listeners: Listeners,
    /// The segments with a port that takes their multicast from NORMAL.
    needed: Demands<SegmentId>,
    /// The ports that flows filter.
    filtered: Demands<(SegmentId, OfPort)>,
}

impl Feature for Snooping {
    fn is_on(config: &Config) -> bool {
        config.snoops()
    }

    /// An earlier agent's memberships are out of date, and without them a network floods.
    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        use priority::{EVERY_GROUP, JOINED_GROUP, MUTE_REPORTS, UNREGISTERED_GROUP};

        match (found.table, found.priority) {
            (SWITCHING, MUTE_REPORTS)
            | (EGRESS_SWITCHING, JOINED_GROUP | EVERY_GROUP | UNREGISTERED_GROUP) => {
                Some(HoldScope::Never)
            }
            _ => None,
        }
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        if let Fact::MulticastFilter(listener, filter) = fact {
            self.listeners.set(*listener, filter.clone(), stale);
        }
    }

    fn demands(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {
        let (mut needed, mut filtered) = (None, None);
        if let Some(Ok(bound)) = &port.result
            && let Some(ofport) = bound.switch.ofport.valid()
        {
            if Delivery::of(view, bound) == Delivery::Filtered {
                filtered = Some(((bound.segment, ofport), ()));
            }
            if filtered.is_some() || !borrowed_macs(bound).is_empty() {
                needed = Some((bound.segment, ()));
            }
        }
        self.needed.set(port.name, needed, stale);
        self.filtered.set(port.name, filtered, stale);
    }

    /// Every network's messages are copied, so that its members are known by the time that flows
    /// switch it.
    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge != BridgeId::Integration {
            let patch = view.link_ofports(bridge).0.into_iter();
            return plan.br_int(patch.flat_map(|it| copies(from_port(it).tagged())));
        }
        // What a guest tags is dropped, unless the tag is 0.
        plan.add(bridge, copies(Match::any().vlan_id_bits(0)));
        let link_local = LINK_LOCAL_GROUPS.map(|groups| {
            let matches = Stage::Flood.matching(Match::any().ip_dst(groups));
            Flag::LinkLocal.raise(EGRESS_SWITCHING, priority::LINK_LOCAL_GROUP, matches, None)
        });
        plan.add(bridge, link_local);
    }

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {
        let Some(igmp) = view.config().igmp else {
            return;
        };
        let vlan = network.record.vlan;
        let mut listeners = self.listeners.of_everything(vlan);
        let muted = listeners.iter().filter(|(_, muted)| **muted);
        let mutes = muted.filter_map(|(&listener, _)| {
            let sender = match listener {
                Listener::Port(ofport) => from_port(ofport),
                Listener::Uplink(_) => {
                    from_port(view.uplink_ofport(&network.record.segment_type)?).vlan(vlan.tag())
                }
            };
            Some(Flag::Copied.raise(SWITCHING, priority::MUTE_REPORTS, sender, None))
        });
        plan.br_int(mutes);
        if !view.is_demanded(&self.needed, network.segment) {
            return;
        }

        if igmp.flood {
            listeners.insert(Listener::Uplink(vlan), false);
        }
        let matches = Stage::EveryGroup.matching(on_vlan(vlan));
        let actions = self.send(view, network, listeners.into_keys(), plan);
        plan.br_int([EGRESS_SWITCHING.flow(priority::EVERY_GROUP, matches, actions.concat())]);
        if !igmp.flood_unregistered {
            let unregistered = [IPV4_GROUPS, IPV6_GROUPS].map(|groups| {
                let matches = Flag::LinkLocal.lacking(addressed_to(vlan, groups));
                let actions = Stage::EveryGroup.enter();
                EGRESS_SWITCHING.flow(priority::UNREGISTERED_GROUP, matches, actions)
            });
            plan.br_int(unregistered);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        if let &Owner::Multicast(vlan, group) = owner {
            let flow = self.group_flow(view, vlan, group, plan);
            plan.br_int(flow);
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        self.listeners.owners().collect()
    }
}

impl Snooping {
    /// Those that get every group have a flow of their own, so a change among them changes no group's.
    fn group_flow(
        &self,
        view: &View<'_>,
        vlan: LocalVlan,
        group: IpAddr,
        plan: &mut OwnerPlan,
    ) -> Option<Flow> {
        let members = self.listeners.members(vlan, group)?.iter().copied();
        let (igmp, network) = (view.config().igmp?, view.assignment_on(vlan)?);
        if !view.is_demanded(&self.needed, network.segment) {
            return None;
        }
        let members = members.filter(|member| !(igmp.flood && *member == Listener::Uplink(vlan)));
        let mut members = members.peekable();
        members.peek()?;
        let [unfiltered, filtered] = self.send(view, network, members, plan);
        // A starting stock agent's flows must not take the last addressee for the sender.
        let actions = (unfiltered.into_iter())
            .chain([PORT_REGISTER.set(FROM_UPLINK.0)])
            .chain(Stage::EveryGroup.enter())
            .chain(filtered);
        let matches = addressed_to(vlan, group.into());
        Some(EGRESS_SWITCHING.flow(priority::JOINED_GROUP, matches, actions))
    }

    /// Two parts that each leave the frame untagged. The second, for the filtered ports, must go last.
    fn send(
        &self,
        view: &View<'_>,
        network: &Assignment,
        listeners: impl Iterator<Item = Listener>,
        plan: &mut OwnerPlan,
    ) -> [Vec<Action>; 2] {
        let vlan = network.record.vlan;
        let is_filtered = |ofport| view.is_demanded(&self.filtered, (network.segment, ofport));
        let (mut uplink, mut plain, mut filtered) = (None, Vec::<OfPort>::new(), Vec::new());
        for listener in listeners {
            match listener {
                Listener::Uplink(_) => uplink = view.uplink_ofport(&network.record.segment_type),
                Listener::Port(ofport) if is_filtered(ofport) => filtered.push(ofport),
                Listener::Port(ofport) => plain.push(ofport),
            }
        }
        let leaves_tagged = uplink.is_some() && plain.is_empty();
        let mut unfiltered = flood(vlan, plain, uplink, plan);
        if leaves_tagged {
            unfiltered.push(Action::PopVlan);
        }
        [unfiltered, flood(vlan, filtered, None, plan)]
    }
}

fn copies(senders: Match) -> impl Iterator<Item = Flow> {
    // The group bit keeps the other matches out of the datapath's flows for unicast.
    let multicast = senders.eth_dst_masked(GROUP_BIT, GROUP_BIT);
    let mld = MLD.map(|kind| multicast.clone().icmpv6(kind));
    let igmp = multicast.eth_type(eth_type::IPV4).ip_proto(ip_proto::IGMP);
    mld.into_iter().chain([igmp]).map(|matches| {
        let copy = Action::Controller(CONTROLLER);
        Flag::Copied.raise(SWITCHING, priority::COPY_REPORTS, matches, Some(copy))
    })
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
