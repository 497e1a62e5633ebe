//! Builds hypervisors.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use crate::cloud::Cloud;
use crate::controller::common_config;
use crate::fabric::{CONTROLLER_IP, MANAGEMENT, MTU, Physnet, Slot, UNDERLAY};
use crate::hypervisor::{Agent, Hypervisor, Machine};
use crate::ini::Ini;
use crate::kernel;
use crate::namespace::Namespace;
use crate::process::Place;
use crate::switch::Switch;

/// The userspace datapath leaves a copy of each frame to the kernel, which must not answer it.
const SYSCTLS: &str = "net.ipv4.conf.all.arp_ignore=1 net.ipv4.ip_forward=0 \
    net.ipv6.conf.default.disable_ipv6=1";
const UNDERLAY_BRIDGE: &str = "br-underlay";

/// A hypervisor to be. By default: all three tunnel types over IPv4 with l2population, the `noop`
/// firewall, [`Physnet::First`] mapped, and OVSDB by its Unix socket.
#[must_use]
pub struct HostBuilder<'a> {
    cloud: &'a Cloud,
    agent: Agent,
    datapath: &'static str,
    physnets: Vec<Physnet>,
    ipv6_underlay: bool,
    full_mesh: bool,
    management_on_provider: bool,
    ovsdb_over_tcp: bool,
    overrides: Vec<[String; 3]>,
}

impl<'a> HostBuilder<'a> {
    pub(crate) fn new(cloud: &'a Cloud, agent: Agent) -> Self {
        let (agent, datapath) = match (kernel::is_inside(), agent) {
            (false, _) => (agent, "netdev"),
            // Under emulation the stock agent is slow. A neighbour of another kind stands in.
            (true, Agent::Stock) if cloud.stands_in_for_stock => (Agent::Ferrule, "netdev"),
            (true, _) => (agent, "system"),
        };
        Self {
            cloud,
            agent,
            datapath,
            physnets: vec![Physnet::First],
            ipv6_underlay: false,
            full_mesh: false,
            management_on_provider: false,
            ovsdb_over_tcp: false,
            overrides: Vec::new(),
        }
    }

    /// Overrides an option of the agent.
    pub fn set(mut self, section: &str, key: &str, value: &str) -> Self {
        self.overrides
            .push([section, key, value].map(str::to_owned));
        self
    }

    /// Needs the server restarted with `[ml2] overlay_ip_version = 6`.
    pub fn ipv6_underlay(mut self) -> Self {
        self.ipv6_underlay = true;
        self
    }

    /// Switches l2population off. For exclusive tests, since a mesh reaches every host.
    pub fn full_mesh(mut self) -> Self {
        self.full_mesh = true;
        self
    }

    pub fn second_physnet(mut self) -> Self {
        self.physnets = vec![Physnet::First, Physnet::Second];
        self
    }

    /// The broker is then reachable only while the first provider bridge forwards.
    pub fn management_on_provider_bridge(mut self) -> Self {
        self.management_on_provider = true;
        self
    }

    pub fn ovsdb_over_tcp(mut self) -> Self {
        self.ovsdb_over_tcp = true;
        self
    }

    /// Builds the hypervisor, starts its agent, and waits until the server has heard from it.
    pub fn start(self) -> Result<Hypervisor> {
        let [host] = start_all([self])?;
        Ok(host)
    }

    /// Builds the hypervisor with its switch running and its agent not started.
    pub fn build(self) -> Result<Hypervisor> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        if self.full_mesh {
            self.cloud.ensure_exclusive("uses full-mesh tunnels")?;
        }
        let name = format!("hv{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let logs = self.cloud.logs().join(&name);
        fs::create_dir_all(&logs)?;
        let slot = self.cloud.controller.take_slot()?;
        let namespace = Namespace::new(&name, SYSCTLS)?;
        let run_dir = TempDir::with_prefix(format!("{name}-"))?;
        let place = self.cloud.controller.purpose.tune_python(namespace.place());
        let switch = Switch::start(place, run_dir, &logs)?;
        let machine = Machine::new(name, switch, namespace);
        self.connect(&machine, slot)?;
        let config = self.config(&machine, slot);
        let local_ip = slot.underlay_ip(self.ipv6_underlay);
        let controller = self.cloud.controller.clone();
        Hypervisor::new(
            controller, machine, slot, local_ip, self.agent, config, logs,
        )
    }

    fn connect(&self, machine: &Machine, slot: Slot) -> Result<()> {
        let switch = &machine.switch;
        self.add_bridge(machine, UNDERLAY_BRIDGE, UNDERLAY, &slot.mac(1))?;
        let local_ip = slot.underlay_ip(self.ipv6_underlay);
        let prefix = if self.ipv6_underlay { "64 nodad" } else { "24" };
        switch.set_up_interface(&format!(
            "sysctl -qw net.ipv6.conf.{UNDERLAY_BRIDGE}.disable_ipv6={}
             ip link set {UNDERLAY_BRIDGE} up
             ip address replace {local_ip}/{prefix} dev {UNDERLAY_BRIDGE}",
            u8::from(!self.ipv6_underlay)
        ))?;
        for (index, physnet) in (2..).zip(&self.physnets) {
            self.add_bridge(machine, physnet.bridge(), physnet.name(), &slot.mac(index))?;
        }
        if self.ovsdb_over_tcp {
            switch.set_manager("ptcp:6640:127.0.0.1")?;
        }
        if self.management_on_provider {
            let bridge = Physnet::First.bridge();
            return switch.set_up_interface(&format!(
                "ip link set {bridge} up
                 ip address replace {}/24 dev {bridge}
                 ip route replace {CONTROLLER_IP} via {}",
                slot.provider_ip(),
                Slot::CONTROLLER.provider_ip()
            ));
        }
        add_cable(machine, MANAGEMENT)?;
        switch.place().shell(&format!(
            "ip link set {MANAGEMENT} address {}
             ip address add {}/24 dev {MANAGEMENT}",
            slot.mac(0),
            slot.management_ip()
        ))
    }

    fn add_bridge(&self, machine: &Machine, bridge: &str, network: &str, mac: &str) -> Result<()> {
        add_cable(machine, network)?;
        let command = format!(
            "add-br {bridge} -- add-port {bridge} {network} \
             -- set Bridge {bridge} datapath_type={} other_config:hwaddr={mac}",
            self.datapath
        );
        let words: Vec<_> = command.split_whitespace().collect();
        machine.switch.vsctl(&words).map(drop)
    }

    fn config(&self, machine: &Machine, slot: Slot) -> Ini {
        let ovsdb = match self.ovsdb_over_tcp {
            true => "tcp:127.0.0.1:6640".to_owned(),
            false => format!("unix:{}", machine.switch.db_socket().display()),
        };
        let mapping = |physnet: &Physnet| format!("{}:{}", physnet.name(), physnet.bridge());
        let mappings: Vec<_> = self.physnets.iter().map(mapping).collect();
        let local_ip = slot.underlay_ip(self.ipv6_underlay).to_string();
        let url = self.cloud.controller.broker.url();
        let mut config = common_config(&url, machine.switch.run_dir()).with(&[
            ("DEFAULT", "host", &machine.name),
            ("agent", "resync_window", "3"),
            ("agent", "root_helper", "env"),
            ("agent", "tunnel_types", "vxlan,gre,geneve"),
            ("agent", "l2_population", &(!self.full_mesh).to_string()),
            ("ovs", "bridge_mappings", &mappings.join(",")),
            ("ovs", "datapath_type", self.datapath),
            ("ovs", "local_ip", &local_ip),
            ("ovs", "ovsdb_connection", &ovsdb),
            ("securitygroup", "firewall_driver", "noop"),
        ]);
        if kernel::is_inside() {
            // The stock agents share one emulated processor with the switch.
            config.set("ovs", "ovsdb_timeout", "120");
        }
        for [section, key, value] in &self.overrides {
            config.set(section, key, value);
        }
        config
    }
}

/// [`HostBuilder::start`] for several hypervisors, side by side.
pub fn start_all<const N: usize>(builders: [HostBuilder; N]) -> Result<[Hypervisor; N]> {
    let mut hosts = Vec::new();
    for builder in builders {
        let host = builder.build()?;
        host.spawn_agent()?;
        hosts.push(host);
    }
    hosts.iter().try_for_each(Hypervisor::wait_for_agent)?;
    hosts.try_into().map_err(|_| anyhow!("a host is missing"))
}

/// The controller's end of a hypervisor's cable to a physical network.
pub(crate) fn cable_end(host: &str, network: &str) -> String {
    let number = network.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    format!("{host}-{network:.4}{number}")
}

/// Joins the machine to a physical network, by an interface named after that network.
fn add_cable(machine: &Machine, network: &str) -> Result<()> {
    let (far, pid) = (cable_end(&machine.name, network), machine.namespace.pid());
    // The userspace datapath does not fill in checksums that were left to the hardware.
    Place::default().shell(&format!(
        "ip link add {far} up mtu {MTU} master {network} type veth \
             peer name {network} mtu {MTU} netns {pid}
         ethtool -K {far} tx off
         nsenter -t {pid} -n ethtool -K {network} tx off
         nsenter -t {pid} -n ip link set {network} up"
    ))
}
