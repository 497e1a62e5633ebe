//! The Neutron server: what it answers, and what it casts when its database changes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use model::{TunnelType, Uuid};
use neutron::api::{Filter, Request};
use neutron::trunk::Status;
use neutron::{Notification, ResourceType, topics};
use serde_json::{Value, json};

use super::cloud::{self, Cloud, GROUPS, HERE, Host, Migration, Network, Port, Rule, SegmentType};
use super::qos;

const FLOODING_ENTRY: [&str; 2] = ["00:00:00:00:00:00", "0.0.0.0"];

#[derive(Clone)]
pub struct Cast {
    pub topic: String,
    pub to_host: bool,
    pub method: &'static str,
    args: Value,
}

impl Cast {
    pub fn read(&self) -> Notification {
        let args = serde_json::value::to_raw_value(&self.args).unwrap();
        Notification::read(&self.topic, self.to_host, self.method, &args)
            .expect("the agent reads every cast")
    }

    pub fn summary(&self) -> String {
        let data = &self.args["resource_list"][0]["versioned_object.data"];
        match data["id"].as_str() {
            Some(id) => format!(
                "{} {id:.8} {} revision {}",
                self.topic, self.args["event_type"], data["revision_number"]
            ),
            None if self.to_host => format!("table {}", self.args),
            None => format!("{} {}", self.method, self.args),
        }
    }
}

#[derive(Clone, Default)]
pub struct Server {
    pub cloud: Cloud,
    pub outbox: Vec<Cast>,
    /// The database after each change. Kept only once this is set.
    pub versions: Option<Vec<Cloud>>,
    pub l2_population: bool,
    /// What the next state report is answered with, if not `alive`.
    pub standing: Option<&'static str>,
    objects_made: u64,
}

impl Server {
    pub fn new(networks: &[SegmentType]) -> Self {
        let mut server = Self::default();
        server
            .cloud
            .networks
            .extend(networks.iter().map(|&segment_type| Network {
                segment_type,
                qos_policy: None,
                revision: 1,
            }));
        server
    }

    pub fn create_port(&mut self, port: Port) {
        tracing::info!("the server has {port:?}");
        let object = self.cloud.port_object(&port);
        self.cloud.ports.insert(port.number, port);
        self.push(ResourceType::Port, "created", object);
    }

    pub fn edit_port(&mut self, number: u64, edit: impl FnOnce(&mut Port)) {
        let Some(port) = self
            .cloud
            .ports
            .get_mut(&number)
            .filter(|port| !port.deleted)
        else {
            return;
        };
        let before = port.clone();
        edit(port);
        // A new host or profile has the port bound anew.
        port.active &= port.host == before.host && port.is_leaving() == before.is_leaving();
        if *port == before {
            return;
        }
        port.revision += 1;
        let port = port.clone();
        tracing::info!("the server has {port:?}");
        let is_unbound = |port: &Port| port.host.is_none() || port.being_bound;
        if is_unbound(&port) && !is_unbound(&before) {
            self.set_trunk_status(number, Status::Down);
        }
        if port.deleted {
            self.push(
                ResourceType::Port,
                "deleted",
                cloud::tombstone(ResourceType::Port, port.id()),
            );
        } else {
            self.push(ResourceType::Port, "updated", self.cloud.port_object(&port));
        }
        if let (Some(host), None) = (before.running_on(), port.running_on()) {
            self.announce_down(&port, host);
        }
        if let (None, Some(host)) = (before.active_on(), port.active_on()) {
            self.announce_up(&port, host, false);
        }
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.objects_made += 1;
        self.objects_made
    }

    pub fn add_rule(&mut self, rule: Rule) {
        let number = self.next_number();
        tracing::info!(
            "the server has rule {:.8}: {rule:?}",
            cloud::rule_id(number).to_string()
        );
        self.cloud.rules.insert(number, rule);
        self.cloud.group_revisions[rule.group] += 1;
        self.push(
            ResourceType::SecurityGroupRule,
            "created",
            self.cloud.rule_object(number),
        );
    }

    pub fn delete_rule(&mut self, number: u64) {
        let Some(rule) = self.cloud.rules.remove(&number) else {
            return;
        };
        tracing::info!("the server deletes {rule:?}");
        self.cloud.group_revisions[rule.group] += 1;
        let kind = ResourceType::SecurityGroupRule;
        self.push(
            kind,
            "deleted",
            cloud::tombstone(kind, cloud::rule_id(number)),
        );
    }

    /// A group is pushed with its rules when, say, its name changes.
    pub fn touch_group(&mut self, group: usize) {
        self.cloud.group_revisions[group] += 1;
        self.push(
            ResourceType::SecurityGroup,
            "updated",
            self.cloud.group_object(group),
        );
    }

    pub fn set_listed(&mut self, address: IpAddr, listed: bool) {
        self.cloud.address_group.retain(|other| *other != address);
        self.cloud.address_group.extend(listed.then_some(address));
        self.cloud.address_group_revision += 1;
        tracing::info!("the address group has {:?}", self.cloud.address_group);
        self.push(
            ResourceType::AddressGroup,
            "updated",
            self.cloud.address_group_object(),
        );
    }

    pub fn set_carrier(&mut self, network: usize, segment_type: SegmentType) {
        tracing::info!("network {network} is on {segment_type:?}");
        self.cloud.networks[network].segment_type = segment_type;
        self.push_network(network);
    }

    pub(super) fn push_network(&mut self, network: usize) {
        self.cloud.networks[network].revision += 1;
        self.push(
            ResourceType::Network,
            "updated",
            self.cloud.network_object(network),
        );
    }

    pub fn set_endpoint(&mut self, host: Host, present: bool) {
        self.cloud.endpoints.retain(|other| *other != host);
        self.cloud.endpoints.extend(present.then_some(host));
        let (topic, method) = if present {
            (topics::TUNNEL_UPDATE, "tunnel_update")
        } else {
            (topics::TUNNEL_DELETE, "tunnel_delete")
        };
        let args = json!({"tunnel_ip": host.address(), "tunnel_type": "vxlan"});
        self.outbox.push(Cast {
            topic: topic.into(),
            to_host: false,
            method,
            args,
        });
    }

    /// Every agent is sent the whole list.
    pub fn set_host_mac(&mut self, host: Host, present: bool) {
        let hosts = &mut self.cloud.routing_hosts;
        let changed = if present {
            hosts.insert(host)
        } else {
            hosts.remove(&host)
        };
        if changed {
            tracing::info!("these hosts have DVR MACs: {hosts:?}");
            self.outbox.push(Cast {
                topic: topics::HOST_MACS.into(),
                to_host: false,
                method: "dvr_mac_address_update",
                args: json!({"dvr_macs": self.host_macs()}),
            });
        }
    }

    fn host_macs(&self) -> Value {
        self.cloud
            .routing_hosts
            .iter()
            .copied()
            .map(host_mac)
            .collect()
    }

    pub fn answer(&mut self, request: &Request) -> Value {
        match request {
            Request::ReportState(_) => self.standing.take().unwrap_or("alive").into(),
            Request::Pull { kind, filter, .. } => self.pull(*kind, filter).into(),
            Request::UpdateDevices {
                up,
                down,
                refresh_tunnels,
                ..
            } => {
                up.iter()
                    .for_each(|id| self.report(id.0, true, *refresh_tunnels));
                down.iter().for_each(|id| self.report(id.0, false, false));
                json!({"failed_devices_up": [], "failed_devices_down": []})
            }
            // No other host has another type of tunnel.
            Request::TunnelSync { kind, .. } if *kind != TunnelType::Vxlan => {
                json!({"tunnels": []})
            }
            Request::TunnelSync { .. } => {
                self.set_endpoint(HERE, true);
                let endpoints = self
                    .cloud
                    .endpoints
                    .iter()
                    .map(|host| json!({"ip_address": host.address(), "host": host.name()}));
                json!({"tunnels": Vec::from_iter(endpoints)})
            }
            Request::Trunk(request) => self.answer_about_trunks(request),
            Request::HostMacs => self.host_macs(),
            Request::OwnHostMac => {
                self.set_host_mac(HERE, true);
                host_mac(HERE)
            }
            #[allow(unreachable_patterns)]
            other => panic!("the server model does not know {other:?}"),
        }
    }

    fn pull(&self, kind: ResourceType, filter: &Filter) -> Vec<Value> {
        let cloud = &self.cloud;
        let ports = |wanted: &dyn Fn(&Port) -> bool| {
            let ports = cloud
                .ports
                .values()
                .filter(|port| !port.deleted && wanted(port));
            ports.map(|port| cloud.port_object(port)).collect()
        };
        match (kind, filter) {
            (ResourceType::Port, Filter::Ids(ids)) => ports(&|port| ids.contains(&port.id())),
            (ResourceType::Port, Filter::InGroups(ids)) => ports(&|port| {
                port.groups
                    .iter()
                    .any(|&group| ids.contains(&cloud::group_id(group)))
            }),
            (ResourceType::Port, Filter::ActiveOnNetwork(id)) => {
                ports(&|port| port.active && cloud::network_id(port.network) == id.0)
            }
            (ResourceType::Port, Filter::DownOnNetwork(id)) => {
                ports(&|port| !port.active && cloud::network_id(port.network) == id.0)
            }
            (ResourceType::Port, Filter::ActiveOnHost) => {
                let has_binding = |port: &Port| match port.migration {
                    Some(Migration::To(HERE) | Migration::From(HERE)) => true,
                    _ => port.host == Some(HERE) && !port.is_router,
                };
                let ports = cloud.ports.values();
                let ports = ports.filter(|port| port.active_on().is_some() && has_binding(port));
                ports
                    .map(|port| cloud::tombstone(kind, port.id()))
                    .collect()
            }
            (ResourceType::Network, Filter::Ids(ids)) => (0..cloud.networks.len())
                .filter(|&network| ids.contains(&cloud::network_id(network)))
                .map(|network| cloud.network_object(network))
                .collect(),
            (ResourceType::Subnet, Filter::Ids(ids)) => {
                ids.iter().copied().map(cloud::subnet_object).collect()
            }
            (ResourceType::SecurityGroup, Filter::Ids(ids)) => (0..GROUPS)
                .filter(|&group| ids.contains(&cloud::group_id(group)))
                .map(|group| cloud.group_object(group))
                .collect(),
            (ResourceType::SecurityGroupRule, Filter::Ids(ids)) => (cloud.rules.keys())
                .filter(|&&rule| ids.contains(&cloud::rule_id(rule)))
                .map(|&rule| cloud.rule_object(rule))
                .collect(),
            (ResourceType::AddressGroup, Filter::Ids(ids)) => Vec::from_iter(
                ids.contains(&cloud::address_group_id())
                    .then(|| cloud.address_group_object()),
            ),
            (ResourceType::QosPolicy, Filter::Ids(ids)) => (cloud.qos_policies.keys())
                .filter(|&&policy| ids.contains(&qos::policy_id(policy)))
                .map(|&policy| cloud.qos_policy_object(policy))
                .collect(),
            _ => panic!("the server model cannot pull {kind} by {filter:?}"),
        }
    }

    /// Only the host of the active binding sets a port's status.
    fn report(&mut self, id: Uuid, up: bool, refresh_tunnels: bool) {
        let Some(port) = self
            .cloud
            .ports
            .values()
            .find(|port| port.id() == id && !port.deleted)
        else {
            return;
        };
        let number = port.number;
        if port.host == Some(HERE) {
            self.edit_port(number, |port| {
                port.active = up && (port.admin_up || port.active)
            });
        }
        let port = self.cloud.ports[&number].clone();
        match port.host {
            Some(HERE) if up => self.announce_up(&port, HERE, refresh_tunnels),
            Some(_) if !up => self.announce_down(&port, HERE),
            _ => {}
        }
    }

    pub(super) fn push(&mut self, kind: ResourceType, event: &str, object: Value) {
        self.push_on(topics::pushes(kind, cloud::version(kind)), event, object);
    }

    pub(super) fn push_on(&mut self, topic: String, event: &str, object: Value) {
        if let Some(versions) = &mut self.versions {
            versions.push(self.cloud.clone());
        }
        let args = Value::from_iter([
            ("resource_list", Value::Array(vec![object])),
            ("event_type", event.into()),
        ]);
        self.outbox.push(Cast {
            topic,
            to_host: false,
            method: "push",
            args,
        });
    }

    fn active_ports(&self, network: usize) -> impl Iterator<Item = (Host, &Port)> {
        let ports = self
            .cloud
            .ports
            .values()
            .filter(move |port| port.network == network);
        ports.filter_map(|port| Some((port.active_on()?, port)))
    }

    fn count_active(&self, network: usize, host: Host) -> usize {
        self.active_ports(network)
            .filter(|(on, _)| *on == host)
            .count()
    }

    /// A host's first two ports on a network get it the table, and put it in the others' floods.
    fn announce_up(&mut self, port: &Port, host: Host, refresh: bool) {
        let is_first = refresh || matches!(self.count_active(port.network, host), 1 | 2);
        if is_first && host == HERE {
            let mut table = BTreeMap::new();
            for (host, port) in self
                .active_ports(port.network)
                .filter(|(host, _)| *host != HERE)
            {
                table
                    .entry(host)
                    .or_insert_with(|| vec![json!(FLOODING_ENTRY)])
                    .extend(entries_of(port));
            }
            if !table.is_empty() {
                self.cast_entries("add_fdb_entries", true, port.network, table);
            }
        }
        let entries = is_first
            .then(|| json!(FLOODING_ENTRY))
            .into_iter()
            .chain(entries_of(port));
        self.cast_entries(
            "add_fdb_entries",
            false,
            port.network,
            [(host, entries.collect())].into(),
        );
    }

    fn announce_down(&mut self, port: &Port, host: Host) {
        let was_last = self.count_active(port.network, host) == 0;
        let entries = was_last
            .then(|| json!(FLOODING_ENTRY))
            .into_iter()
            .chain(entries_of(port));
        self.cast_entries(
            "remove_fdb_entries",
            false,
            port.network,
            [(host, entries.collect())].into(),
        );
    }

    /// As networking-l2gw does for a machine behind a hardware gateway, which is no port.
    pub fn announce_gateway(&mut self, gateway: Host, machine: &Port) {
        let entries = [vec![json!(FLOODING_ENTRY)], entries_of(machine)].concat();
        let entries = [(gateway, entries)].into();
        self.cast_entries("add_fdb_entries", false, machine.network, entries);
    }

    fn cast_entries(
        &mut self,
        method: &'static str,
        to_host: bool,
        network: usize,
        entries: BTreeMap<Host, Vec<Value>>,
    ) {
        if let (SegmentType::Vxlan(key), true) = (
            self.cloud.networks[network].segment_type,
            self.l2_population,
        ) {
            let ports = Value::from_iter(
                entries
                    .into_iter()
                    .map(|(host, list)| (host.address().to_string(), list)),
            );
            let id = cloud::network_id(network).to_string();
            let args = json!({"fdb_entries": {id: {"segment_id": key, "network_type": "vxlan", "ports": ports}}});
            self.outbox.push(Cast {
                topic: topics::L2POPULATION.into(),
                to_host,
                method,
                args,
            });
        }
    }
}

/// A distributed router is on every host, and so is announced on none.
fn entries_of(port: &Port) -> Vec<Value> {
    if port.is_router {
        return Vec::new();
    }
    let addresses = port.in_its_families(port.address).into_iter();
    addresses
        .map(|address| json!([port.mac().to_string(), address]))
        .collect()
}

fn host_mac(host: Host) -> Value {
    json!({"host": host.name(), "mac_address": cloud::mac(host.mac_bits()).to_string()})
}
