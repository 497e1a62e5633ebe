//! What happens to a port during one of Nova's actions, real or imitated, and whether that is
//! what `recordings/` holds.

mod calls;
mod recording;
mod watch;

use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use self::recording::Recording;
use self::watch::Watch;
use crate::cloud::Cloud;
use crate::hypervisor::Hypervisor;
use crate::neutron::Port;
use crate::wait::wait_until_within;

/// The action is over by then, and only its last steps and events can be under way.
const STRAGGLERS: Duration = Duration::from_secs(30);

/// The time since 1970, and words that hold no id, name or address.
type Step = (Duration, String);

/// Watches the API server, the events for Nova, and some hypervisors.
pub struct Timeline<'a> {
    cloud: &'a Cloud,
    watches: Vec<Watch<'a>>,
}

/// The part of a [`Timeline`] from the start of an action on.
pub struct Action<'a> {
    timeline: &'a Timeline<'a>,
    name: &'a str,
    hosts: Vec<(&'static str, &'a Hypervisor)>,
    start: Duration,
}

impl<'a> Timeline<'a> {
    /// Start it before the port has a device on these hosts.
    pub fn watch(cloud: &'a Cloud, hosts: &[&'a Hypervisor]) -> Result<Self> {
        let watches = hosts.iter().map(|host| Watch::start(host));
        let watches = watches.collect::<Result<_>>()?;
        Ok(Self { cloud, watches })
    }

    /// Marks the start of an action on one host. `name` is its heading in the recordings.
    pub fn action(&'a self, name: &'a str, host: &'a Hypervisor) -> Action<'a> {
        self.begin(name, vec![("host", host)])
    }

    pub fn migration(&'a self, name: &'a str, [source, target]: [&'a Hypervisor; 2]) -> Action<'a> {
        self.begin(name, vec![("source", source), ("target", target)])
    }

    fn begin(&'a self, name: &'a str, hosts: Vec<(&'static str, &'a Hypervisor)>) -> Action<'a> {
        Action {
            timeline: self,
            name,
            hosts,
            start: since_1970(SystemTime::now()),
        }
    }
}

impl Action<'_> {
    /// Fails unless the steps so far are the recorded ones. Either way they are added, with
    /// their times, to `timeline.txt` among the test's logs.
    pub fn ensure_as_recorded(self, port: &Port) -> Result<()> {
        let mut recording = Recording::of(self.name, self.hosts[0].1.is_hybrid())?;
        let mut watches = self.timeline.watches.iter();
        if !watches.any(Watch::has_nova) {
            recording.leave_out_waits();
        }
        let mut steps = Vec::new();
        let what = format!("the steps of {:?} to be as recorded", self.name);
        let outcome = wait_until_within(&what, STRAGGLERS, || {
            steps = self.steps(port)?;
            let words: Vec<_> = steps.iter().map(|(_, words)| words.as_str()).collect();
            recording.compare(&words).map(|()| true)
        });
        let path = self.timeline.cloud.logs().join("timeline.txt");
        let mut log = File::options().create(true).append(true).open(path)?;
        writeln!(log, "[{}]", self.name)?;
        for (time, words) in steps {
            writeln!(log, "{:7.3} {words}", (time - self.start).as_secs_f32())?;
        }
        outcome
    }

    fn steps(&self, port: &Port) -> Result<Vec<Step>> {
        let cloud = self.timeline.cloud;
        let roles = Vec::from_iter(self.hosts.iter().map(|(role, host)| (host.name(), *role)));
        let mut steps = calls::steps(&cloud.controller.port_calls(), port, &roles)?;
        for event in cloud.notifications()?.events(port) {
            steps.push((since_1970(event.time), format!("event: {}", event.name)));
        }
        for (name, role) in roles {
            let mut watches = self.timeline.watches.iter();
            let watch = watches.find(|watch| watch.host.name() == name);
            for (time, words) in watch.context("the host is not watched")?.steps(port)? {
                steps.push((time, format!("{role}: {words}")));
            }
        }
        steps.retain(|(time, _)| *time >= self.start);
        steps.sort_by_key(|(time, _)| *time);
        Ok(steps)
    }
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
}
