//! Ferrule and the stock agent replace each other under traffic.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, Test, wait_until, wait_until_within};

use super::full_host::{FullHost, Size};
use super::scene::{Grant, Scene};
use super::support::filter_rules;
use crate::support::{Log, all_flows, is_oldest_neutron, same, vsctl};

/// The stock agent's first pass over a full host, on a loaded machine.
const FIRST_PASS: Duration = Duration::from_secs(240);

pub fn tests() -> Vec<Test> {
    vec![
        // Its 500 ports would keep the server from every other test.
        Test::exclusive(a_full_host_has_few_flows_and_is_handed_back_and_taken_over_without_loss),
        Test::shared(a_small_host_has_few_flows_and_is_handed_back_and_taken_over_without_loss),
        Test::shared(what_the_stock_agent_wired_is_taken_over_without_loss),
    ]
}

fn what_the_stock_agent_wired_is_taken_over_without_loss(cloud: &Cloud) -> Result<()> {
    let scene = Scene::start_with(cloud, Agent::Stock, |host| host)?;
    replace_agents(&scene, Agent::Ferrule, Grant::Rule)?;
    // The tests of fuller hosts hand them back, and cannot fill one on the kernel's datapath.
    match lab::on_kernel_datapath() {
        true => hand_back(&scene, Grant::Member),
        false => Ok(()),
    }
}

fn hand_back(scene: &Scene, grant: Grant) -> Result<()> {
    // Otherwise the stock agent does not look at ip6tables.
    let sysctl = ["sysctl", "-w", "net.ipv6.conf.default.disable_ipv6=0"];
    scene.hybrid.run(&sysctl)?;
    replace_agents(scene, Agent::Stock, grant)
}

fn a_full_host_has_few_flows_and_is_handed_back_and_taken_over_without_loss(
    cloud: &Cloud,
) -> Result<()> {
    let size = Size {
        networks: 10,
        ports_per_network: 25,
        most_flows: 8300,
    };
    fill_hand_back_and_take_over(cloud, size)
}

fn a_small_host_has_few_flows_and_is_handed_back_and_taken_over_without_loss(
    cloud: &Cloud,
) -> Result<()> {
    let size = Size {
        networks: 2,
        ports_per_network: 12,
        most_flows: 1290,
    };
    fill_hand_back_and_take_over(cloud, size)
}

fn fill_hand_back_and_take_over(cloud: &Cloud, size: Size) -> Result<()> {
    let scene = Scene::start(cloud)?;
    scene.with_interruption("filling the hosts", || FullHost::fill(cloud, &scene, size))?;
    hand_back(&scene, Grant::Rule)?;
    replace_agents(&scene, Agent::Ferrule, Grant::Member)
}

/// Replaces both agents, and revokes `grant` as the new ones start.
fn replace_agents(scene: &Scene, with: Agent, grant: Grant) -> Result<()> {
    let tags = scene.on_both(tags_of)?;
    let old_cookies: BTreeSet<_> = scene.on_both(cookies)?.into_iter().flatten().collect();
    ensure!(!old_cookies.is_empty(), "there are no flows to take over");
    let old_chains = own_chains(&scene.hybrid, other_than(with))?;
    ensure!(!old_chains.is_empty(), "there are no rules to take over");

    let replace = || {
        let logs = scene.hosts().map(Log::from_now);
        scene.on_both(|host| {
            host.kill_agent();
            host.use_agent(with);
            host.spawn_agent()
        })?;
        scene.revoke(grant)?;
        for (host, log) in scene.hosts().into_iter().zip(logs) {
            let sign = match with {
                Agent::Stock => "Cleaning stale br-tun flows",
                Agent::Ferrule => "is up on",
            };
            wait_until_within(&format!("{sign:?} in the log"), FIRST_PASS, || {
                log.prompt_stock_agent()?;
                Ok(log.text().contains(sign))
            })?;
            wait_until_within("the last agent's flows to go", FIRST_PASS, || {
                let left = &cookies(host)? & &old_cookies;
                ensure!(left.is_empty(), "{} still has {left:?}", host.name());
                Ok(true)
            })?;
        }
        wait_until("the last agent's iptables rules to go", || {
            let left = own_chains(&scene.hybrid, other_than(with))?;
            same("what is left", left, [""; 0]).map(|()| true)
        })?;
        scene.wait_until_enforced()
    };
    let what = format!("the {with:?} agent takes over");
    // The oldest agent interrupts traffic as it starts.
    match with == Agent::Stock && is_oldest_neutron() {
        true => scene.with_interruption(&what, replace)?,
        false => scene.without_loss(&what, replace)?,
    }
    same("the tags", scene.on_both(tags_of)?, tags)
}

fn other_than(agent: Agent) -> Agent {
    match agent {
        Agent::Ferrule => Agent::Stock,
        Agent::Stock => Agent::Ferrule,
    }
}

fn tags_of(host: &Hypervisor) -> Result<BTreeSet<String>> {
    let table = vsctl(host, "-f csv --no-headings --columns=name,tag list Port")?;
    let tagged = table.lines().filter(|row| !row.ends_with("[]"));
    Ok(tagged.map(str::to_owned).collect())
}

fn cookies(host: &Hypervisor) -> Result<BTreeSet<String>> {
    let cookie = |flow: &String| {
        let rest = flow.split_once("cookie=")?.1;
        Some(rest.split_once(',')?.0.to_owned())
    };
    Ok(all_flows(host)?.iter().filter_map(cookie).collect())
}

/// The iptables rules that are in, or lead to, a chain that only this agent has.
fn own_chains(host: &Hypervisor, agent: Agent) -> Result<Vec<String>> {
    let is_own = |chain: &str| match agent {
        Agent::Stock => chain.starts_with("sg-"),
        Agent::Ferrule => {
            let is_groups = chain.starts_with(['I', 'E', 'R', 'A']) && chain.len() == 11;
            is_groups || ["ingress", "egress", "unaddressed"].contains(&chain)
        }
    };
    let mut rules = filter_rules(host)?;
    rules.retain(|rule| {
        let chains = rule.split("neutron-openvswi-").skip(1);
        chains.filter_map(|rest| rest.split(' ').next()).any(is_own)
    });
    Ok(rules)
}
