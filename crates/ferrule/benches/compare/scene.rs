//! The work: one host whose ports are all in one group.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use lab::{Agent, Cloud, Guest, Hypervisor, Network, NetworkType, Port, json, wait_until_within};

use crate::meter::{LONGEST_WAIT, long_window, wait_for_quiet};
use crate::results::{Measure, Recorder, Work};

const NETWORKS: usize = 10;
/// Of the members, so many are real guests.
const GUESTS: usize = 2;
const SHORT_WINDOW: Duration = Duration::from_millis(300);

pub struct Scene<'a> {
    pub cloud: &'a Cloud,
    pub host: Hypervisor,
    pub agent: Agent,
    pub networks: Vec<Network>,
    pub group: String,
    /// Members of the group on the first network. `mover` is the one that is unplugged and plugged.
    pub peer: Guest,
    pub mover: Guest,
    /// One port more on that network, alone in a group that admits nothing.
    pub loner: Guest,
    pub loners_group: String,
    next_udp_port: Cell<u16>,
}

impl<'a> Scene<'a> {
    /// Also measures what wiring all ports costs.
    pub fn build(cloud: &'a Cloud, recorder: &mut Recorder) -> Result<Self> {
        let (neutron, agent, work) = (cloud.neutron(), recorder.agent, recorder.work);
        let driver = match work {
            Work::Hybrid250 => "iptables_hybrid",
            _ => "openvswitch",
        };
        let host = (cloud.host(agent).ovsdb_over_tcp())
            .set("agent", "tunnel_types", "vxlan")
            .set("securitygroup", "firewall_driver", driver)
            .start()?;
        // Copied ports are not pushed, so an agent that ran meanwhile would lack them.
        host.kill_agent();
        let (group, loners_group) = (neutron.busy_group()?, neutron.security_group(&[])?);
        let networks = (0..NETWORKS.min(work.ports())).map(|number| network(cloud, number));
        let networks = networks.collect::<Result<Vec<_>>>()?;
        let port = |network, group: &str| {
            host.create_port_with(network, json!({"security_groups": [group]}))
        };
        let guest = |group| {
            let guest = Guest::new(neutron, &port(&networks[0], group)?)?;
            guest.create_tap(&host).map(|()| guest)
        };
        let (peer, mover, loner) = (guest(&group)?, guest(&group)?, guest(&loners_group)?);

        let mut dummies = Vec::new();
        for (number, network) in networks.iter().enumerate() {
            let count = (number + GUESTS..work.ports()).step_by(NETWORKS).len();
            if count > 0 {
                let original = port(network, &group)?;
                let addresses = (1..count).map(|index| address(number, 256 + index));
                dummies.extend(cloud.copy_port(&original, addresses)?);
                dummies.push(original);
            }
        }
        host.start_agent()?;
        let scene = Self {
            cloud,
            host,
            agent,
            networks,
            group,
            peer,
            mover,
            loner,
            loners_group,
            next_udp_port: Cell::new(20000),
        };
        scene.wire(&dummies, recorder).map(|()| scene)
    }

    fn wire(&self, dummies: &[Port], recorder: &mut Recorder) -> Result<()> {
        self.finished()?;
        let before = self.host.agent_usage()?.cpu;
        self.host.plug_dummies(dummies)?;
        for guest in [&self.peer, &self.mover, &self.loner] {
            self.host.add_ovs_port(guest.port())?;
        }
        let (active, all) = (
            "SELECT COUNT(*) FROM ports WHERE status = 'ACTIVE'",
            dummies.len() + GUESTS + 1,
        );
        wait_until_within("all ports to be active", LONGEST_WAIT, || {
            Ok(self.cloud.sql(active)? == all.to_string())
        })?;
        self.finished()?;
        recorder.time(Measure::WiringCpu, self.host.agent_usage()?.cpu - before);
        recorder.show(&[Measure::WiringCpu]);
        Ok(())
    }

    /// Waits until the next change would meet a quiet host.
    pub fn quiet(&self) -> Result<()> {
        match self.agent {
            Agent::Ferrule => wait_for_quiet(SHORT_WINDOW, || self.cpu_times()),
            Agent::Stock => self.finished(),
        }
    }

    /// Waits until even the work that an agent puts off is done.
    pub fn finished(&self) -> Result<()> {
        wait_for_quiet(long_window(), || self.cpu_times())
    }

    /// The agent's and the server's.
    pub fn cpu_times(&self) -> Result<[Duration; 2]> {
        Ok([self.host.agent_usage()?.cpu, self.cloud.server_usage()?.cpu])
    }

    pub fn wait_for_mover(&self, status: &str) -> Result<()> {
        wait_until_within(&format!("the port to be {status}"), LONGEST_WAIT, || {
            Ok(self.cloud.neutron().status(self.mover.port())? == status)
        })
    }

    pub fn unused_udp_port(&self) -> u16 {
        self.next_udp_port.replace(self.next_udp_port.get() + 1)
    }

    pub fn flow_count(&self) -> Result<usize> {
        let reply = (self.host.switch()).ofctl(&["-OOpenFlow13", "dump-aggregate", "br-int"])?;
        Ok(reply
            .rsplit("flow_count=")
            .next()
            .unwrap_or_default()
            .parse()?)
    }

    pub fn resident_mib(&self) -> Result<f64> {
        Ok(self.host.agent_usage()?.resident_bytes as f64 / f64::from(1 << 20))
    }

    /// Leaves the server as it was, so that the next agent meets the same.
    pub fn remove(self) -> Result<()> {
        let cloud = self.cloud;
        drop(self);
        cloud
            .sql("DELETE FROM standardattributes WHERE resource_type = 'ports'")
            .map(drop)
    }
}

/// The API allocates from below the 256th address.
pub fn address(network: usize, index: usize) -> Ipv4Addr {
    Ipv4Addr::from(u32::from(Ipv4Addr::new(10, 200, 0, 0)) + ((network << 16) + index) as u32)
}

fn network(cloud: &Cloud, number: usize) -> Result<Network> {
    let neutron = cloud.neutron();
    let network = neutron.bare_network(NetworkType::Vxlan, json!({}))?;
    let pool = json!([{"start": address(number, 10), "end": address(number, 250)}]);
    let cidr = format!("{}/16", address(number, 0));
    neutron.subnet(&network, &cidr, json!({"allocation_pools": pool}))?;
    Ok(network)
}
