//! Port objects.

use std::collections::BTreeSet;
use std::net::IpAddr;

use model::{
    AddressPair, Binding, BindingLevel, DeviceOwner, ExtraDhcpOption, Family, FixedIps, GroupId,
    Labels, MacAddr, NetworkId, Port, PortDhcp, PortId, QosPolicyId, SubnetId, TxSteering, VifType,
    Vnic, parse_mac,
};
use serde::{Deserialize, Deserializer};
use serde_with::{DefaultOnError, DefaultOnNull, FromInto, serde_as, serde_conv};

use super::child::{Child, children};
use super::prefix::parse_prefix;
use super::segment::WireSegment;

serde_conv!(pub Mac, MacAddr, MacAddr::to_string, |text: String| parse_mac(&text));

/// Reads a [`Port`] from the data of its object.
pub struct WirePort;

impl WirePort {
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Port, D::Error> {
        let wire = Fields::deserialize(deserializer)?;
        Ok(Port {
            id: wire.id,
            network: wire.network,
            mac: wire.mac,
            admin_state_up: wire.admin_state_up,
            active: wire.active,
            device_owner: wire.device_owner,
            fixed_ips: wire.fixed_ips,
            address_pairs: wire.address_pairs,
            port_security: wire.port_security,
            security_groups: wire.security_groups,
            qos_policy: wire.qos_policy,
            bindings: wire.bindings,
            levels: wire.levels,
            tx_steering: wire.tx_steering,
            dhcp: PortDhcp {
                dns_name: wire.dns.map(|it| it.data.dns_name).unwrap_or_default(),
                options: wire.dhcp_options,
            },
            labels: Labels {
                name: wire.name,
                device_id: wire.device_id,
                project: wire.project_id,
            },
        })
    }
}

/// Flat, since `serde(flatten)` would copy all of every port that the server pushes.
#[serde_as]
#[derive(Deserialize)]
struct Fields {
    id: PortId,
    #[serde(rename = "network_id")]
    network: NetworkId,
    #[serde(rename = "mac_address", with = "Mac")]
    mac: MacAddr,
    admin_state_up: bool,
    #[serde(rename = "status", deserialize_with = "is_active")]
    active: bool,
    #[serde_as(as = "FromInto<String>")]
    device_owner: DeviceOwner,
    #[serde(default, deserialize_with = "fixed_ips")]
    fixed_ips: FixedIps,
    #[serde(rename = "allowed_address_pairs")]
    #[serde(default, deserialize_with = "address_pairs")]
    address_pairs: Vec<Result<AddressPair, String>>,
    #[serde(rename = "security")]
    #[serde(default = "enabled", deserialize_with = "port_security")]
    port_security: bool,
    #[serde(default, rename = "security_group_ids")]
    #[serde_as(as = "DefaultOnNull")]
    security_groups: BTreeSet<GroupId>,
    #[serde(rename = "qos_policy_id")]
    qos_policy: Option<QosPolicyId>,
    #[serde(default, deserialize_with = "children::<WireBinding, _, _>")]
    bindings: Vec<Binding>,
    #[serde(rename = "binding_levels")]
    #[serde(default, deserialize_with = "children::<WireLevel, _, _>")]
    levels: Vec<BindingLevel>,
    #[serde(default, rename = "hints", deserialize_with = "tx_steering")]
    tx_steering: Option<TxSteering>,
    #[serde(default, deserialize_with = "children::<WireDhcpOption, _, _>")]
    dhcp_options: Vec<ExtraDhcpOption>,
    dns: Option<Child<WireDns>>,
    #[serde(default, deserialize_with = "label")]
    name: String,
    #[serde(default, deserialize_with = "label")]
    device_id: String,
    #[serde(default, deserialize_with = "label")]
    project_id: String,
}

#[derive(Deserialize)]
struct WireDns {
    #[serde(default, deserialize_with = "label")]
    dns_name: String,
}

#[derive(Deserialize)]
struct WireDhcpOption {
    #[serde(default, deserialize_with = "label")]
    opt_name: String,
    #[serde(default, deserialize_with = "label")]
    opt_value: String,
    ip_version: Option<u8>,
}

impl From<WireDhcpOption> for ExtraDhcpOption {
    fn from(wire: WireDhcpOption) -> Self {
        Self {
            family: match wire.ip_version {
                Some(6) => Family::V6,
                _ => Family::V4,
            },
            name: wire.opt_name,
            value: wire.opt_value,
        }
    }
}

#[derive(Deserialize)]
struct WireBinding {
    host: String,
    #[serde(deserialize_with = "is_active")]
    status: bool,
    profile: Option<String>,
    #[serde(default, deserialize_with = "vif_type")]
    vif_type: VifType,
    vnic_type: Option<String>,
}

impl From<WireBinding> for Binding {
    fn from(wire: WireBinding) -> Self {
        let profile = wire.profile.as_deref();
        Self {
            host: wire.host,
            active: wire.status,
            migrating_to: profile.and_then(migrating_to),
            vif_type: wire.vif_type,
            vnic: match wire.vnic_type.as_deref() {
                Some("direct" | "vdpa") => Vnic::Function,
                Some("smart-nic") => Vnic::SmartNic(profile.and_then(representor)),
                _ => Vnic::Normal,
            },
        }
    }
}

#[derive(Deserialize)]
struct WireLevel {
    host: String,
    level: u32,
    segment: Option<Child<WireSegment>>,
}

impl From<WireLevel> for BindingLevel {
    fn from(wire: WireLevel) -> Self {
        Self {
            host: wire.host,
            level: wire.level,
            segment: wire.segment.map(|child| child.data.into()),
        }
    }
}

/// One that cannot be read is no reason to close the port.
fn label<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text: String = serde_with::As::<DefaultOnError>::deserialize(deserializer)?;
    Ok(match text.char_indices().nth(Labels::LONGEST) {
        Some((end, _)) => text[..end].to_owned(),
        None => text,
    })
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

fn fixed_ips<'de, D: Deserializer<'de>>(deserializer: D) -> Result<FixedIps, D::Error> {
    #[derive(Deserialize)]
    struct Allocation {
        ip_address: IpAddr,
        subnet_id: Option<SubnetId>,
    }
    let allocations = children::<Allocation, Allocation, _>(deserializer)?.into_iter();
    Ok(allocations
        .map(|it| (it.ip_address, it.subnet_id))
        .collect())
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
    let pairs = children::<WirePair, _, _>(deserializer)?;
    Ok(pairs.into_iter().map(read).collect())
}

fn port_security<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    #[derive(Deserialize)]
    struct Security {
        port_security_enabled: bool,
    }
    let security = Option::<Child<Security>>::deserialize(deserializer)?;
    Ok(security.is_none_or(|security| security.data.port_security_enabled))
}

/// Hints are free-form JSON in a string, and one that cannot be read is no hint.
fn tx_steering<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TxSteering>, D::Error> {
    #[derive(Deserialize)]
    struct Hints {
        hints: Option<String>,
    }
    let child = Option::<Child<Hints>>::deserialize(deserializer)?;
    let hints: serde_json::Value = child
        .and_then(|child| serde_json::from_str(&child.data.hints?).ok())
        .unwrap_or_default();
    let mode = &hints["openvswitch"]["other_config"]["tx-steering"];
    Ok(mode.as_str().and_then(|mode| mode.parse().ok()))
}

/// The profile is free-form JSON in a string, so one that cannot be read only names no host.
fn migrating_to(profile: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Profile {
        migrating_to: Option<String>,
    }
    serde_json::from_str::<Profile>(profile).ok()?.migrating_to
}

/// The device of the profile's first link.
fn representor(profile: &str) -> Option<String> {
    let profile: serde_json::Value = serde_json::from_str(profile).ok()?;
    let name = profile["local_link_information"][0]["port_id"].as_str()?;
    Some(name.chars().take(Labels::LONGEST).collect())
}

#[cfg(test)]
mod tests {
    use model::Known;
    use serde_json::{Value, json};

    use crate::{Body, Objects, ResourceType};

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
                .segment_type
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
    fn labels_are_bounded_and_never_spoil_the_port() {
        let mut wire = port("192.0.2.9");
        let data = &mut wire["versioned_object.data"];
        data["name"] = "é".repeat(1000).into();
        data["device_id"] = json!([7]);
        data["project_id"] = "blue".into();
        let [Body::Port(Known::Is(port))] = &read(json!([wire]))[..] else {
            panic!("not one valid port");
        };
        let model::Labels {
            name,
            device_id,
            project,
        } = &port.labels;
        assert_eq!([name, device_id, project], [&"é".repeat(255), "", "blue"]);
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
    fn a_smart_nic_binding_names_a_device_or_none() {
        for (links, device) in [
            (
                json!([{"port_id": "rep0"}, {"port_id": "rep1"}]),
                Some("rep0"),
            ),
            (json!([{"port_id": 7}]), None),
            (json!("junk"), None),
        ] {
            let profile = json!({"local_link_information": links}).to_string();
            let binding = json!({"host": "h1", "status": "ACTIVE", "vnic_type": "smart-nic", "profile": profile});
            let mut port = port("192.0.2.9");
            port["versioned_object.data"]["bindings"] = json!([wrap(binding)]);
            let [Body::Port(Known::Is(port))] = &read(json!([port]))[..] else {
                panic!("not one valid port");
            };
            assert_eq!(
                port.bindings[0].vnic,
                model::Vnic::SmartNic(device.map(Into::into))
            );
            let snapshot = crate::Snapshot {
                ports: [(port.id, port.clone())].into(),
                ..Default::default()
            };
            let saved = serde_json::from_value::<crate::Snapshot>(json!(snapshot)).unwrap();
            assert_eq!(saved, snapshot);
        }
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
