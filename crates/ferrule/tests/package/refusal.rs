//! The unit and `ferrule-swap`, when the agent refuses a takeover.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, NetworkType, Systemd, Test, json, wait_until};

use crate::support::{built, ensure_only, install_debians_agent, main_pid};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        a_refusal_is_final_and_an_acceptance_lasts_for_one_start,
    )]
}

fn a_refusal_is_final_and_an_acceptance_lasts_for_one_start(cloud: &Cloud) -> Result<()> {
    let host = (cloud.host(Agent::Stock).ovsdb_over_tcp())
        .set("securitygroup", "firewall_driver", "openvswitch")
        .set("agent", "root_helper", "sudo")
        .set("agent", "accept_on_takeover", "closed_ports")
        .build()?;
    let (neutron, system) = (cloud.neutron(), Systemd::boot(&host)?);
    install_debians_agent(&system, &host)?;
    lab::wait_for("the stock agent to report", || host.agent_record())?;
    // The stock agent passes replies to this group, and Ferrule would not.
    let stateless = neutron.create("security_group", json!({"stateful": false}))?;
    let network = neutron.network(NetworkType::Vlan)?;
    let _guest = host.boot_with(&network, json!({"security_groups": [stateless["id"]]}))?;

    let said = system.shell(&format!("dpkg --install {}", built(".deb")?))?;
    ensure!(said.contains("nothing was changed"), "{said}");
    ensure_only(&system, Agent::Stock)?;

    let said = system.shell(
        "mkdir /etc/systemd/system/ferrule.service.d; cd /etc/systemd/system/ferrule.service.d
         printf '[Service]\\nExecStartPre=/bin/false\\n' >broken.conf; systemctl daemon-reload
         ferrule-swap in --accept-stopped-traffic || :
         rm broken.conf; systemctl daemon-reload",
    )?;
    ensure!(said.contains("so all is as before"), "{said}");
    wait_until("the stock agent to be back", || {
        ensure_only(&system, Agent::Stock).map(|()| true)
    })?;

    // Past the check, and for longer than the unit waits before a restart.
    let state = system.shell(
        "! systemctl start ferrule 2>/dev/null; sleep 4
         systemctl show --property ActiveState,ExecMainStatus,NRestarts ferrule | sort | xargs",
    )?;
    let wanted = "ActiveState=failed ExecMainStatus=3 NRestarts=0";
    ensure!(state == wanted, "{state}");

    let accepted = || {
        let file = format!("/proc/{}/environ", main_pid(&system)?);
        system.shell(&format!(
            "tr '\\0' '\\n' <{file} | sed -n s/^OS_AGENT__ACCEPT_ON_TAKEOVER=//p"
        ))
    };
    let said = system.shell("ferrule-swap in --accept-stopped-traffic")?;
    ensure!(said.contains("Ferrule has taken over"), "{said}");
    wait_until("Ferrule to be ready", || {
        system.shell("ferrule status").map(|_| true)
    })?;
    ensure!(
        accepted()? == "closed_ports,stopped_traffic",
        "{}",
        accepted()?
    );
    system.shell("systemctl restart ferrule")?;
    ensure!(accepted()?.is_empty(), "the acceptance outlasted its start");
    ensure_only(&system, Agent::Ferrule)
}
