//! The agent as an ordinary user. All that is set up for it is in the host's own mount namespace.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, venv, workspace};
use tempfile::TempDir;

use super::scene::{Scene, choose_default, hybrid_host, shell};

/// Installs Ferrule where `nobody` can run it, wherever the source tree is.
pub struct Unprivileged {
    dir: String,
}

impl Unprivileged {
    pub fn new(host: &Hypervisor) -> Result<Self> {
        let dir = TempDir::new()?.keep().display().to_string();
        let program = env!("CARGO_BIN_EXE_ferrule");
        shell(
            host,
            &format!("chmod 755 {dir}; : >{dir}/ferrule; mount --bind '{program}' {dir}/ferrule"),
        )?;
        // Whatever this machine's sudoers.d allows, the test's user gets none of it.
        shell(host, "mount -t tmpfs -o mode=755 sudoers /etc/sudoers.d")?;
        host.set("agent", "root_helper", "sudo --non-interactive")?;
        Ok(Self { dir })
    }

    /// With the filters that Neutron ships, and no others.
    pub fn allow_rootwrap(&self, host: &Hypervisor) -> Result<()> {
        let (dir, venv) = (&self.dir, venv().display().to_string());
        let rootwrap = format!("{venv}/bin/neutron-rootwrap {dir}/rootwrap.conf");
        fs::write(
            format!("{dir}/rootwrap.conf"),
            format!(
                "[DEFAULT]\nfilters_path={dir}/rootwrap.d\nexec_dirs={dir},/usr/sbin,/usr/bin\n"
            ),
        )?;
        shell(
        host,
        &format!(
            "cp -r {venv}/etc/neutron/rootwrap.d {dir}
             printf 'Defaults !fqdn\nnobody ALL = (root) NOPASSWD: {rootwrap} *\n' >/etc/sudoers.d/neutron
             chmod 440 /etc/sudoers.d/neutron"
        ),
    )?;
        host.set("agent", "root_helper", &format!("sudo {rootwrap}"))
    }

    pub fn install_filters(&self) -> Result<()> {
        let filters = workspace().join("etc/rootwrap.d/ferrule.filters");
        fs::copy(filters, format!("{}/rootwrap.d/ferrule.filters", self.dir))?;
        Ok(())
    }

    /// `capabilities` are ambient, and spelled as for setpriv.
    pub fn launch_with(&self, host: &Hypervisor, capabilities: &str) -> Result<()> {
        let (dir, launcher) = (&self.dir, Path::new(&self.dir).join("launch"));
        let capabilities = ["-all", capabilities].join(",");
        let capabilities = capabilities.trim_end_matches(',');
        let script = format!(
            "#!/bin/sh -e\ninstall -m 644 \"$4\" {dir}/agent.ini\n\
             exec setpriv --reuid nobody --regid nogroup --clear-groups --inh-caps {capabilities} \
             --ambient-caps {capabilities} {dir}/ferrule run --config-file {dir}/agent.ini\n"
        );
        fs::write(&launcher, script)?;
        fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
        host.use_launcher(Some(launcher));
        Ok(())
    }
}

/// Makes a program look uninstalled on this host.
pub fn hide(host: &Hypervisor, program: &str) -> Result<()> {
    shell(host, &format!("mount --bind /dev/null /usr/sbin/{program}")).map(drop)
}

fn ensure_refuses_to_start(host: &Hypervisor, phrases: &[&str]) -> Result<()> {
    let earlier = host.agent_log().len();
    host.spawn_agent()?;
    let status = host.wait_for_agent_exit()?.status;
    let log = host.agent_log().split_off(earlier);
    ensure!(
        status.code() == Some(1) && phrases.iter().all(|phrase| log.contains(phrase)),
        "{status}, without {phrases:?}: {log}"
    );
    Ok(())
}

fn ensure_not_root(host: &Hypervisor) -> Result<()> {
    let user = host.run(&["ps", "-o", "user=", "-p", &host.agent_pid()?.to_string()])?;
    ensure!(user == "nobody", "the agent runs as {user}");
    Ok(())
}

pub fn runs_unprivileged_with_ambient_capabilities(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule)
        .ovsdb_over_tcp()
        .build()?;
    let user = Unprivileged::new(&host)?;
    user.launch_with(&host, "+net_admin")?;
    ensure_refuses_to_start(
        &host,
        &[
            "lacks CAP_NET_RAW:",
            "root_helper",
            "a password is required",
        ],
    )?;

    user.launch_with(&host, "+net_admin,+net_raw")?;
    hide(&host, "ipset")?;
    ensure_refuses_to_start(&host, &["cannot find ipset"])?;
    host.run(&["umount", "/usr/sbin/ipset"])?;
    choose_default(&host, "legacy")?;
    ensure_refuses_to_start(&host, &["can't open lock file"])?;
    choose_default(&host, "nft")?;
    ensure!(
        host.switch().vsctl(&["br-exists", "br-int"]).is_err(),
        "an agent that refused to start touched the switch"
    );

    host.start_agent()?;
    ensure_not_root(&host)?;
    host.wait_for_log("with the agent's own capabilities")?;
    Scene::new(cloud, &host)?.ensure_enforced()
}

pub fn runs_unprivileged_through_sudo_and_rootwrap(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule)
        .ovsdb_over_tcp()
        .build()?;
    let user = Unprivileged::new(&host)?;
    let dir = &user.dir;
    user.allow_rootwrap(&host)?;
    user.launch_with(&host, "")?;
    ensure_refuses_to_start(
        &host,
        &[
            "Unauthorized command",
            "CAP_NET_ADMIN and CAP_NET_RAW",
            "ferrule.filters",
        ],
    )?;

    user.install_filters()?;
    host.start_agent()?;
    ensure_not_root(&host)?;
    let helpers = || {
        host.run(&[
            "pgrep",
            "--euid",
            "root",
            "--full",
            "--exact",
            &format!("{dir}/ferrule netfilter-helper"),
        ])
    };
    let helper = helpers()?;
    let scene = Scene::new(cloud, &host)?;
    scene.ensure_enforced()?;
    ensure!(
        helpers()? == helper && helper.lines().count() == 1,
        "there is not one lasting helper"
    );

    super::revoking::the_other_end_can_reopen(cloud, &host, &scene)?;

    host.run(&["kill", "-KILL", &helper])?;
    scene.admit_outsider(cloud)?;
    ensure!(helpers()? != helper);
    host.kill_agent();
    lab::wait_until(
        "the helper to end with the agent",
        || Ok(helpers().is_err()),
    )
}
