//! From the agent of an earlier commit to the packaged one.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Hypervisor, NetworkType, Stream, Test, json, wait_until, workspace,
};

use crate::support::{unpack_archive, use_program};

/// `./dev package --test` builds it.
const EARLIER: &str = ".cache/earlier/f50f2f1";

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(an_upgrade_loses_nothing),
        Test::shared(the_earlier_agents_saved_facts_restore_ports),
    ]
}

/// A host under each firewall, with the earlier agent.
struct Pair([Side; 2]);

struct Side {
    host: Hypervisor,
    /// On a VXLAN and a VLAN network.
    members: [Guest; 2],
    /// On the first, and in a group that the members do not admit.
    outsider: Guest,
}

impl Pair {
    fn start(cloud: &Cloud) -> Result<Self> {
        let (neutron, earlier) = (cloud.neutron(), workspace().join(EARLIER));
        ensure!(
            earlier.exists(),
            "{EARLIER} is missing: run `./dev package --test`"
        );
        let (vxlan, vlan) = (
            neutron.network(NetworkType::Vxlan)?,
            neutron.network(NetworkType::Vlan)?,
        );
        let apart = json!({"security_groups": [neutron.security_group(&[])?]});
        let side = |driver| -> Result<Side> {
            let host = cloud.host(Agent::Ferrule);
            let host = (host.set("securitygroup", "firewall_driver", driver)).build()?;
            use_program(&host, &earlier)?;
            host.start_agent()?;
            Ok(Side {
                members: [host.boot(&vxlan)?, host.boot(&vlan)?],
                outsider: host.boot_with(&vxlan, apart.clone())?,
                host,
            })
        };
        let pair = Self([side("openvswitch")?, side("iptables_hybrid")?]);
        pair.ensure_enforced().map(|()| pair)
    }

    /// Each side, with the other.
    fn both_ways(&self) -> [(&Side, &Side); 2] {
        let [one, other] = &self.0;
        [(one, other), (other, one)]
    }

    fn ensure_enforced(&self) -> Result<()> {
        for (near, far) in self.both_ways() {
            far.members[1].ping(&near.members[1])?;
            let (to, member) = (&near.members[0], &far.members[0]);
            let allowed = datagram(member, to)?;
            for outsider in [&near.outsider, &far.outsider] {
                let forbidden = datagram(outsider, to)?;
                (to.nic())
                    .never_receives((&outsider.nic(), &forbidden), (&member.nic(), &allowed))?;
            }
        }
        Ok(())
    }
}

fn datagram(from: &Guest, to: &Guest) -> Result<Frame> {
    let (IpAddr::V4(source), IpAddr::V4(target)) = (from.ip()?, to.ip()?) else {
        bail!("a guest has no IPv4 address");
    };
    let payload = from.port().id.as_bytes();
    Ok(Frame::udp(
        (from.mac(), source),
        (to.mac(), target),
        7000,
        payload,
    ))
}

impl Side {
    /// Starts the packaged agent, and waits until its log has `phrase`.
    fn start_todays_agent(&self, phrase: &str) -> Result<()> {
        let host = &self.host;
        use_program(host, &unpack_archive(host)?.join("bin/ferrule"))?;
        let start = host.agent_log().len();
        host.spawn_agent()?;
        wait_until(&format!("today's agent to log {phrase:?}"), || {
            Ok(host.agent_log()[start..].contains(phrase))
        })
    }

    fn wait_until_ready(&self) -> Result<()> {
        let config = self.host.config_file();
        let (program, config) = (env!("CARGO_BIN_EXE_ferrule"), config.to_string_lossy());
        wait_until("today's agent to be ready", || {
            (self
                .host
                .run(&[program, "status", "--config-file", &config]))
            .map(|_| true)
        })
    }
}

fn an_upgrade_loses_nothing(cloud: &Cloud) -> Result<()> {
    let (pair, mut streams) = (Pair::start(cloud)?, Vec::new());
    for (near, far) in pair.both_ways() {
        for (from, to) in near.members.iter().zip(&far.members) {
            streams.push(Stream::start(from, to)?);
        }
    }
    for side in &pair.0 {
        let flows = side.host.flows("br-int")?;
        side.host.terminate_agent()?;
        side.start_todays_agent(&format!("{} ", side.outsider.port().id))?;
        side.wait_until_ready()?;
        ensure!(
            side.host.flows("br-int")? != flows,
            "the flows are the earlier agent's"
        );
        let log = side.host.agent_log();
        ensure!(!log.contains(" ERROR "), "{log}");
        pair.ensure_enforced()?;
    }
    (streams.into_iter()).try_for_each(|stream| stream.finish()?.ensure_no_loss())
}

/// As when a host is upgraded and rebooted while the broker is down.
fn the_earlier_agents_saved_facts_restore_ports(cloud: &Cloud) -> Result<()> {
    let pair = Pair::start(cloud)?;
    for (Side { host, outsider, .. }, far) in pair.both_ways() {
        let file = host.switch().run_dir().join("ferrule/facts.json");
        let newest = [outsider.port().id.clone(), far.outsider.mac().to_string()];
        wait_until("the facts to be saved", || {
            let facts = fs::read_to_string(&file)?;
            Ok(newest.iter().all(|it| facts.contains(it)))
        })?;
        host.terminate_agent()?;
        host.set_management_link(false)?;
        host.switch().restart_vswitchd()?;
        let flush = "for table in filter raw; do for tool in iptables ip6tables; do
                     $tool -t $table -F; $tool -t $table -X; done; done; ipset destroy";
        host.run(&["sh", "-ec", flush])?;
    }
    for side in &pair.0 {
        side.start_todays_agent("using the saved facts about 3 port(s)")?;
    }
    pair.ensure_enforced()?;
    for side in &pair.0 {
        side.host.set_management_link(true)?;
    }
    pair.0.iter().try_for_each(Side::wait_until_ready)?;
    pair.ensure_enforced()
}
