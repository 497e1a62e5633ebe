//! What happens to a port on one hypervisor. Each source stamps its own times.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Step, since_1970};
use crate::hypervisor::Hypervisor;
use crate::neutron::Port;
use crate::process::Daemon;

/// The kernel does not stamp a link's changes, so their reader must not wait for the processor.
const LINKS: &str = "-n -20 env TZ=UTC ip -oneline -tshort monitor link";
const FRAMES: &str = "-i any -Q in -c 100000 -Z root --immediate-mode -l -n -e -tt rarp or arp";

pub struct Watch<'a> {
    pub host: &'a Hypervisor,
    links: Daemon,
    frames: Daemon,
}

impl<'a> Watch<'a> {
    pub fn start(host: &'a Hypervisor) -> Result<Self> {
        let start = |name, program, args: &str| {
            let (daemon, mut command) = (Daemon::new(name, host.logs()), host.command(program));
            command.args(args.split(' '));
            daemon.start(command).map(|()| daemon)
        };
        let links = start("links", "nice", LINKS)?;
        let frames = start("frames", "tcpdump", FRAMES)?;
        links.wait_ready(|| {
            let changed = host.run(&["ip", "link", "set", "lo", "alias", "watched"]);
            changed.is_ok() && !links.log_text().is_empty()
        })?;
        frames.wait_ready(|| frames.log_text().contains("listening on"))?;
        Ok(Self {
            host,
            links,
            frames,
        })
    }

    pub fn has_nova(&self) -> bool {
        self.nova_log().exists()
    }

    fn nova_log(&self) -> PathBuf {
        self.host.logs().join("nova-compute.log")
    }

    pub fn steps(&self, port: &Port) -> Result<Vec<Step>> {
        let sources = [
            self.devices(port)?,
            self.rows(port)?,
            self.announcements(port)?,
            self.waits(port)?,
        ];
        Ok(sources.concat())
    }

    /// From lines such as `[TIME] Deleted 7: tap1234@if2: <UP> mtu 1500`.
    fn devices(&self, port: &Port) -> Result<Vec<Step>> {
        let (mut steps, mut seen) = (Vec::new(), BTreeSet::new());
        let log = self.links.log_text();
        for (kind, noun) in [("tap", "tap"), ("qvo", "veth")] {
            let device = port.device(kind);
            for line in log
                .lines()
                .filter(|line| line.contains(&format!(": {device}")))
            {
                let (time, change) = line[1..].split_once("] ").context("a line has no time")?;
                let verb = match change.strip_prefix("Deleted ") {
                    // A bridge says the same of a port that only leaves it.
                    Some(_) if change.contains(" master qbr") => continue,
                    Some(_) => "deleted",
                    None if seen.insert(change.split(':').next()) => "made",
                    None => continue,
                };
                let time: jiff::Timestamp = format!("{time}Z").parse()?;
                steps.push((since_1970(time.into()), format!("{noun} {verb}")));
            }
        }
        Ok(steps)
    }

    /// OVSDB's file holds each transaction, with its time in milliseconds.
    fn rows(&self, port: &Port) -> Result<Vec<Step>> {
        let (mut steps, mut own) = (Vec::new(), BTreeSet::new());
        let names = [port.device("tap"), port.device("qvo")];
        let file = fs::read_to_string(self.host.switch().run_dir().join("conf.db"))?;
        for line in file.lines().filter(|line| line.starts_with('{')) {
            let transaction: Value = serde_json::from_str(line)?;
            // Rounded up, since a row follows its veth more closely than anything follows a row.
            let time = Duration::from_millis(transaction["_date"].as_u64().unwrap_or(0) + 1);
            for (uuid, row) in transaction["Interface"].as_object().into_iter().flatten() {
                if names.iter().any(|name| row["name"] == *name) && own.insert(uuid.clone()) {
                    steps.push((time, "row made".to_owned()));
                } else if row.is_null() && own.contains(uuid) {
                    steps.push((time, "row deleted".to_owned()));
                }
            }
        }
        Ok(steps)
    }

    /// QEMU repeats its announcement within a second. Only the first counts.
    fn announcements(&self, port: &Port) -> Result<Vec<Step>> {
        let log = self.frames.log_text();
        let own = |line: &&str| line.contains(&port.tap()) && line.contains("Reverse ARP");
        let (mut steps, mut last) = (Vec::new(), Duration::ZERO);
        for line in log.lines().filter(own) {
            let time = leading_time(line)?;
            if time > last + Duration::from_secs(1) {
                steps.push((time, "RARP from the tap".to_owned()));
            }
            last = time;
        }
        Ok(steps)
    }

    /// From nova-compute's debug log. The end of a wait does not name its ports.
    fn waits(&self, port: &Port) -> Result<Vec<Step>> {
        let (mut steps, mut awaited) = (Vec::new(), None);
        let log = fs::read_to_string(self.nova_log()).unwrap_or_default();
        for line in log.lines() {
            if let Some((_, rest)) = line.split_once("Preparing to wait for external event ")
                && let Some((event, _)) = rest.split_once(&format!("-{}", port.id))
            {
                steps.push((leading_time(line)?, format!("Nova expects {event}")));
                awaited = Some(event);
            } else if line.contains("Instance event wait completed")
                && let Some(event) = awaited.take()
            {
                steps.push((leading_time(line)?, format!("Nova has waited for {event}")));
            }
        }
        Ok(steps)
    }
}

fn leading_time(line: &str) -> Result<Duration> {
    let word = line.split(' ').next().unwrap_or_default();
    Ok(Duration::from_secs_f64(word.parse()?))
}
