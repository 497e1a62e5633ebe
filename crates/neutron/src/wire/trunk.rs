//! The calls and pushes of trunks.

use std::collections::{BTreeMap, BTreeSet};

use model::{PortId, Subport, Trunk, TrunkId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use super::call::{Call, PLUGIN_TOPIC};
use super::child::{Child, children};

/// The object types, in the versions that servers 21 to 29 all have. Both are safe to report to any
/// of them, with or without the trunk plug-in, so they need no probe.
pub(crate) const VERSIONS: [(&str, &str); 2] = [TRUNK, SUBPORT];
const TRUNK: (&str, &str) = ("Trunk", "1.1");
const SUBPORT: (&str, &str) = ("SubPort", "1.0");

/// The fanout topics on which trunks and subports are pushed.
pub fn topics() -> impl Iterator<Item = String> {
    (VERSIONS.into_iter()).map(|(name, version)| format!("neutron-vo-{name}-{version}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Active,
    Degraded,
    Error,
    Down,
    #[serde(other)]
    Build,
}

/// A push of trunks or subports. Subports carry no revision, so their pushes cannot be put in order:
/// each is only a reason to pull the trunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrunkPush {
    pub changed: BTreeSet<TrunkId>,
    /// The parents of trunks that were created or deleted.
    pub parents: BTreeSet<PortId>,
    pub deleted: BTreeSet<TrunkId>,
}

impl TrunkPush {
    /// `None` if the topic is not one of [`topics`].
    pub(crate) fn read(topic: &str, args: &RawValue) -> Option<serde_json::Result<Self>> {
        #[derive(Deserialize)]
        struct Args {
            resource_list: Vec<Child<Pushed>>,
            event_type: String,
        }
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Pushed {
            Subport { trunk_id: TrunkId },
            Trunk { id: TrunkId, port_id: PortId },
        }

        topics().find(|ours| ours == topic)?;
        Some(serde_json::from_str(args.get()).map(|args: Args| {
            let mut push = Self::default();
            for pushed in args.resource_list {
                match pushed.data {
                    Pushed::Subport { trunk_id } => push.changed.extend([trunk_id]),
                    Pushed::Trunk { id, port_id } => {
                        push.parents.insert(port_id);
                        if args.event_type == "deleted" {
                            push.deleted.insert(id);
                        }
                    }
                }
            }
            push
        }))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// The trunks of these parents. Every server answers, since the core plug-in serves it.
    Pull(Vec<PortId>),
    /// Binds subports to their parent's host, and leaves the trunk in BUILD. The server stops at
    /// the first that fails, and does not check that they belong to the trunk.
    Bind(TrunkId, Vec<PortId>),
    SetStatus(TrunkId, Status),
}

#[derive(Clone, Debug, PartialEq, strum::EnumTryAs)]
pub enum Reply {
    Trunks(Vec<(Trunk, Status)>),
    Bound(BTreeSet<PortId>),
    StatusSet,
}

impl Request {
    pub(crate) fn method(&self) -> &'static str {
        match self {
            Self::Pull(_) => "bulk_pull",
            Self::Bind(..) => "update_subport_bindings",
            Self::SetStatus(..) => "update_trunk_status",
        }
    }

    pub(crate) fn to_call(&self) -> Call {
        let args = match self {
            Self::Pull(parents) => json!({
                "resource_type": TRUNK.0,
                "version": TRUNK.1,
                "filter_kwargs": {"port_id": parents},
            }),
            Self::Bind(trunk, ports) => {
                let subport = |port| json!({"trunk_id": trunk, "port_id": port});
                json!({"subports": Vec::from_iter(ports.iter().map(subport))})
            }
            Self::SetStatus(trunk, status) => json!({"trunk_id": trunk, "status": status}),
        };
        let (topic, namespace, version) = match self {
            Self::Pull(_) => (PLUGIN_TOPIC, None, "1.1"),
            Self::Bind(..) | Self::SetStatus(..) => ("trunk", Some("trunk"), "1.0"),
        };
        Call {
            topic,
            namespace,
            version,
            method: self.method(),
            args,
            timeout: None,
        }
    }

    pub(crate) fn read_reply(&self, reply: &RawValue) -> serde_json::Result<Reply> {
        #[derive(Deserialize)]
        struct BoundPort {
            id: PortId,
        }

        Ok(match self {
            Self::Pull(_) => {
                let trunks: Vec<Child<TrunkObject>> = serde_json::from_str(reply.get())?;
                Reply::Trunks(trunks.into_iter().map(|it| it.data.split()).collect())
            }
            Self::Bind(..) => {
                let by_trunk: BTreeMap<TrunkId, Vec<BoundPort>> =
                    serde_json::from_str(reply.get())?;
                Reply::Bound(by_trunk.values().flatten().map(|port| port.id).collect())
            }
            Self::SetStatus(..) => Reply::StatusSet,
        })
    }
}

#[derive(Deserialize)]
struct TrunkObject {
    id: TrunkId,
    port_id: PortId,
    status: Status,
    /// No default: a list that was left out is not an empty one.
    #[serde(deserialize_with = "children::<SubportObject, _, _>")]
    sub_ports: Vec<SubportObject>,
}

#[derive(Deserialize)]
struct SubportObject {
    port_id: PortId,
    segmentation_type: String,
    segmentation_id: i64,
}

impl TrunkObject {
    fn split(self) -> (Trunk, Status) {
        let subport = |object: &SubportObject| Subport {
            port: object.port_id,
            vlan: u16::try_from(object.segmentation_id)
                .ok()
                .filter(|vlan| object.segmentation_type == "vlan" && (1..=4094).contains(vlan)),
        };
        let mut subports: Vec<_> = self.sub_ports.iter().map(subport).collect();
        subports.sort();
        let trunk = Trunk {
            id: self.id,
            parent: self.port_id,
            subports,
        };
        (trunk, self.status)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use serde_json::value::to_raw_value;
    use uuid::Uuid;

    use super::*;

    fn wrap(data: Value) -> Value {
        json!({"versioned_object.data": data})
    }

    #[test]
    fn a_subport_with_a_bad_tag_spoils_only_itself() {
        let segmentations = [
            ("vlan", 4094),
            ("vlan", 0),
            ("vlan", 4095),
            ("vlan", 65_537),
            ("vxlan", 7),
        ];
        let subports = (1..).zip(segmentations).map(|(port, (kind, id))| {
            let port = Uuid::from_u128(port);
            wrap(json!({"port_id": port, "segmentation_type": kind, "segmentation_id": id}))
        });
        let reply = json!([wrap(json!({
            "id": Uuid::nil(), "port_id": Uuid::max(), "status": "NEW",
            "sub_ports": Vec::from_iter(subports),
        }))]);
        let reply = Request::Pull(vec![]).read_reply(&to_raw_value(&reply).unwrap());
        let Ok(Reply::Trunks(trunks)) = reply else {
            panic!("{reply:?}");
        };
        let vlans: Vec<_> = trunks[0].0.subports.iter().map(|it| it.vlan).collect();
        assert_eq!(vlans, [Some(4094), None, None, None, None]);
    }

    #[test]
    fn a_deleted_subport_is_not_a_deleted_trunk() {
        let (trunk, port) = (TrunkId(Uuid::nil()), PortId(Uuid::max()));
        let deleted = |topic, data| {
            let args = json!({"resource_list": [wrap(data)], "event_type": "deleted"});
            TrunkPush::read(topic, &to_raw_value(&args).unwrap()).map(Result::unwrap)
        };
        let subport = json!({"trunk_id": trunk, "port_id": port});
        let push = deleted("neutron-vo-SubPort-1.0", subport.clone()).unwrap();
        assert_eq!((push.changed, push.deleted), ([trunk].into(), [].into()));
        let push = deleted(
            "neutron-vo-Trunk-1.1",
            json!({"id": trunk, "port_id": port}),
        )
        .unwrap();
        assert_eq!(
            (push.parents, push.deleted),
            ([port].into(), [trunk].into())
        );
        assert_eq!(deleted("neutron-vo-Port-1.9", subport), None);
    }
}
