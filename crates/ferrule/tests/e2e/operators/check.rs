//! `ferrule check`.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, json};

use super::{comes_to_say, json_of, says};
use crate::network::support::{boot_on, wait_for_value};
use crate::support::{Writes, add_port_line, all_flows, same, vsctl};

pub fn a_check_beside_the_stock_agent_changes_nothing(cloud: &Cloud) -> Result<()> {
    let host = (cloud.host(Agent::Stock))
        .set("securitygroup", "firewall_driver", "openvswitch")
        .set("DEFAULT", "debug", "true")
        .start()?;
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    let [one, other] = boot_on(cloud, [&host, &host], &network)?;
    one.ping(&other)?;
    // The agent is at rest once two of its rounds have found nothing to do.
    let rounds = || {
        host.agent_log()
            .matches("completed. Processed ports")
            .count()
    };
    let before = rounds();
    lab::wait_until("the stock agent to be idle", || Ok(rounds() > before + 2))?;

    let broker = cloud.broker()?;
    let queues = || {
        let listing = broker.ctl(&["list_queues", "--silent", "name", "consumers"])?;
        let mut queues = Vec::from_iter(listing.lines().map(str::to_owned));
        queues.retain(|queue| !queue.ends_with("\t0"));
        queues.sort();
        Ok(queues)
    };
    let server = || {
        cloud.sql(
            "SELECT id, revision_number FROM neutron.standardattributes ORDER BY id;
                    SELECT started_at, resource_versions FROM neutron.agents",
        )
    };
    let before = (queues()?, server()?, all_flows(&host)?);
    let writes = Writes::from_now(&host)?;
    let wanted = [
        "2 port(s) would stay open",
        "it answers",
        "db.sock",
        "not checked",
        "No problem",
    ];
    let page = says(&host, "check", 0, &wanted)?;
    std::fs::write(cloud.logs().join("check.txt"), page)?;
    same("the verdict", &json_of(&host, "check", 0)?["fit"], true)?;

    let config = std::fs::read_to_string(host.config_file())?;
    let unmapped = format!("{config}[ovs]\nbridge_mappings =\n");
    std::fs::write(host.config_file(), unmapped)?;
    says(
        &host,
        "check",
        3,
        &[&one.port().id, "would be closed", "physnet1"],
    )?;
    writes.ensure_database_untouched()?;
    same("the changes of flows", writes.flow_changes(), [""; 0])?;
    same("the flows", all_flows(&host)?, before.2)?;
    same("the server's records", server()?, before.1)?;
    wait_for_value("the queues", before.0, queues)?;
    ensure!(!host.switch().run_dir().join("ferrule").exists());
    let late = host.boot(&network)?;
    late.ping(&one)?;
    late.unplug()?;

    std::fs::write(host.config_file(), config)?;
    super::stopped_traffic::under_openvswitch(cloud, &host, [&one, &other])
}

/// On a host that runs Ferrule with l2population, and is at rest.
pub(super) fn only_real_changes_are_listed(host: &Hypervisor) -> Result<()> {
    let listed = |outcome: &str| {
        let verdict = json_of(host, "check --listen 0", 0)?;
        let findings = verdict["findings"].as_array().into_iter().flatten();
        let findings = findings.filter(|it| it["outcome"] == outcome);
        anyhow::Ok(String::from_iter(
            findings.map(|it| format!("{}\n", it["detail"])),
        ))
    };
    same("the changes", listed("change")?, "")?;
    ensure!(!listed("notice")?.contains("uplink"));

    let config = std::fs::read_to_string(host.config_file())?;
    vsctl(
        host,
        "add-br br-spare -- set Bridge br-spare datapath_type=netdev",
    )?;
    let edits = "[agent]\nvxlan_udp_port = 8472\nl2_population = false\narp_responder = false\n\
                 [ovs]\nbridge_mappings = physnet1:br-phys1,spare:br-spare\n";
    std::fs::write(host.config_file(), format!("{config}{edits}"))?;
    let wanted = [
        "bridge br-spare gets the agent as its only controller",
        "bridge br-spare has no uplink port",
        "agent.vxlan_udp_port becomes 8472, and the running agent has 4789: VXLAN",
        "agent.l2_population becomes false, and the running agent has true: this host",
    ];
    let page = says(host, "check --listen 0", 0, &wanted)?;
    ensure!(
        !page.contains(['{', '}']) && !page.contains("another agent"),
        "{page}"
    );
    Ok(std::fs::write(host.config_file(), config)?)
}

pub fn a_check_names_each_problem(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    says(
        &host,
        "check",
        0,
        &[
            "bridge br-int is created",
            "bridge br-phys1 gets the agent as its only controller",
        ],
    )?;
    ensure!(host.switch().vsctl(&["br-exists", "br-int"]).is_err());

    let config = std::fs::read_to_string(host.config_file())?;
    let check_with = |lines: &str, phrases: &[&str]| {
        std::fs::write(host.config_file(), format!("{config}{lines}\n"))?;
        let said = says(&host, "check", 3, phrases)?;
        ensure!(!said.contains("hunter2"), "{said}");
        Ok(())
    };
    let url = config
        .lines()
        .find(|line| line.starts_with("transport_url"));
    let wrong_password = url.unwrap_or_default().replace(":guest@", ":hunter2@");
    check_with(
        &format!("[DEFAULT]\n{wrong_password}"),
        &["check the user, password", "the broker cannot be reached"],
    )?;
    check_with(
        "[agent]\nextensions = sfc",
        &["sfc is no extension", "not checked"],
    )?;
    check_with("[ovs]\nlocal_ip = 192.0.2.254", &["on no interface"])?;
    check_with(
        "[ovs]\nbridge_mappings = physnet1:br-absent",
        &["br-absent"],
    )?;
    check_with(
        "[DEFAULT]\nlog_file = /absent/agent.log",
        &["cannot write the log file"],
    )?;
    std::fs::write(host.config_file(), &config)?;

    // The stock agent leaves a port whose device has vanished as it is.
    let neutron = cloud.neutron();
    let stale = neutron.create_port(&neutron.network(NetworkType::Vlan)?, json!({}))?;
    vsctl(
        &host,
        &format!(
            "add-br br-int -- set Bridge br-int datapath_type=netdev {} -- set Port {} tag=5",
            add_port_line(&stale),
            stale.ovs_name()
        ),
    )?;
    says(&host, "check", 0, &[&stale.id, "is not open now"])?;

    host.switch().stop_ovsdb()?;
    comes_to_say(
        &host,
        "check",
        3,
        &["the switch or iptables cannot be read"],
    )
}
