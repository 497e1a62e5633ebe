//! A copy of the cache that can be kept on disk.
//!
//! Ports and the registered kinds are written as the server sends them, less all that is never
//! read, so the same code reads both. Every release must go on reading what an earlier one wrote.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use model::{
    AddressPair, Binding, BindingLevel, Family, FdbEntries, FdbEntry, Group, GroupId, Known,
    Labels, Member, Network, NetworkId, PolicyChange, Port, PortDhcp, PortId, Rule, RuleId,
    RuleSpec, SavedPort, SegmentType, SetId, Subnets, TunnelType, Update, VifType, Vnic, parse_mac,
};
use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use serde_with::{serde_as, serde_conv};
use uuid::Uuid;

use crate::change::Change;
use crate::kinds::kind::{AnyKind, AnyObject, PublishedBy, SavedAs};
use crate::kinds::{NETWORK, REGISTRY, SUBNET};
use crate::wire::child::{write_child, write_children};
use crate::wire::port::WirePort;
use crate::wire::resource_type::KindName;
use crate::wire::segment::write_segment;

/// What each port, or the address group itself, contributes to a set.
pub(crate) type Sources = BTreeMap<Uuid, Box<[Member]>>;

/// What was known and made sense. An object that is left out stays unknown, and so keeps its ports
/// closed. A rule or an address pair that is left out allowed nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub struct Snapshot {
    pub(crate) ports: BTreeMap<PortId, Arc<Port>>,
    pub(crate) objects: BTreeMap<(KindName, Uuid), Arc<AnyObject>>,
    pub(crate) groups: BTreeMap<GroupId, Arc<Group>>,
    pub(crate) sets: BTreeMap<SetId, Sources>,
    /// The l2population tables, which the cache does not hold.
    pub tables: Vec<FdbEntries>,
}

impl Snapshot {
    pub fn port_count(&self) -> usize {
        self.ports.len()
    }

    /// Whether the two differ in nothing but the ports' statuses, on which no wiring depends.
    pub fn is_as_good_as(&self, other: &Self) -> bool {
        let Self {
            ports,
            objects,
            groups,
            sets,
            tables,
        } = self;
        let mut pairs = ports.values().zip(other.ports.values());
        ports.len() == other.ports.len()
            && pairs.all(|(one, other)| is_wired_alike(one, other) && one.labels == other.labels)
            && (objects, groups, sets) == (&other.objects, &other.groups, &other.sets)
            && *tables == other.tables
    }

    pub fn forget_port(&mut self, id: PortId) {
        self.ports.remove(&id);
    }

    pub fn has_network(&self, id: NetworkId) -> bool {
        self.object(&NETWORK, id.0).is_some()
    }

    /// What serves each guest until the server has described its port.
    pub fn saved_ports(&self) -> impl Iterator<Item = Update> {
        self.ports.values().filter_map(|port| {
            let network = self.object(&NETWORK, port.network.0)?;
            let network = network.and_then(AnyObject::downcast::<Network>);
            let subnets = self.published(&SUBNET, port.id.0);
            let saved = SavedPort {
                port: port.clone(),
                mtu: network.value()?.mtu,
                subnets: subnets
                    .and_then(|it| Some(Subnets::clone(it.get::<Subnets>()?.1.value()?))),
            };
            Some(Update::new(port.id, Known::Is(Arc::new(saved))))
        })
    }

    /// Whether this could let through something that `change` forbids.
    pub fn is_revoked_by(&self, change: &Change) -> bool {
        match change {
            Change::Resource(update) => match update.get::<Port>() {
                Some((id, port)) => self.ports.get(&id).is_some_and(|saved| {
                    port.value().is_none_or(|port| !is_wired_alike(port, saved))
                }),
                None => REGISTRY.iter().any(|kind| {
                    let saved = (kind.subject)(update).and_then(|id| self.published(kind, id));
                    saved.is_some_and(|saved| saved != *update)
                }),
            },
            Change::Policy(PolicyChange::Group(id, group)) => {
                self.groups.get(id).is_some_and(|saved| {
                    group.value().is_none_or(|group| {
                        let rules: BTreeMap<_, _> =
                            group.rules.iter().map(|rule| (rule.id, rule)).collect();
                        group.stateful != saved.stateful
                            || (saved.rules.iter()).any(|rule| rules.get(&rule.id) != Some(&rule))
                    })
                })
            }
            Change::Policy(PolicyChange::Member(set, member, false)) => {
                let sources = self.sets.get(set).into_iter().flat_map(BTreeMap::values);
                sources.flatten().any(|saved| saved == member)
            }
            // A port's groups follow from the port.
            Change::Policy(PolicyChange::PortGroups(..) | PolicyChange::Member(_, _, true))
            | Change::Missing(..) => false,
        }
    }

    fn object(&self, kind: &AnyKind, id: Uuid) -> Option<Known<AnyObject>> {
        let object = self.objects.get(&(KindName::of(kind), id))?;
        Some(Known::Is(object.clone()))
    }

    /// What the saved objects of `kind` would publish under `id`, if there are any behind it.
    fn published(&self, kind: &AnyKind, id: Uuid) -> Option<Update> {
        let needs = match kind.published_by {
            PublishedBy::Id => vec![id],
            PublishedBy::Port => {
                let port = self.ports.get(&PortId(id))?;
                let network = self.object(&NETWORK, port.network.0)?;
                let network = network.and_then(AnyObject::downcast::<Network>);
                (kind.needed_by)(port, network.value().map(Arc::as_ref))?
            }
        };
        let objects = needs.into_iter().map(|id| self.object(kind, id));
        let objects: Vec<_> = objects.collect::<Option<_>>()?;
        (!objects.is_empty()).then(|| (kind.publish)(id, &objects))
    }
}

fn is_wired_alike(one: &Arc<Port>, other: &Arc<Port>) -> bool {
    let restated = || Port {
        active: other.active,
        labels: other.labels.clone(),
        ..Port::clone(one)
    };
    Arc::ptr_eq(one, other) || restated() == **other
}

#[derive(Serialize, Deserialize)]
struct Stored {
    ports: Vec<Value>,
    groups: Vec<StoredGroup>,
    sets: Vec<StoredSet>,
    tables: Vec<StoredTable>,
    /// As each kind's [`SavedAs`] says. Those of a later release are passed over.
    #[serde(flatten)]
    kinds: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct StoredGroup {
    id: GroupId,
    stateful: bool,
    rules: BTreeMap<RuleId, RuleSpec>,
}

#[serde_as]
#[derive(Serialize, Deserialize)]
struct StoredSet {
    id: SetId,
    #[serde_as(as = "BTreeMap<_, Box<[StoredMember]>>")]
    members: Sources,
}

#[serde_as]
#[derive(Serialize, Deserialize)]
struct StoredTable {
    network: NetworkId,
    kind: TunnelType,
    key: u32,
    #[serde_as(as = "Vec<(_, StoredEntry)>")]
    entries: Vec<(IpAddr, FdbEntry)>,
}

serde_conv!(
    StoredMember,
    Member,
    |member: &Member| (member.prefix, member.mac.map(|mac| mac.to_string())),
    |(prefix, mac): (IpNet, Option<String>)| {
        let mac = mac.as_deref().map(parse_mac).transpose();
        mac.map(|mac| Member { prefix, mac })
    }
);

// A MAC and its address, or none for a flood entry.
serde_conv!(
    StoredEntry,
    FdbEntry,
    |entry: &FdbEntry| match *entry {
        FdbEntry::Flood => None,
        FdbEntry::Unicast(mac, address) => Some((mac.to_string(), address)),
    },
    |unicast: Option<(String, IpAddr)>| match unicast {
        None => Ok(FdbEntry::Flood),
        Some((mac, address)) => parse_mac(&mac).map(|mac| FdbEntry::Unicast(mac, address)),
    }
);

impl From<Snapshot> for Stored {
    fn from(snapshot: Snapshot) -> Self {
        let group = |(&id, group): (&GroupId, &Arc<Group>)| {
            let rules = group.rules.iter();
            let rules = rules.filter_map(|rule| Some((rule.id, rule.allows.clone().ok()?)));
            StoredGroup {
                id,
                stateful: group.stateful,
                rules: rules.collect(),
            }
        };
        let set = |(id, members)| StoredSet { id, members };
        let table = |table: FdbEntries| {
            let SegmentType::Tunnel { kind, key } = table.segment_type else {
                return None;
            };
            Some(StoredTable {
                network: table.network,
                kind,
                key,
                entries: table.entries,
            })
        };
        let mut kinds = BTreeMap::new();
        for kind in REGISTRY {
            let objects =
                (snapshot.objects.iter()).filter(|((name, _), _)| *name == KindName::of(kind));
            let objects = BTreeMap::from_iter(objects.map(|((_, id), it)| (id, it.encode())));
            match kind.saved_as {
                SavedAs::List(key) => kinds.insert(key.into(), objects.into_values().collect()),
                SavedAs::Map(_) if objects.is_empty() => continue,
                SavedAs::Map(key) => kinds.insert(key.into(), json!(objects)),
            };
        }
        Self {
            ports: snapshot.ports.values().map(write_port).collect(),
            groups: snapshot.groups.iter().map(group).collect(),
            sets: snapshot.sets.into_iter().map(set).collect(),
            tables: snapshot.tables.into_iter().filter_map(table).collect(),
            kinds,
        }
    }
}

impl TryFrom<Stored> for Snapshot {
    type Error = serde_json::Error;

    fn try_from(mut stored: Stored) -> Result<Self, Self::Error> {
        let mut snapshot = Self::default();
        for port in stored.ports {
            let port = WirePort::deserialize(port)?;
            snapshot.ports.insert(port.id, port.into());
        }
        for kind in REGISTRY {
            let objects: BTreeMap<Uuid, Value> = match kind.saved_as {
                SavedAs::List(key) => {
                    let list = stored.kinds.remove(key);
                    let list = list.ok_or_else(|| Self::Error::missing_field(key))?;
                    let list: Vec<Value> = serde_json::from_value(list)?;
                    let by_id = |it: Value| Uuid::deserialize(&it["id"]).map(|id| (id, it));
                    list.into_iter().map(by_id).collect::<Result<_, _>>()?
                }
                SavedAs::Map(key) => match stored.kinds.remove(key) {
                    Some(map) => serde_json::from_value(map)?,
                    None => continue,
                },
            };
            for (id, object) in objects {
                let object = (kind.decode)(&to_raw_value(&object)?)?;
                (snapshot.objects).insert((KindName::of(kind), id), object.into());
            }
        }
        for saved in stored.groups {
            let (group, stateful) = (saved.id, saved.stateful);
            let rule = |(id, spec)| {
                let allows = Ok(spec);
                Arc::new(Rule { id, group, allows })
            };
            let rules = saved.rules.into_iter().map(rule).collect();
            (snapshot.groups).insert(group, Group { stateful, rules }.into());
        }
        for set in stored.sets {
            snapshot.sets.insert(set.id, set.members);
        }
        for table in stored.tables {
            let (kind, key) = (table.kind, table.key);
            snapshot.tables.push(FdbEntries {
                network: table.network,
                segment_type: SegmentType::Tunnel { kind, key },
                entries: table.entries,
            });
        }
        Ok(snapshot)
    }
}

fn status(active: bool) -> &'static str {
    if active { "ACTIVE" } else { "DOWN" }
}

fn write_binding(binding: &Binding) -> Value {
    let Binding {
        host,
        active,
        migrating_to,
        vif_type,
        vnic,
    } = binding;
    let vif_type = match vif_type {
        VifType::Unbound => "unbound",
        VifType::Ovs => "ovs",
        VifType::Other => "other",
    };
    let mut written = json!({"host": host, "status": status(*active), "vif_type": vif_type});
    let mut profile = json!({"migrating_to": migrating_to});
    match vnic {
        Vnic::Normal => {}
        Vnic::Function => written["vnic_type"] = "direct".into(),
        Vnic::SmartNic(device) => {
            written["vnic_type"] = "smart-nic".into();
            profile["local_link_information"] = json!([{"port_id": device}]);
        }
    }
    written["profile"] = profile.to_string().into();
    written
}

/// The patterns name every field, so that a new one cannot be forgotten here.
fn write_port(port: &Arc<Port>) -> Value {
    let Port {
        id,
        network,
        mac,
        admin_state_up,
        active,
        device_owner,
        fixed_ips,
        address_pairs: _,
        port_security,
        security_groups,
        qos_policy,
        bindings,
        levels,
        tx_steering,
        dhcp: PortDhcp { dns_name, options },
        labels: Labels {
            name,
            device_id,
            project,
        },
    } = &**port;
    let hints = tx_steering.map(|mode| {
        let hints = json!({"openvswitch": {"other_config": {"tx-steering": mode.as_str()}}});
        write_child(json!({"hints": hints.to_string()}))
    });
    let mut written = json!({
        "id": id,
        "network_id": network,
        "mac_address": mac.to_string(),
        "admin_state_up": admin_state_up,
        "status": status(*active),
        "device_owner": device_owner.as_str(),
        "fixed_ips": write_children(&Vec::from_iter(fixed_ips.with_subnets()), |allocation| match allocation {
            (address, Some(subnet)) => json!({"ip_address": address, "subnet_id": subnet}),
            (address, None) => json!({"ip_address": address}),
        }),
        "allowed_address_pairs": write_children(&Vec::from_iter(port.pairs()), |AddressPair { mac, prefix }| {
            json!({"mac_address": mac.to_string(), "ip_address": prefix})
        }),
        "security": write_child(json!({"port_security_enabled": port_security})),
        "security_group_ids": security_groups,
        "hints": hints,
        "qos_policy_id": qos_policy,
        "bindings": write_children(bindings, write_binding),
        "binding_levels": write_children(levels, |BindingLevel { host, level, segment }| {
            let segment = segment.as_ref().map(write_segment).map(write_child);
            json!({"host": host, "level": level, "segment": segment})
        }),
    });
    for (key, label) in [
        ("name", name),
        ("device_id", device_id),
        ("project_id", project),
    ] {
        if !label.is_empty() {
            written[key] = json!(label);
        }
    }
    if !dns_name.is_empty() {
        written["dns"] = write_child(json!({"dns_name": dns_name}));
    }
    if !options.is_empty() {
        written["dhcp_options"] = write_children(options, |it| {
            let version = if it.family == Family::V6 { 6 } else { 4 };
            json!({"opt_name": it.name, "opt_value": it.value, "ip_version": version})
        });
    }
    written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_saved_without_the_rule_that_makes_no_sense() {
        let id = GroupId(Uuid::nil());
        let rule = |number, protocol| {
            let wire = json!({"id": Uuid::from_u128(number), "security_group_id": id,
                "direction": "ingress", "ethertype": "IPv4", "protocol": protocol});
            Arc::new(Rule::from(
                crate::wire::security_group::WireRule::deserialize(wire).unwrap(),
            ))
        };
        let with = |rules| {
            let stateful = true;
            Snapshot {
                groups: [(id, Arc::new(Group { stateful, rules }))].into(),
                ..Snapshot::default()
            }
        };
        let saved = serde_json::to_value(with(vec![rule(1, "junk"), rule(2, "tcp")])).unwrap();
        let read = Snapshot::deserialize(saved).unwrap();
        assert_eq!(read, with(vec![rule(2, "tcp")]));
    }
}
