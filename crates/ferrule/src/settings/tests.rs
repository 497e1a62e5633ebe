//! Options are read into their fields, or refused with their cause.

mod deployments;
mod firewall;
mod manual;
mod reload;
mod services;

use std::fs;
use std::path::Path;

use model::TunnelType;
use oslo::config::{Argument, Fallback, Kind};
use oslo::messaging::{Failover, LoginMethod, Options};
use plan::{DatapathType, Dscp, TunnelConfig};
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

#[test]
fn a_takeover_accepts_only_what_is_named() {
    let accepted = |value| {
        let settings = load(&format!("[agent]\naccept_on_takeover = {value}")).unwrap();
        Vec::from_iter(settings.accept_on_takeover)
    };
    assert_eq!(accepted(""), []);
    assert_eq!(
        accepted("stopped_traffic, closed_ports,"),
        [Harm::ClosedPorts, Harm::StoppedTraffic]
    );
    assert_refused(
        "[agent]\naccept_on_takeover = true",
        "item 1 is none of closed_ports, unfiltered_ports, stopped_traffic",
    );
}
