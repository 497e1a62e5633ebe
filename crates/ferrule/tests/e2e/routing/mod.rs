//! Distributed, centralised and HA routers, run by the stock L3 agent.

mod central;
mod migration;
mod paths;
mod restarts;
mod scene;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Test};

use self::scene::Scene;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(distributed_routing_never_bridges_two_physnets_even_without_a_broker),
        Test::exclusive(routers_of_every_kind_serve_guests_through_restarts_and_takeovers),
    ]
}

fn distributed_routing_never_bridges_two_physnets_even_without_a_broker(
    cloud: &Cloud,
) -> Result<()> {
    let host = scene::distributed(cloud, Agent::Ferrule, "noop");
    crate::host::bridges::keeps_physnets_apart(cloud, host)
}

type Check = fn(&Scene<'_>) -> Result<()>;

/// Each check with the name of its function.
macro_rules! checks {
    ($($check:path),* $(,)?) => { [$((stringify!($check), $check as Check)),*] };
}

/// The scene takes longer to build than all its checks take, so they share it.
fn routers_of_every_kind_serve_guests_through_restarts_and_takeovers(cloud: &Cloud) -> Result<()> {
    let scene = Scene::build(cloud)?;
    let checks = checks![
        paths::guests_reach_each_other_in_both_families,
        paths::frames_go_straight_under_the_hosts_mac_and_arrive_under_the_routers,
        paths::security_groups_judge_routed_frames,
        paths::the_native_firewall_floods_no_routed_frame,
        paths::address_pairs_get_routed_frames,
        paths::a_dhcp_port_serves_leases_and_is_routed_to,
        paths::guests_go_out_by_snat_or_floating_ip,
        paths::hosts_macs_come_and_go,
        migration::routed_traffic_follows_a_migrating_guest,
        central::a_centralised_router_routes,
        central::an_ha_router_routes,
        restarts::a_restart_writes_nothing_and_never_lets_a_routers_mac_out,
        restarts::flows_deleted_by_hand_come_back,
        restarts::a_handover_to_the_stock_agent_and_back_loses_nothing,
        central::an_ha_router_fails_over_and_back,
        restarts::routing_needs_no_firewall,
    ];
    let mut failures = Vec::new();
    for (name, check) in checks {
        if let Err(error) = check(&scene) {
            // At once, since the run may be cut short.
            eprintln!("{name} failed");
            failures.push(format!("{name}: {error:#}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}
