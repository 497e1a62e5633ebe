//! The frames that stand for a packet between two ports or addresses.

use std::net::IpAddr;

use model::{Direction, MacAddr, Packet, Probe, SegmentType};
use plan::{Enforcer, LocalVlan, Planner};

use super::matching::only;
use super::ports::{mac_text, rule};
use crate::agent::Agent;
use crate::report::{End, Leg, Port, State, TracePlan};

/// Stands for a router, or for a guest on another host whose MAC is not known here.
const UNKNOWN_MAC: MacAddr = MacAddr::new(2, 0, 0, 0, 0, 1);

/// A port of this host, an address, or an address of such a port.
struct Endpoint {
    port: Option<Port>,
    addresses: Vec<IpAddr>,
}

impl Agent {
    pub fn plan_trace(&self, from: &str, to: &str, probe: Probe) -> Result<TracePlan, String> {
        // Tenants reuse addresses, so the end that is a port tells on which network the other is.
        let network_of = |text: &str| match text.parse::<IpAddr>() {
            Ok(_) => None,
            Err(_) => self.find_port(text).ok()?.network,
        };
        let sender = self.endpoint(from, network_of(to))?;
        let receiver = self.endpoint(to, network_of(from))?;
        let first_of = |end: &Endpoint, is_ipv4| {
            end.addresses
                .iter()
                .copied()
                .find(|it| it.is_ipv4() == is_ipv4)
        };
        let pair = |is_ipv4| first_of(&sender, is_ipv4).zip(first_of(&receiver, is_ipv4));
        let (source, destination) = (pair(true).or_else(|| pair(false)))
            .ok_or("the two ends have no addresses of one family")?;
        let packet = Packet {
            source,
            destination,
            probe,
        };
        let mut notes = Vec::new();
        for end in [&sender, &receiver] {
            if end.port.is_none() {
                notes.extend(self.possible_holders(end.addresses[0]));
            }
        }
        let ends = match (sender.port, receiver.port) {
            (None, None) => return Err("neither end is a port on this host".into()),
            (Some(from), Some(to)) if from.network != to.network => {
                vec![(Some(from), None), (None, Some(to))]
            }
            ends => vec![ends],
        };
        let config = self.planner.config();
        let legs = ends
            .into_iter()
            .map(|(from, to)| self.leg(from, to, &packet));
        Ok(TracePlan {
            packet,
            legs: legs.collect::<Result<_, _>>()?,
            bridges: config
                .bridges()
                .map(|(id, name)| (id, name.to_owned()))
                .collect(),
            notes,
        })
    }

    fn enforcer_of(&self, port: &Port) -> Option<Enforcer> {
        port.security_groups.as_ref()?;
        self.planner.enforcer_of(&port.name, port.id?)
    }

    /// Ports here that may be what an address stands for: on another network, or by an address pair.
    fn possible_holders(&self, address: IpAddr) -> impl Iterator<Item = String> {
        let may_hold = move |port: &Port| {
            let pairs = port.id.and_then(|id| self.planner.port(id));
            let mut pairs = pairs.into_iter().flat_map(model::Port::pairs);
            port.addresses.contains(&address) || pairs.any(|pair| pair.prefix == address.into())
        };
        self.ports().into_iter().filter(may_hold).map(move |port| {
            let port = port.label();
            format!("{address} is taken to be elsewhere. If port {port} is meant, name that.")
        })
    }

    fn endpoint(&self, text: &str, network: Option<model::NetworkId>) -> Result<Endpoint, String> {
        let mut ports = self.ports_fitting(text, self.ports());
        let address = text.parse::<IpAddr>().ok();
        if address.is_some() && network.is_some() {
            ports.retain(|port| port.network == network);
        }
        let port = match address {
            Some(_) if ports.is_empty() => None,
            _ => Some(only("port", text, ports, Port::label)?),
        };
        let addresses = match (address, &port) {
            (None, Some(port)) => port.addresses.clone(),
            _ => Vec::from_iter(address),
        };
        Ok(Endpoint { port, addresses })
    }

    fn leg(
        &self,
        sender: Option<Port>,
        receiver: Option<Port>,
        packet: &Packet,
    ) -> Result<Leg, String> {
        let local = sender.as_ref().or(receiver.as_ref());
        let vlan = local.and_then(|port| LocalVlan::new(port.local_vlan?));
        let mac_of = |port: &Option<Port>, address| {
            let own = port
                .as_ref()
                .and_then(|port| port.mac.as_ref()?.parse().ok());
            own.or_else(|| self.planner.remote_mac(vlan?, address))
                .unwrap_or(UNKNOWN_MAC)
        };
        let segment = vlan.and_then(|vlan| self.planner.segment_on(vlan));
        let is_beside = |port: &Port| vlan.is_some_and(|it| port.local_vlan == Some(it.tag()));
        let router = (self.ports().into_iter()).find(|port| is_router(port) && is_beside(port));
        let source_mac = mac_of(&sender, packet.source);
        let destination_mac = mac_of(&receiver, packet.destination);
        let unusable = |what: &str| {
            let port = local.map(|port| format!("{} is {}", port.label(), port.condition()));
            format!("{what}; port {}", port.unwrap_or_default())
        };
        let is_unknown = |port: &Port| {
            port.state == State::Waiting && self.enforcer_of(port) == Some(Enforcer::Iptables)
        };
        if let Some(port) = sender.iter().chain(&receiver).find(|port| is_unknown(port)) {
            let port = port.label();
            return Err(format!("the rules of port {port} are not known yet"));
        }
        let uplink = segment.and_then(|it| self.planner.uplink_ofport(it));
        let way_in = if uplink.is_some() {
            None
        } else {
            router.as_ref()
        };
        let (in_port, tag) = match sender.as_ref().or(way_in) {
            Some(port) => (
                port.ofport
                    .ok_or_else(|| unusable("the sender has no ofport"))?,
                None,
            ),
            None => {
                let segment = segment.ok_or_else(|| unusable("the receiver is on no network"))?;
                let uplink = uplink
                    .ok_or_else(|| unusable("nothing from other hosts can reach the network"))?;
                match segment.segment_type {
                    SegmentType::Provider { vlan, .. } => (uplink.0, vlan),
                    _ => (uplink.0, Some(segment.vlan.tag())),
                }
            }
        };
        let end = |port: Port, direction, remote_mac| {
            let groups = port.security_groups.as_deref().unwrap_or_default();
            let enforcer = self.enforcer_of(&port);
            let allowing = enforcer.into_iter().flat_map(|enforcer| {
                (self.planner).rules_allowing(groups, enforcer, direction, packet, remote_mac)
            });
            End {
                device: (self.planner.behind_trunk(&port.name))
                    .map_or(port.name.clone(), ToString::to_string),
                fixed_verdict: Planner::fixed_iptables_verdict(direction, packet),
                is_filtered_by_iptables: enforcer == Some(Enforcer::Iptables),
                allowing: allowing.map(|it| rule(it)).collect(),
                port,
            }
        };
        let config = self.planner.config();
        let uplink = segment.and_then(|it| config.bridge_name(config.uplink(&it.segment_type)?));
        Ok(Leg {
            uplink: uplink.map(str::to_owned),
            router: router.and_then(|port| Some((port.name, port.mac?))),
            in_port,
            vlan: tag,
            source_mac: mac_text(source_mac),
            destination_mac: mac_text(destination_mac),
            sender: sender.map(|port| end(port, Direction::Egress, destination_mac)),
            receiver: receiver.map(|port| end(port, Direction::Ingress, source_mac)),
        })
    }
}

fn is_router(port: &Port) -> bool {
    (port.device_owner.as_deref())
        .is_some_and(|owner| model::DeviceOwner::from(owner).is_router_interface())
}
