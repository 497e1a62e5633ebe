//! Random groups and ports on a real server, and random changes to them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use lab::{Cloud, Hypervisor, Mac, Network, NetworkType, Neutron, Port, json};
use serde_json::Value;

use super::delivery::SHARED;
use super::packet::{ESP, TCP};
use super::prefix::Prefix;
use super::random::{Random, SUBNETS, subnet_address};
use super::reference::{self, Direction, Group, Reference, Remote, Rule, items, text};
use super::support::{
    Egress, State, add_rules, create_ports, delete_rules, dual, group, port_rule, set_groups, with,
};

/// The first ports are on the host, and the others are members from elsewhere.
pub const LOCAL_PORTS: usize = 7;
const PORTS: usize = 10;
pub const UNFILTERED_PORT: usize = 0;
/// These have no Linux bridge even on a hybrid host. The first is stateless.
const DIRECT_PORTS: [usize; 2] = [4, 6];
/// These have the same virtual MAC and addresses in their pairs.
const CLUSTER_PORTS: [usize; 5] = [3, 4, 5, 6, 8];
const VIRTUAL_ADDRESS: u8 = 200;
/// These have an address pair for all of IPv4. The API refuses one for all of IPv6.
const ROUTING_PORTS: [usize; 2] = [2, 9];
const STATEFUL_GROUPS: usize = 5;
const GROUPS: usize = 8;
const ADDRESS_GROUPS: usize = 3;
const RULES_IN_A_GROUP: usize = 10;
const IKE: u16 = 500;

/// Each stateful port is in one of the first two groups, whose rules for a VPN let either end
/// open a connection. So one can be revoked, and the other end open it again.
#[derive(Clone, Copy)]
pub enum Vpn {
    /// Of the first group, which may send anything.
    Ingress,
    /// Of the second group, which keeps its ingress rules.
    Egress,
}

pub struct World<'a> {
    neutron: &'a Neutron,
    pub random: Random,
    pub network: Network,
    pub ports: Vec<Port>,
    groups: Vec<String>,
    address_groups: Vec<String>,
    /// What has been asked for, since the server refuses a duplicate.
    rules: Vec<(usize, Value)>,
}

impl<'a> World<'a> {
    pub fn create(cloud: &'a Cloud, host: &Hypervisor, seed: u64) -> Result<Self> {
        let neutron = cloud.neutron();
        let mut world = Self {
            neutron,
            random: Random::new(seed),
            network: neutron.bare_network(NetworkType::Vlan, json!({}))?,
            ports: Vec::new(),
            groups: Vec::new(),
            address_groups: Vec::new(),
            rules: Vec::new(),
        };
        for cidr in SUBNETS {
            neutron.subnet(&world.network, cidr, json!({}))?;
        }
        for _ in 0..ADDRESS_GROUPS {
            let fields = json!({"addresses": world.new_prefixes(&[], 6)});
            let created = neutron.create("address_group", fields)?;
            world.address_groups.push(text(&created["id"])?.to_owned());
        }
        for index in 0..GROUPS {
            let state = match index < STATEFUL_GROUPS {
                true => State::Stateful,
                false => State::Stateless,
            };
            let egress = match index == 0 || index == STATEFUL_GROUPS {
                true => Egress::Open,
                false => Egress::Closed,
            };
            world.groups.push(group(neutron, state, egress, &[])?);
        }
        for group in 0..GROUPS {
            // Open vSwitch cannot express this one.
            let mut rules = vec![port_rule("ingress", "udplite", 5000, 5010)];
            rules[0]["ethertype"] = "IPv4".into();
            match group {
                0 => rules.extend(vpn_rules("ingress")),
                1 => rules.extend(["ingress", "egress"].map(vpn_rules).concat()),
                _ => {}
            }
            world.add_rules(group, rules, RULES_IN_A_GROUP)?;
        }
        while !world.random.has_used_every_protocol() {
            let group = world.random.rng.usize(..GROUPS);
            world.add_rules(group, Vec::new(), 2)?;
        }
        // Servers once took ports for any protocol. The kernel's machine has no database.
        if !lab::on_kernel_datapath() {
            cloud.sql(&format!(
                "UPDATE securitygrouprules SET port_range_min = 7, port_range_max = 9 \
                 WHERE security_group_id = '{}' AND protocol = 'esp'",
                world.groups[1]
            ))?;
        }
        let fields: Vec<_> = (0..PORTS).map(|port| world.port(port, host)).collect();
        // A busy server can take longer over all of them than one request may last.
        for fields in fields.chunks(PORTS / 2) {
            let ports = create_ports(neutron, &world.network, fields)?;
            world.ports.extend(ports);
        }
        for port in DIRECT_PORTS {
            world.ports[port].json["binding:vif_details"]["ovs_hybrid_plug"] = false.into();
        }
        Ok(world)
    }

    fn port(&mut self, index: usize, host: &Hypervisor) -> Value {
        let fixed = |ipv6| json!({"ip_address": subnet_address(ipv6, 3 + 5 * index as u8)});
        let mut fields = match index {
            UNFILTERED_PORT => json!({"port_security_enabled": false}),
            _ => self.policy(index, index % 3 != 1),
        };
        fields["mac_address"] = mac(index, 0).to_string().into();
        fields["fixed_ips"] = json!([fixed(false), fixed(true)]);
        if index < LOCAL_PORTS {
            fields["binding:host_id"] = host.name().into();
        }
        fields
    }

    /// A port's groups and address pairs.
    fn policy(&mut self, port: usize, stateful: bool) -> Value {
        let (stateful_groups, stateless_groups) = self.groups.split_at(STATEFUL_GROUPS);
        let mut groups = match stateful {
            true => stateful_groups[2..].to_vec(),
            false => stateless_groups.to_vec(),
        };
        self.random.rng.shuffle(&mut groups);
        if stateful {
            groups.insert(0, stateful_groups[port % 2].clone());
        }
        groups.truncate(self.random.pick(&[1, 2, 2, 3]));
        let count = self.random.rng.usize(..4);
        let mut prefixes = self.new_prefixes(&[], count);
        if ROUTING_PORTS.contains(&port) {
            prefixes.push("0.0.0.0/0".to_owned());
        }
        let pair = |prefix| {
            let mac = mac(port, self.random.rng.u8(..2));
            json!({"ip_address": prefix, "mac_address": mac.to_string()})
        };
        let mut pairs: Vec<_> = prefixes.into_iter().map(pair).collect();
        if CLUSTER_PORTS.contains(&port) {
            let pair = |(mac, ipv6): (Mac, bool)| {
                let address = subnet_address(ipv6, VIRTUAL_ADDRESS);
                json!({"ip_address": address, "mac_address": mac.to_string()})
            };
            pairs.extend([(SHARED, false), (SHARED, true), (mac(port, 0), false)].map(pair));
        }
        json!({"security_groups": groups, "allowed_address_pairs": pairs})
    }

    fn new_prefixes(&mut self, old: &[Prefix], count: usize) -> Vec<String> {
        let mut new = Vec::new();
        while new.len() < count {
            let ipv6 = self.random.rng.bool();
            let prefix = self.random.prefix(ipv6);
            if !old.contains(&prefix) && !new.contains(&prefix) {
                new.push(prefix);
            }
        }
        new.iter().map(Prefix::to_string).collect()
    }

    /// Adds `rules`, and so many random ones.
    fn add_rules(&mut self, group: usize, mut rules: Vec<Value>, random: usize) -> Result<()> {
        let count = rules.len() + random;
        self.rules
            .extend(rules.iter().map(|rule| (group, meaning(rule))));
        while rules.len() < count {
            let rule = self.random.rule(&self.groups, &self.address_groups);
            let meaning = (group, meaning(&rule));
            if !self.rules.contains(&meaning) {
                self.rules.push(meaning);
                rules.push(rule);
            }
        }
        add_rules(self.neutron, &self.groups[group], &rules).map(drop)
    }

    /// Reads everything back, in an order that does not depend on the ids that the server chose.
    pub fn reference(&self) -> Result<Reference> {
        let list = |kind: &str, ids: &[String]| -> Result<Vec<Value>> {
            let mut found = self
                .neutron
                .list(&format!("{kind}?id={}", ids.join("&id=")))?;
            ensure!(found.len() == ids.len(), "some {kind} are missing");
            found.sort_by_key(|item| ids.iter().position(|id| item["id"] == *id));
            Ok(found)
        };
        let all_groups = [&self.groups[..], &self.address_groups].concat();
        let rank = |id: &String| all_groups.iter().position(|known| known == id);
        let (mut groups, mut address_groups) = (BTreeMap::new(), BTreeMap::new());
        for (id, json) in self
            .groups
            .iter()
            .zip(list("security-groups", &self.groups)?)
        {
            let mut group = Group::read(&json)?;
            group.rules.sort_by_key(|rule| {
                let remote = match &rule.remote {
                    Remote::Group(id) | Remote::AddressGroup(id) => (rank(id), Remote::Any),
                    other => (None, other.clone()),
                };
                (
                    rule.direction,
                    rule.ipv6,
                    rule.protocol,
                    rule.min,
                    rule.max,
                    remote,
                )
            });
            groups.insert(id.clone(), group);
        }
        for json in list("address-groups", &self.address_groups)? {
            let prefixes = items(&json["addresses"]).map(|prefix| text(prefix)?.parse());
            let mut prefixes = prefixes.collect::<Result<Vec<Prefix>>>()?;
            prefixes.sort();
            address_groups.insert(text(&json["id"])?.to_owned(), prefixes);
        }
        let ids: Vec<_> = self.ports.iter().map(|port| port.id.clone()).collect();
        let mut ports = Vec::new();
        for json in list("ports", &ids)? {
            let mut port = reference::Port::read(&json)?;
            port.groups.sort_by_key(rank);
            ports.push(port);
        }
        Ok(Reference {
            ports,
            groups,
            address_groups,
        })
    }

    /// The ids of these rules for a VPN.
    pub fn vpn(&self, now: &Reference, vpn: Vpn) -> Vec<String> {
        let (group, direction) = match vpn {
            Vpn::Ingress => (0, Direction::Ingress),
            Vpn::Egress => (1, Direction::Egress),
        };
        let rules = now.groups[&self.groups[group]].rules.iter();
        let rules = rules.filter(|rule| rule.direction == direction && is_for_vpn(rule));
        rules.map(|rule| rule.id.clone()).collect()
    }

    /// The ids of a few other rules, most of which cover TCP.
    pub fn some_rules(&mut self, now: &Reference) -> Vec<String> {
        let allows_all = |rule: &Rule| rule.protocol.is_none() && rule.remote == Remote::Any;
        let rules = self.groups.iter().flat_map(|id| &now.groups[id].rules);
        let mut rules: Vec<_> = rules
            .filter(|rule| !is_for_vpn(rule) && !allows_all(rule))
            .collect();
        self.random.rng.shuffle(&mut rules);
        let (tcp, others): (Vec<_>, Vec<_>) = rules
            .into_iter()
            .partition(|rule| rule.protocol.is_none_or(|protocol| protocol == TCP));
        let chosen = tcp.into_iter().take(3).chain(others.into_iter().take(2));
        chosen.map(|rule| rule.id.clone()).collect()
    }

    /// Takes away these rules, and some members and addresses. So what is allowed afterwards was
    /// allowed at every moment.
    pub fn narrow(&mut self, now: &Reference, rules: &[String]) -> Result<()> {
        delete_rules(self.neutron, rules)?;
        let mut local: Vec<_> = (0..LOCAL_PORTS).collect();
        local.retain(|port| now.ports[*port].groups.len() > 1);
        let remote = self.random.rng.usize(LOCAL_PORTS..PORTS);
        for port in self.random.rng.choice(local).into_iter().chain([remote]) {
            let mut groups: Vec<_> = now.ports[port].groups.iter().collect();
            // The groups with the VPN's rules come first, and so stay.
            groups.pop();
            set_groups(self.neutron, &self.ports[port], &groups)?;
        }
        let id = self.random.pick(&self.address_groups);
        let addresses = now.address_groups[&id].iter().step_by(2);
        self.edit_addresses(&id, "remove", addresses.map(Prefix::to_string).collect())
    }

    /// Puts [`Vpn::Ingress`] back, adds rules and addresses, and gives ports other groups, address
    /// pairs and statefulness.
    pub fn stir(&mut self, now: &Reference) -> Result<()> {
        self.add_rules(0, vpn_rules("ingress"), 1)?;
        for _ in 0..2 {
            let group = self.random.rng.usize(..GROUPS);
            self.add_rules(group, Vec::new(), 4)?;
        }
        let id = self.random.pick(&self.address_groups);
        let addresses = self.new_prefixes(&now.address_groups[&id], 4);
        self.edit_addresses(&id, "add", addresses)?;
        // The first of these was stateless, and the second stateful.
        for (port, stateful) in [(1, true), (3, false), (5, true), (8, true)] {
            let fields = self.policy(port, stateful);
            self.neutron.update_port(&self.ports[port], fields)?;
        }
        Ok(())
    }

    fn edit_addresses(&self, group: &str, edit: &str, addresses: Vec<String>) -> Result<()> {
        let path = format!("address-groups/{group}/{edit}_addresses");
        self.neutron
            .put(&path, json!({"addresses": addresses}))
            .map(drop)
    }
}

fn vpn_rules(direction: &str) -> Vec<Value> {
    let ike = |protocol| dual(port_rule(direction, protocol, IKE, IKE));
    let esp = [json!({"direction": direction, "protocol": "esp"})];
    [ike("udp"), ike("tcp"), with(&esp, "ethertype", "IPv4")].concat()
}

fn is_for_vpn(rule: &Rule) -> bool {
    let is_ike = (rule.min, rule.max) == (Some(IKE), Some(IKE));
    rule.remote == Remote::Any && (is_ike || rule.protocol == Some(ESP) && !rule.ipv6)
}

fn mac(port: usize, which: u8) -> Mac {
    Mac::new(2, 0x77, 0, 0, port as u8, which)
}

/// The rule without the differences of spelling that the server sees through.
fn meaning(rule: &Value) -> Value {
    let mut rule = rule.clone();
    let mut names = reference::PROTOCOLS.iter();
    if let Some((_, number)) = names.find(|(name, _)| rule["protocol"] == *name) {
        rule["protocol"] = number.to_string().into();
    }
    if rule["protocol"] == "58" {
        rule["protocol"] = "1".into();
    }
    if let Some(fields) = rule.as_object_mut()
        && fields.get("port_range_min") == Some(&json!(1))
        && fields.get("port_range_max") == Some(&json!(65535))
    {
        fields.retain(|name, _| !name.starts_with("port_range"));
    }
    rule
}
