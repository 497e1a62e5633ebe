//! The part of the switch that taps depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use model::{MacAddr, Peer, PortId, SegmentType, Tap, TapKey, TunnelType, Uuid};

use crate::features::prelude::*;
use crate::taps::{MIRROR_PREFIX, TapFacts, read_mirror_port};
use crate::{PortRole, SwitchPort, Tagging, VlanRecord};

/// A port that is on its local VLAN.
#[derive(PartialEq)]
pub(super) struct LocalPort {
    pub name: PortName,
    pub id: PortId,
    pub ofport: OfPort,
    pub mac: Option<MacAddr>,
    pub record: VlanRecord,
    pub inherited: bool,
}

impl LocalPort {
    fn of((name, port): (&PortName, &SwitchPort)) -> Option<Self> {
        let vif = port.vif()?;
        let record = vif.record.as_ref();
        let record = record.filter(|it| port.tagging == Tagging::Access(it.vlan))?;
        Some(Self {
            name: name.clone(),
            id: vif.id?,
            ofport: port.ofport.valid()?,
            mac: vif.attached_mac.filter(|mac| mac.is_unicast()),
            record: record.clone(),
            inherited: vif.inherited,
        })
    }
}

#[derive(Default, PartialEq)]
pub(super) struct Scene {
    /// Those that taps name.
    ends: BTreeMap<PortId, LocalPort>,
    /// All the ports on the VLANs of those.
    pub neighbours: BTreeSet<(LocalVlan, OfPort)>,
    tunnels: BTreeMap<Peer, OfPort>,
    /// The keys of services that are also keys of networks on this host.
    pub clashes: BTreeSet<(TunnelType, TapKey)>,
    pub mirror_ports: BTreeMap<PortName, Option<OfPort>>,
}

impl Scene {
    pub fn of(facts: &Facts, taps: &TapFacts) -> Self {
        let mut scene = Self::default();
        let switch = facts.switch_ports.untracked();
        let mirror_ports = (switch.range::<str, _>((Included(MIRROR_PREFIX), Unbounded)))
            .take_while(|(name, _)| name.starts_with(MIRROR_PREFIX))
            .filter(|(name, it)| it.bridge == BridgeId::Tap && read_mirror_port(name).is_some());
        (scene.mirror_ports)
            .extend(mirror_ports.map(|(name, it)| (name.clone(), it.ofport.valid())));

        let assigned = facts.vlans.by_vlan.untracked().values();
        if !taps.keys_in_use.is_empty() {
            scene.note_clashes(assigned.map(|it| &it.record), taps);
        }
        if taps.taps.by_id.is_empty() {
            return scene;
        }
        let ports = Vec::from_iter(switch.iter().filter_map(LocalPort::of));
        // A held port's network has no assignment yet.
        scene.note_clashes(ports.iter().map(|it| &it.record), taps);
        let named = BTreeSet::from_iter(taps.taps.by_id.values().map(|it| it.port));
        let ends = ports.iter().filter(|it| named.contains(&it.id));
        let vlans = BTreeSet::from_iter(ends.map(|it| it.record.vlan));
        for port in ports
            .into_iter()
            .filter(|it| vlans.contains(&it.record.vlan))
        {
            scene.neighbours.insert((port.record.vlan, port.ofport));
            if named.contains(&port.id) {
                scene.ends.insert(port.id, port);
            }
        }
        for port in switch.values() {
            if let (PortRole::Tunnel { peer, .. }, Some(ofport)) = (&port.role, port.ofport.valid())
                && taps.taps.addresses.values().any(|it| *it == peer.address)
            {
                scene.tunnels.entry(*peer).or_insert(ofport);
            }
        }
        scene
    }

    fn note_clashes<'a>(
        &mut self,
        networks: impl Iterator<Item = &'a VlanRecord>,
        taps: &TapFacts,
    ) {
        for network in networks {
            if let SegmentType::Tunnel { kind, key } = network.segment_type
                && let Ok(key) = TapKey::try_from(key)
                && taps.keys_in_use.contains(&key)
            {
                self.clashes.insert((kind, key));
            }
        }
    }

    pub fn port(&self, id: PortId) -> Option<&LocalPort> {
        self.ends.get(&id)
    }

    /// The tunnels that may carry a flow's copies to or from its other end.
    pub fn tunnels_for(
        &self,
        view: &View<'_>,
        facts: &TapFacts,
        id: Uuid,
        tap: &Tap,
        plan: &mut OwnerPlan,
    ) -> Vec<(TunnelType, OfPort)> {
        let (Some(host), Some(key)) = (tap.far_host(view.host()), tap.key()) else {
            return Vec::new();
        };
        let mut warn = |why: String| {
            let warning = format!("tap flow {id} cannot reach host {host:?}: {why}");
            plan.warnings.push(warning);
            Vec::new()
        };
        let Some(config) = &view.config().tunnels else {
            return warn("copies travel by tunnels, and [agent] tunnel_types is empty".into());
        };
        let Some((address, mut kinds)) = facts.way(tap, config) else {
            return Vec::new();
        };
        kinds.retain(|&kind| !self.clashes.contains(&(kind, key)));
        if kinds.is_empty() {
            return warn(format!(
                "no type of tunnel to it has key {key} free; keep the server's [taas] range apart from networks' keys"
            ));
        }
        let tunnel = |kind| Some((kind, *self.tunnels.get(&Peer { kind, address })?));
        kinds.into_iter().filter_map(tunnel).collect()
    }
}
