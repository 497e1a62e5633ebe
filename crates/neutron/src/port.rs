//! Ports, their addresses and their bindings.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use crate::object::{child, children, mac};
use crate::spelling::{parse_mac, parse_prefix};
use crate::{
    Carrier, FixedIps, GroupId, MacAddr, Member, NetworkId, PortId, QosPolicyId, Segment, SubnetId,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Port {
    pub id: PortId,
    #[serde(rename = "network_id")]
    pub network: NetworkId,
    #[serde(rename = "mac_address", deserialize_with = "mac")]
    pub mac: MacAddr,
    pub admin_state_up: bool,
    /// Whether the server shows the port as ACTIVE.
    #[serde(rename = "status", deserialize_with = "is_active")]
    pub active: bool,
    pub device_owner: String,
    #[serde(default)]
    pub fixed_ips: FixedIps,
    /// An error says why that pair is left out.
    #[serde(
        default,
        rename = "allowed_address_pairs",
        deserialize_with = "address_pairs"
    )]
    pub address_pairs: Vec<Result<AddressPair, String>>,
    #[serde(
        default = "enabled",
        rename = "security",
        deserialize_with = "port_security"
    )]
    pub port_security: bool,
    #[serde(default, rename = "security_group_ids", deserialize_with = "groups")]
    pub security_groups: BTreeSet<GroupId>,
    #[serde(rename = "qos_policy_id")]
    pub qos_policy: Option<QosPolicyId>,
    #[serde(default, deserialize_with = "children")]
    pub bindings: Vec<Binding>,
    #[serde(default, rename = "binding_levels", deserialize_with = "children")]
    pub levels: Vec<BindingLevel>,
    #[serde(default, rename = "hints", deserialize_with = "tx_steering")]
    pub tx_steering: Option<TxSteering>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPair {
    pub mac: MacAddr,
    pub prefix: IpNet,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Binding {
    pub host: String,
    #[serde(rename = "status", deserialize_with = "is_active")]
    pub active: bool,
    #[serde(default, rename = "profile", deserialize_with = "migrating_to")]
    pub migrating_to: Option<String>,
    #[serde(default, deserialize_with = "vif_type")]
    pub vif_type: VifType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VifType {
    /// The server has undone the binding, or not made it yet.
    Unbound,
    /// `ovs` or `vhostuser`.
    Ovs,
    /// Another driver's, as an SR-IOV port is, or a binding that failed.
    #[default]
    Other,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct BindingLevel {
    pub host: String,
    pub level: u32,
    #[serde(default, deserialize_with = "child")]
    pub segment: Option<Segment>,
}

/// How the userspace datapath picks the queue on which it sends to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxSteering {
    Hash,
    Thread,
}

impl TxSteering {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hash => "hash",
            Self::Thread => "thread",
        }
    }
}

impl Port {
    /// Whether the port belongs to a guest.
    pub fn is_compute(&self) -> bool {
        self.device_owner.starts_with("compute:")
    }

    /// Whether Neutron itself owns the port, as it does router and DHCP ports.
    pub fn is_trusted(&self) -> bool {
        self.device_owner.starts_with("network:")
    }

    /// Whether anti-spoofing and security groups apply.
    pub fn is_filtered(&self) -> bool {
        self.port_security && !self.is_trusted()
    }

    /// The address pairs that can be used.
    pub fn pairs(&self) -> impl Iterator<Item = &AddressPair> {
        self.address_pairs.iter().flatten()
    }

    /// What the port contributes to the sets of its groups.
    pub(crate) fn members(&self) -> impl Iterator<Item = Member> {
        let fixed = self.fixed_ips.iter().map(|&address| Member {
            prefix: address.into(),
            mac: None,
        });
        fixed.chain(self.pairs().map(|pair| Member {
            prefix: pair.prefix,
            mac: (pair.prefix.prefix_len() == 0).then_some(pair.mac),
        }))
    }

    /// The port without its addresses from deleted subnets, or `None` if it has none of them.
    pub(crate) fn without_subnets(&self, is_deleted: impl Fn(SubnetId) -> bool) -> Option<Self> {
        let fixed_ips = self.fixed_ips.without(is_deleted)?;
        Some(Self {
            fixed_ips,
            ..self.clone()
        })
    }

    pub fn active_binding(&self) -> Option<&Binding> {
        self.bindings.iter().find(|binding| binding.active)
    }

    /// Whenever a binding's profile or host changes, the server pushes the port without a segment,
    /// and then binds it anew.
    pub fn is_being_bound(&self) -> bool {
        self.active_binding()
            .is_some_and(|binding| binding.vif_type == VifType::Unbound && !binding.host.is_empty())
    }

    /// The host that its guest runs on, while Nova migrates it to another.
    pub fn migrating_from(&self) -> Option<&str> {
        let binding = self.active_binding()?;
        let target = binding.migrating_to.as_ref()?;
        (*target != binding.host).then_some(&binding.host)
    }

    /// Whether the server shows the port as ACTIVE on `host`'s Open vSwitch.
    pub fn is_active_on(&self, host: &str) -> bool {
        let is_there = |binding: &Binding| binding.host == host && binding.vif_type == VifType::Ovs;
        self.active && self.active_binding().is_some_and(is_there)
    }

    /// Whether the port is bound to `host` or on its way there.
    pub fn concerns(&self, host: &str) -> bool {
        self.bindings
            .iter()
            .any(|binding| binding.host == host || binding.migrating_to.as_deref() == Some(host))
    }

    /// The segment on which l2population announces the port to `host`, if it surely does. Routers'
    /// ports are left out, since their binding does not say where they are active.
    pub fn announced_on(&self, host: &str) -> Option<&Carrier> {
        let is_routers = self.is_trusted() && self.device_owner.contains("router");
        let home = &self.active_binding()?.host;
        if !self.active || is_routers || home == host || self.fixed_ips.is_empty() {
            return None;
        }
        self.segment(home)?.carrier.as_ref().ok()
    }

    /// The segment at the bottom of `host`'s binding, or else of another host's: an HA router's
    /// port is bound on one host only, and plugged on all of them.
    pub fn segment(&self, host: &str) -> Option<&Segment> {
        let bottom = self
            .levels
            .iter()
            .max_by_key(|level| (level.host == host, level.level))?;
        bottom.segment.as_ref()
    }
}

fn enabled() -> bool {
    true
}

fn is_active<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref() == Some("ACTIVE"))
}

fn vif_type<'de, D: Deserializer<'de>>(deserializer: D) -> Result<VifType, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    Ok(match name.as_deref() {
        Some("unbound") => VifType::Unbound,
        Some("ovs" | "vhostuser") => VifType::Ovs,
        _ => VifType::Other,
    })
}

fn address_pairs<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Result<AddressPair, String>>, D::Error> {
    #[derive(Deserialize)]
    struct WirePair {
        mac_address: String,
        ip_address: String,
    }
    let read = |wire: WirePair| {
        Ok(AddressPair {
            mac: parse_mac(&wire.mac_address)?,
            prefix: parse_prefix(&wire.ip_address)?,
        })
    };
    Ok(children(deserializer)?.into_iter().map(read).collect())
}

fn port_security<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    #[derive(Deserialize)]
    struct Security {
        port_security_enabled: bool,
    }
    let security: Option<Security> = child(deserializer)?;
    Ok(security.is_none_or(|security| security.port_security_enabled))
}

fn groups<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<GroupId>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Hints are free-form JSON in a string, and one that cannot be read is no hint.
fn tx_steering<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TxSteering>, D::Error> {
    #[derive(Deserialize)]
    struct Hints {
        hints: Option<String>,
    }
    let text = child::<_, Hints>(deserializer)?.and_then(|child| child.hints);
    let hints: serde_json::Value = text
        .and_then(|text| serde_json::from_str(&text).ok())
        .unwrap_or_default();
    let mode = &hints["openvswitch"]["other_config"]["tx-steering"];
    Ok([TxSteering::Hash, TxSteering::Thread]
        .into_iter()
        .find(|known| mode == known.as_str()))
}

/// The profile is free-form JSON in a string, so one that cannot be read only names no host.
fn migrating_to<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    #[derive(Deserialize)]
    struct Profile {
        migrating_to: Option<String>,
    }
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.and_then(|text| serde_json::from_str::<Profile>(&text).ok()?.migrating_to))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{Body, Known, Objects, ResourceType};

    fn wrap(data: Value) -> Value {
        json!({"versioned_object.version": "1.11", "versioned_object.data": data})
    }

    fn level(host: &str, level: u32, vlan: u32) -> Value {
        let segment = json!({"id": "00000000-0000-0000-0000-000000000003", "network_type": "vlan",
            "physical_network": "physnet1", "segmentation_id": vlan});
        wrap(json!({"host": host, "level": level, "segment": wrap(segment)}))
    }

    fn port(pair: &str) -> Value {
        wrap(json!({
            "id": "00000000-0000-0000-0000-000000000001",
            "network_id": "00000000-0000-0000-0000-000000000002",
            "revision_number": 4, "mac_address": "FA-16-3E-00-00-0A", "admin_state_up": true,
            "status": "DOWN", "device_owner": "compute:nova", "security": null, "fixed_ips": null,
            "allowed_address_pairs": [wrap(json!({"mac_address": "fa:16:3e:00:00:0b", "ip_address": pair}))],
            "bindings": [wrap(json!({"host": "h1", "status": "ACTIVE", "profile": "{\"migrating_to\": \"h2\"}"}))],
            "binding_levels": [level("h1", 1, 11), level("h1", 0, 10), level("h2", 0, 20)],
        }))
    }

    fn read(list: Value) -> Vec<Body> {
        let list = serde_json::value::to_raw_value(&list).unwrap();
        let objects = Objects::read(ResourceType::Port, &list).unwrap();
        objects.0.into_iter().map(|object| object.body).collect()
    }

    #[test]
    fn a_port_is_read_in_the_servers_spelling() {
        let [Body::Port(Known::Is(port))] = &read(json!([port("192.0.2.9/24")]))[..] else {
            panic!("not one valid port");
        };
        assert_eq!(port.mac.into_array(), [0xfa, 0x16, 0x3e, 0, 0, 0x0a]);
        let pair = port.pairs().next().unwrap();
        assert_eq!(pair.prefix.to_string(), "192.0.2.0/24");
        assert!(port.port_security, "a null security child means enabled");
        assert!(port.concerns("h2") && !port.concerns("h3"));
        let vlan = |host| {
            port.segment(host)
                .unwrap()
                .carrier
                .clone()
                .unwrap()
                .segmentation_id()
        };
        assert_eq!(
            [vlan("h1"), vlan("h2"), vlan("h3")],
            [Some(11), Some(20), Some(11)]
        );
    }

    #[test]
    fn a_profile_may_nest_to_any_depth() {
        let deep = "[".repeat(200_000) + &"]".repeat(200_000);
        let profile = format!(r#"{{"junk": {deep}, "migrating_to": "h2"}}"#);
        let binding = json!({"host": "h1", "status": "ACTIVE", "profile": profile});
        let mut port = port("192.0.2.9");
        port["versioned_object.data"]["bindings"] = json!([wrap(binding)]);
        let bodies = read(json!([port]));
        assert!(matches!(&bodies[..], [Body::Port(Known::Is(port))] if port.concerns("h2")));
    }

    #[test]
    fn a_bad_pair_spoils_only_itself() {
        let mut wire = port("junk");
        let good = json!({"mac_address": "0:0:5e:0:1:1", "ip_address": "192.0.2.9"});
        let pairs = wire["versioned_object.data"]["allowed_address_pairs"].as_array_mut();
        pairs.unwrap().push(wrap(good));
        let [Body::Port(Known::Is(port))] = &read(json!([wire]))[..] else {
            panic!("not one valid port");
        };
        let reason = "\"junk\" is not an address or a CIDR";
        assert_eq!(port.address_pairs[0], Err(reason.into()));
        let members = Vec::from_iter(port.members().map(|member| member.prefix.to_string()));
        assert_eq!(members, ["192.0.2.9/32"]);
    }

    #[test]
    fn a_bad_port_spoils_only_itself() {
        let mut bad = port("192.0.2.9");
        bad["versioned_object.data"]["mac_address"] = "junk".into();
        let [Body::Port(Known::Invalid(reason)), Body::Port(Known::Is(_))] =
            &read(json!([bad, port("192.0.2.9")]))[..]
        else {
            panic!("not one invalid and one valid port");
        };
        assert!(reason.starts_with("\"junk\" is not a MAC"), "{reason}");
    }
}
