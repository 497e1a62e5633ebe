//! What to trace on this host, and the running of it.

use std::collections::{BTreeMap, BTreeSet};

use model::{Direction, Peer, SegmentType};
use netfilter::{BridgedPacket, Device, RuleTrace};
use openflow::trace::{Bridge, Conntrack, Packet, Place, Port, Tracer};
use openflow::{Field, OfPort};

use super::frames::Frame;
use super::verdict::Judge;
use super::wiring::uplink_fault;
use super::{BridgeWiring, Cause, Conversation, Fate, Fault, FrameTrace, Link, Station};
use crate::report::Rule;

/// The integration bridge's index.
pub(super) const INTEGRATION: usize = 0;

pub struct TracePlan {
    pub(crate) conversation: Conversation,
    pub(crate) frames: Vec<Frame>,
    /// The opener's end and the other, each if it is on this host.
    pub(crate) ends: [Option<LocalEnd>; 2],
    /// Those that the frames can cross, the integration bridge first and then the network's uplink.
    pub bridges: Vec<BridgeWiring>,
    pub(crate) vlan: u16,
    pub(crate) segment: SegmentType,
}

pub(crate) struct LocalEnd {
    pub label: String,
    pub ofport: OfPort,
    /// The guest's tap, if there is a Linux bridge in front of the port.
    pub tap: Option<Device>,
    pub groups: Option<Vec<model::GroupId>>,
    /// Its flows may still be an earlier agent's.
    pub is_waiting: bool,
    /// For each frame, the rules that allow it as the first of a connection.
    pub allowing: Vec<Vec<Rule>>,
}

/// A frame's sender or its receiver.
#[derive(Clone, Copy)]
pub(super) struct Party<'a> {
    pub station: &'a Station,
    pub local: Option<&'a LocalEnd>,
}

impl TracePlan {
    /// The sender and the receiver.
    fn parties(&self, frame: &Frame) -> [Party<'_>; 2] {
        let stations = [&self.conversation.from, &self.conversation.to];
        let mut parties = [0, 1].map(|end| Party {
            station: stations[end],
            local: self.ends[end].as_ref(),
        });
        if !frame.kind.is_forward() {
            parties.reverse();
        }
        parties
    }

    /// What iptables gets of the frame: as it leaves its sender, and as it comes to its receiver.
    fn bridged(&self, frame: &Frame) -> [Option<BridgedPacket>; 2] {
        let [sender, receiver] = self.parties(frame);
        [(sender, Direction::Egress), (receiver, Direction::Ingress)]
            .map(|(party, direction)| frame.bridged(party.local?.tap?, direction))
    }

    pub fn bridged_packets(&self) -> Vec<BridgedPacket> {
        let packets = self.frames.iter().flat_map(|frame| self.bridged(frame));
        packets.flatten().collect()
    }

    /// Models of [`Self::bridges`], with no table read yet.
    pub fn models(&self) -> Vec<Bridge> {
        let bridges = self.bridges.iter();
        bridges.map(|it| Bridge::new(self.ports_of(it))).collect()
    }

    /// `rules` are for [`Self::bridged_packets`]. The error has the tables that must be read first,
    /// each with its bridge's index.
    pub fn run(
        &self,
        bridges: &[Bridge],
        rules: &[RuleTrace],
    ) -> Result<Vec<FrameTrace>, BTreeSet<(usize, u8)>> {
        let (mut conntrack, mut rules) = (Conntrack::default(), rules.iter().cloned());
        let mut unread = BTreeSet::new();
        let traces = self.frames.iter().enumerate().map(|(index, frame)| {
            let [sender, receiver] = self.parties(frame);
            let filters = self.bridged(frame).map(|it| it.and_then(|_| rules.next()));
            let tracer = Tracer {
                bridges,
                conntrack: &mut conntrack,
                is_reply: frame.is_reply,
                // The ARP responder turns a frame round.
                toward: &|mac| {
                    self.toward(if mac == frame.source_mac {
                        sender
                    } else {
                        receiver
                    })
                },
            };
            let entry = self.entry(sender, frame.fields());
            let trace = entry.map(|(place, packet)| tracer.trace(place, packet));
            let tables = trace
                .iter()
                .flat_map(|it| &it.steps)
                .map(|it| (it.bridge, it.table));
            unread.extend(tables.filter(|&(bridge, table)| !bridges[bridge].has_table(table)));
            Judge::new(self, index, [sender, receiver]).judge(trace, filters)
        });
        let traces = traces.collect();
        if unread.is_empty() {
            Ok(traces)
        } else {
            Err(unread)
        }
    }

    fn place_of(&self, name: &str) -> Option<Place> {
        let mut bridges = self.bridges.iter().enumerate();
        bridges.find_map(|(index, bridge)| Some((index, bridge.named(name)?.ofport?)))
    }

    fn ports_of(&self, bridge: &BridgeWiring) -> BTreeMap<OfPort, Port> {
        let ports = bridge.ports.iter().filter_map(|port| {
            let peer = match &port.link {
                // A link to another network's uplink leads nowhere that matters.
                Link::Joins(end) => Some(self.place_of(end)?),
                _ => None,
            };
            let vlans = port.vlans.clone();
            Some((port.ofport?, Port { peer, vlans }))
        });
        ports.collect()
    }

    pub(super) fn uplink(&self) -> Option<&BridgeWiring> {
        self.bridges.get(INTEGRATION + 1)
    }

    /// The two ends of the link to the uplink's bridge, the integration bridge's first.
    fn link(&self) -> Option<[Place; 2]> {
        self.uplink()?
            .ports
            .iter()
            .find_map(|port| match &port.link {
                Link::Joins(end) => Some([self.place_of(end)?, (INTEGRATION + 1, port.ofport?)]),
                _ => None,
            })
    }

    fn toward(&self, receiver: Party<'_>) -> BTreeSet<Place> {
        let [near, far] = self.link().map_or([None; 2], |ends| ends.map(Some));
        let mut places = BTreeSet::new();
        if let Some(end) = receiver.local {
            places.extend(far.into_iter().chain([(INTEGRATION, end.ofport)]));
        } else {
            let uplinks = self.uplink().into_iter().flat_map(BridgeWiring::uplinks);
            let working = uplinks.filter(|it| !it.is_down).filter_map(|it| it.ofport);
            places.extend(working.map(|ofport| (INTEGRATION + 1, ofport)).chain(near));
        }
        places
    }

    pub(super) fn uplink_fault(&self) -> Option<Fault> {
        let bridge = self.uplink().filter(|_| self.segment.physnet().is_some())?;
        uplink_fault(&bridge.name, bridge.uplinks()).map(|it| Cause::UplinkDown.because(it))
    }

    /// Where the frame comes to the switch, and how it looks there.
    fn entry(&self, sender: Party<'_>, packet: Packet) -> Result<(Place, Packet), Fate> {
        if let Some(end) = sender.local {
            return Ok(((INTEGRATION, end.ofport), packet));
        }
        let unreachable = || {
            let detail = format!("nothing from other hosts can reach {}", self.segment);
            Fate::Dropped(Cause::NoRoute.because(detail))
        };
        let bridge = self.uplink().ok_or_else(unreachable)?;
        match (&self.segment, sender.station.endpoint) {
            (&SegmentType::Tunnel { kind, key }, Some(address)) => {
                let tunnel = bridge.tunnel_to(Peer { kind, address }).ok_or_else(|| {
                    let detail =
                        format!("there is no {kind} tunnel to the sender's host, {address}");
                    Fate::Dropped(Cause::StaleForwardingEntry.because(detail))
                })?;
                Ok(((INTEGRATION + 1, tunnel), packet.with(Field::TunnelId, key)))
            }
            (&SegmentType::Provider { vlan, .. }, _) => {
                let vlan = vlan.unwrap_or_default();
                let working = bridge.uplinks().filter(|it| !it.is_down);
                let uplink = working.max_by_key(|it| it.vlans.carries(vlan));
                let found = uplink.and_then(|it| Some((it.ofport?, it.vlans.tag_for(vlan))));
                let (ofport, tag) = found
                    .ok_or_else(|| self.uplink_fault().map_or_else(unreachable, Fate::Dropped))?;
                Ok(((INTEGRATION + 1, ofport), packet.with_vlan(tag)))
            }
            _ => {
                let [near, _] = self.link().ok_or_else(unreachable)?;
                Ok((near, packet.with_vlan(Some(self.vlan))))
            }
        }
    }
}
