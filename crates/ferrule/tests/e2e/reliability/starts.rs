//! What changed while no agent ran.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, NetworkType, Test, wait_until};

use super::support::with_debug_log;
use crate::operators::says;
use crate::support::{Log, all_flows, bare, same};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(a_port_unplugged_meanwhile_is_reported_down_and_no_other),
        Test::shared(a_mistyped_firewall_option_removes_no_filter),
    ]
}

fn a_port_unplugged_meanwhile_is_reported_down_and_no_other(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = || with_debug_log(cloud.host(Agent::Ferrule));
    let [host, other] = lab::start_all([host(), host()])?;
    let network = bare(cloud, NetworkType::Vlan)?;
    let (gone, staying) = (host.boot(&network)?, host.boot(&network)?);
    let (migrating, elsewhere) = (other.boot(&network)?, other.boot(&network)?);
    let booting = host.create_port(&network)?;
    neutron.add_binding(migrating.port(), host.name())?;

    host.kill_agent();
    gone.unplug()?;
    let log = Log::from_now(&host);
    host.start_agent()?;
    neutron.wait_for_status(gone.port(), "DOWN")?;
    for port in [staying.port(), migrating.port(), &booting] {
        let reports = log.reports();
        let is_down = reports.iter().any(|(_, down)| down.contains(&port.id));
        ensure!(!is_down, "{} was reported down: {reports:?}", port.id);
    }
    // A server that ignored the host in the listing would have named every port of the cloud.
    let pulls_of = |id: &str| log.lines(&["Calling Pull", id]).len();
    ensure!(pulls_of(&migrating.port().id) > 0, "{}", log.text());
    same("the pulls", pulls_of(&elsewhere.port().id), 0)
}

fn a_mistyped_firewall_option_removes_no_filter(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule);
    let host = (host.set("securitygroup", "firewall_driver", "openvswitch")).start()?;
    let _guest = host.boot(&cloud.neutron().network(NetworkType::Vlan)?)?;
    let flows = all_flows(&host)?;

    host.unset("securitygroup", "firewall_driver")?;
    host.set("securitygroup", "firewal_driver", "openvswitch")?;
    says(&host, "check", 3, &["1 port(s) would not be enforced"])?;
    host.kill_agent();
    host.spawn_agent()?;
    same(
        "the exit code",
        host.wait_for_agent_exit()?.status.code(),
        Some(1),
    )?;
    host.wait_for_log("firewall_driver is not set")?;
    same("the flows", all_flows(&host)?, flows)?;

    host.set("securitygroup", "firewall_driver", "noop")?;
    host.start_agent()?;
    wait_until("the filters to go", || {
        Ok(!host.flows("br-int")?.contains("table=82"))
    })
}
