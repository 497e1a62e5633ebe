//! The options of the firewalls.

use plan::FirewallDriver;

use super::*;

#[test]
fn firewall_drivers_are_known_by_alias_and_class_path() {
    use FirewallDriver::{Hybrid, Native, Noop};
    for (driver, with_groups, without_groups) in [
        ("", Some(Noop), Some(Noop)),
        (
            "neutron.agent.firewall.NoopFirewallDriver",
            Some(Noop),
            Some(Noop),
        ),
        ("iptables", None, Some(Noop)),
        ("iptables_hybrid", Some(Hybrid), Some(Hybrid)),
        (
            "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver",
            Some(Hybrid),
            Some(Hybrid),
        ),
        ("openvswitch", Some(Native), Some(Native)),
        (
            "neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver",
            Some(Native),
            Some(Native),
        ),
        ("vendor.Driver", None, None),
    ] {
        for (enabled, expected) in [(true, with_groups), (false, without_groups)] {
            let text = format!(
                "[securitygroup]\nfirewall_driver = {driver}\nenable_security_group = {enabled}"
            );
            let firewall = load(&text)
                .ok()
                .map(|settings| settings.agent.plan.firewall);
            let found = firewall.map(|firewall| (firewall.driver, firewall.security_groups));
            assert_eq!(found, expected.map(|driver| (driver, enabled)), "{text}");
        }
    }
    assert_refused(
        "[securitygroup]\nfirewall_driver = iptables",
        "the iptables driver cannot",
    );
}

#[test]
fn the_native_firewalls_options_are_checked() {
    const NATIVE: &str = "[securitygroup]\nfirewall_driver = openvswitch\n";
    const DIRECT: &str = "[agent]\nexplicitly_egress_direct = true\n";
    let Settings {
        notices,
        agent: agent::Options { plan, .. },
        ..
    } = load(NATIVE).unwrap();
    assert!(notices.is_empty() && plan.firewall.native_stateless && !plan.firewall.stock_multicast);
    let lenient = format!("{NATIVE}honor_stateless_groups = false\nfilter_multicast = false");
    let Settings {
        notices,
        agent: agent::Options { plan, .. },
        ..
    } = load(&lenient).unwrap();
    assert!(!plan.firewall.native_stateless && plan.firewall.stock_multicast);
    assert!(
        matches!(&notices[..], [one, other] if one.contains("replies pass") && other.contains("no rule")),
        "{notices:?}"
    );
    let settings = load(&format!(
        "{DIRECT}{NATIVE}honor_stateless_groups = true\npermitted_ethertypes = 0x4008, 0x88B5,"
    ))
    .unwrap();
    assert_eq!(settings.notices, [""; 0]);
    let firewall = settings.agent.plan.firewall;
    assert!(firewall.native_stateless);
    assert_eq!(firewall.permitted_ethertypes, [0x4008, 0x88b5].into());
    for (types, expected) in [
        ("0x4008,0x0800", "item 2 is IPv4"),
        ("0x86DD", "is IPv6"),
        ("0x806", "is ARP"),
        ("0x8100", "is a VLAN tag"),
        ("4008", "is not an ethertype"),
        ("0x5ff", "is not an ethertype"),
        ("0x10000", "is not an ethertype"),
    ] {
        assert_refused(&format!("{NATIVE}permitted_ethertypes = {types}"), expected);
    }
    assert_refused(
        &format!("{DIRECT}[securitygroup]\nfirewall_driver = noop"),
        "is not built yet",
    );
    let hybrid = "firewall_driver = iptables_hybrid\npermitted_ethertypes = 0x4008,0x0800";
    let Settings {
        notices,
        agent: agent::Options { plan, .. },
        ..
    } = load(&format!("{DIRECT}[securitygroup]\n{hybrid}")).unwrap();
    assert_eq!(plan.firewall.permitted_ethertypes, [0x4008].into());
    assert!(matches!(&notices[..], [only] if only.contains("item 2 is left out")));
}

#[test]
fn root_helper_is_split_as_by_a_shell() {
    let settings = load("[agent]\nroot_helper = sudo rootwrap '/etc/a b.conf'").unwrap();
    assert_eq!(settings.root_helper, ["sudo", "rootwrap", "/etc/a b.conf"]);
    assert_refused("[agent]\nroot_helper = sudo 'x", "not closed");
}
