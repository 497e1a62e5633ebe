//! A copy of the cache that can be kept on disk.
//!
//! Ports and networks are written as the server sends them, less all that is never read, so the
//! same code reads both. Every release must go on reading what an earlier one wrote.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    AddressPair, Allowance, Binding, BindingLevel, Carrier, Change, FdbEntries, FdbEntry, Group,
    GroupId, MacAddr, Member, Network, NetworkId, PolicyChange, Port, PortId, QosPolicy,
    QosPolicyId, Rule, RuleId, Segment, SetId, TunnelType, VifType,
};

/// What each port, or the address group itself, contributes to a set.
pub(crate) type Sources = BTreeMap<Uuid, Box<[Member]>>;

/// What was known and made sense. An object that is left out stays unknown, and so keeps its ports
/// closed. A rule or an address pair that is left out allowed nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub struct Snapshot {
    pub(crate) ports: BTreeMap<PortId, Arc<Port>>,
    pub(crate) networks: BTreeMap<NetworkId, Arc<Network>>,
    pub(crate) groups: BTreeMap<GroupId, Arc<Group>>,
    pub(crate) sets: BTreeMap<SetId, Sources>,
    pub(crate) qos_policies: BTreeMap<QosPolicyId, Arc<QosPolicy>>,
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
            networks,
            groups,
            sets,
            qos_policies,
            tables,
        } = self;
        let mut pairs = ports.values().zip(other.ports.values());
        ports.len() == other.ports.len()
            && pairs.all(|(one, other)| is_wired_alike(one, other))
            && (networks, groups, sets) == (&other.networks, &other.groups, &other.sets)
            && (qos_policies, tables) == (&other.qos_policies, &other.tables)
    }

    pub fn forget_port(&mut self, id: PortId) {
        self.ports.remove(&id);
    }

    pub fn has_network(&self, id: NetworkId) -> bool {
        self.networks.contains_key(&id)
    }

    /// Whether this could let through something that `change` forbids.
    pub fn is_revoked_by(&self, change: &Change) -> bool {
        match change {
            Change::Port(id, port) => self
                .ports
                .get(id)
                .is_some_and(|saved| port.value().is_none_or(|port| !is_wired_alike(port, saved))),
            Change::Network(id, network) => self
                .networks
                .get(id)
                .is_some_and(|saved| network.value() != Some(saved)),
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
            Change::Qos(port, rules) => {
                (self.qos_of(*port)).is_some_and(|saved| rules.value() != Some(saved))
            }
            _ => false,
        }
    }

    fn qos_of(&self, port: PortId) -> Option<&Arc<QosPolicy>> {
        let port = self.ports.get(&port)?;
        let policy = crate::qos::policy_of(port, self.networks.get(&port.network)?)?;
        self.qos_policies.get(&policy)
    }
}

fn is_wired_alike(one: &Arc<Port>, other: &Arc<Port>) -> bool {
    let restated = || Port {
        active: other.active,
        ..Port::clone(one)
    };
    Arc::ptr_eq(one, other) || restated() == **other
}

#[derive(Serialize, Deserialize)]
struct Stored {
    ports: Vec<Value>,
    networks: Vec<Value>,
    groups: Vec<StoredGroup>,
    sets: Vec<StoredSet>,
    tables: Vec<StoredTable>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    qos_policies: BTreeMap<QosPolicyId, Value>,
}

#[derive(Serialize, Deserialize)]
struct StoredGroup {
    id: GroupId,
    stateful: bool,
    rules: BTreeMap<RuleId, Allowance>,
}

#[derive(Serialize, Deserialize)]
struct StoredSet {
    id: SetId,
    members: BTreeMap<Uuid, Vec<(IpNet, Option<StoredMac>)>>,
}

#[derive(Serialize, Deserialize)]
struct StoredTable {
    network: NetworkId,
    kind: TunnelType,
    key: u32,
    /// A host with a station, or without one for a flood entry.
    entries: Vec<(IpAddr, Option<(StoredMac, IpAddr)>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[derive(Clone, Copy)]
struct StoredMac(MacAddr);

impl From<StoredMac> for String {
    fn from(mac: StoredMac) -> Self {
        mac.0.to_string()
    }
}

impl TryFrom<String> for StoredMac {
    type Error = macaddr::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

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
        let set = |(id, sources): (SetId, Sources)| {
            let member = |member: &Member| (member.prefix, member.mac.map(StoredMac));
            let members = sources
                .into_iter()
                .map(|(source, members)| (source, members.iter().map(member).collect()));
            StoredSet {
                id,
                members: members.collect(),
            }
        };
        let table = |table: FdbEntries| {
            let Carrier::Tunnel { kind, key } = table.carrier else {
                return None;
            };
            let entries = table.entries.into_iter().map(|(host, entry)| match entry {
                FdbEntry::Flood => (host, None),
                FdbEntry::Station(mac, address) => (host, Some((StoredMac(mac), address))),
            });
            Some(StoredTable {
                network: table.network,
                kind,
                key,
                entries: entries.collect(),
            })
        };
        Self {
            ports: snapshot
                .ports
                .values()
                .map(|port| write_port(port))
                .collect(),
            networks: (snapshot.networks.values())
                .map(|network| write_network(network))
                .collect(),
            groups: snapshot.groups.iter().map(group).collect(),
            sets: snapshot.sets.into_iter().map(set).collect(),
            tables: snapshot.tables.into_iter().filter_map(table).collect(),
            qos_policies: (snapshot.qos_policies.iter())
                .map(|(&id, policy)| (id, policy.to_wire()))
                .collect(),
        }
    }
}

impl TryFrom<Stored> for Snapshot {
    type Error = serde_json::Error;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        let port = |wire| Port::deserialize(wire).map(|port| (port.id, port.into()));
        let network = |wire| Network::deserialize(wire).map(|found| (found.id, found.into()));
        let group = |StoredGroup {
                         id: group,
                         stateful,
                         rules,
                     }| {
            let rules = rules.into_iter().map(|(id, allows)| {
                let allows = Ok(allows);
                Arc::new(Rule { id, group, allows })
            });
            let rules = rules.collect();
            (group, Arc::new(Group { stateful, rules }))
        };
        let set = |StoredSet { id, members }| {
            let member = |(prefix, mac): (IpNet, Option<StoredMac>)| Member {
                prefix,
                mac: mac.map(|mac| mac.0),
            };
            let sources = members
                .into_iter()
                .map(|(source, members)| (source, members.into_iter().map(member).collect()));
            (id, sources.collect())
        };
        let table = |StoredTable {
                         network,
                         kind,
                         key,
                         entries,
                     }| {
            let entries = entries.into_iter().map(|(host, station)| match station {
                None => (host, FdbEntry::Flood),
                Some((mac, address)) => (host, FdbEntry::Station(mac.0, address)),
            });
            FdbEntries {
                network,
                carrier: Carrier::Tunnel { kind, key },
                entries: entries.collect(),
            }
        };
        Ok(Self {
            ports: stored
                .ports
                .into_iter()
                .map(port)
                .collect::<Result<_, _>>()?,
            networks: stored
                .networks
                .into_iter()
                .map(network)
                .collect::<Result<_, _>>()?,
            groups: stored.groups.into_iter().map(group).collect(),
            sets: stored.sets.into_iter().map(set).collect(),
            tables: stored.tables.into_iter().map(table).collect(),
            qos_policies: (stored.qos_policies.into_iter())
                .map(|(id, wire)| QosPolicy::deserialize(wire).map(|policy| (id, policy.into())))
                .collect::<Result<_, _>>()?,
        })
    }
}

fn child(data: Value) -> Value {
    json!({"versioned_object.data": data})
}

fn children<T>(items: &[T], write: impl Fn(&T) -> Value) -> Value {
    items.iter().map(write).map(child).collect()
}

fn status(active: bool) -> &'static str {
    if active { "ACTIVE" } else { "DOWN" }
}

/// The patterns name every field, so that a new one cannot be forgotten here.
fn write_port(port: &Port) -> Value {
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
    } = port;
    let hints = tx_steering.map(|mode| {
        let hints = json!({"openvswitch": {"other_config": {"tx-steering": mode.as_str()}}});
        child(json!({"hints": hints.to_string()}))
    });
    json!({
        "id": id,
        "network_id": network,
        "mac_address": mac.to_string(),
        "admin_state_up": admin_state_up,
        "status": status(*active),
        "device_owner": device_owner,
        "fixed_ips": children(fixed_ips, |address| json!({"ip_address": address})),
        "allowed_address_pairs": children(&Vec::from_iter(port.pairs()), |AddressPair { mac, prefix }| {
            json!({"mac_address": mac.to_string(), "ip_address": prefix})
        }),
        "security": child(json!({"port_security_enabled": port_security})),
        "security_group_ids": security_groups,
        "hints": hints,
        "qos_policy_id": qos_policy,
        "bindings": children(bindings, |Binding { host, active, migrating_to, vif_type }| {
            let profile = json!({"migrating_to": migrating_to}).to_string();
            let vif_type = match vif_type {
                VifType::Unbound => "unbound",
                VifType::Ovs => "ovs",
                VifType::Other => "other",
            };
            json!({"host": host, "status": status(*active), "profile": profile, "vif_type": vif_type})
        }),
        "binding_levels": children(levels, |BindingLevel { host, level, segment }| {
            let segment = segment.as_ref().map(write_segment).map(child);
            json!({"host": host, "level": level, "segment": segment})
        }),
    })
}

fn write_network(
    Network {
        id,
        segments,
        qos_policy,
    }: &Network,
) -> Value {
    json!({"id": id, "segments": children(segments, write_segment), "qos_policy_id": qos_policy})
}

fn write_segment(Segment { id, carrier }: &Segment) -> Value {
    let carrier = carrier.as_ref().ok();
    json!({
        "id": id,
        "network_type": carrier.map_or("unusable", Carrier::network_type),
        "physical_network": carrier.and_then(Carrier::physnet),
        "segmentation_id": carrier.and_then(Carrier::segmentation_id),
    })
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
            Arc::new(Rule::deserialize(wire).unwrap())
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
