//! Changing the agent or the driver under running guests.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Hypervisor, Stream, json, wait_until};

use super::revoking::Session;
use super::rights::Unprivileged;
use super::scene::{
    CLOSED_PORT, MEMBERS_PORT, PUBLIC_PORT, Scene, Trickle, choose_default, hybrid_host, rules,
};
use crate::support::{same, vsctl};

const STOCK_CHAIN: &str = "neutron-openvswi-sg-chain";
const OUR_CHAIN: &str = "neutron-openvswi-egress";
const REVOKED_PORT: u16 = 6000;

pub fn takes_over_and_hands_back_on_nft(cloud: &Cloud) -> Result<()> {
    take_over_and_hand_back(cloud, "nft", "legacy")
}

pub fn takes_over_and_hands_back_on_legacy(cloud: &Cloud) -> Result<()> {
    take_over_and_hand_back(cloud, "legacy", "nft")
}

/// Ferrule starts with the other backend as the host's default, and must find the rules.
fn take_over_and_hand_back(cloud: &Cloud, backend: &str, other: &str) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Stock).build()?;
    choose_default(&host, backend)?;
    host.start_agent()?;
    let scene = Scene::new(cloud, &host)?;
    if backend == "nft" {
        let ports = [&scene.server, &scene.member].map(lab::Guest::port);
        crate::operators::stopped_traffic::under_iptables(cloud, &host, &scene.network, ports)?;
    }
    let stream = Stream::start(&scene.member, &scene.server)?;
    let replies = Trickle::of_replies(&scene.outsider, &scene.server, PUBLIC_PORT)?;
    let forbidden = forbidden(&scene)?;
    let wide_set = name_a_wide_pair(cloud, &scene)?;
    let is_wide_open = || {
        Ok(host
            .run(&["ipset", "save", &wide_set])?
            .contains(" 128.0.0.0/1"))
    };
    wait_until("the stock agent to admit every address", is_wide_open)?;
    let zones_and_sets = || {
        let sets = host.run(&["ipset", "list", "-n"])?;
        let sets = BTreeSet::from_iter(sets.lines().map(str::to_owned));
        Ok::<_, anyhow::Error>((zones(&host, backend)?, sets))
    };
    // It fills a second set, swaps the two, and only then destroys that one.
    wait_until("the stock agent's spare set to go", || {
        Ok(!zones_and_sets()?.1.contains(&format!("{wide_set}-n")))
    })?;
    let before = zones_and_sets()?;
    ensure!(
        before.0.len() == 6 && before.1 == [scene.set_name(), wide_set.clone()].into(),
        "the stock agent has {before:?}"
    );

    host.set("securitygroup", "firewall_driver", "noop")?;
    crate::operators::says(&host, "check", 3, &["is filtered now, and would not be"])?;
    host.set("securitygroup", "firewall_driver", "iptables_hybrid")?;

    host.kill_agent();
    choose_default(&host, other)?;
    host.use_agent(Agent::Ferrule);
    host.start_agent()?;
    wait_for_chains(&host, backend, OUR_CHAIN, STOCK_CHAIN)?;
    scene.ensure_enforced()?;
    ensure!(
        zones_and_sets()? == before,
        "Ferrule has {:?}",
        zones_and_sets()?
    );
    ensure!(
        !rules(&host, other)?.contains("neutron"),
        "Ferrule wrote to the {other} backend"
    );
    ensure!(
        !is_wide_open()? && rules(&host, backend)?.contains("--bytecode"),
        "the /0 pair does not count by its MAC"
    );
    let late = host.boot(&scene.network)?;
    ensure!(
        late.port().ovs_name().starts_with("qvo"),
        "Ferrule does not ask for a hybrid plug"
    );
    let ours = zones(&host, backend)?;
    choose_default(&host, backend)?;
    let revoked = revoked_connection(cloud, &host, &scene)?;
    let mut session = Session::revoked(cloud, &host, &scene)?;

    host.kill_agent();
    host.use_agent(Agent::Stock);
    host.start_agent()?;
    wait_until("the stock agent to replace our IPv4 chains", || {
        let saved = host.run(&["iptables-save"])?;
        Ok(saved.contains(STOCK_CHAIN) && !saved.contains(OUR_CHAIN))
    })?;
    host.wait_for_log("Cleaning stale br-int flows")?;
    ensure!(is_wide_open()?, "the stock agent has not refilled its set");
    // The stock agent's rules pass the server's segments by its egress rule, whatever conntrack holds.
    let [_, reached_server] = session.exchange(&scene)?;
    ensure!(!reached_server, "the revoked TCP connection goes on");
    // The oldest agent cannot read back even its own zones, so any start of it cuts replies.
    let keeps_zones = !crate::support::is_oldest_neutron();
    ensure!(
        ours.len() == 8 && (!keeps_zones || zones(&host, backend)? == ours),
        "the stock agent changed the zones {ours:?}"
    );

    stream.finish()?.ensure_no_loss()?;
    if keeps_zones {
        replies.ensure_all_arrived()?;
    }
    revoked.ensure_none_arrived()?;
    forbidden
        .into_iter()
        .try_for_each(Trickle::ensure_none_arrived)
}

/// Gives the outsider a /0 pair, and its group a rule that names itself. Returns that group's set.
fn name_a_wide_pair(cloud: &Cloud, scene: &Scene) -> Result<String> {
    let port = scene.outsider.port();
    let group = port.json["security_groups"][0]
        .as_str()
        .context("no group")?;
    let rule = json!({"security_group_id": group, "direction": "egress", "remote_group_id": group});
    cloud.neutron().create("security_group_rule", rule)?;
    let pairs = json!({"allowed_address_pairs": [{"ip_address": "0.0.0.0/0"}]});
    cloud.neutron().update_port(port, pairs)?;
    Ok(format!("NIPv4{group:.24}"))
}

/// A connection that was established under a rule, and cut when the rule was deleted.
fn revoked_connection(cloud: &Cloud, host: &Hypervisor, scene: &Scene) -> Result<Trickle> {
    let rule = scene.admit(cloud, host, "udp", Some(REVOKED_PORT))?;
    let requests = Trickle::of_requests(&scene.outsider, &scene.server, REVOKED_PORT)?;
    rule.delete(cloud, host)?;
    scene.ensure_enforced()?;
    requests.arrivals().map(|_| requests)
}

pub fn moving_to_native_clears_the_old_rules(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule)
        .ovsdb_over_tcp()
        .build()?;
    choose_default(&host, "nft")?;
    host.start_agent()?;
    let scene = Scene::new(cloud, &host)?;
    let stream = Stream::start(&scene.member, &scene.server)?;
    let forbidden = forbidden(&scene)?;

    host.terminate_agent()?;
    host.set("securitygroup", "firewall_driver", "openvswitch")?;
    // While the server is out of reach there can be no native filters, so the old ones must stay.
    host.set_management_link(false)?;
    host.spawn_agent()?;
    wait_until("the agent to read iptables", || {
        Ok(host.agent_log().matches("backend of iptables").count() == 2)
    })?;
    scene.ensure_enforced()?;
    same("iptables_cleaned, too early", cleaned(&host)?, "")?;
    host.set_management_link(true)?;
    host.wait_for_log("Removed the iptables rules that the hybrid firewall had left")?;
    let left = rules(&host, "nft")? + &host.run(&["ipset", "list", "-n"])?;
    ensure!(
        !left.contains("neutron") && !left.contains("NIPv"),
        "this is left: {left}"
    );
    wait_until("iptables_cleaned", || Ok(cleaned(&host)? == "\"true\""))?;

    // Without the rights it cannot even look, says so, and filters all the same.
    host.terminate_agent()?;
    Unprivileged::new(&host)?.launch_with(&host, "")?;
    host.start_agent()?;
    host.wait_for_log("Cannot remove any iptables rules that the hybrid firewall left")?;
    scene.ensure_enforced()?;
    same("iptables_cleaned", cleaned(&host)?, "\"true\"")?;
    stream.finish()?.ensure_no_loss()?;
    forbidden
        .into_iter()
        .try_for_each(Trickle::ensure_none_arrived)?;

    // Back under the hybrid driver, there is something to clean again.
    host.terminate_agent()?;
    host.use_launcher(None);
    host.set("securitygroup", "firewall_driver", "iptables_hybrid")?;
    host.start_agent()?;
    wait_until("iptables_cleaned to go", || Ok(cleaned(&host)?.is_empty()))
}

/// The stock agent's native driver skips its own clean-up if this is true.
fn cleaned(host: &Hypervisor) -> Result<String> {
    vsctl(
        host,
        "--if-exists get Bridge br-int other_config:iptables_cleaned",
    )
}

fn forbidden(scene: &Scene) -> Result<[Trickle; 2]> {
    Ok([
        Trickle::to_port(&scene.outsider, &scene.server, MEMBERS_PORT + 1)?,
        Trickle::to_port(&scene.member, &scene.server, CLOSED_PORT + 1)?,
    ])
}

fn wait_for_chains(host: &Hypervisor, backend: &str, present: &str, absent: &str) -> Result<()> {
    wait_until(&format!("{present} to replace {absent}"), || {
        let rules = rules(host, backend)?;
        Ok(rules.contains(present) && !rules.contains(absent))
    })
}

/// Each bridge port with its zone.
fn zones(host: &Hypervisor, backend: &str) -> Result<BTreeSet<(String, String)>> {
    let after = |line: &str, option| Some(line.split_once(option)?.1.split(' ').next()?.to_owned());
    let rules = rules(host, backend)?;
    Ok(rules
        .lines()
        .filter_map(|line| after(line, "--physdev-in ").zip(after(line, "--zone ")))
        .collect())
}
