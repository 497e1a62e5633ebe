//! Nova's actions, each checked by the guest's traffic and against its recording.

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, Server, Timeline};

use crate::scene::{Scene, traces, wait_for_traces};
use crate::traffic::Link;

/// The most pings, of a hundred a second, that a live migration may lose on one network. That
/// takes in QEMU's pause, which is long under emulation.
fn most_lost(agents: [Agent; 2]) -> usize {
    match agents {
        [Agent::Ferrule, Agent::Ferrule] => 50,
        // The stock agent looks at its ports every two seconds, and may have to be prompted.
        _ => 1500,
    }
}

pub fn a_port_follows_its_guest(cloud: &Cloud, firewall: &str) -> Result<()> {
    let scene = Scene::start(cloud, firewall, Agent::Ferrule)?;
    let [first, second] = scene.hosts.each_ref();
    let before = [traces(first)?, traces(second)?];
    let timeline = Timeline::watch(cloud, &[first, second])?;

    let action = timeline.action("boot", first);
    let (server, link) = scene.boot()?;
    let mut boots = vec![link.ensure_working()?];
    action.ensure_as_recorded(&link.port)?;
    ensure!(traces(first)? != before[0], "the port has left no trace");
    let mut ensure_booted_anew = |host| {
        scene.wait_until_active(&link.port, host)?;
        let boot = link.ensure_working()?;
        ensure!(!boots.contains(&boot), "the guest has not booted again");
        boots.push(boot);
        Ok(())
    };

    let spare = scene.spare_link()?;
    let action = timeline.action("attach", first);
    server.attach(&spare.port)?;
    spare.ensure_working().context("on the attached port")?;
    action.ensure_as_recorded(&spare.port)?;

    for hosts in [[first, second], [second, first]] {
        let action = timeline.migration("live migration", hosts);
        live_migrate(
            &scene,
            &server,
            [&link, &spare],
            hosts[1],
            [Agent::Ferrule; 2],
        )?;
        action.ensure_as_recorded(&link.port)?;
    }
    wait_for_traces(second, &before[1]).context("after the guest's visit")?;

    let action = timeline.action("detach", first);
    server.detach(&spare.port)?;
    action.ensure_as_recorded(&spare.port)?;
    cloud.neutron().wait_for_status(&spare.port, "DOWN")?;

    let action = timeline.action("hard reboot", first);
    server.hard_reboot()?;
    ensure_booted_anew(first).context("after a hard reboot")?;
    action.ensure_as_recorded(&link.port)?;

    let action = timeline.action("stop", first);
    server.stop()?;
    action.ensure_as_recorded(&link.port)?;
    let action = timeline.action("start", first);
    server.start()?;
    ensure_booted_anew(first).context("after a start")?;
    action.ensure_as_recorded(&link.port)?;

    let action = timeline.migration("cold migration", [first, second]);
    server.cold_migrate(second)?;
    ensure_booted_anew(second).context("after a cold migration")?;
    action.ensure_as_recorded(&link.port)?;

    let action = timeline.action("soft reboot", second);
    server.soft_reboot()?;
    ensure_booted_anew(second).context("after a soft reboot")?;
    action.ensure_as_recorded(&link.port)?;

    let action = timeline.action("delete", second);
    server.delete()?;
    action.ensure_as_recorded(&link.port)?;
    wait_for_traces(first, &before[0])?;
    wait_for_traces(second, &before[1])
}

pub fn a_guest_visits_a_stock_host(cloud: &Cloud, firewall: &str) -> Result<()> {
    let scene = Scene::start(cloud, firewall, Agent::Stock)?;
    let [ours, stock] = scene.hosts.each_ref();
    let before = traces(ours)?;
    let (server, link) = scene.boot()?;
    let spare = scene.spare_link()?;
    link.ensure_working()?;
    server.attach(&spare.port)?;
    spare.ensure_working()?;

    let links = [&link, &spare];
    live_migrate(
        &scene,
        &server,
        links,
        stock,
        [Agent::Ferrule, Agent::Stock],
    )?;
    live_migrate(&scene, &server, links, ours, [Agent::Stock, Agent::Ferrule])?;
    for host in [stock, ours] {
        server.cold_migrate(host)?;
        for link in links {
            scene.wait_until_active(&link.port, host)?;
            link.ensure_working().context("after a cold migration")?;
        }
    }
    server.delete()?;
    wait_for_traces(ours, &before)
}

fn live_migrate(
    scene: &Scene,
    server: &Server,
    links: [&Link; 2],
    target: &Hypervisor,
    agents @ [from, to]: [Agent; 2],
) -> Result<()> {
    let traffic = [links[0].start_traffic()?, links[1].start_traffic()?];
    server.live_migrate(target)?;
    if to == Agent::Stock {
        (links.iter()).try_for_each(|link| scene.prompt_stock_agent(&link.port))?;
    }
    for (link, traffic) in links.into_iter().zip(traffic) {
        let what = format!("Live migration from {from:?} to {to:?} on {}", link.name);
        scene.wait_until_active(&link.port, target)?;
        let loss = traffic.finish().context(what.clone())?;
        let (lost, sent, duplicates) = (loss.lost, loss.sent, loss.duplicates);
        println!("{what}: {lost} of {sent} pings lost, {duplicates} duplicated");
        ensure!(lost <= most_lost(agents), "{what} lost {lost} pings");
        let is_brief = duplicates <= most_lost(agents);
        ensure!(is_brief, "{what} duplicated {duplicates} pings");
    }
    links
        .iter()
        .try_for_each(|link| link.ensure_working().map(drop))
}
