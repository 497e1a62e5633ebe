//! From OVSDB's rows to the planner's facts about ports.

use std::collections::{BTreeMap, BTreeSet};

use model::{Peer, TunnelType};
use openflow::{Action, Field, Flow, MacAddr};
use ovsdb::{Changes, Interface, Replica, Update, Uuid};
use plan::pipeline::VLAN_REGISTER;
use plan::pipeline::integration::{CANARY, SWITCHING};
use plan::{
    BridgeId, Config, Fact, FirewallDriver, HoldScope, LocalVlan, MeterIds, OfportState, PortRole,
    SwitchPort, Vif, VlanRecord,
};

use super::side_bridges::SideBridges;
use crate::support::context::StepContext;
use crate::support::ovsdb_rows::{attached_mac, ofport, sole_interface, tagging};

#[derive(Default)]
pub(super) struct SwitchPorts {
    replica: Replica,
    /// The ports that were there at start, with their interface and ofport then.
    inherited: BTreeMap<String, (Uuid, Option<i64>)>,
    /// Ports that changed, with the `cur_cfg` that shows that ovs-vswitchd has caught up.
    unsettled: BTreeMap<String, i64>,
    pub side_bridges: SideBridges,
}

impl SwitchPorts {
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    pub fn apply(&mut self, update: Update, config: &Config) -> Changes {
        let mut changes = self.replica.apply(update);
        self.side_bridges
            .add_related_ports(&mut changes, &self.replica, config);
        changes
    }

    pub fn inherit_ports(&mut self) {
        let ports = self.replica.ports().filter_map(|(_, port)| {
            let (uuid, interface) = sole_interface(&self.replica, port)?;
            Some((port.name.clone(), (uuid, interface.ofport)))
        });
        self.inherited = ports.collect();
    }

    /// Stops trusting the inherited ports whose filters are missing from `flows`, the integration
    /// bridge's: all of them without the canary, and else those whose filters were lost or are on another
    /// ofport, or that the firewall's flows would not take for ports of their VLAN. `was_native` says
    /// that an earlier agent's native firewall labelled every port that it opened.
    pub fn check_inherited_filters(
        &mut self,
        flows: impl Iterator<Item = Flow>,
        was_native: bool,
        config: &Config,
        cx: &mut StepContext,
    ) {
        let (mut has_canary, mut filters) = (false, BTreeMap::<MacAddr, BTreeSet<i64>>::new());
        let (mut labels, mut switched) = (BTreeMap::new(), BTreeSet::new());
        let mut unfiltered = BTreeSet::new();
        for flow in flows {
            unfiltered.extend(plan::lost_filters(&flow));
            has_canary |= flow.key.table == CANARY;
            labels.extend(label(&flow));
            switched.extend(plan::switched_vlan(BridgeId::Integration, &flow).map(LocalVlan::tag));
            if let (Some(mac), Some(ofport)) = (
                flow.key.matches.get_mac(Field::EthSrc),
                HoldScope::of(BridgeId::Integration, &flow).and_then(HoldScope::port),
            ) {
                filters.entry(mac).or_default().insert(ofport.0.into());
            }
        }
        let mac_of = |interface| attached_mac(self.replica.interface(interface)?);
        let places = self.inherited.values();
        let places: BTreeSet<_> = places
            .filter_map(|&(interface, ofport)| mac_of(interface).zip(ofport))
            .collect();
        // A trunk's ports often share a MAC, so filters on an ofport that has it are that port's.
        let has_moved = |interface, ofport: Option<i64>| {
            let mac = mac_of(interface)?;
            let filtered = filters.get(&mac)?;
            let is_stray = |&other: &i64| !places.contains(&(mac, other));
            Some(!filtered.contains(&ofport?) && filtered.iter().any(is_stray))
        };
        // An unfiltered port has no flows with its MAC, and without a label it passes others' filters by.
        // The stock hybrid driver labels no port, so there a label is due only where flows switch.
        let is_hybrid = config.firewall.enforcer() == FirewallDriver::Hybrid;
        let is_mislabelled = |tag: Option<u16>, ofport: Option<i64>| match ofport
            .and_then(|ofport| labels.get(&ofport).copied())
        {
            None if is_hybrid => tag.is_some_and(|tag| switched.contains(&tag)),
            label => (was_native || !labels.is_empty()) && label != tag.map(u128::from),
        };
        let unguarded = self
            .inherited
            .extract_if(.., |name, &mut (interface, ofport)| {
                let tag = self.replica.port_named(name).and_then(|(_, port)| port.tag);
                !has_canary
                    || (tag.zip(mac_of(interface))).is_some_and(|it| unfiltered.contains(&it))
                    || has_moved(interface, ofport) == Some(true)
                    || is_mislabelled(tag, ofport)
            });
        for (name, _) in unguarded.collect::<Vec<_>>() {
            self.publish(&name, config, cx);
        }
    }

    pub fn publish_changed(
        &mut self,
        mut changed: BTreeSet<String>,
        config: &Config,
        cx: &mut StepContext,
    ) {
        let (requested, applied) = self
            .replica
            .root()
            .map_or((0, 0), |root| (root.next_cfg, root.cur_cfg));
        self.unsettled
            .extend(changed.iter().map(|name| (name.clone(), requested)));
        // A database that was made anew counts from zero again.
        let settled = self
            .unsettled
            .extract_if(.., |_, awaited| applied >= requested.min(*awaited));
        changed.extend(settled.map(|(name, _)| name));
        for name in &changed {
            if !self.is_vanishing_link(name) {
                self.publish(name, config, cx);
            }
        }
    }

    /// A deleted link keeps the flow that drops its frames for as long as ovs-vswitchd may have it.
    fn is_vanishing_link(&self, name: &str) -> bool {
        (plan::far_end(name).is_some() || name.starts_with("patch-"))
            && self.replica.port_named(name).is_none()
            && self.unsettled.contains_key(name)
    }

    pub fn has_vanishing_link(&self) -> bool {
        (self.unsettled.keys()).any(|name| self.is_vanishing_link(name))
    }

    /// Publishes every port anew, each as inherited, as a restart would find it.
    pub fn replay(&mut self, config: &Config, cx: &mut StepContext) {
        self.inherit_ports();
        let mut all = Changes {
            bridges: self
                .replica
                .bridges()
                .map(|(_, it)| it.name.clone())
                .collect(),
            ports: self
                .replica
                .ports()
                .map(|(_, it)| it.name.clone())
                .collect(),
            ..Changes::default()
        };
        self.side_bridges
            .add_related_ports(&mut all, &self.replica, config);
        for name in &all.ports {
            self.publish(name, config, cx);
        }
    }

    fn publish(&mut self, name: &str, config: &Config, cx: &mut StepContext) {
        cx.learn(Fact::SwitchPort(name.into(), self.read(name, config)));
        let settled = !self.unsettled.contains_key(name);
        self.side_bridges
            .publish(name, settled, &self.replica, config, cx);
    }

    fn read(&self, name: &str, config: &Config) -> Option<SwitchPort> {
        let (uuid, port) = self.replica.port_named(name)?;
        let bridge =
            config.bridge_named(&self.replica.bridge(self.replica.bridge_of(uuid)?)?.name)?;
        let (tagging, settled) = (tagging(port), !self.unsettled.contains_key(name));
        let Some((uuid, interface)) = sole_interface(&self.replica, port) else {
            return Some(SwitchPort {
                bridge,
                ofport: OfportState::Failed,
                tagging,
                settled,
                role: PortRole::Other,
            });
        };
        let vif = || {
            let (id, mac) = (
                interface.external_ids.get("iface-id")?,
                interface.external_ids.get("attached-mac")?,
            );
            Some(PortRole::Vif(Vif {
                id: id.parse().ok(),
                attached_mac: model::parse_mac(mac).ok(),
                record: VlanRecord::read(&port.other_config, tagging),
                meter_ids: id.parse().map_or_else(
                    |_| MeterIds::default(),
                    |id| MeterIds::read(&port.other_config, id),
                ),
                incarnation: uuid.as_u128(),
                inherited: self.inherited.get(name) == Some(&(uuid, interface.ofport)),
                migrated: (port.other_config.get(Vif::MIGRATED_KEY))
                    .is_some_and(|noted| noted.eq_ignore_ascii_case(id)),
                is_representor: interface.external_ids.get(Vif::REPRESENTOR_KEY) == Some(id),
            }))
        };
        let role = match bridge {
            BridgeId::Integration => vif().or_else(|| veth(&self.replica, interface)),
            BridgeId::Tunnel => tunnel(name, interface),
            BridgeId::Physical(_) | BridgeId::Tap => None,
        };
        let role = role.or_else(|| patch(interface)).unwrap_or(PortRole::Other);
        Some(SwitchPort {
            bridge,
            ofport: ofport(interface),
            tagging,
            settled,
            role,
        })
    }
}

/// The ofport and the VLAN, if this is the flow by which either agent's native firewall takes in
/// what a port sends.
fn label(flow: &Flow) -> Option<(i64, u128)> {
    if flow.key.table != SWITCHING || flow.key.matches.get_vlan().is_some() {
        return None;
    }
    let ofport = flow.key.matches.get_in_port()?;
    flow.actions.iter().find_map(|action| match *action {
        Action::SetField { field, value } if field == VLAN_REGISTER.field() => {
            Some((ofport.0.into(), value))
        }
        _ => None,
    })
}

fn patch(interface: &Interface) -> Option<PortRole> {
    let peer = interface.options.get("peer")?.clone();
    (interface.kind == "patch").then_some(PortRole::Patch { peer })
}

/// The near end of a veth link is known by its name and its twin.
fn veth(replica: &Replica, interface: &Interface) -> Option<PortRole> {
    let peer = plan::far_end(&interface.name)?;
    replica.interface_named(&peer)?;
    matches!(&*interface.kind, "" | "system").then_some(PortRole::Patch { peer })
}

/// Only a tunnel that is named as agents name theirs: others on the bridge are not ours.
fn tunnel(name: &str, interface: &Interface) -> Option<PortRole> {
    let kind: TunnelType = interface
        .kind
        .strip_prefix("ip6")
        .unwrap_or(&interface.kind)
        .parse()
        .ok()?;
    let remote_ip = interface.options.get("remote_ip")?;
    let peer = Peer {
        kind,
        address: remote_ip.parse().ok()?,
    };
    plan::is_tunnel_name(name, peer).then(|| PortRole::Tunnel {
        peer,
        remote_ip: remote_ip.clone(),
    })
}
