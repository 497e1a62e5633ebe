//! A bridge's ports as OVSDB has them.

use std::collections::BTreeSet;

use model::Peer;
use openflow::OfPort;
use openflow::trace::Vlans;
use ovsdb::{Interface, Port, Replica};
use plan::{BridgeId, Planner};

use crate::messages::ConnectionId;
use crate::support::ovsdb_rows::ofport;

#[derive(Clone, Debug)]
pub struct BridgeWiring {
    pub id: BridgeId,
    pub name: String,
    pub connection: Option<ConnectionId>,
    pub ports: Vec<PortWiring>,
}

/// One interface. A bond has several.
#[derive(Clone, Debug)]
pub struct PortWiring {
    pub name: String,
    /// The name of its Port row.
    pub row: String,
    /// `None` if the switch has not opened the device.
    pub ofport: Option<OfPort>,
    pub link: Link,
    pub vlans: Vlans,
    pub is_down: bool,
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    /// To another managed bridge, by the name of the other end.
    Joins(String),
    Tunnel(Peer),
    /// To this host's own network stack.
    Internal,
    /// To a guest, a wire, or a bridge that is not managed.
    Device,
}

impl BridgeWiring {
    pub fn named(&self, name: &str) -> Option<&PortWiring> {
        self.ports.iter().find(|port| port.name == name)
    }

    pub fn numbered(&self, ofport: OfPort) -> Option<&PortWiring> {
        self.ports.iter().find(|port| port.ofport == Some(ofport))
    }

    /// These ports, and the other members of their bonds.
    pub(super) fn with_bonds(&self, ofports: &[OfPort]) -> Vec<u32> {
        let rows = Vec::from_iter(
            ofports
                .iter()
                .filter_map(|&it| Some(&self.numbered(it)?.row)),
        );
        let members = self.ports.iter().filter(|port| rows.contains(&&port.row));
        members.filter_map(|port| Some(port.ofport?.0)).collect()
    }

    pub fn tunnel_to(&self, peer: Peer) -> Option<OfPort> {
        let mut tunnels = self.ports.iter().filter(|it| it.link == Link::Tunnel(peer));
        tunnels.find_map(|port| port.ofport)
    }

    /// Of a physical bridge.
    pub fn uplinks(&self) -> impl Iterator<Item = &PortWiring> {
        self.ports.iter().filter(|port| port.link == Link::Device)
    }
}

/// Why a bridge with these uplinks reaches no other host, if that is so.
pub(crate) fn uplink_fault<'a>(
    bridge: &str,
    uplinks: impl Iterator<Item = &'a PortWiring>,
) -> Option<String> {
    let uplinks = Vec::from_iter(uplinks);
    let names = Vec::from_iter(uplinks.iter().map(|it| it.name.as_str())).join(", ");
    match uplinks.iter().all(|it| it.is_down) {
        false => None,
        true if uplinks.is_empty() => Some(format!("bridge {bridge} has no uplink")),
        true => Some(format!(
            "bridge {bridge} has no working uplink: {names} down"
        )),
    }
}

pub(crate) fn ports_of(bridge: &str, replica: &Replica, planner: &Planner) -> Vec<PortWiring> {
    let rows = replica.bridge_named(bridge).into_iter();
    let rows = rows.flat_map(|(_, bridge)| &bridge.ports);
    let rows = rows.filter_map(|&uuid| replica.port(uuid));
    let interfaces = rows.flat_map(|port| {
        let interfaces = port.interfaces.iter();
        interfaces.filter_map(move |&uuid| Some((port, replica.interface(uuid)?)))
    });
    let wire = |(port, interface): (&Port, &Interface)| PortWiring {
        name: interface.name.clone(),
        row: port.name.clone(),
        ofport: ofport(interface).valid(),
        link: link(interface, planner),
        vlans: vlans(port),
        is_down: is_down(interface),
        mtu: interface.mtu.and_then(|mtu| mtu.try_into().ok()),
    };
    interfaces.map(wire).collect()
}

fn link(interface: &Interface, planner: &Planner) -> Link {
    let config = planner.config();
    let ends = config
        .bridges()
        .filter_map(|(id, _)| plan::link_ends(config, id));
    let other_end = ends
        .into_iter()
        .find_map(|[near, far]| match &interface.name {
            name if *name == *near => Some(far),
            name => (*name == *far).then_some(near),
        });
    let is_cut = |end: &str| {
        interface.kind == "patch" && interface.options.get("peer").is_none_or(|it| it != end)
    };
    match (other_end, far_end(interface)) {
        (Some(end), _) if is_cut(&end) => Link::Internal,
        (Some(end), _) => Link::Joins(end.to_string()),
        (_, Some(peer)) => Link::Tunnel(peer),
        _ if interface.kind == "internal" => Link::Internal,
        _ => Link::Device,
    }
}

/// Of a tunnel, whoever made it.
fn far_end(interface: &Interface) -> Option<Peer> {
    Some(Peer {
        kind: interface.kind.trim_start_matches("ip6").parse().ok()?,
        address: interface.options.get("remote_ip")?.parse().ok()?,
    })
}

/// The switch cannot see the state of an internal port that has gone to another namespace.
pub(crate) fn is_down(interface: &Interface) -> bool {
    let shows_state = !matches!(interface.kind.as_str(), "internal" | "patch");
    ofport(interface) == plan::OfportState::Failed
        || (shows_state && interface.link_state.as_deref() == Some("down"))
}

fn vlans(port: &Port) -> Vlans {
    let trunks = Some(port.trunks.clone()).filter(|it| !it.is_empty());
    let (native, tags_native, tagged) = match (port.vlan_mode.as_deref(), port.tag) {
        (Some("trunk"), _) | (None, None) => (0, false, trunks),
        (Some(mode @ ("native-tagged" | "native-untagged")), tag) => {
            let native = tag.unwrap_or_default();
            let with_native = |trunks: BTreeSet<u16>| &trunks | &BTreeSet::from([native]);
            (native, mode == "native-tagged", trunks.map(with_native))
        }
        (_, tag) => (tag.unwrap_or_default(), false, Some(BTreeSet::new())),
    };
    Vlans {
        native,
        tags_native,
        tagged,
    }
}
