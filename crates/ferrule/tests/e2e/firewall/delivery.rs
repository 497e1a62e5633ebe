//! Where a frame must arrive and where it must not: the reference's verdict at every endpoint.

use std::net::Ipv4Addr;

use lab::Mac;

use super::findings::Kind;
use super::packet::Packet;
use super::random::Exchange;
use super::reference::{Endpoint, Path, Port, Reference, Verdict};
use super::world::{LOCAL_PORTS, UNFILTERED_PORT};

/// A machine behind the uplink.
pub const OUTSIDER: Mac = Mac::new(2, 0x77, 0, 0, 0xff, 1);
/// A machine behind the port that has port security off.
pub const HIDDEN: Mac = Mac::new(2, 0x77, 0, 0, 0xff, 2);
/// Never the source of a frame.
pub const NOBODY: Mac = Mac::new(2, 0x77, 0, 0, 0xff, 3);
/// VRRP's virtual MAC, which ports here and elsewhere have in their pairs.
pub const SHARED: Mac = Mac::new(0, 0, 0x5e, 0, 1, 77);
pub const SUBNET_BROADCAST: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 255);

/// A packet to send, and what must become of it.
pub struct Case {
    pub from: Endpoint,
    pub packet: Packet,
    pub verdicts: Vec<(Endpoint, Kind, Verdict)>,
}

impl Case {
    pub fn request(model: &Reference, exchange: &Exchange) -> Self {
        let (path, packet) = (exchange.path, &exchange.request);
        let plain = match (path.from, path.to) {
            _ if model.lacks_only_a_mac(path, packet) => Kind::PairOfAllAddresses,
            (None, _) => Kind::InboundRequest,
            (_, None) => Kind::OutboundRequest,
            _ => Kind::LocalRequest,
        };
        let by_rules = |to| model.request(Path { to, ..path }, packet);
        Self::everywhere(model, path, packet, plain, by_rules)
    }

    /// None if there is no reply, or its request need not arrive.
    pub fn reply(model: &Reference, exchange: &Exchange) -> Option<Self> {
        let (path, request, reply) = (exchange.path, &exchange.request, exchange.reply.as_ref()?);
        if !is_for(model, path.to, request) || model.request(path, request) != Verdict::Pass {
            return None;
        }
        let leaves = model.reply(Path { from: None, ..path }, request, reply);
        let by_rules = |to: Endpoint| match to {
            _ if to == path.from => model.reply(path, request, reply),
            Some(port) => leaves.min(model.overheard(port, request, reply)),
            None => leaves,
        };
        let mut ends = [path.from, path.to].into_iter().flatten();
        let plain = match ends.all(|port| model.is_stateful(&model.ports[port])) {
            true => Kind::Reply,
            false => Kind::StatelessReply,
        };
        Some(Self::everywhere(
            model,
            path.reversed(),
            reply,
            plain,
            by_rules,
        ))
    }

    /// Judged at the end of its way alone.
    pub fn along(path: Path, packet: Packet, kind: Kind, verdict: Verdict) -> Self {
        Self {
            from: path.from,
            packet,
            verdicts: vec![(path.to, kind, verdict)],
        }
    }

    pub fn verdict_at(&self, endpoint: Endpoint) -> Option<Verdict> {
        let found = self.verdicts.iter().find(|(at, ..)| *at == endpoint);
        found.map(|(.., verdict)| *verdict)
    }

    fn everywhere(
        model: &Reference,
        path: Path,
        packet: &Packet,
        plain: Kind,
        by_rules: impl Fn(Endpoint) -> Verdict,
    ) -> Self {
        let judge = |endpoint| {
            if endpoint == path.from {
                return (endpoint, Kind::BackToSender, Verdict::Drop);
            }
            let kind = shape(packet).unwrap_or(match endpoint == path.to {
                true => plain,
                false => Kind::Bystander,
            });
            let verdict = match is_for(model, endpoint, packet) {
                true => by_rules(endpoint),
                false => by_rules(endpoint).min(Verdict::Unspecified),
            };
            (endpoint, kind, verdict)
        };
        let endpoints = (0..LOCAL_PORTS).map(Some).chain([None]);
        Self {
            from: path.from,
            packet: packet.clone(),
            verdicts: endpoints.map(judge).collect(),
        }
    }
}

/// Whether the endpoint may own the frame, so that only rules may keep it away. A switch is free to
/// bring it to the others too, but only through their rules.
fn is_for(model: &Reference, endpoint: Endpoint, packet: &Packet) -> bool {
    let (mac, ip) = packet.to;
    let owns = |port: &Port| match mac.is_multicast() {
        true => port.has_address(ip),
        false => port.addresses.iter().any(|(own, _)| *own == mac),
    };
    let (local, remote) = model.ports.split_at(LOCAL_PORTS);
    match endpoint {
        // A filter may drop what it cannot see into.
        _ if packet.priority_tags > 0 => false,
        _ if mac.is_multicast() && (ip.is_multicast() || is_broadcast(packet)) => true,
        _ if mac == HIDDEN => endpoint == Some(UNFILTERED_PORT),
        Some(port) => owns(&local[port]),
        None => remote.iter().any(owns) || !local.iter().any(owns),
    }
}

fn is_broadcast(packet: &Packet) -> bool {
    packet.to.1 == Ipv4Addr::BROADCAST || packet.to.1 == SUBNET_BROADCAST
}

/// None for plain unicast.
fn shape(packet: &Packet) -> Option<Kind> {
    let (mac, ip) = packet.to;
    Some(match mac {
        _ if packet.priority_tags == 1 => Kind::OneTag,
        _ if packet.priority_tags > 1 => Kind::TwoTags,
        _ if packet.is_for_dhcp_client() => Kind::ToDhcpClient,
        SHARED => Kind::SharedMac,
        HIDDEN => Kind::HiddenMac,
        NOBODY => Kind::UnknownMac,
        _ if is_broadcast(packet) => Kind::Broadcast,
        _ if ip.is_multicast() => Kind::Multicast,
        _ if mac.is_multicast() => Kind::UnicastUnderGroupMac,
        _ => return None,
    })
}
