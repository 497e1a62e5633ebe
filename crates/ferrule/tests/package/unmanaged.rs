//! The ways to install that bring no unit.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Test, venv};

use crate::support::{built, unpack_archive, use_program};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(the_archive_wires_a_guest_and_every_package_has_its_binary),
        Test::shared(the_wheel_wires_a_guest_and_leaves_neutrons_program_alone),
        Test::shared(what_cargo_installs_wires_a_guest),
    ]
}

fn wires_a_guest(cloud: &Cloud, host: &Hypervisor, program: &Path) -> Result<()> {
    use_program(host, program)?;
    host.start_agent()?;
    ensure!(fs::read_link(format!("/proc/{}/exe", host.agent_pid()?))? == program);
    let network = cloud.neutron().network(NetworkType::Vlan)?;
    host.boot(&network)?.ping(&host.boot(&network)?)
}

fn the_archive_wires_a_guest_and_every_package_has_its_binary(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    let top = unpack_archive(&host)?;
    let (deb, rpm, wheel) = (built(".deb")?, built(".rpm")?, built(".whl")?);
    let script = format!(
        "cd $(dirname {deb}); test $(sha256sum --check SHA256SUMS | grep -c ': OK') = 4
         cd {top:?}; test -s share/doc/ferrule/docs/installing.md
         dpkg-deb --fsys-tarfile {deb} | tar -xO ./usr/bin/ferrule | cmp - bin/ferrule
         rpm2archive - <{rpm} | tar -xzO ./usr/bin/ferrule | cmp - bin/ferrule
         python -m zipfile --extract {wheel} wheel; cmp wheel/*.data/scripts/ferrule bin/ferrule"
    );
    host.run(&["sh", "-ec", &script])?;
    wires_a_guest(cloud, &host, &top.join("bin/ferrule"))
}

fn the_wheel_wires_a_guest_and_leaves_neutrons_program_alone(cloud: &Cloud) -> Result<()> {
    let host = cloud.host(Agent::Ferrule).build()?;
    let own = host.switch().run_dir().join("venv");
    let shell = |script: &str| host.run(&["sh", "-ec", &format!("cd {own:?}; {script}")]);
    fs::create_dir(&own)?;
    let stock = venv().join("bin/neutron-openvswitch-agent");
    shell(&format!("python -m venv --without-pip .; cp {stock:?} bin"))?;
    let files = "find . -type f -exec sha256sum {} + | sort";
    let (before, pip) = (shell(files)?, "pip --python bin/python");

    shell(&format!("{pip} install --no-index {}", built(".whl")?))?;
    shell(&format!(
        "cmp {stock:?} bin/neutron-openvswitch-agent; test -s share/ferrule/ferrule.filters"
    ))?;
    wires_a_guest(cloud, &host, &own.join("bin/ferrule"))?;
    shell(&format!("{pip} uninstall --yes ferrule"))?;
    let after = shell(files)?;
    ensure!(
        after == before,
        "the virtualenv had {before}, and has {after}"
    );
    Ok(())
}

fn what_cargo_installs_wires_a_guest(cloud: &Cloud) -> Result<()> {
    let program = env::var("FERRULE_INSTALLED").context("run `./dev package --test`")?;
    wires_a_guest(
        cloud,
        &cloud.host(Agent::Ferrule).build()?,
        program.as_ref(),
    )
}
