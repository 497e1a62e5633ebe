//! A migration's source passes frames on, for the hosts that have yet to hear where the guest is.
//!
//! Under l2population those hosts have no tunnel to a target that is new to the network, and drop
//! what comes from it. So there the guest's own frames go by the source too.

use std::collections::BTreeSet;

use model::{MacAddr, Peer, PortId, SegmentType};
use openflow::{LearnSpec, Subfield};

use super::ports::TunnelPorts;
use super::{after_inbound, way_back};
use crate::features::firewall::native::switching::roams;
use crate::features::prelude::*;
use crate::pipeline::migration::{LEARNED_SECONDS, learn, rarp, wake_switch};
use crate::pipeline::tunnel::{FLOOD, OUTBOUND, UNICAST};

/// The longest that a target sends by its source, should its own agent have stopped. The source
/// relays for longer than that.
pub const DETOUR_SECONDS: u16 = 15;

const ECHO_MAC: MacAddr = MacAddr::new(0x02, 0, 0xfe, 0x22, 0x01, 0xe0);

/// A migrating port of a tunnelled network, with the tunnel to its other end.
pub(super) struct Relay<'a> {
    id: PortId,
    migration: &'a Migration,
    peer: Peer,
    pub tunnel: OfPort,
    vlan: LocalVlan,
    key: u32,
}

/// What an earlier agent relayed stays, for as long as a tunnel is missing.
pub(super) fn relays<'a>(
    view: &View<'a>,
    network: &Assignment,
    ports: &TunnelPorts,
    plan: &mut OwnerPlan,
) -> Vec<Relay<'a>> {
    let (vlan, mut relays) = (network.record.vlan, Vec::new());
    let SegmentType::Tunnel { kind, key } = network.record.segment_type else {
        return relays;
    };
    for (id, migration) in view.migrations(network.segment) {
        let peer = (view.endpoint_of(migration)).map(|address| Peer { kind, address });
        match peer.and_then(|peer| Some((peer, ports.ofport(view, peer)?))) {
            Some((peer, tunnel)) => relays.push(Relay {
                id,
                migration,
                peer,
                tunnel,
                vlan,
                key,
            }),
            None if network.inherited => plan.holds.push(HoldScope::Relay(vlan)),
            None => {}
        }
    }
    relays
}

/// The hosts at the other ends of all migrations on tunnelled networks.
pub(super) fn peers(facts: &Facts) -> BTreeSet<Peer> {
    let view = View::new(facts, None);
    let mut peers = BTreeSet::new();
    for &segment in facts.migrations.by_segment.untracked().keys() {
        if let Some(network) = view.assignment_of(segment)
            && let SegmentType::Tunnel { kind, .. } = network.record.segment_type
        {
            let migrations = view.migrations(segment);
            let addresses = migrations.filter_map(|(_, it)| view.endpoint_of(it));
            peers.extend(addresses.map(|address| Peer { kind, address }));
        }
    }
    peers.retain(|&peer| facts.config.tunnels.iter().any(|it| it.reaches(peer)));
    peers
}

pub(super) fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
    use priority::{FLOOD_TO_TARGETS, RELAY_MULTICAST, RELAY_RARP, RELAY_UNICAST};
    match found.priority {
        RELAY_RARP | RELAY_MULTICAST | RELAY_UNICAST => found.set_vlan().map(HoldScope::Relay),
        FLOOD_TO_TARGETS => found.set_vlan().map(HoldScope::Remote),
        _ => None,
    }
}

impl Relay<'_> {
    pub fn is_source(&self) -> bool {
        self.migration.end == MigrationEnd::Source
    }

    pub fn plan(&self, config: &Config, plan: &mut OwnerPlan) {
        let flows = match (self.is_source(), config.l2_population()) {
            (true, _) => self.source(config),
            (false, true) => self.target(config),
            (false, false) => Vec::new(),
        };
        plan.add(BridgeId::Tunnel, flows);
    }

    fn inbound(&self) -> Table {
        tunnel::from(self.peer.kind)
    }

    /// The network's frames from the other end.
    fn tunnelled(&self) -> Match {
        from_port(self.tunnel).tunnel_id(self.key.into())
    }

    fn tag(&self) -> [Action; 2] {
        [Action::PushVlan, Action::set_vlan(self.vlan.tag())]
    }

    fn learn(&self, table: Table, seconds: u16, specs: Vec<LearnSpec>) -> Action {
        learn(table, (self.id, self.tunnel), seconds, specs)
    }

    /// From the guest's first frame on the target, what other hosts send it goes there.
    fn source(&self, config: &Config) -> Vec<Flow> {
        let [key, source, addressee, in_port] =
            [Field::TunnelId, Field::EthSrc, Field::EthDst, Field::InPort].map(Subfield::whole);
        let specs = vec![
            LearnSpec::matching(key, key),
            LearnSpec::matching(addressee, source),
            LearnSpec::Output(in_port),
        ];
        let note = self.learn(self.inbound(), LEARNED_SECONDS, specs);
        let flow = |priority, matches, first: &[Action], onward: Option<Table>| {
            let mut actions = [std::slice::from_ref(&note), first, &self.tag()].concat();
            actions.push(after_inbound(config).resubmit());
            if let Some(table) = onward {
                actions.extend([VLAN_REGISTER.set(self.vlan.tag().into()), table.jump()]);
            }
            self.inbound().flow(priority, matches, actions)
        };
        let unicast = config.l2_population().then_some(UNICAST);
        // Once the target floods to all hosts itself, they would get each frame twice.
        let flood = unicast.and((!self.migration.is_direct).then_some(FLOOD));
        // The echo tells the target that this host sends the guest's frames on. From the guest's
        // MAC, it would teach a stock target that the guest is elsewhere.
        let echo = flood.and(Some(Action::Clone(Box::new([
            Action::copy(Field::EthSrc, Field::EthDst),
            Action::set_mac(Field::EthSrc, ECHO_MAC),
            Action::Output(OfPort::IN_PORT),
        ]))));
        let announce = Vec::from_iter([wake_switch()].into_iter().chain(echo));
        let sent = || self.tunnelled().eth_src(self.migration.mac);
        let multicast = sent().eth_dst_masked(GROUP_BIT, GROUP_BIT);
        vec![
            flow(priority::RELAY_RARP, rarp(sent()), &announce, flood),
            flow(priority::RELAY_MULTICAST, multicast, &[], flood),
            flow(priority::RELAY_UNICAST, sent(), &[], unicast),
        ]
    }

    /// From the source's echo on, what the guest sends goes there. The stock agent gives none.
    fn target(&self, config: &Config) -> Vec<Flow> {
        let vlan_id = Subfield::bits(Field::VlanTci, 0, 12);
        let [source, addressee] = [Field::EthSrc, Field::EthDst].map(Subfield::whole);
        let matches = [
            LearnSpec::matching(vlan_id, vlan_id),
            LearnSpec::matching(source, addressee),
        ];
        let specs = matches.into_iter().chain(way_back()).collect();
        let detour = [self.learn(OUTBOUND, DETOUR_SECONDS, specs), wake_switch()];
        let flow = |priority, matches, actions: &[Action]| {
            (self.inbound()).flow(priority, matches, [&self.tag(), actions].concat())
        };
        let mac = self.migration.mac;
        let echo = rarp(self.tunnelled().eth_src(ECHO_MAC).eth_dst(mac));
        let (own, next) = (self.tunnelled().eth_src(mac), after_inbound(config));
        // Another migration's source would flood the guest's own frames back to it.
        let reflected = Match::any().tunnel_id(self.key.into()).eth_src(mac);
        vec![
            flow(priority::RELAY_RARP, echo, &detour),
            flow(priority::RELAY_MULTICAST, own, &[next.jump()]),
            flow(priority::RELAY_UNICAST, reflected, &[]),
        ]
    }

    /// Has the other hosts' floods reach `targets`, to which they do not flood yet.
    pub fn flood_on(&self, targets: BTreeSet<OfPort>, config: &Config) -> Flow {
        let network = Match::any().tunnel_id(self.key.into());
        let actions = (targets.into_iter().map(Action::Output))
            .chain(self.tag())
            .chain([after_inbound(config).jump()]);
        let multicast = network.eth_dst_masked(GROUP_BIT, GROUP_BIT);
        (self.inbound()).flow(priority::FLOOD_TO_TARGETS, multicast, actions)
    }
}

/// What a guest that has left sends to this port must not be flooded to the other hosts too.
pub(super) fn plan_neighbour(view: &View<'_>, port: &AdmittedPort<'_>, plan: &mut OwnerPlan) {
    let bound = &port.bound;
    if matches!(bound.segment_type, SegmentType::Tunnel { .. })
        && (view.migrations(bound.segment)).any(|(_, it)| it.end == MigrationEnd::Source)
        && !roams(view, bound.port)
        && bound.port.mac.is_unicast()
    {
        let relayed = Match::any().register(VLAN_REGISTER, port.record.vlan.tag().into());
        let matches = relayed.eth_dst(bound.port.mac);
        let flow = FLOOD.drop(priority::RELAYED_TO_LOCAL_PORT, matches);
        plan.add(BridgeId::Tunnel, [flow]);
    }
}
