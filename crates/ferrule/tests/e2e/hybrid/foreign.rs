//! Other programs' rules in front of ours.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud};

use super::rights::Unprivileged;
use super::scene::{
    CLOSED_PORT, MEMBERS_PORT, PUBLIC_PORT, Scene, choose_default, hybrid_host, shell,
};
use crate::support::phrases::DRIFT;
use crate::support::{Log, same};

/// The lab's hosts share `/run`, where those that use the legacy backend leave its lock file.
const OWN_RUN: &str = "run=$(mktemp -d); mount -t tmpfs -o mode=755 run $run
    for dir in /run/*/; do mount --mkdir --rbind $dir $run/${dir#/run/}; done
    mount --rbind $run /run";

pub fn a_block_in_front_holds_and_an_accept_does_not(cloud: &Cloud) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule)
        .ovsdb_over_tcp()
        .build()?;
    choose_default(&host, "nft")?;
    shell(&host, OWN_RUN)?;
    Unprivileged::new(&host)?.launch_with(&host, "+net_admin,+net_raw")?;
    host.start_agent()?;
    let legacy_tables = host.run(&["cat", "/proc/net/ip_tables_names"])?;
    let scene = Scene::new(cloud, &host)?;
    let (server, member, outsider) = (&scene.server, &scene.member, &scene.outsider);
    let allowed = scene.datagram(member, MEMBERS_PORT)?;
    let ensure_blocked = || {
        let blocked = scene.datagram(outsider, PUBLIC_PORT)?;
        (server.nic()).never_receives((&outsider.nic(), &blocked), (&member.nic(), &allowed))
    };

    let (log, block) = (
        Log::from_now(&host),
        format!("-s {}/32 -j DROP", outsider.ip()?),
    );
    shell(&host, &format!("iptables -I FORWARD 1 {block}"))?;
    // A new port has the rules read, and repaired, before it opens.
    let _first = host.boot(&scene.network)?;
    ensure_blocked()?;
    log.wait_for(&["Someone else", "left alone", &block])?;
    same("the repairs", log.lines(&[DRIFT]), [""; 0])?;

    shell(
        &host,
        "iptables -N OTHER; iptables -A OTHER -p udp -j ACCEPT; iptables -I FORWARD 2 -j OTHER",
    )?;
    let _second = host.boot(&scene.network)?;
    ensure_blocked()?;
    let closed = scene.datagram(member, CLOSED_PORT)?;
    (server.nic()).never_receives((&member.nic(), &closed), (&member.nic(), &allowed))?;
    log.wait_for(&["could let guests' packets past", "-j OTHER"])?;
    same("the notices", log.lines(&["left alone"]).len(), 1)?;

    // A jump that is missing comes back behind the block, and ahead of a closing rule.
    let again = format!("iptables -A FORWARD {block}; iptables -A FORWARD -j REJECT");
    shell(&host, &format!("iptables -F FORWARD; {again}"))?;
    let _third = host.boot(&scene.network)?;
    ensure_blocked()?;
    log.wait_for(&["goes ahead of 1 rule", "-j REJECT"])?;

    shell(&host, &format!("iptables -D FORWARD {block}"))?;
    scene.ensure_enforced()?;
    ensure!(
        legacy_tables.is_empty(),
        "the agent made legacy tables: {legacy_tables}"
    );
    Ok(())
}
