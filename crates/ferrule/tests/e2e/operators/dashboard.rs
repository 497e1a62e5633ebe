//! The dashboard's queries and the alert rules, in a real Prometheus that scrapes a real agent.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Hypervisor, NetworkType, json, wait_until, workspace};
use serde_json::Value;

use super::diagnose::{Background, NATIVE, host};
use super::monitoring::{ADDRESS, exchange};
use crate::support::vsctl;

const PROMETHEUS: &str = "127.0.0.1:9090";

fn api(host: &Hypervisor, path: &str) -> Result<Value> {
    let response = exchange(
        host,
        PROMETHEUS,
        &format!("GET /api/v1/{path} HTTP/1.0\r\n\r\n"),
    )?;
    let (_, body) = response.split_once("\r\n\r\n").context("no body")?;
    let mut answer: Value = serde_json::from_str(body).with_context(|| body.to_owned())?;
    ensure!(answer["status"] == "success", "{answer}");
    Ok(answer["data"].take())
}

fn wait_for_series(host: &Hypervisor, query: &str) -> Result<()> {
    let encoded = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
    wait_until(&format!("a series for {query}"), || {
        Ok(api(host, &format!("query?query={encoded}"))?["result"][0].is_object())
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn prometheus_answers_every_panel_and_raises_alerts(cloud: &Cloud) -> Result<()> {
    let host = host(cloud, NATIVE)
        .set("agent", "metrics_address", ADDRESS)
        .start()?;
    let (neutron, etc) = (cloud.neutron(), workspace().join("etc"));
    let network = neutron.network(NetworkType::Vlan)?;
    let fields = || json!({"security_groups": [neutron.security_group(&[]).ok()]});
    let (guest, closed) = (
        host.boot_with(&network, fields())?,
        host.boot_with(&network, fields())?,
    );
    neutron.update_port(closed.port(), json!({"admin_state_up": false}))?;

    let config = json!({
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [etc.join("prometheus/alerts.yml")],
        "scrape_configs": [{"job_name": "ferrule", "static_configs": [{"targets": [ADDRESS]}]}],
    });
    let (file, data) = (cloud.logs().join("prometheus.yml"), tempfile::tempdir()?);
    fs::write(&file, config.to_string())?;
    let mut command = host.command("prometheus");
    command
        .arg("--config.file")
        .arg(file)
        .arg("--storage.tsdb.path")
        .arg(data.path());
    command.args(["--web.listen-address", PROMETHEUS]);
    let _prometheus =
        Background::start(command.stderr(File::create(cloud.logs().join("prometheus.log"))?))?;

    let dashboard: Value =
        serde_json::from_str(&fs::read_to_string(etc.join("grafana/dashboard.json"))?)?;
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries = Vec::from_iter(targets.filter_map(|target| target["expr"].as_str()));
    ensure!(queries.len() > 10, "the dashboard has no queries");
    for query in queries {
        wait_for_series(
            &host,
            &query
                .replace("$instance", ".*")
                .replace("$__rate_interval", "1m"),
        )?;
    }
    let rules = api(&host, "rules")?;
    let queries = items(&rules["groups"][0]["rules"]).filter_map(|rule| rule["query"].as_str());
    let words = queries.flat_map(|query| query.split(|c: char| c != '_' && !c.is_alphanumeric()));
    for metric in words.filter(|word| word.starts_with("ferrule_") || word.starts_with("process_"))
    {
        wait_for_series(&host, metric)?;
    }
    let alerts = || Ok::<_, anyhow::Error>(api(&host, "alerts")?["alerts"].take());
    ensure!(alerts()? == json!([]), "a sound host has {}", alerts()?);

    host.run(&["ip", "link", "set", "physnet1", "mtu", "1400"])?;
    let alerted = |name: &str| wait_for_series(&host, &format!("ALERTS{{alertname=\"{name}\"}}"));
    alerted("FerruleMtuTooSmall")?;
    host.run(&["ip", "link", "set", "physnet1", "down"])?;
    (host.switch()).ofctl(&[
        "-OOpenFlow13",
        "add-flow",
        "br-int",
        "priority=9,dl_type=0x1234,actions=drop",
    ])?;
    let unknown = model::Uuid::new_v4();
    let mac = guest.mac();
    vsctl(
        &host,
        &format!(
            "add-port br-int stray -- set Interface stray type=internal external_ids:iface-id={unknown} external_ids:attached-mac=\"{mac}\""
        ),
    )?;
    [
        "FerruleUplinkDown",
        "FerruleForeignFlowsAdded",
        "FerrulePortsClosed",
    ]
    .into_iter()
    .try_for_each(alerted)
}
