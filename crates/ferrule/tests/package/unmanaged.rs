//! The ways to install that bring no unit.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, NetworkType, Test};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(what_cargo_installs_wires_a_guest)]
}

fn what_cargo_installs_wires_a_guest(cloud: &Cloud) -> Result<()> {
    let (program, host) = (
        env::var("FERRULE_INSTALLED").context("run `./dev package --test`")?,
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
