//! What operators and their tools see of the agent.

mod capture;
mod changes;
mod check;
mod daily;
mod dashboard;
mod deployments;
mod diagnose;
mod inspect;
mod monitoring;
pub mod stopped_traffic;
mod trace;

use anyhow::{Context, Result, ensure};
use lab::{Hypervisor, Test, wait_until};
use serde_json::Value;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(diagnose::paths::each_cause_on_a_tunnels_path_is_found),
        Test::shared(diagnose::paths::each_cause_on_a_vlans_path_is_found),
        Test::shared(diagnose::hosts::each_cause_on_a_host_is_found),
        Test::shared(diagnose::services::missing_leases_and_routes_are_found),
        Test::shared(diagnose::services::what_cannot_be_seen_is_unknown_and_the_fleet_names_it),
        Test::shared(daily::drops_and_loads_are_counted_by_port_under_openvswitch),
        Test::shared(daily::drops_and_loads_are_counted_by_port_under_iptables_hybrid),
        Test::shared(inspect::the_commands_show_what_the_switch_has),
        Test::shared(inspect::status_says_what_start_up_awaits),
        Test::shared(changes::the_journal_tells_what_changed_across_a_restart),
        Test::shared(capture::a_capture_has_the_ports_packets_under_both_firewalls),
        Test::shared(trace::verdicts_are_those_of_real_packets_under_openvswitch),
        Test::shared(trace::verdicts_are_those_of_real_packets_under_iptables_hybrid),
        Test::shared(monitoring::metrics_and_health_follow_the_host),
        Test::shared(dashboard::prometheus_answers_every_panel_and_raises_alerts),
        Test::shared(deployments::the_stock_name_and_health_probes_work),
        Test::shared(check::a_check_names_each_problem),
        Test::exclusive(check::a_check_beside_the_stock_agent_changes_nothing),
        Test::exclusive(deployments::quorum_queues_and_streams_carry_a_takeover)
            .restarting_server(),
    ]
}

struct Outcome {
    code: Option<i32>,
    /// Standard output, and then standard error.
    text: String,
}

/// Runs `ferrule` on the host, with the agent's file and arguments that hold no spaces.
fn ferrule(host: &Hypervisor, line: &str) -> Result<Outcome> {
    let mut command = host.command(env!("CARGO_BIN_EXE_ferrule"));
    command.args(line.split(' '));
    let output = command
        .arg("--config-file")
        .arg(host.config_file())
        .output()?;
    Ok(Outcome {
        code: output.status.code(),
        text: String::from_utf8([output.stdout, output.stderr].concat())?,
    })
}

/// What a command prints, provided that it exits with `code` and prints all `phrases`.
pub fn says(host: &Hypervisor, line: &str, code: i32, phrases: &[&str]) -> Result<String> {
    let outcome = ferrule(host, line)?;
    ensure!(
        outcome.code == Some(code) && phrases.iter().all(|it| outcome.text.contains(it)),
        "`ferrule {line}` gave {:?}, not {code} and {phrases:?}:\n{}",
        outcome.code,
        outcome.text
    );
    Ok(outcome.text)
}

fn comes_to_say(host: &Hypervisor, line: &str, code: i32, phrases: &[&str]) -> Result<()> {
    wait_until(&format!("`ferrule {line}`"), || {
        says(host, line, code, phrases).map(|_| true)
    })
}

fn json_of(host: &Hypervisor, line: &str, code: i32) -> Result<Value> {
    let text = says(host, &format!("{line} --json"), code, &[])?;
    serde_json::from_str(&text).context(text)
}

fn list_of(host: &Hypervisor, line: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(json_of(host, line, 0)?)?)
}
