//! What the tests share.

pub mod phrases;
mod writes;

use std::fmt::Debug;
use std::fs;

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Frame, Guest, Hypervisor, Mac, Network, NetworkType, Port, json, wait_until};

use crate::operators::says;

pub const MANAGED: [&str; 3] = ["br-int", "br-tun", "br-phys1"];
pub use self::writes::Writes;

pub const DEAD_VLAN: u16 = 4095;
/// No port has this address, so frames to it are flooded.
pub const NOBODY: Mac = Mac::new(0x02, 0, 0, 0xff, 0xff, 0x01);
pub const STRANGER: Mac = Mac::new(0x02, 0, 0, 0xff, 0xff, 0x02);

#[track_caller]
pub fn same<T: PartialEq<U> + Debug, U: Debug>(what: &str, found: T, wanted: U) -> Result<()> {
    let place = std::panic::Location::caller();
    ensure!(
        found == wanted,
        "{place}: {what}: found {found:#?}, wanted {wanted:#?}"
    );
    Ok(())
}

/// Whether the lab runs Neutron 21, whose server and agent lack some of what tests compare with.
pub fn is_oldest_neutron() -> bool {
    lab::neutron_release() == 21
}

/// Runs `ovs-vsctl` with arguments that hold no spaces.
pub fn vsctl(host: &Hypervisor, line: &str) -> Result<String> {
    let words: Vec<_> = line.split_whitespace().collect();
    host.switch().vsctl(&words)
}

/// The arguments with which `ovs-vsctl` adds a port as Nova does.
pub fn add_port_line(port: &Port) -> String {
    let (name, id, mac) = (port.ovs_name(), &port.id, port.mac);
    format!(
        "-- add-port br-int {name} -- set Interface {name} \
         external_ids:iface-id={id} external_ids:attached-mac=\"{mac}\" "
    )
}

/// OVSDB's file, which grows with every change that lasts.
pub fn database_file(host: &Hypervisor) -> Result<String> {
    Ok(fs::read_to_string(host.switch().run_dir().join("conf.db"))?)
}

/// A network without subnets, which is quick to make and enough for probes.
pub fn bare(cloud: &Cloud, kind: NetworkType) -> Result<Network> {
    cloud.neutron().bare_network(kind, json!({}))
}

pub fn probe_from(guest: &Guest) -> Frame {
    Frame::probe(guest.mac(), NOBODY)
}

/// Waits until frames pass both ways.
pub fn connected(one: &Guest, other: &Guest) -> Result<()> {
    for (from, to) in [(one, other), (other, one)] {
        let frame = Frame::probe(from.mac(), to.mac());
        let arrived = to.nic().receives(&from.nic(), &frame)?;
        same("the tag that a guest sees", arrived.vlan(), None)?;
    }
    Ok(())
}

/// Shows that `guest` cannot send to two guests that hear each other, and hears nothing from them.
pub fn cut_off(guest: &Guest, [one, other]: [&Guest; 2]) -> Result<()> {
    let mut heard = guest.nic().capture()?;
    let control = probe_from(other);
    one.nic()
        .never_receives((&guest.nic(), &probe_from(guest)), (&other.nic(), &control))?;
    let leaked = heard.frames()?.iter().any(|frame| frame.carries(&control));
    ensure!(!leaked, "port {} hears the others", guest.port().id);
    Ok(())
}

pub fn live_tag(host: &Hypervisor, port: &Port) -> Result<u16> {
    let tag = host.tag(port)?.filter(|tag| (1..DEAD_VLAN).contains(tag));
    tag.with_context(|| format!("port {} is on no local VLAN", port.id))
}

pub fn wait_for_tag(host: &Hypervisor, port: &Port, tag: u16) -> Result<()> {
    wait_until(&format!("port {} to have tag {tag}", port.id), || {
        same("the tag", host.tag(port)?, Some(tag)).map(|()| true)
    })
}

/// Until then the entries on the switch may be an earlier agent's, which this one cannot restore.
pub fn wait_for_tables(host: &Hypervisor) -> Result<()> {
    wait_until("the agent to have its l2population tables", || {
        let networks = says(host, "networks --json", 0, &[])?;
        let networks: Vec<serde_json::Value> = serde_json::from_str(&networks)?;
        let tables = Vec::from_iter(networks.iter().filter_map(|it| it["has_table"].as_bool()));
        Ok(!tables.is_empty() && !tables.contains(&false))
    })
}

/// Waits until the switch has applied the database, and has no cached decision from before.
pub fn settle(host: &Hypervisor) -> Result<()> {
    host.switch().wait_until_applied()?;
    host.switch().appctl(&["revalidator/purge"]).map(drop)
}

/// The flows of the managed bridges, with cookies and port names, but for those that were learned.
pub fn all_flows(host: &Hypervisor) -> Result<Vec<String>> {
    let mut flows = Vec::new();
    for bridge in MANAGED {
        let words = [
            "-OOpenFlow13",
            "--no-stats",
            "--names",
            "dump-flows",
            bridge,
        ];
        let dump = host.switch().ofctl(&words)?;
        let written = dump.lines().filter(|flow| !flow.contains(" hard_timeout="));
        flows.extend(written.map(|flow| format!("{bridge}:{flow}")));
    }
    flows.sort();
    Ok(flows)
}

pub fn wait_for_flows(host: &Hypervisor, wanted: &[String]) -> Result<()> {
    wait_until("the flows to be as before", || {
        let found = all_flows(host)?;
        let extra: Vec<_> = found.iter().filter(|flow| !wanted.contains(flow)).collect();
        let missing: Vec<_> = wanted.iter().filter(|flow| !found.contains(flow)).collect();
        ensure!(found == wanted, "extra: {extra:#?}, missing: {missing:#?}");
        Ok(true)
    })
}

/// The agent's log from some moment on.
pub struct Log<'a> {
    host: &'a Hypervisor,
    start: usize,
}

impl<'a> Log<'a> {
    pub fn from_now(host: &'a Hypervisor) -> Self {
        let start = host.agent_log().len();
        Self { host, start }
    }

    pub fn text(&self) -> String {
        self.host.agent_log().split_off(self.start)
    }

    /// The lines that hold all of `parts`.
    pub fn lines(&self, parts: &[&str]) -> Vec<String> {
        let text = self.text();
        let fits = |line: &&str| parts.iter().all(|part| line.contains(part));
        text.lines().filter(fits).map(str::to_owned).collect()
    }

    pub fn wait_for(&self, parts: &[&str]) -> Result<()> {
        wait_until(&format!("the agent to log {parts:?}"), || {
            Ok(!self.lines(parts).is_empty())
        })
    }

    /// The stock agent sweeps old flows only at the first change after its first round, and on a
    /// quiet host none may come. This makes one, if an agent that started in this log still awaits it.
    pub fn prompt_stock_agent(&self) -> Result<()> {
        let text = self.text();
        if text.contains("iteration:2 completed") && !text.contains("Cleaning stale") {
            let change = format!("external_ids:prompt={}", text.len());
            vsctl(
                self.host,
                &format!("--no-wait set Interface br-int {change}"),
            )?;
        }
        Ok(())
    }

    /// With `debug` on: the ports in each status report, as those up and those down.
    pub fn reports(&self) -> Vec<(String, String)> {
        let lines = self.lines(&["Calling UpdateDevices"]);
        let halves = lines.iter().filter_map(|line| line.split_once("down: "));
        halves
            .map(|(up, down)| (up.to_owned(), down.to_owned()))
            .collect()
    }
}

/// Each agent marks its flows with cookies of its own, and has taken over when no other is left.
fn cookies(host: &Hypervisor) -> Result<Vec<String>> {
    let cookie = |flow: &String| Some(flow.split_once(',')?.0.to_owned());
    Ok(all_flows(host)?.iter().filter_map(cookie).collect())
}

pub fn replace_agent(host: &Hypervisor, with: lab::Agent) -> Result<()> {
    let old = cookies(host)?;
    ensure!(!old.is_empty(), "there are no flows to take over");
    host.kill_agent();
    host.use_agent(with);
    let log = Log::from_now(host);
    host.start_agent()?;
    wait_until(
        &format!("{with:?} to replace the last agent's flows"),
        || {
            log.prompt_stock_agent()?;
            Ok(cookies(host)?.iter().all(|cookie| !old.contains(cookie)))
        },
    )
}
