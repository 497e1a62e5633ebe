//! The recorded steps of one action. `recordings/openvswitch.txt` explains the format.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

const NATIVE: &str = include_str!("../../recordings/openvswitch.txt");
const HYBRID: &str = include_str!("../../recordings/iptables_hybrid.txt");
const EVENT: &str = "event: ";

pub struct Recording {
    /// The steps of one stage can come in any order.
    stages: Vec<Vec<&'static str>>,
    events: Vec<&'static str>,
}

impl Recording {
    pub fn of(action: &str, hybrid: bool) -> Result<Self> {
        Self::parse(if hybrid { HYBRID } else { NATIVE }, action)
    }

    fn parse(text: &'static str, action: &str) -> Result<Self> {
        let (heading, mut lines) = (format!("[{action}]"), text.lines());
        ensure!(
            lines.any(|line| line == heading),
            "{heading} is not recorded"
        );
        let (mut stages, mut events) = (Vec::<Vec<_>>::new(), Vec::new());
        for line in lines.take_while(|line| !line.is_empty()) {
            match (line.strip_prefix("& "), stages.last_mut()) {
                (Some(step), Some(stage)) => stage.push(step),
                _ if line.starts_with(EVENT) => events.push(line),
                _ => stages.push(vec![line]),
            }
        }
        Ok(Self { stages, events })
    }

    /// For an imitation, whose waits leave no trace.
    pub fn leave_out_waits(&mut self) {
        self.stages.retain(|stage| !stage[0].contains(": Nova "));
    }

    pub fn compare(&self, found: &[&str]) -> Result<()> {
        // Nova activates a binding from two threads, of which the second can be too early to see it done.
        let mut activations = BTreeSet::new();
        let is_step = |it: &&str| {
            !it.starts_with(EVENT)
                && (!it.ends_with("/activate") || activations.insert(it.to_string()))
        };
        let mut steps = found.iter().copied().filter(is_step);
        for stage in &self.stages {
            let mut next = Vec::from_iter(steps.by_ref().take(stage.len()));
            let mut stage = stage.clone();
            next.sort_unstable();
            stage.sort_unstable();
            ensure!(
                next == stage,
                "{next:?} in place of {stage:?}, in {found:#?}"
            );
        }
        let rest = Vec::from_iter(steps);
        ensure!(rest.is_empty(), "{rest:?} after the end, in {found:#?}");
        for event in &self.events {
            ensure!(found.contains(event), "no {event:?} in {found:#?}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Recording;

    #[test]
    fn only_a_stage_and_the_events_are_free_in_their_order() {
        let text = "[other]\nz\n\n[action]\na\nb\n& c\nevent: e\n\n[last]\nz\n";
        let recording = Recording::parse(text, "action").unwrap();
        let fits = |steps: &str| recording.compare(&Vec::from_iter(steps.split(','))).is_ok();
        assert!(fits("a,b,c,event: e"));
        assert!(fits("event: e,a,c,event: f,b"));
        for wrong in [
            "b,a,c,event: e",
            "a,b,event: e",
            "a,b,c,c,event: e",
            "a,b,c",
        ] {
            assert!(!fits(wrong), "{wrong}");
        }
        assert!(Recording::parse(text, "missing").is_err());
    }
}
