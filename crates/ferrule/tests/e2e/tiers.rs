//! Which tests each kind of run takes. The lists hold the starts of their names.

use lab::Test;

/// `./dev test --quick`: one short test of each main path, and none with a stock agent.
const SMOKE: &[&str] = &[
    "reliability::kills::a_killed_agent_loses_nothing",
    "qos::recovery::a_restart_writes_nothing",
    "firewall::changes::a_change_affects_only_what_it_names::native",
    "trunks::restarts::a_trunk_outlasts_restarts",
    "host::bridges::untranslated_frames_never_cross_a_patch",
    "host::ports::a_port_follows_its_admin_state",
    "host::spoofing::",
    "host::switch_restarts::",
    "hybrid::writes::only_differences_are_written",
    "operators::inspect::the_commands_show_what_the_switch_has",
    "network::l2population::entries_and_tunnels_come_and_go",
];

/// Left to `./dev test --all`.
const ONLY_WITH_ALL: &[&str] = &[
    // Full size. Each has a small twin with the same assertions.
    "reliability::takeover::a_full_host",
    "firewall::members::thousands_of_members",
    // The server takes long over its 68 ports.
    "firewall::floods::",
    // It runs alone, and waits out several of the agent's timers.
    "reliability::outages::outages_and_lost_messages",
];

/// `./dev test --kernel`: those whose outcome rests on the datapath.
const KERNEL: &[&str] = &[
    "network::types::",
    "network::tunnel_options::",
    "firewall::traffic::guests_talk_as_their_rules_allow",
    "firewall::guards::",
    "firewall::changes::",
    "firewall::differential::",
    "firewall::floods::",
    "firewall::forwarding::",
    "firewall::migrated::",
    "firewall::renumbering::",
    "host::spoofing::",
    "host::agent_restarts::a_restart_loses_nothing",
    "host::switch_restarts::",
    "host::ports::a_rebooted_guest",
    "native::restarts::a_conntrack_zone_is_flushed",
    "native::snooping::",
    "native::switching::",
    "operators::daily::drops_and_loads",
    "operators::diagnose::hosts::",
    "operators::diagnose::paths::",
    "qos::rates::policing_and_queues",
    "qos::kernel_rates::",
    "extensions::dhcp::leases_follow",
    "extensions::dns::",
    "extensions::metadata::",
    "extensions::log::events_are_logged",
    "extensions::local_ip::ports_and_networks",
    "extensions::taas::tapped_ports",
    "extensions::taas::taps_survive",
    "reliability::migration::",
    "routing::routers_of_every_kind",
    "trunks::migration::",
];

/// These too, with the real stock agent on the kernel's datapath.
const KERNEL_WITH_STOCK: &[&str] = &[
    "reliability::takeover::what_the_stock_agent_wired",
    "reliability::guard::a_harmful_takeover",
    "trunks::life::",
    "trunks::restarts::a_trunk_is_taken_from_the_stock_agent",
    "hybrid::bridgeless::",
    "extensions::services::guests_are_served_through_a_takeover",
];

pub fn choose(mut tests: Vec<Test>) -> Vec<Test> {
    let kernel_only = crate::qos::kernel_rates::tests();
    for start in [SMOKE, ONLY_WITH_ALL, KERNEL, KERNEL_WITH_STOCK].concat() {
        let exists = (tests.iter().chain(&kernel_only)).any(|test| is_in(&[start], test));
        assert!(exists, "no test's name starts with {start}");
    }
    if lab::on_kernel_datapath() {
        tests.extend(kernel_only);
        tests.retain(|test| is_in(KERNEL, test) || is_in(KERNEL_WITH_STOCK, test));
        // Floods and many streams need the whole of the one processor, and conntrack's limit is the machine's.
        let alone = [
            "qos::",
            "reliability::migration::",
            "extensions::log::",
            "operators::diagnose::hosts::",
        ];
        let place = |test: Test| match is_in(&alone, &test) {
            _ if is_in(KERNEL_WITH_STOCK, &test) => test.needing_the_stock_agent().alone(),
            true => test.alone(),
            false => test,
        };
        return tests.into_iter().map(place).collect();
    }
    if lab::other_ovs().is_some() {
        tests.extend(crate::qos::dpdk::tests());
    }
    let tier = std::env::var("FERRULE_TIER");
    match tier.as_deref().unwrap_or("default") {
        "none" => tests.clear(),
        "quick" => tests.retain(|test| is_in(SMOKE, test)),
        "default" => tests.retain(|test| !is_in(ONLY_WITH_ALL, test)),
        "all" => {}
        other => panic!("FERRULE_TIER must be none, quick, default or all, not {other:?}"),
    }
    tests
}

fn is_in(list: &[&str], test: &Test) -> bool {
    list.iter().any(|start| test.name().starts_with(start))
}
