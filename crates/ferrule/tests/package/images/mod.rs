//! The recipes of packaging/images, built on a stand-in for each tool's image and run as the tool would.

mod deployments;

use anyhow::{Result, ensure};
use lab::{
    Agent, Cloud, Container, Hypervisor, Images, NetworkType, Stream, Test, venv, wait_until,
    workspace,
};

use self::deployments::Deployment;
use crate::support::{unpack_archive, wait_for_flows_of};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(kollas_image_takes_over_and_rolls_back),
        Test::shared(helms_image_takes_over_and_rolls_back),
    ]
}

fn kollas_image_takes_over_and_rolls_back(cloud: &Cloud) -> Result<()> {
    roll_out_and_back(cloud, Deployment::kolla)
}

fn helms_image_takes_over_and_rolls_back(cloud: &Cloud) -> Result<()> {
    roll_out_and_back(cloud, Deployment::helm)
}

/// Makes the images `stock`, `standby` and `ferrule`.
fn build(host: &Hypervisor, tool: &Deployment) -> Result<Images> {
    let (images, Deployment { layout, recipe, .. }) = (Images::new(host)?, tool);
    let (workspace, venv) = (workspace(), venv());
    let script = format!(
        "{workspace:?}/crates/ferrule/tests/package/images/make-base {layout} {workspace:?} {venv:?}
         for target in standby ferrule; do
             buildah build --pull-never --file share/ferrule/images/{recipe}.Containerfile \
                 --build-arg BASE=stock --target $target --tag $target .
         done"
    );
    images.shell(&unpack_archive(host)?, &script)?;
    Ok(images)
}

fn roll_out_and_back(cloud: &Cloud, deploy: fn(&Hypervisor) -> Result<Deployment>) -> Result<()> {
    let host = cloud.host(Agent::Stock).ovsdb_over_tcp();
    let host = (host.set("securitygroup", "firewall_driver", "iptables_hybrid")).build()?;
    let tool = deploy(&host)?;
    let (images, flags) = (build(&host, &tool)?, &tool.flags);
    let start = |image, agent| -> Result<Container> {
        let container = images.run(image, &tool.spec)?;
        wait_for_flows_of(&host, agent, || container.ensure_running())?;
        Ok(container)
    };

    let stock = start("stock", Agent::Stock)?;
    lab::wait_for("the stock agent to report", || host.agent_record())?;
    let network = cloud.neutron().network(NetworkType::Vxlan)?;
    let (one, other) = (host.boot(&network)?, host.boot(&network)?);
    let stream = Stream::start(&one, &other)?;
    stock.exec(&tool.probe)?;
    stock.stop()?;
    let standby = start("standby", Agent::Stock)?;
    standby.exec(&format!("ferrule check --listen 0 {flags}"))?;
    standby.stop()?;

    tool.without_a_firewall(|| {
        let refused = images.run("ferrule", &tool.spec)?;
        let (code, log) = (refused.wait_for_exit()?.status.code(), refused.log());
        let names_the_option = log.contains("accept_on_takeover = unfiltered_ports");
        ensure!(code == Some(3) && names_the_option, "{code:?}: {log}");
        Ok(())
    })?;

    let ferrule = start("ferrule", Agent::Ferrule)?;
    wait_until("Ferrule to be ready", || {
        ferrule.exec("ferrule status").map(|_| true)
    })?;
    stream.finish()?.ensure_no_loss()?;
    ferrule.exec(&tool.probe)?;
    ferrule.exec(
        "pgrep --uid neutron --full '^neutron-openvswitch-agent '
         pgrep --uid root --full '^[/a-z]*/ferrule netfilter-helper'",
    )?;
    let late = host.boot(&network)?;
    let stream = Stream::start(&one, &other)?;
    let revoked = Stream::start(&late, &one)?;

    // As if it had been killed between removing a member and cutting that member's connections.
    ferrule.kill()?;
    let late = late.ip()?;
    let remove =
        format!("for set in $(ipset list -n | grep NIPv4); do ipset del $set {late}; done");
    host.run(&["sh", "-ec", &remove])?;
    let standby = start("standby", Agent::Stock)?;
    drop(revoked);
    standby.exec(&tool.probe)?;
    let (log, source) = (standby.log(), format!("-s {late} "));
    let mut forgotten = log
        .lines()
        .filter(|it| it.starts_with("Deleted ") || it.starts_with("Cut "))
        .peekable();
    ensure!(
        forgotten.peek().is_some() && forgotten.all(|it| it.contains(&source)),
        "the connections of {late} alone should have ended: {log}"
    );
    stream.finish()?.ensure_no_loss()?;
    host.boot(&network)?.ping(&one)
}
