//! What the tests of installing share.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Hypervisor, Systemd, venv, wait_for, workspace};

/// The path of the artifact whose name ends in `suffix`, such as `.deb`.
pub fn built(suffix: &str) -> Result<String> {
    let folder =
        env::var_os("FERRULE_PACKAGES").map_or(workspace().join("target/package"), Into::into);
    let files = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut paths = files.map(|file| file.path().to_string_lossy().into_owned());
    (paths.find(|path| path.ends_with(suffix))).with_context(|| {
        format!(
            "{} has no {suffix}: run `./dev package --test`",
            folder.display()
        )
    })
}

/// The `neutron` user, its folders and its sudo rule, and the host's options in /etc/neutron.
pub fn prepare_for_neutron(system: &Systemd, host: &Hypervisor) -> Result<()> {
    let config = host.switch().run_dir().join("neutron.conf");
    fs::copy(host.config_file(), &config)?;
    let (venv, config) = (venv(), config.display());
    let venv = venv.display();
    let script = format!("useradd --system --create-home --home-dir /var/lib/neutron neutron
         install -d -o neutron /var/log/neutron
         ln -s $(dirname {config}) /run/openvswitch
         mkdir -p /etc/neutron/plugins/ml2 /etc/neutron/agent.conf.d
         grep -v '^state_path\\|^lock_path' {config} >/etc/neutron/neutron.conf
         printf '[oslo_concurrency]\\nlock_path = /var/lib/neutron\\n' >/etc/neutron/plugins/ml2/openvswitch_agent.ini
         printf 'Defaults !fqdn\\nneutron ALL = NOPASSWD: ALL\\n' >/etc/sudoers.d/neutron
         ln -s {venv}/bin/privsep-helper /usr/bin");
    system.shell(&script).map(drop)
}

/// Debian's own unit and init script, in front of the lab's Neutron. Like Debian's package, it stops
/// its unit when it is removed.
pub fn install_debians_agent(system: &Systemd, host: &Hypervisor) -> Result<()> {
    prepare_for_neutron(system, host)?;
    let (venv, debian) = (venv(), workspace().join(".cache/stock"));
    let (venv, debian) = (venv.display(), debian.display());
    let script = format!(
        "mkdir -p /tmp/stock/DEBIAN /tmp/stock/usr/bin; cd /tmp/stock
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
pub fn main_pid(system: &Systemd) -> Result<String> {
    system.shell("systemctl show --value --property MainPID neutron-openvswitch-agent")
}

pub fn ensure_only(system: &Systemd, agent: Agent) -> Result<()> {
    let programs =
        system.shell("for pid in $(pgrep -u neutron); do readlink /proc/$pid/exe || :; done")?;
    let running = ["ferrule", "python"].map(|name| programs.contains(name));
    let wanted = [agent == Agent::Ferrule, agent == Agent::Stock];
    ensure!(running == wanted, "in place of {agent:?}: {programs}");
    Ok(())
}

/// Unpacks the archive on the host, and returns its top folder.
pub fn unpack_archive(host: &Hypervisor) -> Result<PathBuf> {
    let folder = host.switch().run_dir().to_string_lossy();
    let files = host.run(&["tar", "-xvf", &built(".tar.gz")?, "-C", &folder])?;
    let top = files.split('/').next().context("the archive is empty")?;
    Ok(host.switch().run_dir().join(top))
}

/// Has the host's later starts run this program in place of the tests' own build.
pub fn use_program(host: &Hypervisor, program: &Path) -> Result<()> {
    let launcher = host.switch().run_dir().join("launch");
    let script = format!("#!/bin/sh\nshift\nexec {program:?} \"$@\"\n");
    fs::write(&launcher, script)?;
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
    host.use_launcher(Some(launcher));
    Ok(())
}

fn cookies(host: &Hypervisor) -> Result<BTreeSet<String>> {
    let flows = host
        .switch()
        .ofctl(&["-OOpenFlow13", "dump-flows", "br-int"])?;
    let cookies = flows
        .split([' ', ','])
        .filter_map(|it| it.strip_prefix("cookie="));
    Ok(cookies.map(String::from).collect())
}

/// Waits until an agent that is just starting has replaced all the flows of br-int, or `is_alive` fails.
pub fn wait_for_flows_of(
    host: &Hypervisor,
    agent: Agent,
    is_alive: impl Fn() -> Result<()>,
) -> Result<()> {
    let (earlier, start) = (cookies(host).unwrap_or_default(), Instant::now());
    wait_for(&format!("{agent:?} to replace the flows"), || {
        is_alive()?;
        let now = cookies(host).unwrap_or_default();
        if agent == Agent::Stock && !now.is_empty() {
            // It sweeps old flows only at the first change after its first round.
            let change = format!("external_ids:prompt={}", start.elapsed().as_secs() / 4);
            host.switch()
                .vsctl(&["--no-wait", "set", "Interface", "br-int", &change])?;
        }
        Ok((!now.is_empty() && now.is_disjoint(&earlier)).then_some(()))
    })
}
