//! What a reload takes, and what it keeps.

use super::*;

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
