//! Tap mirrors: a GRE or ERSPAN port on the tap bridge for each direction.

use std::collections::BTreeSet;
use std::net::IpAddr;

use model::{MirrorKind, TapMirror, TapRole, TunnelType};

use super::copies::{Copies, Target};
use super::scene::Scene;
use crate::features::prelude::*;
use crate::taps::{TapFacts, mirror_port};

/// The agents that take GRE from this host. `None` until the server has listed them.
#[derive(Default)]
pub(super) struct GreEndpoints(Option<BTreeSet<IpAddr>>);

impl GreEndpoints {
    /// Returns whether the fact was about them.
    pub fn learn(&mut self, fact: &Fact) -> bool {
        match (fact, &mut self.0) {
            (Fact::Mesh(TunnelType::Gre, addresses), all) => {
                *all = Some(addresses.iter().copied().collect());
                true
            }
            (Fact::MeshPeer(peer, is_present), Some(all)) if peer.kind == TunnelType::Gre => {
                toggle(all, peer.address, *is_present)
            }
            _ => false,
        }
    }

    /// `None` if that is not known yet.
    fn has(&self, address: IpAddr, config: &Config) -> Option<bool> {
        if has_gre(config) {
            Some(self.0.as_ref()?.contains(&address))
        } else {
            Some(false)
        }
    }
}

fn has_gre(config: &Config) -> bool {
    (config.tunnels.iter()).any(|it| it.types.contains(&TunnelType::Gre))
}

/// A mirror's ports stay while its guest is off: a later run takes their absence for its deletion.
pub(super) fn plan<'a>(
    view: &View<'_>,
    facts: &TapFacts,
    scene: &'a Scene,
    endpoints: &GreEndpoints,
    copies: &mut Copies<'a>,
    plan: &mut OwnerPlan,
) {
    let mut unwanted = BTreeSet::from_iter(scene.mirror_ports.keys());
    for (&id, tap) in &facts.taps.by_id {
        let TapRole::Mirror(mirror) = &tap.role else {
            continue;
        };
        // With a network's key, it would send into that network and take that host's frames for it.
        let is_to_agent = endpoints.has(mirror.collector, view.config());
        if is_to_agent == Some(true) {
            plan.warnings.push(format!(
                "tap mirror {id} is left out: {} is a hypervisor's GRE endpoint",
                mirror.collector
            ));
            continue;
        }
        // That datapath gives all GRE packets to whichever of the two types had a port first.
        let is_userspace = view.config().datapath_type == DatapathType::Netdev;
        if mirror.kind == MirrorKind::ErspanV1 && is_userspace && has_gre(view.config()) {
            plan.warnings.push(format!(
                "tap mirror {id} is left out: on the userspace datapath ERSPAN can cut off GRE networks, and [agent] tunnel_types has gre"
            ));
            continue;
        }
        for (&direction, &tunnel_id) in &mirror.tunnels {
            let name = mirror_port(id, direction);
            let found = scene.mirror_ports.get(&name);
            if found.is_none() && is_to_agent.is_none() {
                continue;
            }
            unwanted.remove(&name);
            if let (Some(port), Some(&Some(ofport))) = (scene.port(tap.port), found) {
                copies.add(port, direction, Target::Mirror(ofport));
            }
            plan.rows.push((name, row(mirror, tunnel_id)));
        }
    }
    if facts.knows_all_mirrors {
        (plan.rows).extend(unwanted.into_iter().map(|name| (name.clone(), Row::Absent)));
    }
}

fn row(mirror: &TapMirror, tunnel_id: u32) -> Row {
    let id = tunnel_id.to_string();
    let mut options = vec![
        ("remote_ip", mirror.collector.to_string()),
        ("key", id.clone()),
        // The mark that chose this port must not steer the outer packet.
        ("egress_pkt_mark", "0".into()),
    ];
    let is_ipv4 = mirror.collector.is_ipv4();
    let kind = match mirror.kind {
        MirrorKind::Gre if is_ipv4 => "gre",
        MirrorKind::Gre => {
            options.push(("packet_type", "legacy_l2".into()));
            "ip6gre"
        }
        MirrorKind::ErspanV1 => {
            // The switch reads the index as hex, so collectors see what they did under the stock agent.
            options.extend([("erspan_ver", "1".into()), ("erspan_idx", id)]);
            if is_ipv4 { "erspan" } else { "ip6erspan" }
        }
    };
    let options = options.into_iter();
    let options = options
        .map(|(key, value)| (key.to_owned(), value))
        .collect();
    Row::Mirror { kind, options }
}
