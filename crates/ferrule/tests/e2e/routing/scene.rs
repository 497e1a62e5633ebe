//! Three hosts and a distributed router, which joins a VXLAN, a VLAN and a flat network to the
//! outside. Each host has a guest on each network.

use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{
    Agent, Cloud, Guest, HostBuilder, Hypervisor, Mac, Network, NetworkType, Neutron, Port, json,
    wait_until_within,
};

use super::central::Central;
use crate::support::{DEAD_VLAN, vsctl};

/// Ferrule with the native firewall. Its first guest has a floating IP.
pub const NATIVE: usize = 0;
/// Ferrule with the hybrid firewall. It does SNAT and DHCP.
pub const HYBRID: usize = 1;
pub const STOCK: usize = 2;

pub const VXLAN: usize = 0;
pub const VLAN: usize = 1;
pub const FLAT: usize = 2;

/// The guests' group admits ICMP, and UDP from this port up.
pub const OPEN_PORT: u16 = 1024;

/// The L3 agent runs hundreds of commands for each router.
const ROUTER_PATIENCE: Duration = Duration::from_secs(240);

pub struct Routed {
    pub network: Network,
    /// The router's ports: IPv4, then IPv6.
    pub gateways: [Port; 2],
}

pub struct Scene<'a> {
    pub cloud: &'a Cloud,
    pub hosts: [Hypervisor; 3],
    pub networks: [Routed; 3],
    /// By host, then by network.
    pub guests: [[Guest; 3]; 3],
    pub outsider: Guest,
    pub snat_address: IpAddr,
    pub floating_ip: IpAddr,
    pub central: Central,
}

pub fn distributed<'a>(cloud: &'a Cloud, agent: Agent, firewall: &str) -> HostBuilder<'a> {
    cloud
        .host(agent)
        .set("agent", "enable_distributed_routing", "true")
        .set("securitygroup", "firewall_driver", firewall)
}

/// Runs `work` on all `items` at once.
pub fn side_by_side<I: Send, T: Send, const N: usize>(
    items: [I; N],
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<[T; N]> {
    let work = &work;
    thread::scope(|scope| {
        let threads = items.map(|item| scope.spawn(move || work(item)));
        all(threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?))
    })
}

pub fn all<T, const N: usize>(results: [Result<T>; N]) -> Result<[T; N]> {
    let values: Vec<_> = results.into_iter().collect::<Result<_>>()?;
    values.try_into().ok().context("a result is missing")
}

impl Routed {
    fn new(neutron: &Neutron, router: &str, kind: NetworkType) -> Result<Self> {
        let network = neutron.dual_stack_network(kind)?;
        // No port may be given the address of a pair, not even the SNAT port that joining makes.
        let subnet = &network.subnet_ids[0];
        let gateway = neutron.show("subnet", subnet)?["gateway_ip"].take();
        let [a, b, c, _] = serde_json::from_value::<Ipv4Addr>(gateway)?.octets();
        let pool = json!({"start": Ipv4Addr::new(a, b, c, 2), "end": Ipv4Addr::new(a, b, c, 249)});
        neutron.update("subnet", subnet, json!({"allocation_pools": [pool]}))?;
        let join =
            |family: usize| neutron.add_router_interface(router, &network.subnet_ids[family]);
        let gateways = [join(0)?, join(1)?];
        Ok(Self { network, gateways })
    }

    /// The address pair of the guest that `host` has on this network.
    pub fn pair(&self, host: usize) -> Result<(Mac, Ipv4Addr)> {
        let [a, b, c, _] = self.gateways[0].ipv4()?.octets();
        let last = 250 + u8::try_from(host)?;
        Ok((Mac::new(2, 0, 0, b, c, last), Ipv4Addr::new(a, b, c, last)))
    }
}

impl<'a> Scene<'a> {
    pub fn build(cloud: &'a Cloud) -> Result<Self> {
        let neutron = cloud.neutron();
        // Emulated, a keepalived can wait seconds for the processor, and its peer would take over.
        let advert_seconds = if lab::on_kernel_datapath() { "5" } else { "1" };
        let hosts = all([
            (Agent::Ferrule, "openvswitch", "dvr_snat"),
            (Agent::Ferrule, "iptables_hybrid", "dvr_snat"),
            (Agent::Stock, "openvswitch", "dvr"),
        ]
        .map(|(agent, firewall, mode)| {
            let host = distributed(cloud, agent, firewall)
                .ovsdb_over_tcp()
                .set("DEFAULT", "agent_mode", mode)
                .set("DEFAULT", "ha_vrrp_advert_int", advert_seconds)
                .build()?;
            host.spawn_agent()?;
            Ok(host)
        }))?;

        let external = neutron.network_with(NetworkType::Vlan, json!({"router:external": true}))?;
        let uplink = json!({"network_id": external.id});
        let router =
            neutron.router(json!({"distributed": true, "external_gateway_info": uplink}))?;
        let kinds = [NetworkType::Vxlan, NetworkType::Vlan, NetworkType::Flat];
        let networks = all(kinds.map(|kind| Routed::new(neutron, &router, kind)))?;
        let group = neutron.security_group(&[
            json!({"protocol": "icmp"}),
            json!({"protocol": "ipv6-icmp", "ethertype": "IPv6"}),
            json!({"protocol": "udp", "port_range_min": OPEN_PORT, "port_range_max": 65535}),
            json!({"protocol": "udp", "ethertype": "IPv6"}),
        ])?;
        let guests = side_by_side([NATIVE, HYBRID, STOCK], |host| {
            hosts[host].wait_for_agent()?;
            all(networks.each_ref().map(|routed| {
                let (mac, address) = routed.pair(host)?;
                let pair = json!({"mac_address": mac.to_string(), "ip_address": address});
                let fields = json!({"security_groups": [group], "allowed_address_pairs": [pair]});
                hosts[host].plug(&hosts[host].create_port_with(&routed.network, fields)?)
            }))
        })?;
        let outsider =
            hosts[STOCK].boot_with(&external, json!({"port_security_enabled": false}))?;
        let floating = json!({
            "floating_network_id": external.id,
            "port_id": guests[NATIVE][VXLAN].port().id,
        });
        let floating = neutron.create("floatingip", floating)?;
        let floating_ip = floating["floating_ip_address"]
            .as_str()
            .context("no floating IP")?;
        let gateway = neutron.list(&format!(
            "ports?device_id={router}&device_owner=network:router_gateway"
        ))?;
        let snat_address = gateway
            .first()
            .and_then(|port| port["fixed_ips"][0]["ip_address"].as_str());

        // The L3 agent forwards IPv6 only if its host has it on.
        for host in &hosts {
            host.run(&["sysctl", "-qw", "net.ipv6.conf.default.disable_ipv6=0"])?;
        }
        // The server would place SNAT on any L3 agent that it knew, so this one comes first.
        side_by_side([true, false], |routes| match routes {
            true => hosts[HYBRID].serve_router(&router),
            false => hosts[HYBRID].serve_dhcp(&networks[VXLAN].network),
        })?;
        side_by_side([NATIVE, STOCK], |host| hosts[host].start_l3_agent())?;
        let central = Central::build(neutron, &hosts)?;

        for host in &hosts {
            let gateways = networks.iter().flat_map(|routed| &routed.gateways);
            wait_for_router_ports(host, gateways.clone())?;
            for address in gateways.flat_map(|port| &port.ips) {
                wait_for_router_address(host, &router, *address)?;
            }
        }
        Ok(Self {
            cloud,
            networks,
            guests,
            outsider,
            snat_address: snat_address.context("no gateway port")?.parse()?,
            floating_ip: floating_ip.parse()?,
            central,
            hosts,
        })
    }

    pub fn ferrule_hosts(&self) -> [&Hypervisor; 2] {
        [&self.hosts[NATIVE], &self.hosts[HYBRID]]
    }
}

pub fn wait_for_router_ports<'a>(
    host: &Hypervisor,
    ports: impl IntoIterator<Item = &'a Port>,
) -> Result<()> {
    ports.into_iter().try_for_each(|port| {
        let name = format!("qr-{:.11}", port.id);
        let what = format!("{name} to be wired on {}", host.name());
        wait_until_within(&what, ROUTER_PATIENCE, || {
            let tag: u16 = vsctl(host, &format!("get Port {name} tag"))?.parse()?;
            ensure!(tag != DEAD_VLAN, "it is on the dead VLAN");
            Ok(true)
        })
    })
}

/// The L3 agent gives a port its address after plugging it. Until then the router sends that
/// subnet's packets through SNAT, where they arrive all the same.
fn wait_for_router_address(host: &Hypervisor, router: &str, address: IpAddr) -> Result<()> {
    let line = format!("ip -netns qrouter-{router} address show to {address}");
    let what = format!("the router on {} to have {address}", host.name());
    wait_until_within(&what, ROUTER_PATIENCE, || {
        let shown = host.run(&Vec::from_iter(line.split_whitespace()))?;
        Ok(!shown.is_empty())
    })
}
