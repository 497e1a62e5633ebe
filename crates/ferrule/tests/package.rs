//! What `./dev package --test` built, installed on a host of the lab.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, NetworkType, Stream, Systemd, Test, venv, wait_until, workspace};

fn main() -> std::process::ExitCode {
    let tests = vec![
        Test::shared(the_package_replaces_the_stock_agent_and_its_removal_restores_it),
        Test::shared(what_cargo_installs_wires_a_guest),
    ];
    lab::run_tests(env!("CARGO_BIN_EXE_ferrule"), tests)
}

fn built(variable: &str) -> Result<String> {
    env::var(variable).with_context(|| format!("{variable}: run `./dev package --test`"))
}

/// Debian's own unit and init script, in front of the lab's Neutron. Like Debian's package, it stops
/// its unit when it is removed.
fn install_the_stock_agent(system: &Systemd, config: &str) -> Result<()> {
    let (venv, debian) = (venv(), workspace().join(".cache/stock"));
    let (venv, debian) = (venv.display(), debian.display());
    let script = format!(
        "useradd --system --create-home --home-dir /var/lib/neutron neutron
         install -d -o neutron /var/log/neutron
         ln -s $(dirname {config}) /run/openvswitch
         mkdir -p /etc/neutron/plugins/ml2 /etc/neutron/agent.conf.d
         grep -v '^state_path\\|^lock_path' {config} >/etc/neutron/neutron.conf
         printf '[oslo_concurrency]\\nlock_path = /var/lib/neutron\\n' >/etc/neutron/plugins/ml2/openvswitch_agent.ini
         printf 'Defaults !fqdn\\nneutron ALL = NOPASSWD: ALL\\n' >/etc/sudoers.d/neutron
         ln -s {venv}/bin/privsep-helper /usr/bin
         mkdir -p /tmp/stock/DEBIAN /tmp/stock/usr/bin; cd /tmp/stock
         cp -r {debian}/etc .; mkdir lib; cp -r {debian}/lib/systemd lib
         ln -s {venv}/bin/neutron-openvswitch-agent usr/bin
         printf 'Package: stock\\nVersion: 1\\nArchitecture: all\\nMaintainer: lab\\nDescription: d\\n' >DEBIAN/control
         printf '#!/bin/sh\\ninvoke-rc.d neutron-openvswitch-agent stop\\n' >DEBIAN/prerm; chmod +x DEBIAN/prerm
         dpkg-deb --build . /tmp/stock.deb; dpkg --install /tmp/stock.deb
         systemctl daemon-reload
         systemctl enable --now neutron-openvswitch-agent"
    );
    system.shell(&script).map(drop)
}

/// The main process of the unit that has the stock agent's name.
fn main_pid(system: &Systemd) -> Result<String> {
    system.shell("systemctl show --value --property MainPID neutron-openvswitch-agent")
}

fn ensure_only(system: &Systemd, agent: Agent) -> Result<()> {
    let programs =
        system.shell("for pid in $(pgrep -u neutron); do readlink /proc/$pid/exe || :; done")?;
    let running = ["ferrule", "python"].map(|name| programs.contains(name));
    let wanted = [agent == Agent::Ferrule, agent == Agent::Stock];
    ensure!(running == wanted, "in place of {agent:?}: {programs}");
    Ok(())
}

fn the_package_replaces_the_stock_agent_and_its_removal_restores_it(cloud: &Cloud) -> Result<()> {
    let install = format!("dpkg --install {}", built("FERRULE_PACKAGE")?);
    let host = (cloud.host(Agent::Stock).ovsdb_over_tcp())
        .set("securitygroup", "firewall_driver", "iptables_hybrid")
        .set("agent", "root_helper", "sudo")
        .build()?;
    let config = host.switch().run_dir().join("neutron.conf");
    fs::copy(host.config_file(), &config)?;
    let system = Systemd::boot(&host)?;
    install_the_stock_agent(&system, &config.to_string_lossy())?;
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

fn what_cargo_installs_wires_a_guest(cloud: &Cloud) -> Result<()> {
    let (program, host) = (
        built("FERRULE_INSTALLED")?,
        cloud.host(Agent::Ferrule).build()?,
    );
    let launcher = host.switch().run_dir().join("launch");
    fs::write(
        &launcher,
        format!("#!/bin/sh\nshift\nexec '{program}' \"$@\"\n"),
    )?;
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
    host.use_launcher(Some(launcher));
    host.start_agent()?;
    ensure!(fs::read_link(format!("/proc/{}/exe", host.agent_pid()?))? == *program);
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    host.boot(&network)?.ping(&host.boot(&network)?)
}
