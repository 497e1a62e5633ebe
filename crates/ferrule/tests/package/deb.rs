//! The Debian package, beside Debian's unit.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, NetworkType, Stream, Systemd, Test, wait_until};

use crate::support::{built, ensure_only, install_debians_agent, main_pid};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        the_package_replaces_the_stock_agent_and_its_removal_restores_it,
    )]
}

fn the_package_replaces_the_stock_agent_and_its_removal_restores_it(cloud: &Cloud) -> Result<()> {
    let install = format!("dpkg --install {}", built(".deb")?);
    let host = (cloud.host(Agent::Stock).ovsdb_over_tcp())
        .set("securitygroup", "firewall_driver", "iptables_hybrid")
        .set("agent", "root_helper", "sudo")
        .build()?;
    let system = Systemd::boot(&host)?;
    install_debians_agent(&system, &host)?;
    lab::wait_for("the stock agent to report", || host.agent_record())?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let (one, other) = (host.boot(&network)?, host.boot(&network)?);
    one.ping(&other)?;
    let files = "find /etc/neutron -type f | sort | xargs sha256sum";
    let (files_before, stock_pid) = (system.shell(files)?, main_pid(&system)?);

    let unbuilt = "/etc/neutron/agent.conf.d/sfc.conf";
    let said = system.shell(&format!(
        "printf '[agent]\\nextensions = sfc\\n' >{unbuilt}; {install}; rm {unbuilt}; dpkg --remove ferrule"
    ))?;
    ensure!(said.contains("sfc is no extension"), "{said}");
    ensure!(
        main_pid(&system)? == stock_pid,
        "the stock agent was disturbed"
    );

    let stream = Stream::start(&one, &other)?;
    let said = system.shell(&install)?;
    ensure!(said.contains("Ferrule has taken over"), "{said}");
    ensure_only(&system, Agent::Ferrule)?;
    wait_until("Ferrule to be ready", || {
        system.shell("ferrule status").map(|_| true)
    })?;
    stream.finish()?.ensure_no_loss()?;
    host.boot(&network)?.ping(&one)?;
    system.shell(
        "grep -q 'Ferrule .* is starting' /var/log/neutron/neutron-openvswitch-agent.log
         zgrep -q history /usr/share/man/man1/ferrule-explain.1.gz
         bash -ec '. /usr/share/bash-completion/completions/ferrule; complete -p ferrule'",
    )?;

    for restart in [
        "systemctl restart neutron-openvswitch-agent",
        &install,
        "mkdir /etc/systemd/system/ferrule.service.d
         printf '[Service]\\nWatchdogSec=3\\nTimeoutAbortSec=1\\n' >/etc/systemd/system/ferrule.service.d/hasty.conf
         systemctl daemon-reload; systemctl restart ferrule",
        "systemctl kill --signal STOP ferrule",
    ] {
        let before = main_pid(&system)?;
        system.shell(restart)?;
        wait_until(&format!("a new Ferrule after {restart}"), || {
            system.shell("systemctl is-active ferrule")?;
            Ok(main_pid(&system)? != before)
        })?;
        ensure_only(&system, Agent::Ferrule)?;
    }
    let barks =
        system.shell("sleep 7; journalctl --unit ferrule --grep 'Watchdog timeout' --quiet")?;
    ensure!(barks.lines().count() == 1, "{barks}");

    system.shell("dpkg --remove ferrule; systemctl is-enabled neutron-openvswitch-agent")?;
    host.boot(&network)?.ping(&one)?;
    ensure_only(&system, Agent::Stock)?;
    ensure!(
        system.shell(files)? == files_before,
        "a config file changed"
    );

    system.shell(&format!(
        "{install}; dpkg --remove stock; systemctl is-active ferrule"
    ))?;
    ensure!(
        system.shell("ferrule-swap out").is_err(),
        "the last agent was stopped"
    );
    ensure_only(&system, Agent::Ferrule)?;
    host.boot(&network)?.ping(&one)
}
