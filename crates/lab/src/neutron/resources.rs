//! Neutron's resources, with defaults that suit tests. `fields` is a JSON object of API fields.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Neutron, text};
use crate::fabric::Physnet;
use crate::frame::Mac;
use crate::process::lock;
use crate::wait::{poll, wait_until};

/// A physnet has room for one flat network, so a test may have to wait for another to end.
const FLAT_NETWORK_WAIT: Duration = Duration::from_secs(240);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NetworkType {
    Local,
    Flat,
    Vlan,
    Vxlan,
    Gre,
    Geneve,
}

impl NetworkType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Flat => "flat",
            Self::Vlan => "vlan",
            Self::Vxlan => "vxlan",
            Self::Gre => "gre",
            Self::Geneve => "geneve",
        }
    }
}

#[derive(Debug, Clone)]
pub struct Network {
    pub id: String,
    pub segmentation_id: Option<u32>,
    /// The subnets that it was created with.
    pub subnet_ids: Vec<String>,
}

/// A port as it was when it was read.
#[derive(Debug, Clone)]
pub struct Port {
    pub id: String,
    pub network_id: String,
    pub mac: Mac,
    pub ips: Vec<IpAddr>,
    pub json: Value,
}

impl Port {
    fn from_json(json: Value) -> Result<Self> {
        let fixed_ips = json["fixed_ips"].as_array().into_iter().flatten();
        Ok(Self {
            id: text(&json, "id")?,
            network_id: text(&json, "network_id")?,
            mac: text(&json, "mac_address")?.parse()?,
            ips: fixed_ips
                .map(|fixed| Ok(text(fixed, "ip_address")?.parse()?))
                .collect::<Result<_>>()?,
            json,
        })
    }

    pub fn ipv4(&self) -> Result<Ipv4Addr> {
        let found = self.ips.iter().find_map(|ip| match ip {
            IpAddr::V4(ip) => Some(*ip),
            IpAddr::V6(_) => None,
        });
        found.with_context(|| format!("port {} has no IPv4 address", self.id))
    }

    pub fn ipv6(&self) -> Result<Ipv6Addr> {
        let found = self.ips.iter().find_map(|ip| match ip {
            IpAddr::V4(_) => None,
            IpAddr::V6(ip) => Some(*ip),
        });
        found.with_context(|| format!("port {} has no IPv6 address", self.id))
    }

    /// As Neutron and os-vif write it. The stock agent compares the text.
    pub fn attached_mac(&self) -> String {
        self.mac.to_string().to_lowercase()
    }

    /// The name of the guest's device on its hypervisor.
    pub fn tap(&self) -> String {
        self.device("tap")
    }

    pub(crate) fn device(&self, prefix: &str) -> String {
        format!("{prefix}{:.11}", self.id)
    }

    pub(crate) fn is_hybrid(&self) -> bool {
        self.json["binding:vif_details"]["ovs_hybrid_plug"] == true
    }

    /// The name of its port on `br-int`.
    pub fn ovs_name(&self) -> String {
        self.device(if self.is_hybrid() { "qvo" } else { "tap" })
    }
}

fn merged(mut defaults: Value, fields: Value) -> Value {
    if let (Some(defaults), Value::Object(fields)) = (defaults.as_object_mut(), fields) {
        defaults.extend(fields);
    }
    defaults
}

fn next_number() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(100);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Neutron {
    /// Creates a resource of a kind such as `security_group_rule`, and returns it.
    pub fn create(&self, kind: &str, fields: Value) -> Result<Value> {
        let path = format!("{}s", kind.replace('_', "-"));
        Ok(self.post(&path, json!({kind: fields}))?[kind].take())
    }

    pub fn show(&self, kind: &str, id: &str) -> Result<Value> {
        Ok(self.get(&format!("{}s/{id}", kind.replace('_', "-")))?[kind].take())
    }

    pub fn update(&self, kind: &str, id: &str, fields: Value) -> Result<Value> {
        let path = format!("{}s/{id}", kind.replace('_', "-"));
        Ok(self.put(&path, json!({kind: fields}))?[kind].take())
    }

    /// A VLAN id or tunnel key that no other network has.
    pub fn unused_segmentation_id(&self) -> u32 {
        next_number().into()
    }

    /// A network with an IPv4 subnet of its own, without DHCP.
    pub fn network(&self, kind: NetworkType) -> Result<Network> {
        self.network_with(kind, json!({}))
    }

    pub fn network_with(&self, kind: NetworkType, fields: Value) -> Result<Network> {
        let mut network = self.bare_network(kind, fields)?;
        let [high, low] = next_number().to_be_bytes();
        let subnet = self.subnet(&network, &format!("10.{high}.{low}.0/24"), json!({}))?;
        network.subnet_ids.push(subnet);
        Ok(network)
    }

    /// A network with an IPv4 and an IPv6 subnet of its own.
    pub fn dual_stack_network(&self, kind: NetworkType) -> Result<Network> {
        let mut network = self.network(kind)?;
        let cidr = format!("2001:db8:{:x}::/64", next_number());
        let subnet = self.subnet(&network, &cidr, json!({}))?;
        network.subnet_ids.push(subnet);
        Ok(network)
    }

    /// A network without subnets. Flat and VLAN networks are on [`Physnet::First`] by default.
    pub fn bare_network(&self, kind: NetworkType, fields: Value) -> Result<Network> {
        let mut defaults = json!({"provider:network_type": kind.name()});
        if matches!(kind, NetworkType::Flat | NetworkType::Vlan) {
            defaults["provider:physical_network"] = Physnet::First.name().into();
        }
        if !matches!(kind, NetworkType::Flat | NetworkType::Local) {
            defaults["provider:segmentation_id"] = self.unused_segmentation_id().into();
        }
        let fields = merged(defaults, fields);
        let what = "the physnet's one flat network to be free";
        let network = poll(what, FLAT_NETWORK_WAIT, || {
            match self.create("network", fields.clone()) {
                Err(error) if error.to_string().contains("FlatNetworkInUse") => {
                    std::thread::sleep(Duration::from_secs(1));
                    Ok(None)
                }
                created => created.map(Some),
            }
        })?;
        let id = text(&network, "id")?;
        if kind == NetworkType::Flat {
            lock(&self.flat_networks).push(id.clone());
        }
        let segmentation_id = network["provider:segmentation_id"].as_u64();
        Ok(Network {
            id,
            segmentation_id: segmentation_id.map(u32::try_from).transpose()?,
            subnet_ids: Vec::new(),
        })
    }

    /// Frees the physnets for other tests. Other resources get in no test's way, and stay.
    pub(crate) fn delete_flat_networks(&self) -> Result<()> {
        for network in lock(&self.flat_networks).drain(..) {
            for port in self.list(&format!("ports?network_id={network}"))? {
                let id = text(&port, "id")?;
                // The API refuses to delete a port that a router owns.
                self.update("port", &id, json!({"device_owner": ""}))?;
                self.delete(&format!("ports/{id}"))?;
            }
            if !self.list(&format!("networks?id={network}"))?.is_empty() {
                self.delete(&format!("networks/{network}"))?;
            }
        }
        Ok(())
    }

    /// Adds a subnet, without DHCP by default, and returns its id.
    pub fn subnet(&self, network: &Network, cidr: &str, fields: Value) -> Result<String> {
        let defaults = json!({
            "network_id": network.id,
            "cidr": cidr,
            "ip_version": if cidr.contains(':') { 6 } else { 4 },
            "enable_dhcp": false,
        });
        text(&self.create("subnet", merged(defaults, fields))?, "id")
    }

    /// Creates a guest's port. It is bound only if `fields` has a `binding:host_id`.
    pub fn create_port(&self, network: &Network, fields: Value) -> Result<Port> {
        let defaults = json!({"network_id": network.id, "device_owner": "compute:nova"});
        Port::from_json(self.create("port", merged(defaults, fields))?)
    }

    pub fn port(&self, id: &str) -> Result<Port> {
        Port::from_json(self.show("port", id)?)
    }

    pub fn update_port(&self, port: &Port, fields: Value) -> Result<Port> {
        Port::from_json(self.update("port", &port.id, fields)?)
    }

    pub fn delete_port(&self, port: &Port) -> Result<()> {
        self.delete(&format!("ports/{}", port.id))
    }

    pub fn status(&self, port: &Port) -> Result<String> {
        text(
            &self.get(&format!("ports/{}?fields=status", port.id))?["port"],
            "status",
        )
    }

    pub fn wait_for_status(&self, port: &Port, wanted: &str) -> Result<()> {
        // A search that finds nothing costs the server a fraction of what a port does.
        let search = format!("ports?id={}&status={wanted}&fields=id", port.id);
        let what = format!("port {} to be {wanted}", port.id);
        wait_until(&what, || Ok(!self.list(&search)?.is_empty()))
            .with_context(|| format!("its status is {:?}", self.status(port)))
    }

    /// Creates a router, and returns its id.
    pub fn router(&self, fields: Value) -> Result<String> {
        text(&self.create("router", fields)?, "id")
    }

    /// Joins a subnet to a router, and returns the router's new port.
    pub fn add_router_interface(&self, router: &str, subnet: &str) -> Result<Port> {
        let path = format!("routers/{router}/add_router_interface");
        self.port(&text(
            &self.put(&path, json!({"subnet_id": subnet}))?,
            "port_id",
        )?)
    }

    /// Creates a security group with Neutron's default egress rules and these, and returns its id.
    pub fn security_group(&self, rules: &[Value]) -> Result<String> {
        let id = text(&self.create("security_group", json!({}))?, "id")?;
        for rule in rules {
            let defaults = json!({"security_group_id": id, "direction": "ingress"});
            self.create("security_group_rule", merged(defaults, rule.clone()))?;
        }
        Ok(id)
    }

    /// Creates a group that admits twenty services, each for its own prefix, and everything from
    /// its own members. Returns its id.
    pub fn busy_group(&self) -> Result<String> {
        let group = self.security_group(&[])?;
        let service = |n| {
            json!({"security_group_id": group, "direction": "ingress", "protocol": "tcp",
                "port_range_min": 1000 + n, "port_range_max": 1000 + n, "remote_ip_prefix": format!("172.16.{n}.0/24")})
        };
        let own_members =
            json!({"security_group_id": group, "direction": "ingress", "remote_group_id": group});
        let rules: Vec<_> = (0..20).map(service).chain([own_members]).collect();
        self.post(
            "security-group-rules",
            json!({"security_group_rules": rules}),
        )?;
        Ok(group)
    }

    /// The agents of all kinds that are registered for a host.
    pub fn agents(&self, host: &str) -> Result<Vec<Value>> {
        self.list(&format!("agents?host={host}"))
    }
}
