//! What one tenant's very large groups cost the host, and how long another tenant waits meanwhile.

use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use lab::{Guest, json, wait_until};

use crate::bus::{Bus, Template};
use crate::heavy_groups::{self, BELOW_THE_RANGES, OPEN_PORT};
use crate::host::time_a_plug;
use crate::probe::{first_packet, from_start, one_for_another};
use crate::results::Measure::{self, *};
use crate::results::{Recorder, Work};
use crate::scene::Scene;

/// Between the other tenant's changes. A stall can begin so long before one meets it.
const PAUSE: Duration = Duration::from_millis(20);
/// They go on for so long after the heavy groups' first packet.
const AFTERMATH: Duration = Duration::from_secs(1);
/// The other tenant's own changes leave fewer flows than this.
const FEW_FLOWS: usize = 100;

struct Heavy<'a> {
    scene: &'a Scene<'a>,
    guest: Guest,
    groups: Vec<String>,
}

pub fn measure(scene: &Scene, recorder: &mut Recorder) -> Result<()> {
    let groups = match recorder.work {
        Work::Heavy10 => heavy_groups::naming_one_address_group(scene, 10)?,
        Work::Heavy100 => heavy_groups::naming_one_address_group(scene, 100)?,
        _ => heavy_groups::with_wide_ranges(scene)?,
    };
    let guest = (scene.host).boot_with(&scene.networks[0], json!({"security_groups": []}))?;
    let heavy = Heavy {
        scene,
        guest,
        groups,
    };
    let mut revoker = Revoker::start(scene)?;
    scene.quiet()?;
    let (flows, [_, server]) = (scene.flow_count()?, scene.cpu_times()?);

    let took = heavy.install(recorder, OtherRevocation, || revoker.revoke())?;
    scene.quiet()?;
    recorder.time(HeavyInstall, took);
    recorder.time(HeavyServerCpu, scene.cpu_times()?[1] - server);
    recorder.add(Flows, scene.flow_count()? as f64);
    recorder.show(&[HeavyInstall, HeavyServerCpu, Flows, OtherRevocation]);

    let none = json!({"security_groups": []});
    (scene.cloud.neutron()).update_port(heavy.guest.port(), none)?;
    wait_until("the groups' flows to go", || {
        Ok(scene.flow_count()? < flows + FEW_FLOWS)
    })?;
    scene.quiet()?;
    heavy.install(recorder, OtherPlug, || replug(scene))?;
    scene.wait_for_mover("ACTIVE")?;
    scene.finished()?;

    if recorder.work == Work::HeavyRanges {
        for round in 0..recorder.rounds(5, 0) {
            let cpu = heavy.add_rule(BELOW_THE_RANGES - round as u16)?;
            recorder.time(WideRuleCpu, cpu);
        }
    }
    recorder.add(PeakMemory, peak_mib(scene)?);
    recorder.show(&[OtherPlug, WideRuleCpu, PeakMemory]);
    Ok(())
}

impl Heavy<'_> {
    /// Gives the guest its groups, while `other` is timed over and over. Returns the time from the
    /// API call to the first packet that they admit.
    fn install(
        &self,
        recorder: &mut Recorder,
        measure: Measure,
        mut other: impl FnMut() -> Result<Duration>,
    ) -> Result<Duration> {
        let (neutron, ends) = (self.scene.cloud.neutron(), (&self.scene.peer, &self.guest));
        let fields = json!({"security_groups": self.groups});
        thread::scope(|scope| {
            let installing = scope.spawn(move || {
                let change = || from_start(|| neutron.update_port(ends.1.port(), fields));
                first_packet(ends, OPEN_PORT, change).inspect(|_| sleep(AFTERMATH))
            });
            while !installing.is_finished() {
                recorder.time(measure, other()?);
                sleep(PAUSE);
            }
            (installing.join()).map_err(|_| anyhow!("the installer panicked"))?
        })
    }

    /// Returns the agent's CPU time, with what it puts off.
    fn add_rule(&self, first_port: u16) -> Result<Duration> {
        let scene = self.scene;
        let rule = json!({"security_group_id": self.groups[0], "direction": "ingress",
            "protocol": "udp", "port_range_min": first_port, "port_range_max": 65_001,
            "remote_ip_prefix": format!("{}/32", scene.peer.ip()?)});
        let [before, _] = scene.cpu_times()?;
        first_packet((&scene.peer, &self.guest), first_port, || {
            from_start(|| scene.cloud.neutron().create("security_group_rule", rule))
        })?;
        scene.finished()?;
        Ok(scene.cpu_times()?[0] - before)
    }
}

/// A switch that keeps an unplug waiting would have kept a plug waiting as long.
fn replug(scene: &Scene) -> Result<Duration> {
    let unplug = from_start(|| scene.host.del_ovs_port(scene.mover.port()))?.elapsed();
    Ok(time_a_plug(scene)?.max(unplug))
}

fn peak_mib(scene: &Scene) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", scene.host.agent_pid()?))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = peak.and_then(|text| text.split_whitespace().next());
    Ok(kib.context("no VmHWM")?.parse::<f64>()? / 1024.0)
}

/// Pushes changes to the loner's rules in the server's place, so that its slowness does not count.
struct Revoker<'a> {
    scene: &'a Scene<'a>,
    bus: Bus,
    created: Template,
    deleted: Template,
    originals: [String; 3],
    /// That of the rule in force.
    port: u16,
}

impl<'a> Revoker<'a> {
    fn start(scene: &'a Scene) -> Result<Self> {
        let mut bus = Bus::listen(scene.cloud, "SecurityGroupRule", &[])?;
        let (neutron, port) = (scene.cloud.neutron(), scene.unused_udp_port());
        let rule = json!({"security_group_id": scene.loners_group, "direction": "ingress",
            "protocol": "udp", "port_range_min": port, "port_range_max": port});
        let rule = neutron.create("security_group_rule", rule)?;
        let id = rule["id"].as_str().context("the rule has no id")?;
        scene.quiet()?;
        neutron.delete(&format!("security-group-rules/{id}"))?;
        let [created, deleted] = bus.choose(|text, call| {
            let is_deletion = call["args"]["event_type"] == "deleted";
            text.contains(id).then_some(is_deletion.into())
        })?;
        let revoker = Self {
            scene,
            bus,
            created,
            deleted,
            originals: rule_texts(id.to_owned(), port),
            port: scene.unused_udp_port(),
        };
        first_packet((&scene.peer, &scene.loner), revoker.port, || {
            from_start(|| revoker.push(&revoker.created, revoker.port))
        })?;
        Ok(revoker)
    }

    /// Replaces the rule. The new one's packets show that the old one's are dropped, and not late.
    fn revoke(&mut self) -> Result<Duration> {
        let (old, new) = (self.port, self.scene.unused_udp_port());
        self.port = new;
        one_for_another((&self.scene.peer, &self.scene.loner), (old, new), || {
            self.push(&self.deleted, old)?;
            self.push(&self.created, new)
        })
    }

    fn push(&self, template: &Template, port: u16) -> Result<()> {
        let id = format!("{port:08x}-0003-4000-8000-000000000000");
        self.bus
            .send(template, &self.originals, &rule_texts(id, port))
    }
}

fn rule_texts(id: String, port: u16) -> [String; 3] {
    let bound = |end| format!(r#"\"port_range_{end}\": {port}"#);
    [id, bound("min"), bound("max")]
}
