//! `ferrule diagnose`: each cause is planted wherever it can lie, and held against real packets.

pub mod hosts;
pub mod paths;
pub mod services;

use std::fs;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, HostBuilder, Hypervisor, Network, json, wait_until};
use serde_json::Value;

use super::{ferrule, json_of};

pub const NATIVE: &str = "openvswitch";
pub const HYBRID: &str = "iptables_hybrid";

pub fn host<'a>(cloud: &'a Cloud, driver: &str) -> HostBuilder<'a> {
    (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", driver)
}

/// A group that lets everyone ping its ports, and open tcp/22.
pub fn open_group(cloud: &Cloud) -> Result<String> {
    cloud.neutron().security_group(&[
        json!({"direction": "ingress", "protocol": "icmp"}),
        json!({"direction": "ingress", "protocol": "ipv6-icmp", "ethertype": "IPv6"}),
        json!({"direction": "ingress", "protocol": "tcp", "port_range_min": 22, "port_range_max": 22}),
    ])
}

/// A guest, and the host that it is on.
pub struct End<'a> {
    pub host: &'a Hypervisor,
    pub guest: Guest,
}

impl<'a> End<'a> {
    pub fn boot(host: &'a Hypervisor, network: &Network, group: &str) -> Result<Self> {
        let guest = host.boot_with(network, json!({"security_groups": [group]}))?;
        Ok(Self { host, guest })
    }

    pub fn id(&self) -> &str {
        &self.guest.port().id
    }
}

/// What the command on `from`'s host says of `words`, provided that it is `verdict`.
fn diagnose(from: &End, words: &str, verdict: &str) -> Result<Value> {
    let line = format!("diagnose {} {words} --json", from.id());
    let outcome = ferrule(from.host, &line)?;
    let report: Value = serde_json::from_str(&outcome.text).context(outcome.text)?;
    let code = [("passes", 0), ("fails", 3), ("unknown", 4)]
        .into_iter()
        .find(|it| it.0 == verdict);
    ensure!(
        report["verdict"] == verdict && outcome.code == code.map(|it| it.1),
        "`ferrule {line}` gave {:?}, and not {verdict}: {report:#}",
        outcome.code
    );
    Ok(report)
}

/// Once real packets pass, the very first diagnosis must say so.
fn passes(from: &End, to: &End) -> Result<Value> {
    from.guest.ping(&to.guest)?;
    diagnose(from, &format!("{} icmp", to.id()), "passes")
}

fn fails(from: &End, words: &str, cause: &str, host: &Hypervisor) -> Result<Value> {
    let report = diagnose(from, words, "fails")?;
    ensure!(
        report["cause"] == cause && report["host"] == host.name() && report["advice"].is_string(),
        "it is not {cause} on {}: {report:#}",
        host.name()
    );
    Ok(report)
}

/// Once pings are lost, the very first diagnosis must say why.
fn is_cut(from: &End, to: &End, cause: &str, host: &Hypervisor) -> Result<Value> {
    wait_until("pings to be lost", || {
        Ok(!from.guest.gets_answer(to.guest.ip()?)?)
    })?;
    fails(from, &format!("{} icmp", to.id()), cause, host)
}

fn mentions(report: &Value, phrase: &str) -> Result<()> {
    ensure!(
        report.to_string().contains(phrase),
        "{phrase:?} is not in {report:#}"
    );
    Ok(())
}

/// Waits until `ferrule status` has a problem of this cause, or none at all.
fn wait_for_problem(host: &Hypervisor, cause: Option<&str>) -> Result<()> {
    wait_until(&format!("the problem {cause:?}"), || {
        let health = json_of(host, "status", 0)?["health"].take();
        ensure!(health["problems"][0]["cause"] == json!(cause), "{health:#}");
        Ok(true)
    })
}

/// Keeps a sample of the text for people among the test's logs.
fn keep_page(cloud: &Cloud, from: &End, words: &str) -> Result<String> {
    let text = ferrule(from.host, &format!("diagnose {} {words}", from.id()))?.text;
    let file = cloud.logs().join("pages.txt");
    fs::write(
        &file,
        fs::read_to_string(&file).unwrap_or_default() + &text + "\n",
    )?;
    Ok(text)
}

/// A program that is killed when this is dropped.
pub struct Background(pub Child);

impl Background {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdin(Stdio::null()).spawn()?))
    }

    /// Five pings a second, for two minutes at most. With a deadline, an error would end it.
    pub fn ping(guest: &Guest, words: &[&str]) -> Result<Self> {
        let mut ping = guest.command("ping");
        Self::start(
            ping.args(["-nq", "-i0.2", "-c600"])
                .args(words)
                .stdout(Stdio::null()),
        )
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
