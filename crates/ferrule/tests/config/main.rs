//! `ferrule config`, and what `ferrule check` says without a lab, run as programs.

mod certificates;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

fn config(dir: &Path, words: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
    command.current_dir(dir).env_clear().env("HOME", dir);
    command.arg("config").args(words).output().unwrap()
}

/// All of the standard error, for a file that gets no note.
const NO_NOTES: &str = "read: agent.ini\nrunning agent: none answers, so nothing is compared\n";

fn of_text(text: &str, flags: &[&str]) -> (Option<i32>, String, String) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("agent.ini"), text).unwrap();
    let output = config(dir.path(), &[&["--config-file=agent.ini"], flags].concat());
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn deployment_tools_files_give_what_oslo_config_resolves() {
    for tool in ["debian", "devstack", "kolla-ansible", "openstack-helm"] {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/configs")
            .join(tool);
        let read = |name| fs::read_to_string(dir.join(name)).unwrap();
        let flags = read("argv");
        let output = config(&dir, &Vec::from_iter(flags.lines().chain(["--json"])));
        assert!(output.status.success(), "{tool}: {output:?}");
        let notes = String::from_utf8_lossy(&output.stderr);
        assert!(!notes.contains("did you mean"), "{tool}: {notes}");
        let shown: Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut expected: serde_json::Map<_, _> =
            serde_json::from_str(&read("expected.json")).unwrap();
        let brokers = expected.remove("brokers").unwrap();
        if expected["DEFAULT.host"] == "compute1" {
            expected["DEFAULT.host"] = json!(nix::unistd::gethostname().unwrap().to_str());
        }
        for (key, value) in &expected {
            assert_eq!(&shown[key], value, "{tool}: {key}");
        }
        let url = shown["DEFAULT.transport_url"].as_str().unwrap();
        for host in brokers["hosts"].as_array().unwrap() {
            let [password, name] = [&host[1], &host[2]].map(|part| part.as_str().unwrap());
            assert!(
                url.contains(name) && !url.contains(&format!(":{password}@")),
                "{url}"
            );
        }
    }
}

#[test]
fn each_value_has_its_type_and_its_line() {
    let text = "[DEFAULT]\ndebug = yes\n[AGENT]\ndscp = 8\ntunnel_types =\n";
    let (code, shown, _) = of_text(text, &["--json"]);
    assert_eq!(code, Some(0));
    let shown: Value = serde_json::from_str(&shown).unwrap();
    let keys = [
        "DEFAULT.debug",
        "agent.dscp",
        "agent.tunnel_types",
        "ovs.local_ip",
    ];
    assert_eq!(
        json!(keys.map(|key| &shown[key])),
        json!([true, 8, [], null])
    );

    let (_, table, _) = of_text(text, &[]);
    let line = table
        .lines()
        .find(|line| line.starts_with("agent.dscp "))
        .unwrap();
    assert_eq!(
        Vec::from_iter(line.split_whitespace()),
        ["agent.dscp", "agent.ini:4", "8"]
    );
}

#[test]
fn a_bad_value_fails_and_the_rest_is_still_shown() {
    let (code, shown, error) = of_text("[agent]\ndscp = 64\nl2_population = true", &["--json"]);
    assert_eq!(code, Some(1));
    assert!(shown.contains(r#""agent.l2_population": true"#), "{shown}");
    assert!(error.contains("agent.ini:2: [agent] dscp"), "{error}");
}

#[test]
fn files_that_options_name_are_not_opened() {
    let text = "[oslo_messaging_rabbit]\nssl = true\nssl_ca_file = /absent.pem";
    assert_eq!(of_text(text, &[]).0, Some(0));
}

#[test]
fn no_password_is_shown_wherever_it_has_strayed() {
    let url = "transport_url = rabbit://user:hunter2@mq/";
    for text in [
        format!("[DEFAULT]\n{url}"),
        format!("[DEFAULT]\n{url}?hunter2"),
        format!("[DEFAULT]\n{url}\n password = hunter2"),
        "[agent]\nextensions = qos,\n password=hunter2".into(),
        format!("[DEFAULT]\n{url}\nmy_ip = $transport_url"),
        format!("[DEFAULT]\nmy_ip = 192.0.2.1\n {url}"),
        format!("[DEFAULT]\ndefault_log_levels = a,\n {url}"),
        "[DEFAULT]\ntransport_url = rabbit://user:hunter2/@mq/".into(),
        "[DEFAULT]\ntransport_url = user:hunter2@mq".into(),
    ] {
        for flags in [&[][..], &["--json"]] {
            let (_, shown, error) = of_text(&text, flags);
            assert!(shown.contains("DEFAULT.host"), "{text}: {error}");
            assert!(
                !(shown.clone() + &error).contains("hunter2"),
                "{text}: {shown}{error}"
            );
        }
    }
}

#[test]
fn the_old_name_of_the_brokers_authority_is_honoured() {
    let (_, shown, _) = of_text(
        "[oslo_messaging_rabbit]\nkombu_ssl_ca_certs = /ca.pem",
        &["--json"],
    );
    assert!(
        shown.contains(r#"rabbit.ssl_ca_file": "/ca.pem""#),
        "{shown}"
    );
}

#[test]
fn a_comment_or_a_stray_blank_in_a_value_is_named() {
    let url = "[DEFAULT]\ntransport_url = rabbit://user:hunter2@mq";
    let (comment, blank) = ("comment", "white space");
    let mut missed = Vec::new();
    for (text, cause) in [
        (format!("{url}/neutron # prod"), comment),
        (format!("{url}/neutron ; prod"), comment),
        (format!("{url}/neutron\t;prod"), comment),
        (format!("{url}/ # ask ops@example.org"), comment),
        (format!("{url}:5672 # prod"), comment),
        (format!("{url}/neutron?ssl=0 # prod"), comment),
        (format!("{url}/ neutron"), blank),
        (format!("{url}/neutron ?ssl=0"), blank),
        (format!("{url}, user:hunter2@other/"), blank),
        (format!("{url} ,user:hunter2@other/"), blank),
        (format!("{url}/neutron\n colour = red"), "indented"),
        ("[DEFAULT]\nlog_file = # none".into(), comment),
        ("[DEFAULT]\nlog_dir = /var/log\t; all".into(), comment),
        ("[DEFAULT]\ncontrol_exchange = \"neutron \"".into(), blank),
        ("[ovs]\nintegration_bridge = “br-int”".into(), "typographic"),
        (
            "[ovs]\nbridge_mappings = a\u{200b}:br-a".into(),
            "invisible",
        ),
        ("[DEFAULT]\ndebug = true # for now".into(), comment),
        ("[ovs]\nbridge_mappings = a:br-a # prod".into(), comment),
        ("[ovs]\nbridge_mappings = a:br-a, #b:br-b".into(), comment),
        ("[ovs]\nbridge_mappings = a:br-a,\n #b:br-b".into(), comment),
        (
            "[ovs]\nresource_provider_hypervisors = br-a:hv # prod".into(),
            comment,
        ),
        ("[agent]\nextensions = qos # log".into(), comment),
        ("[agent]\ntunnel_types = ; none".into(), comment),
    ] {
        let (code, shown, error) = of_text(&text, &[]);
        assert!(!(shown + &error).contains("hunter2"), "{text}");
        if code != Some(1) || !error.contains("agent.ini:2: ") || !error.contains(cause) {
            missed.push((text, error));
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn blanks_and_marks_that_can_be_meant_are_kept() {
    for (url, meant) in [
        ("u:a ;b@mq/my cloud", "u:****@mq:5672/my cloud"),
        ("u:p@mq/neutron%20", "u:****@mq:5672/neutron "),
        ("u:p@mq/neutron\t# prod", "u:****@mq:5672/neutron"),
    ] {
        let text = format!("[DEFAULT]\ntransport_url = rabbit://{url}\nlog_dir = /logs/a#1;2");
        let (code, shown, error) = of_text(&text, &["--json"]);
        assert_eq!((code, error.as_str()), (Some(0), NO_NOTES), "{url}");
        let shown: Value = serde_json::from_str(&shown).unwrap();
        assert_eq!(shown["DEFAULT.transport_url"], format!("rabbit://{meant}"));
        assert_eq!(shown["DEFAULT.log_dir"], "/logs/a#1;2");
    }
}

#[test]
fn a_near_miss_gets_a_suggestion() {
    const DRIVER: &str = "[securitygroup] firewall_driver";
    let mut missed = Vec::new();
    for (section, name, meant) in [
        ("securitygroup", "firewal_driver", DRIVER),
        ("securitygroup", "Firewall Driver", DRIVER),
        ("securitygroup", "firewall_driver\u{200b}", DRIVER),
        ("security_group", "firewall_driver", DRIVER),
        ("securitygroups", "firewal_driver", DRIVER),
        ("agent", "firewall_driver", DRIVER),
        ("ovs", "firewal_driver", DRIVER),
        ("ml2_type_vlan", "firewall_driver", DRIVER),
        ("ovs", "bridge_mapings", "[ovs] bridge_mappings"),
        ("osv", "local_ip", "[ovs] local_ip"),
        ("agent", "l2_populaton", "[agent] l2_population"),
        ("agent", "l2population", "[agent] l2_population"),
        ("agents", "metric_address", "[agent] metrics_address"),
        ("DEFUALT", "debug", "[DEFAULT] debug"),
        ("DEFAULT", "hots", "[DEFAULT] host"),
        (
            "oslo_messaging_rabbitmq",
            "ssl_key_file",
            "[oslo_messaging_rabbit] ssl_key_file",
        ),
    ] {
        let (code, _, error) = of_text(&format!("[{section}]\n{name} = x"), &[]);
        let is_suggested = error.contains(&format!("did you mean {meant}?"));
        if code != Some(0) || !error.contains("agent.ini:2: ") || !is_suggested {
            missed.push((section, name, error));
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}

/// The file has every option, old names too, that the `oslo.config.opts` entry points of
/// Neutron 29 and its libraries list, and that this agent does not read.
#[test]
fn other_programs_options_get_no_suggestion() {
    let (code, _, error) = of_text(include_str!("../fixtures/other-options.ini"), &[]);
    assert_eq!((code, error.as_str()), (Some(0), NO_NOTES));
}

#[test]
fn with_json_an_error_is_also_the_one_document_on_standard_output() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("bad.ini"), "[ovs]\nlocal_ip = junk").unwrap();
    for (line, code, phrase) in [
        (
            "status --state-path absent",
            1,
            Some("cannot reach the agent"),
        ),
        (
            "changes --state-path absent",
            1,
            Some("cannot read the changes"),
        ),
        ("changes --since soon", 2, Some("give a duration")),
        // It prints what it could read, and that stays the only document.
        ("config --config-file bad.ini", 1, None),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
        command.current_dir(&dir).env_clear().args(line.split(' '));
        let plain = command.output().unwrap();
        let output = command.arg("--json").output().unwrap();
        assert_eq!(
            (output.status.code(), &output.stderr),
            (Some(code), &plain.stderr),
            "{line}"
        );
        let document: Value = serde_json::from_slice(&output.stdout).expect(line);
        match (phrase, document["error"].as_str()) {
            (Some(phrase), Some(error)) => {
                assert!(error.contains(phrase) && plain.stdout.is_empty(), "{error}")
            }
            (phrase, error) => assert_eq!(error, phrase, "{line}"),
        }
    }
}

#[test]
fn it_says_so_if_it_read_no_file() {
    let output = config(TempDir::new().unwrap().path(), &[]);
    let notes = String::from_utf8(output.stderr).unwrap();
    // This machine may have Neutron's own files.
    assert_ne!(
        notes.contains("no configuration file was named or found"),
        notes.contains("read: "),
        "{notes}"
    );
}
