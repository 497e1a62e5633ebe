//! What the server casts to agents.

use model::{AddressChange, FdbEntries, Peer, TunnelType};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::host_mac::HostMac;
use super::l2population::{read_changes, read_entries};
use super::object::{Objects, Wrapped};
use super::resource_type::ResourceType;
use super::{taas, topics, trunk};

#[derive(Clone, Debug, PartialEq)]
pub enum Notification {
    /// Created, updated or deleted resources. A deleted one is absent.
    Push(Objects),
    Trunks(trunk::TrunkPush),
    Tap(Box<taas::Cast>),
    /// The broker has not kept the taps' casts since this host last listened.
    TapsMissed,
    TunnelUpdate(Peer),
    TunnelDelete(Peer),
    /// Whole tables, which the server sends to one host.
    FdbTables(Vec<FdbEntries>),
    FdbAdd(Vec<FdbEntries>),
    FdbRemove(Vec<FdbEntries>),
    FdbUpdate(Vec<AddressChange>),
    /// Every host's MAC for distributed routing.
    HostMacs(Vec<HostMac>),
}

#[derive(Debug, thiserror::Error)]
pub enum NotificationError {
    #[error("this agent has no such method")]
    NoSuchMethod,
    #[error("its arguments cannot be read: {0}")]
    Arguments(#[from] serde_json::Error),
}

impl Notification {
    /// `to_host` says that the cast was addressed to this host alone.
    pub fn read(
        topic: &str,
        to_host: bool,
        method: &str,
        args: &RawValue,
    ) -> Result<Self, NotificationError> {
        if method == "push"
            && let Some(push) = trunk::TrunkPush::read(topic, args)
        {
            return Ok(Self::Trunks(push?));
        }
        if topic == taas::AGENT_TOPIC
            && let Some(cast) = taas::Cast::read(method, args)
        {
            return Ok(Self::Tap(cast?.into()));
        }
        Ok(match (method, topics::pushed_type(topic)) {
            ("push", Some(kind)) => Self::Push(pushed(kind, args)?),
            ("dvr_mac_address_update", _) => Self::HostMacs(HostMac::read_update(args)?),
            ("tunnel_update", _) => Self::TunnelUpdate(peer(args)?),
            ("tunnel_delete", _) => Self::TunnelDelete(peer(args)?),
            ("add_fdb_entries", _) if to_host => Self::FdbTables(read_entries(fdb_entries(args)?)?),
            ("add_fdb_entries", _) => Self::FdbAdd(read_entries(fdb_entries(args)?)?),
            ("remove_fdb_entries", _) => Self::FdbRemove(read_entries(fdb_entries(args)?)?),
            ("update_fdb_entries", _) => Self::FdbUpdate(read_changes(fdb_entries(args)?)?),
            _ => return Err(NotificationError::NoSuchMethod),
        })
    }
}

fn pushed(kind: ResourceType, args: &RawValue) -> serde_json::Result<Objects> {
    #[derive(Deserialize)]
    struct Args<'a> {
        #[serde(borrow)]
        resource_list: Vec<Wrapped<'a>>,
        event_type: String,
    }
    let args: Args<'_> = serde_json::from_str(args.get())?;
    if let Some(field) = kind.listed_by() {
        return Objects::gather(kind, field, &args.resource_list);
    }
    let objects = (args.resource_list.iter()).map(|object| match &*args.event_type {
        "deleted" => object.read_as_deleted(kind),
        _ => object.read(kind),
    });
    objects.collect::<Result<_, _>>().map(Objects)
}

fn peer(args: &RawValue) -> serde_json::Result<Peer> {
    #[derive(Deserialize)]
    struct Args {
        tunnel_ip: std::net::IpAddr,
        tunnel_type: TunnelType,
    }
    let args: Args = serde_json::from_str(args.get())?;
    Ok(Peer {
        kind: args.tunnel_type,
        address: args.tunnel_ip,
    })
}

fn fdb_entries(args: &RawValue) -> serde_json::Result<&RawValue> {
    #[derive(Deserialize)]
    struct Args<'a> {
        #[serde(borrow)]
        fdb_entries: &'a RawValue,
    }
    serde_json::from_str(args.get()).map(|args: Args<'_>| args.fdb_entries)
}

#[cfg(test)]
mod tests {
    use model::{FdbEntry, Known, SegmentType};
    use serde_json::{Value, json};

    use super::*;
    use crate::Body;

    const ID: &str = "00000000-0000-0000-0000-000000000001";

    fn read(topic: &str, method: &str, args: Value) -> Result<Notification, NotificationError> {
        Notification::read(
            topic,
            false,
            method,
            &serde_json::value::to_raw_value(&args).unwrap(),
        )
    }

    #[test]
    fn a_deleted_object_has_only_its_id() {
        let object =
            json!({"versioned_object.version": "1.7", "versioned_object.data": {"id": ID}});
        let args = json!({"resource_list": [object], "event_type": "deleted"});
        let Ok(Notification::Push(objects)) = read("neutron-vo-Port-1.7", "push", args) else {
            panic!("not a push");
        };
        assert_eq!(objects.0[0].body, Body::Port(Known::Absent));
    }

    #[test]
    fn a_bad_forwarding_entry_spoils_no_other() {
        let ports = json!({
            "192.0.2.2": [["00:00:00:00:00:00", "0.0.0.0"], ["junk", "x"], ["fa:16:3e:00:00:01", "198.51.100.1"]],
            "null": [["00:00:00:00:00:00", "0.0.0.0"]],
        });
        let args =
            json!({"fdb_entries": {ID: {"segment_id": 7, "network_type": "gre", "ports": ports}}});
        let host = "192.0.2.2".parse().unwrap();
        let station = FdbEntry::Unicast(
            "fa:16:3e:00:00:01".parse().unwrap(),
            "198.51.100.1".parse().unwrap(),
        );
        let expected = FdbEntries {
            network: ID.parse().unwrap(),
            segment_type: SegmentType::Tunnel {
                kind: TunnelType::Gre,
                key: 7,
            },
            entries: vec![(host, FdbEntry::Flood), (host, station)],
        };
        let read = read(topics::L2POPULATION, "add_fdb_entries", args).unwrap();
        assert_eq!(read, Notification::FdbAdd(vec![expected]));
    }
}
