//! The casts and calls of tap-as-a-service, releases 10 to 18.

use std::collections::BTreeMap;
use std::net::IpAddr;

use model::{MacAddr, MirrorKind, PortId, Tap, TapDirection, TapFlow, TapKey, TapMirror, TapRole};
use serde::Deserialize;
use serde::de::Error as _;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::call::Call;

pub const AGENT_TOPIC: &str = "n-taas_agent";
const PLUGIN_TOPIC: &str = "n-taas-plugin";
const OUR_VNIC_TYPE: &str = "normal";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Service,
    Flow,
    Mirror,
}

/// Every agent hears every one of these.
#[derive(Clone, Debug, PartialEq)]
pub struct Cast {
    pub kind: Kind,
    pub id: Uuid,
    pub port: PortId,
    /// The host whose Open vSwitch agent is to answer. `None` for another agent's port.
    pub host: Option<String>,
    /// `None` for a deletion.
    pub role: Option<TapRole>,
    /// The server only repeats what it has told before.
    pub is_active: bool,
    /// It waited in the broker while the agent was away, and may no longer hold.
    pub is_late: bool,
}

#[derive(Deserialize)]
struct Args {
    #[serde(
        alias = "tap_service",
        alias = "tap_service_msg",
        alias = "tap_flow_msg",
        alias = "tap_mirror_msg"
    )]
    message: Message,
    host: Option<String>,
}

#[derive(Deserialize)]
struct Message {
    #[serde(alias = "tap_service", alias = "tap_flow", alias = "tap_mirror")]
    resource: Resource,
    taas_id: Option<u32>,
    port: Option<ApiPort>,
    tap_service_port: Option<ApiPort>,
}

#[derive(Deserialize)]
struct Resource {
    id: Uuid,
    #[serde(alias = "source_port")]
    port_id: PortId,
    status: Option<String>,
    tap_service_id: Option<Uuid>,
    direction: Option<TapDirection>,
    remote_ip: Option<String>,
    mirror_type: Option<String>,
    #[serde(default)]
    directions: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct ApiPort {
    id: PortId,
    #[serde(rename = "binding:host_id")]
    host: Option<String>,
    #[serde(rename = "binding:vnic_type")]
    vnic_type: Option<String>,
}

impl Cast {
    /// `None` if the method is none of the plug-in's.
    pub(crate) fn read(method: &str, args: &RawValue) -> Option<serde_json::Result<Self>> {
        let (verb, noun) = method.split_once("_tap_")?;
        let kind = match noun {
            "service" => Kind::Service,
            "flow" => Kind::Flow,
            "mirror" => Kind::Mirror,
            _ => return None,
        };
        matches!(verb, "create" | "delete").then(|| {
            let Args { message, host } = serde_json::from_str(args.get())?;
            let id = message.resource.id;
            let role = (verb == "create").then(|| message.role(kind)).transpose();
            let vnic_type = message.port.as_ref().map(|it| it.vnic_type.as_deref());
            let is_ours = vnic_type.is_none_or(|it| it == Some(OUR_VNIC_TYPE));
            Ok(Self {
                kind,
                id,
                port: message.resource.port_id,
                host: is_ours.then(|| host.unwrap_or_default()),
                role: role.map_err(|why| serde_json::Error::custom(format!("in {id}, {why}")))?,
                is_active: message.resource.status.as_deref() == Some("ACTIVE"),
                is_late: false,
            })
        })
    }

    /// What is created, unless that is for another kind of agent.
    pub fn tap(&self) -> Option<Tap> {
        Some(Tap {
            port: self.port,
            host: self.host.clone()?,
            role: self.role.clone()?,
        })
    }
}

fn required<T>(name: &str, value: Option<T>) -> Result<T, String> {
    value.ok_or_else(|| format!("{name} is missing"))
}

impl Message {
    fn role(&self, kind: Kind) -> Result<TapRole, String> {
        let key = || TapKey::try_from(required("taas_id", self.taas_id)?);
        Ok(match kind {
            Kind::Service => TapRole::Service(key()?),
            Kind::Flow => {
                let monitor = required("tap_service_port", self.tap_service_port.as_ref())?;
                TapRole::Flow(TapFlow {
                    direction: required("direction", self.resource.direction)?,
                    key: key()?,
                    service: required("tap_service_id", self.resource.tap_service_id)?,
                    service_port: monitor.id,
                    service_host: monitor.host.clone().unwrap_or_default(),
                })
            }
            Kind::Mirror => TapRole::Mirror(self.resource.mirror()?),
        })
    }
}

impl Resource {
    fn mirror(&self) -> Result<TapMirror, String> {
        let (kind, highest) = match required("mirror_type", self.mirror_type.as_deref())? {
            "gre" => (MirrorKind::Gre, u32::MAX),
            // The session id has ten bits.
            "erspanv1" => (MirrorKind::ErspanV1, 1023),
            other => return Err(format!("mirror_type {other:?} is unknown")),
        };
        let address = required("remote_ip", self.remote_ip.as_deref())?;
        let collector = (address.parse().ok())
            .filter(|it: &IpAddr| !it.is_unspecified() && !it.is_multicast() && !it.is_loopback())
            .ok_or_else(|| format!("remote_ip {address:?} is not another machine's address"))?;
        let mut tunnels = BTreeMap::new();
        for (name, value) in self.directions.iter().filter(|(_, it)| !it.is_null()) {
            let direction = (name.to_lowercase().parse())
                .map_err(|_| format!("direction {name:?} is unknown"))?;
            // The API passes on a number or a string, whichever it was given.
            let number = (value.as_u64()).or_else(|| value.as_str()?.trim().parse().ok());
            let id = (number.and_then(|it| u32::try_from(it).ok())).filter(|&it| it <= highest);
            let id = id.ok_or_else(|| format!("tunnel id {value} is not from 0 to {highest}"))?;
            tunnels.insert(direction, id);
        }
        Ok(TapMirror {
            kind,
            collector,
            tunnels,
        })
    }
}

/// The stock agent casts the first two. As calls, they tell whether the server has acted.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Has the server cast again the active services on this host, and their active flows.
    Sync(String),
    /// One that is not active is thereby deleted.
    SetStatus {
        kind: Kind,
        id: Uuid,
        is_active: bool,
    },
    /// Tells the agent of `host` what the server told this one when the port was here.
    HandOver {
        host: String,
        id: Uuid,
        port: (PortId, MacAddr),
        mirror: TapMirror,
    },
}

impl Request {
    pub(crate) fn method(&self) -> &'static str {
        match self {
            Self::Sync(_) => "sync_tap_resources",
            Self::SetStatus {
                kind: Kind::Service,
                ..
            } => "set_tap_service_status",
            Self::SetStatus { .. } => "set_tap_flow_status",
            Self::HandOver { .. } => "create_tap_mirror",
        }
    }

    pub(crate) fn to_call(&self, own_host: &str) -> Call {
        let (topic, args) = match self {
            Self::Sync(host) => {
                let args = json!({"sync_tap_res": {"host_id": host}, "host": host});
                (PLUGIN_TOPIC, args)
            }
            Self::SetStatus { id, is_active, .. } => {
                let status = if *is_active { "ACTIVE" } else { "INACTIVE" };
                let args = json!({"msg": {"id": id}, "status": status, "host": own_host});
                (PLUGIN_TOPIC, args)
            }
            Self::HandOver {
                host,
                id,
                port: (port, mac),
                mirror,
            } => {
                let message = json!({
                    "tap_mirror": {
                        "id": id,
                        "port_id": port,
                        "remote_ip": mirror.collector,
                        "mirror_type": mirror.kind,
                        "directions": mirror.tunnels,
                    },
                    "port": {
                        "id": port,
                        "mac_address": mac.to_string().to_lowercase(),
                        "binding:host_id": host,
                        "binding:vnic_type": OUR_VNIC_TYPE,
                    },
                });
                let args = json!({"tap_mirror_msg": message, "host": host});
                (AGENT_TOPIC, args)
            }
        };
        Call {
            topic,
            namespace: None,
            version: "1.0",
            method: self.method(),
            args,
            timeout: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Uuid = Uuid::from_u128(1);

    fn read(method: &str, args: &Value) -> serde_json::Result<Cast> {
        Cast::read(method, &serde_json::value::to_raw_value(args).unwrap()).unwrap()
    }

    fn mirror(kind: &str, address: &str, directions: Value) -> serde_json::Result<Cast> {
        let mirror = json!({"id": ID, "port_id": ID, "mirror_type": kind, "remote_ip": address, "directions": directions});
        let args = json!({"tap_mirror_msg": {"tap_mirror": mirror}, "host": "a"});
        read("create_tap_mirror", &args)
    }

    #[test]
    fn a_service_is_read_under_either_name_and_only_for_a_normal_port() {
        for (name, vnic_type, is_ours) in [
            ("tap_service", "normal", true),
            ("tap_service_msg", "normal", true),
            ("tap_service_msg", "direct", false),
        ] {
            let port = json!({"id": ID, "binding:vnic_type": vnic_type});
            let message =
                json!({"tap_service": {"id": ID, "port_id": ID}, "taas_id": 3900, "port": port});
            let cast = read("create_tap_service", &json!({name: message, "host": "a"})).unwrap();
            let key = cast.tap().and_then(|it| it.key());
            assert_eq!(key.map(TapKey::get), is_ours.then_some(3900));
        }
    }

    #[test]
    fn a_key_that_is_no_vlan_is_refused_but_can_be_deleted() {
        let message =
            json!({"tap_service": {"id": ID, "port_id": ID}, "taas_id": 4095, "port": null});
        let args = json!({"tap_service_msg": message, "host": null});
        let error = read("create_tap_service", &args).unwrap_err().to_string();
        assert!(error.contains("vlan_range_end"), "{error}");
        assert_eq!(read("delete_tap_service", &args).unwrap().role, None);
    }

    #[test]
    fn a_bad_mirror_is_refused_with_its_cause() {
        for (kind, address, directions, cause) in [
            ("gre", "flow", json!({"IN": 1}), "remote_ip"),
            ("gre", "0.0.0.0", json!({"IN": 1}), "remote_ip"),
            ("gre", "192.0.2.9", json!({"IN": -1}), "tunnel id -1"),
            ("erspanv1", "192.0.2.9", json!({"IN": 1024}), "0 to 1023"),
            ("gre", "192.0.2.9", json!({"UP": 1}), "direction"),
            ("vxlan", "192.0.2.9", json!({"IN": 1}), "mirror_type"),
        ] {
            let error = mirror(kind, address, directions).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_mirror_that_is_handed_over_reads_as_the_servers_did() {
        let directions = json!({"IN": "7", "OUT": null, "BOTH": 8});
        let cast = mirror("erspanv1", "192.0.2.9", directions).unwrap();
        let Some(TapRole::Mirror(mirror)) = cast.role.clone() else {
            panic!("{cast:?}");
        };
        let tunnels = [(TapDirection::In, 7), (TapDirection::Both, 8)];
        assert_eq!(mirror.tunnels, tunnels.into());
        let request = Request::HandOver {
            host: "a".into(),
            id: ID,
            port: (PortId(ID), MacAddr::nil()),
            mirror,
        };
        let call = request.to_call("b");
        assert_eq!(read(call.method, &call.args).unwrap(), cast);
    }
}
