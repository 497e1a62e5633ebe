mod services;

use std::fs;
use std::path::Path;

use model::TunnelType;
use oslo::config::{Argument, Fallback, Kind};
use oslo::messaging::{Failover, LoginMethod, Options, TransportUrl};
use plan::{DatapathType, Dscp, FirewallDriver, TunnelConfig};
use serde_json::json;
use tempfile::TempDir;

use super::options::{Declared, Support};
use super::*;

const TUNNELS: &str = "[agent]\ntunnel_types = vxlan\n[ovs]\nlocal_ip = 192.0.2.1\n";

fn environment() -> Environment {
    Environment {
        host_name: "compute1".into(),
        ..Environment::default()
    }
}

fn with_file<T>(text: &str, read: impl FnOnce(&ConfigArgs, &Environment) -> T) -> T {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("agent.ini");
    fs::write(&path, text).unwrap();
    read(
        &ConfigArgs {
            arguments: vec![Argument::File(path)],
        },
        &environment(),
    )
}

fn load(text: &str) -> Result<Settings, SettingsError> {
    with_file(text, Settings::load_in)
}

#[track_caller]
fn assert_refused(text: &str, expected: &str) {
    let error = load(text)
        .err()
        .unwrap_or_else(|| panic!("accepted {text:?}"));
    assert_eq!(error.faults.len(), 1, "{error}");
    assert!(
        error.to_string().contains(expected),
        "{expected:?} in {error}"
    );
}

#[test]
fn defaults_are_the_stock_agents() {
    let settings = load("[DEFAULT]").unwrap();
    assert_eq!(settings.notices, [""; 0]);
    assert_eq!(
        settings.messaging,
        Options {
            host: "compute1".into(),
            ..Options::default()
        }
    );
    assert_eq!(settings.ovsdb.to_string(), "tcp:127.0.0.1:6640");
    assert_eq!(settings.log, LogOptions::default());
    assert_eq!(
        settings.agent.report_interval,
        Some(Duration::from_secs(30))
    );
    assert_eq!(settings.agent.status_batch, 20);
    assert_eq!(settings.agent.plan.controller_target, "tcp:127.0.0.1:6633");
    assert_eq!(settings.agent.plan.tunnels, None);
}

#[test]
fn queues_are_bound_again_twice_per_audit() {
    let settings = load("[agent]\naudit_interval = 86400").unwrap();
    assert_eq!(settings.messaging.rebind_interval.as_secs(), 43200);
}

#[test]
fn options_reach_their_fields() {
    let settings = load(
        "[DEFAULT]\nmy_ipv6 = 2001:db8::1\nlog_dir = $state_path/log\n\
         [ovs]\nlocal_ip = $my_ipv6\nbridge_mappings = a : br-a,,\n  b:br-b,\ndatapath_type = netdev\n\
         of_listen_address = ::1\ntunnel_bridge = tun\nof_inactivity_probe = 0\n\
         [AGENT]\ntunnel_types = geneve, gre\ndscp = 10\nl2_population = yes\narp_responder = on\n\
         tunnel_csum = 1\ndont_fragment = 0\nvxlan_udp_port = 8472\nreport_interval = 0.5",
    )
    .unwrap();
    let log_file = "/var/lib/neutron/log/neutron-openvswitch-agent.log";
    assert_eq!(settings.log.file, Some(log_file.into()));
    assert_eq!(
        settings.agent.report_interval,
        Some(Duration::from_millis(500))
    );
    let plan = settings.agent.plan;
    assert_eq!(
        json!(plan.bridge_mappings),
        json!({"a": "br-a", "b": "br-b"})
    );
    assert_eq!(plan.datapath_type, DatapathType::Netdev);
    assert_eq!(plan.controller_target, "tcp:[::1]:6633");
    assert_eq!(plan.inactivity_probe, Duration::ZERO);
    let expected = TunnelConfig {
        bridge: "tun".into(),
        integration_patch: "patch-tun".into(),
        tunnel_patch: "patch-int".into(),
        local_ip: "2001:db8::1".parse().unwrap(),
        types: [TunnelType::Gre, TunnelType::Geneve].into(),
        vxlan_udp_port: 8472,
        dont_fragment: false,
        checksum: true,
        dscp: Some(Dscp::Fixed(10)),
        l2_population: true,
        arp_responder: true,
    };
    assert_eq!(plan.tunnels, Some(expected));
}

#[test]
fn the_tls_files_are_checked_only_for_an_ssl_connection() {
    let files = "[ovs]\nssl_key_file = /absent/key.pem\nssl_ca_cert_file = /dev/null\n";
    load(files).unwrap();
    let error = load(&format!("{files}ovsdb_connection = ssl:127.0.0.1:6640")).unwrap_err();
    for expected in [
        "agent.ini:2: [ovs] ssl_key_file = \"/absent/key.pem\": cannot be read",
        "[ovs] ssl_cert_file = \"\" (by default): an ssl: ovsdb_connection needs it",
        "agent.ini:3: [ovs] ssl_ca_cert_file = \"/dev/null\": is not a regular file",
    ] {
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn the_fdb_extension_needs_its_devices() {
    let with = |extensions: &str, mappings: &str| {
        format!(
            "[agent]\nextensions = {extensions}\n[FDB]\nshared_physical_device_mappings = {mappings}"
        )
    };
    let devices = |text: String| format!("{:?}", load(&text).unwrap().agent.plan.fdb_devices);
    assert_eq!(
        devices(with("fdb", "a:eth1, a : eth2,b:eth1.5,")),
        r#"{"a": {"eth1", "eth2"}, "b": {"eth1.5"}}"#
    );
    assert_eq!(devices(with("qos", "a:eth1,stale")), "{}");
    assert_refused(&with("fdb", ""), "the fdb extension needs it");
    for item in [
        "eth1",
        "a:",
        ":eth1",
        "a:eth1 b:eth2",
        "'a':eth1",
        "a:../x",
        "a:sixteen-letters0",
    ] {
        assert_refused(
            &with("fdb", &format!("b:eth0,{item}")),
            "item 2 is not physnet:device",
        );
    }
}

#[test]
fn extensions_are_loaded_or_refused_by_name() {
    let settings = load("[agent]\nextensions = qos,,qos").unwrap();
    assert_eq!(
        settings.agent.plan.extensions,
        [plan::Extension::named("qos").unwrap()].into()
    );
    let text = "[agent]\nextensions = qos,sfc,log";
    assert_refused(text, "sfc is no extension of this agent");
    let mapped = "[agent]\nextensions = taas\n[ovs]\nbridge_mappings = physnet1:br-tap";
    assert_refused(mapped, "br-tap is the taas extension's bridge");
    let error = load("[agent]\nextensions = qos\n password = hunter2").unwrap_err();
    assert!(!error.to_string().contains("hunter2"), "{error}");
}

#[test]
fn offers_to_placement_are_checked() {
    let text = |lines: &str| {
        let lines = lines
            .replace("rp_", "resource_provider_")
            .replace("pp_", "packet_processing_");
        format!("[ml2]\ntunnelled_network_rp_name = tun\n[ovs]\nbridge_mappings = a:br-a\n{lines}")
    };
    let good = "rp_bandwidths = br-a::5,tun\nrp_pp_with_direction = :1:2\nrp_hypervisors = tun:t\n\
                rp_default_hypervisor = d\nrp_inventory_defaults = max_unit:7";
    assert_eq!(
        json!(load(&text(good)).unwrap().agent.placement),
        json!({
            "resource_provider_bandwidths": {
                "br-a": {"egress": null, "ingress": 5}, "tun": {"egress": null, "ingress": null},
            },
            "resource_provider_inventory_defaults": {"max_unit": 7},
            "resource_provider_packet_processing_without_direction": {},
            "resource_provider_packet_processing_with_direction": {
                "compute1": {"egress": 1, "ingress": 2},
            },
            "resource_provider_packet_processing_inventory_defaults": {
                "allocation_ratio": 1.0, "min_unit": 1, "reserved": 0, "step_size": 1,
            },
            "resource_provider_hypervisors": {"br-a": "d", "tun": "t"},
        })
    );
    for (lines, expected) in [
        ("rp_bandwidths = br-b:1:1", "\"br-b\" is not mapped"),
        (
            "rp_bandwidths = br-a:1",
            "item 1 is not bridge:egress:ingress",
        ),
        ("rp_bandwidths = tun,br-a:-1:1", "item 2 is not"),
        ("rp_pp_without_direction = :1,compute1:2", "listed twice"),
        (
            "rp_pp_without_direction = :1\nrp_pp_with_direction = :1:1",
            "keep one",
        ),
        ("rp_inventory_defaults = total:1", "keys must be among"),
        (
            "rp_inventory_defaults = allocation_ratio:nan",
            "allocation_ratio must be",
        ),
        (
            "rp_pp_inventory_defaults = reserved:0.5",
            "reserved must be a whole",
        ),
    ] {
        assert_refused(&text(lines), expected);
    }
}

#[test]
fn bad_values_are_refused_with_their_cause() {
    for (lines, expected) in [
        (
            "local_ip = 192.0.2.1/24",
            "agent.ini:5: [ovs] local_ip = \"192.0.2.1/24\": must be one",
        ),
        ("local_ip = 0.0.0.0", "tunnel_types needs it"),
        ("bridge_mappings = a:x,a:y", "\"a\" is mapped twice"),
        ("bridge_mappings = a:x,b:x", "x is mapped twice"),
        ("bridge_mappings = a:x b:y", "item 1 is not physnet:bridge"),
        ("bridge_mappings = a:x,b:", "the bridge in item 2"),
        ("bridge_mappings = a:br-int", "is the integration bridge"),
        ("bridge_mappings = a:br-tun", "is the tunnel bridge"),
        (
            "integration_bridge = br-tun",
            "is the same as tunnel_bridge",
        ),
        (
            "int_peer_patch_port = patch-int",
            "is the same as tun_peer_patch_port",
        ),
        ("integration_bridge = br-int # main", "ends in a comment"),
        ("integration_bridge = br-int\n x = 1", "spans several lines"),
        ("tunnel_bridge =", "must be a name"),
        ("ovsdb_timeout =", "is empty"),
        ("ovsdb_connection = ssl:192.0.2.1", "a host and a port"),
        ("of_listen_port = 0", "from 1 to 65535"),
        (
            "[agent]\ntunnel_types = vxlan,vlan",
            "item 2 is not a tunnel type",
        ),
        ("[agent]\ndscp = 64", "from 0 to 63"),
        ("[agent]\nreport_interval = nan", "must be a number"),
        ("[agent]\nreport_interval = 1e-12", "at least 0.1"),
        (
            "[DEFAULT]\nstate_path = $transport_url",
            "refers to a secret",
        ),
        (
            "[DEFAULT]\ntransport_url = rabbit://mq/?ssl=1&ssl_ca_file=/absent.pem",
            "\"/absent.pem\" cannot be read",
        ),
        (
            "[DEFAULT]\ntransport_url = rabbit://mq/?nope=1",
            "query key number 1",
        ),
        (
            "[oslo_messaging_rabbit]\nrabbit_use_ssl = true\nssl_key_file = /key.pem",
            "needs ssl_cert_file",
        ),
        (
            "[oslo_messaging_rabbit]\nrabbit_stream_fanout = true",
            "needs rabbit_transient_quorum_queue",
        ),
        (
            "[oslo_messaging_rabbit]\nrabbit_ha_queues = true\nrabbit_quorum_queue = true",
            "cannot go with rabbit_quorum_queue",
        ),
        ("[agent]\nmetrics_address = 9100", "metrics_address"),
        (
            "[oslo_messaging_rabbit]\nrabbit_login_method = EXTERNAL",
            "needs TLS",
        ),
    ] {
        assert_refused(&format!("{TUNNELS}{lines}"), expected);
    }
    assert_refused("[agent]\ntunnel_types = gre", "[ovs] local_ip");
}

#[test]
fn all_faults_come_at_once_in_order_and_without_secrets() {
    let error = load(
        "[ovs]\novsdb_timeout = x\n[DEFAULT]\ntransport_url = amqp://u:hunter2@mq\n\
         [agent]\nextensions = fwaas_v2\ntunnel_types = gre\n transport_url = hunter2",
    )
    .unwrap_err();
    let lines = error
        .faults
        .iter()
        .map(|fault| fault.origin.to_string().pop().unwrap());
    assert_eq!(String::from_iter(lines), "2467");
    assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    let settings = load("[DEFAULT]\ntransport_url = rabbit://u:hunter2@mq").unwrap();
    assert!(!format!("{settings:?}").contains("hunter2"));
}

#[test]
fn whatever_is_not_built_is_refused_or_noticed_unless_left_at_its_default() {
    for option in options::ALL {
        let spec = option.spec;
        let (default, other) = match (spec.kind, spec.default) {
            (Kind::Bool, Fallback::Is("true")) => ("True", "false"),
            (Kind::Bool, _) => ("False", "true"),
            (_, Fallback::Is(text)) => (text, "other"),
            _ => ("", "other"),
        };
        let set = |value| format!("[{}]\n{} = {value}", spec.section, spec.name);
        match option.support {
            Support::Refused => assert_refused(&set(other), "is not built yet"),
            Support::Noticed => assert_eq!(load(&set(other)).unwrap().notices.len(), 1),
            Support::Works | Support::NoEffect => continue,
        }
        assert_eq!(load(&set(default)).unwrap().notices, [""; 0]);
    }
}

#[test]
fn distributed_routing_over_tunnels_needs_l2population_and_turns_the_responder_on() {
    let routing = "[agent]\nenable_distributed_routing = true\n";
    assert!(load(routing).unwrap().agent.plan.distributed_routing);

    let tunnelled = format!("[ovs]\nlocal_ip = 192.0.2.1\n{routing}tunnel_types = vxlan\n");
    assert_refused(&tunnelled, "with tunnels it needs l2population");
    let settings = load(&format!("{tunnelled}l2_population = true")).unwrap();
    assert!(settings.agent.plan.tunnels.unwrap().arp_responder);
    assert!(
        settings.notices[0].contains("is taken as true"),
        "{:?}",
        settings.notices
    );
}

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

#[test]
fn overruled_options_are_noticed() {
    let settings = load(&format!(
        "{TUNNELS}[agent]\narp_responder = true\ndscp = 8\ndscp_inherit = true\nreport_interval = 0"
    ))
    .unwrap();
    let tunnels = settings.agent.plan.tunnels.unwrap();
    assert_eq!(
        (tunnels.arp_responder, tunnels.dscp),
        (false, Some(Dscp::Inherit))
    );
    assert_eq!(settings.agent.report_interval, None);
    assert_eq!(settings.notices.len(), 3, "{:?}", settings.notices);
}

#[test]
fn the_url_query_overrides_the_rabbit_section() {
    let messaging = load(
        "[DEFAULT]\ntransport_url = rabbit://mq/?heartbeat_timeout_threshold=5&ssl=0&kombu_failover_strategy=shuffle\n\
         [oslo_messaging_rabbit]\nheartbeat_timeout_threshold = 9\nssl = true\nrabbit_login_method = PLAIN",
    )
    .unwrap()
    .messaging;
    assert_eq!(messaging.heartbeat_timeout, Duration::from_secs(5));
    assert_eq!(
        (messaging.failover, messaging.login_method),
        (Failover::Shuffle, LoginMethod::Plain)
    );
}

#[test]
fn local_ip_must_be_on_this_host_only_with_tunnels() {
    let check = |text: String| load(&text).unwrap().check_host();
    check(format!("{TUNNELS}local_ip = 127.0.0.1")).unwrap();
    let foreign = format!("{TUNNELS}local_ip = 2001:db8:dead::beef");
    let error = check(foreign.clone()).unwrap_err().to_string();
    assert!(
        error.contains("agent.ini:5") && error.contains("on no interface"),
        "{error}"
    );
    check(format!("{foreign}\n[agent]\ntunnel_types =")).unwrap();
}

fn reloaded(running: &str, written: &str) -> Result<(Settings, Reloaded), SettingsError> {
    let running = load(running).unwrap();
    with_file(written, |args, environment| {
        running.reload(args, environment)
    })
}

#[test]
fn a_reload_names_what_changed_and_keeps_what_needs_a_restart() {
    let running = "[DEFAULT]\ntransport_url = rabbit://a:old@mq/\n[ovs]\nof_listen_port = 6633";
    let written = "[DEFAULT]\ntransport_url = rabbit://a:new@mq/\ndebug = true\n\
 [ovs]\nof_listen_port = 6644\nbridge_mappings = physnet1:br-ex";
    let (settings, outcome) = reloaded(running, written).unwrap();
    assert_eq!(outcome.changed, ["DEFAULT.debug", "ovs.bridge_mappings"]);
    assert_eq!(
        outcome.needs_restart,
        ["DEFAULT.transport_url", "ovs.of_listen_port"]
    );
    assert_eq!(settings.agent.plan.bridge_mappings["physnet1"], "br-ex");
    assert_eq!(settings.agent.plan.controller_target, "tcp:127.0.0.1:6633");

    let again = with_file(written, |args, environment| {
        settings.reload(args, environment)
    });
    let (_, again) = again.unwrap();
    assert!(again.changed.is_empty());
    assert_eq!(again.needs_restart, outcome.needs_restart);
}

#[test]
fn a_reload_is_refused_if_the_files_are_bad_alone_or_beside_what_is_kept() {
    for (written, fault) in [
        ("[DEFAULT]\ndebug = true\n[agent]\ndscp = x", "dscp"),
        ("[ovs]\nof_listen_port = 0", "of_listen_port"),
        (
            "[ovs]\nintegration_bridge = br-new\nbridge_mappings = physnet1:br-int",
            "br-int is the integration bridge",
        ),
    ] {
        let error = reloaded("", written).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn the_manual_names_the_options_that_need_a_restart() {
    let manual = include_str!("../../../../docs/configuration.md");
    let (_, section) = manual.split_once("## Reloading").unwrap();
    let (section, _) = section.split_once("\n## ").unwrap();
    for option in options::NEED_RESTART {
        let name = option.spec.name;
        assert!(section.contains(&format!("`{name}`")), "{name}");
    }
}

/// `expected.json` holds what oslo.config resolves for each set of files.
#[test]
fn deployment_tools_files_read_as_in_the_stock_agent() {
    for tool in ["debian", "devstack", "kolla-ansible", "openstack-helm"] {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/configs")
            .join(tool);
        let read = |name| fs::read_to_string(dir.join(name)).unwrap();
        let mut args = ConfigArgs::from_words(read("argv").lines()).unwrap();
        for argument in &mut args.arguments {
            if let Argument::File(path) | Argument::Dir(path) = argument {
                *path = dir.join(&path);
            }
        }
        let config = read_files(&args, &environment()).unwrap();
        assert_eq!(config.notices(), []);
        let expected: serde_json::Map<_, _> = serde_json::from_str(&read("expected.json")).unwrap();
        for (name, expected) in &expected {
            assert_eq!(&resolved(&config, name), expected, "{tool}: {name}");
        }
        Settings::load_in(&args, &environment()).unwrap();
    }
}

fn resolved(config: &Config, name: &str) -> serde_json::Value {
    let value = |option: &Declared| config.get(&option.spec).unwrap().value;
    if let ("brokers", Value::Text(url)) = (name, value(&options::TRANSPORT_URL)) {
        let url: TransportUrl = url.parse().unwrap();
        let hosts = url.hosts().iter();
        let hosts =
            hosts.map(|host| json!([host.user, host.password.expose(), host.name, host.port]));
        return json!({"vhost": url.virtual_host(), "hosts": hosts.collect::<Vec<_>>()});
    }
    let mut declared = options::ALL.iter();
    let option =
        declared.find(|option| format!("{}.{}", option.spec.section, option.spec.name) == name);
    match value(option.unwrap()) {
        Value::Unset => json!(null),
        Value::Text(text) => json!(text),
        Value::Bool(on) => json!(on),
        Value::Integer(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::List(items) => json!(items),
        Value::Dict(pairs) => json!(pairs),
    }
}

fn manual_row(option: &Declared) -> String {
    let spec = option.spec;
    let kind = match spec.kind {
        Kind::Text => "text".to_owned(),
        Kind::Secret => "secret".to_owned(),
        Kind::Choice(choices) => choices.join(", "),
        Kind::Bool => "boolean".to_owned(),
        Kind::Integer(..0, _) => "integer".to_owned(),
        Kind::Integer(min, max) if max >= i32::MAX.into() => format!("integer from {min}"),
        Kind::Integer(min, max) => format!("integer, {min} to {max}"),
        Kind::Float(min, max) => format!("number, {min} to {max}"),
        Kind::List => "list".to_owned(),
        Kind::Dict => "pairs".to_owned(),
        Kind::Ip => "address".to_owned(),
        Kind::Host => "host name".to_owned(),
    };
    let default = match spec.default {
        Fallback::Unset | Fallback::Is("") => String::new(),
        Fallback::Is(text) => format!("`{text}`"),
        Fallback::HostName => "the host's name".to_owned(),
    };
    let status = match option.support {
        Support::Works => "works",
        Support::NoEffect => "no effect",
        Support::Noticed => "notice",
        Support::Refused => "refused",
    };
    let old_names = spec
        .old_names
        .iter()
        .map(|(section, name)| format!(". Formerly `[{section}] {name}`"));
    let (section, name, help) = (spec.section, spec.name, option.help);
    format!(
        "| {section} | `{name}` | {kind} | {default} | {status} | {help}{} |\n",
        String::from_iter(old_names)
    )
}

#[test]
fn the_manual_lists_every_option() {
    const HEADER: &str =
        "| Section | Option | Type | Default | Status | Meaning |\n|---|---|---|---|---|---|\n";
    let rows: String = options::ALL.iter().map(manual_row).collect();
    assert_page_ends("configuration.md", HEADER, &rows);
}

#[test]
fn the_manual_gives_every_option_its_compatibility() {
    const START: &str = "| `[DEFAULT]` ";
    let mut rows = String::new();
    for section in options::ALL.chunk_by(|one, other| one.spec.section == other.spec.section) {
        for (status, kinds) in [
            ("works", &[Support::Works][..]),
            ("no effect", &[Support::NoEffect, Support::Noticed]),
            ("refused", &[Support::Refused]),
        ] {
            let fitting = section
                .iter()
                .filter(|option| kinds.contains(&option.support));
            let names: Vec<_> = fitting
                .map(|option| format!("`{}`", option.spec.name))
                .collect();
            if !names.is_empty() {
                rows += &format!(
                    "| `[{}]` {} | {status} | |\n",
                    section[0].spec.section,
                    names.join(", ")
                );
            }
        }
    }
    assert_page_ends("compatibility.md", START, rows.strip_prefix(START).unwrap());
}

/// All that follows the first `marker` must be `wanted`.
fn assert_page_ends(page: &str, marker: &str, wanted: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../docs")
        .join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (prose, found) = text.split_once(marker).unwrap();
    if found != wanted && std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, [prose, marker, wanted].concat()).unwrap();
    }
    assert!(
        found == wanted,
        "docs/{page} was out of date: UPDATE_DOCS=1 makes this test rewrite its table"
    );
}
