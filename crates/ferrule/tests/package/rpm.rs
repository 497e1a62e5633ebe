//! The RPM, beside a stand-in for RDO's unit.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Stream, Systemd, Test, venv, wait_until};

use crate::support::{built, ensure_only, main_pid, prepare_for_neutron, wait_for_flows_of};

const UNIT: &str = "neutron-openvswitch-agent.service";
const FLAGS: &str = "--config-file /usr/share/neutron/neutron-dist.conf \
    --config-file /etc/neutron/neutron.conf \
    --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini \
    --config-dir /etc/neutron/conf.d/common \
    --config-dir /etc/neutron/conf.d/neutron-openvswitch-agent \
    --log-file /var/log/neutron/openvswitch-agent.log";
/// This machine's libraries are not in rpm's database.
const RPM: &str = "rpm --nodeps";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        the_rpm_replaces_rdos_agent_and_its_removal_restores_it,
    )]
}

fn install_rdos_agent(system: &Systemd, host: &Hypervisor) -> Result<()> {
    prepare_for_neutron(system, host)?;
    // RDO's has a double space too.
    let (venv, flags) = (venv(), FLAGS.replacen(" --", "  --", 1));
    let script = format!(
        "mkdir -p /usr/share/neutron /etc/neutron/conf.d/common /etc/neutron/conf.d/neutron-openvswitch-agent
         touch /usr/share/neutron/neutron-dist.conf
         ln -s {venv:?}/bin/neutron-openvswitch-agent /usr/bin
         cd /usr/bin; printf '#!/bin/sh\\nid -u >>/run/bridge-firewall\\n' >neutron-enable-bridge-firewall.sh
         chmod +x neutron-enable-bridge-firewall.sh
         cd /usr/lib/systemd/system
         printf '%s\\n' [Service] Type=oneshot RemainAfterExit=yes ExecStart=true >openvswitch.service
         printf '%s\\n' [Unit] Requires=openvswitch.service [Service] User=neutron \
             'ExecStart=/usr/bin/neutron-openvswitch-agent {flags}' \
             PrivateTmp=true KillMode=process Restart=on-failure TimeoutStopSec=10 \
             [Install] WantedBy=multi-user.target >{UNIT}
         systemctl daemon-reload
         systemctl enable --now {UNIT}"
    );
    system.shell(&script).map(drop)
}

/// While the administrator's `file` holds `lines`, the swap is refused.
fn ensure_refused_with(system: &Systemd, file: &str, lines: &str) -> Result<()> {
    let before = main_pid(system)?;
    let said = system.shell(&format!(
        "cd /etc/systemd/system; mkdir -p $(dirname {file}); printf '%s\\n' [Service] {lines} >{file}
         systemctl daemon-reload
         ferrule-swap in || :
         rm {file}; systemctl daemon-reload"
    ))?;
    ensure!(said.contains("its flags are unknown"), "{file}: {said}");
    ensure!(main_pid(system)? == before, "the agent was disturbed");
    Ok(())
}

fn the_rpm_replaces_rdos_agent_and_its_removal_restores_it(cloud: &Cloud) -> Result<()> {
    let host = (cloud.host(Agent::Stock).ovsdb_over_tcp())
        .set("securitygroup", "firewall_driver", "iptables_hybrid")
        .set("agent", "root_helper", "sudo")
        .build()?;
    let (system, package) = (Systemd::boot(&host)?, built(".rpm")?);
    install_rdos_agent(&system, &host)?;
    lab::wait_for("the stock agent to report", || host.agent_record())?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let (one, other) = (host.boot(&network)?, host.boot(&network)?);
    let (stream, stock_pid) = (Stream::start(&one, &other)?, main_pid(&system)?);

    system.shell(&format!("{RPM} --install {package}"))?;
    ensure!(main_pid(&system)? == stock_pid, "installing swapped");
    let more = format!("ExecStart= 'ExecStart=/usr/bin/neutron-openvswitch-agent {FLAGS} --debug'");
    ensure_refused_with(&system, &format!("{UNIT}.d/more.conf"), &more)?;
    let in_a_venv =
        format!("'ExecStart=/openstack/venvs/neutron/bin/neutron-openvswitch-agent {FLAGS}'");
    ensure_refused_with(&system, UNIT, &in_a_venv)?;

    let said = system.shell("ferrule-swap in")?;
    ensure!(said.contains("Ferrule has taken over"), "{said}");
    // What openstack-ansible leaves when it writes its unit through the alias.
    ensure_refused_with(
        &system,
        "ferrule.service.d/theirs.conf",
        &format!("ExecStart= {in_a_venv}"),
    )?;
    let is_ready = || {
        wait_until("Ferrule to be ready", || {
            system.shell("ferrule status").map(|_| true)
        })
    };
    is_ready()?;
    ensure_only(&system, Agent::Ferrule)?;
    let first_pid = main_pid(&system)?;
    let command = system.shell(&format!("xargs -0 </proc/{first_pid}/cmdline"))?;
    ensure!(
        command == format!("/usr/bin/ferrule run {FLAGS}"),
        "{command}"
    );
    let users = system.shell("cat /run/bridge-firewall")?;
    ensure!(users == "0", "bridge netfilter was enabled by {users:?}");

    system.shell(&format!(
        "{RPM} --reinstall {package}; systemctl is-active ferrule"
    ))?;
    ensure!(
        main_pid(&system)? != first_pid,
        "the upgrade did not restart it"
    );
    is_ready()?;
    ensure_only(&system, Agent::Ferrule)?;
    stream.finish()?.ensure_no_loss()?;
    host.boot(&network)?.ping(&one)?;

    let stream = Stream::start(&one, &other)?;
    system.shell(&format!(
        "{RPM} --erase ferrule; systemctl is-enabled {UNIT}; test ! -e /usr/libexec/ferrule"
    ))?;
    wait_for_flows_of(&host, Agent::Stock, || ensure_only(&system, Agent::Stock))?;
    stream.finish()?.ensure_no_loss()?;
    host.boot(&network)?.ping(&one)
}
