//! Two hypervisors for Nova, and a third for the DHCP servers and the guest's peers.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Compute, Guest, Hypervisor, Network, NetworkType, Nova, Port, Server, json,
    start_all, wait_until,
};

use crate::traffic::{self, Link};

pub struct Scene<'a> {
    cloud: &'a Cloud,
    nova: Arc<Nova>,
    _computes: Vec<Compute>,
    pub hosts: [Hypervisor; 2],
    _third: Hypervisor,
    pub vlan: Side,
    pub vxlan: Side,
    group: String,
}

/// A network, and the guest's peer there.
pub struct Side {
    name: &'static str,
    network: Network,
    peer: Guest,
}

impl<'a> Scene<'a> {
    /// `agent` is the second host's. The others run Ferrule.
    pub fn start(cloud: &'a Cloud, firewall: &str, agent: Agent) -> Result<Self> {
        let (nova, neutron) = (cloud.nova()?, cloud.neutron());
        let host = |agent| (cloud.host(agent)).set("securitygroup", "firewall_driver", firewall);
        let [first, second, third] = start_all([Agent::Ferrule, agent, Agent::Ferrule].map(host))?;
        // The stock agent does not report a port that has no tap yet, so Nova would wait in vain.
        let waits = (agent == Agent::Ferrule || firewall != "openvswitch").to_string();
        let waits = [("compute", "live_migration_wait_for_vif_plug", &*waits)];
        let computes = nova.add_computes(&[(&first, &[]), (&second, &waits)])?;
        let group = neutron.security_group(&traffic::rules())?;
        let side = |kind: NetworkType| -> Result<Side> {
            let network = neutron.network(kind)?;
            // The peer has its address already, and need not wait for DHCP to be ACTIVE.
            let peer = third.boot_with(&network, json!({"security_groups": [group]}))?;
            third.serve_dhcp(&network)?;
            Ok(Side {
                name: kind.name(),
                peer,
                network,
            })
        };
        Ok(Self {
            vlan: side(NetworkType::Vlan)?,
            vxlan: side(NetworkType::Vxlan)?,
            cloud,
            nova,
            _computes: computes,
            hosts: [first, second],
            _third: third,
            group,
        })
    }

    /// Boots on the first host and the VLAN network, where Nova makes the port.
    pub fn boot(&self) -> Result<(Server, Link<'_>)> {
        let neutron = self.cloud.neutron();
        let server = (self.nova).boot(&self.hosts[0], &self.vlan.network, &self.group)?;
        let ports = neutron.list(&format!("ports?device_id={}", server.id()))?;
        let id = ports.first().and_then(|port| port["id"].as_str());
        let port = neutron.port(id.context("Nova made no port")?)?;
        Link::new(self.vlan.name, &self.vlan.peer, port).map(|link| (server, link))
    }

    /// A port on the VXLAN network, for Nova to attach.
    pub fn spare_link(&self) -> Result<Link<'_>> {
        let fields = json!({"security_groups": [self.group], "device_owner": ""});
        let port = (self.cloud.neutron()).create_port(&self.vxlan.network, fields)?;
        Link::new(self.vxlan.name, &self.vxlan.peer, port)
    }

    /// The stock agent takes the source's binding, while that lasts, for the target of another
    /// migration. If it looked at the port then, it leaves it DOWN until something else changes.
    pub fn prompt_stock_agent(&self, port: &Port) -> Result<()> {
        let fields = json!({"name": format!("prompt-{}", fastrand::u32(..))});
        self.cloud.neutron().update_port(port, fields).map(drop)
    }

    pub fn wait_until_active(&self, port: &Port, host: &Hypervisor) -> Result<()> {
        let neutron = self.cloud.neutron();
        neutron.wait_for_status(port, "ACTIVE")?;
        let bound = neutron.port(&port.id)?.json["binding:host_id"].take();
        ensure!(bound == host.name(), "the port is bound to {bound}");
        Ok(())
    }
}

/// All that a port could leave on a host: flows, rows, devices, and iptables' rules and sets.
pub fn traces(host: &Hypervisor) -> Result<Vec<String>> {
    let mut text = host.switch().vsctl(&["list-ports", "br-int"])? + "\n";
    for bridge in ["br-int", "br-tun", "br-phys1"] {
        text += &host.flows(bridge)?;
    }
    let rest = "ls /sys/class/net; ipset list -name; iptables-save; ip6tables-save";
    text += &host.run(&["sh", "-ec", rest])?;
    // Learned flows expire by themselves. Of iptables, the rules are enough.
    let lasting = |line: &&str| {
        !line.contains(" hard_timeout=") && !line.starts_with(['#', ':', '*']) && *line != "COMMIT"
    };
    Ok(text.lines().filter(lasting).map(str::to_owned).collect())
}

pub fn wait_for_traces(host: &Hypervisor, wanted: &[String]) -> Result<()> {
    wait_until(&format!("{} to be as before", host.name()), || {
        let found = traces(host)?;
        let extra = Vec::from_iter(found.iter().filter(|line| !wanted.contains(line)));
        let missing = Vec::from_iter(wanted.iter().filter(|line| !found.contains(line)));
        ensure!(
            extra.is_empty() && missing.is_empty(),
            "extra: {extra:#?}, missing: {missing:#?}"
        );
        Ok(true)
    })
}
