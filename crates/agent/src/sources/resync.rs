//! When to ask the server for everything again: after a gap in its messages, and now and then,
//! since it swallows pushes that fail. The times are random, so that hosts do not act in step.

use std::time::Duration;

use crate::support::context::{StepContext, Timer};

const OWN_POLICY_WINDOW: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resync {
    /// First after a gap: the local ports and their groups' rules, which are few and cannot wait.
    OwnPolicy,
    /// Later: members, networks and tunnels, which cost the server more.
    Rest,
    Audit,
    /// Whatever this host registers with the server, after ovs-vswitchd restarts or the server has
    /// taken the agent for dead.
    Registration,
}

#[derive(Default)]
pub(crate) struct ResyncTimers {
    own_policy: Timer,
    rest: Timer,
    audit: Timer,
}

impl ResyncTimers {
    /// A stage that is still to come keeps its time, so a flapping broker cannot put it off. One that
    /// fell due in the outage is drawn anew, or every host would run it on reconnecting.
    pub fn gap(&mut self, window: Duration, cx: &mut StepContext) {
        for (timer, window) in [
            (&mut self.own_policy, OWN_POLICY_WINDOW.min(window)),
            (&mut self.rest, window),
        ] {
            if !timer.is_running(cx) {
                *timer = cx.random_timer(Duration::ZERO, window);
            }
        }

        self.audit.stop();
    }

    pub fn is_pending(&self) -> bool {
        self.own_policy.is_set() || self.rest.is_set()
    }

    pub fn take_due(&mut self, audit_interval: Duration, cx: &mut StepContext) -> Option<Resync> {
        if !self.audit.is_set() {
            self.audit = cx.jittered_timer(audit_interval);
        }
        [
            (&mut self.own_policy, Resync::OwnPolicy),
            (&mut self.rest, Resync::Rest),
            (&mut self.audit, Resync::Audit),
        ]
        .into_iter()
        .find_map(|(timer, resync)| timer.fire(cx).then_some(resync))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_fell_due_in_an_outage_does_not_run_on_reconnecting() {
        let mut cx = StepContext::new(std::time::Instant::now(), 1);
        let mut resync = ResyncTimers::default();
        let [window, interval] = [30, 1200].map(Duration::from_secs);
        resync.gap(window, &mut cx);
        assert!(resync.take_due(interval, &mut cx).is_none());
        cx.now += Duration::from_secs(3600);
        resync.gap(window, &mut cx);
        assert!(resync.take_due(interval, &mut cx).is_none());

        let mut stages_after = |seconds| {
            cx.now += Duration::from_secs(seconds);
            Vec::from_iter(std::iter::from_fn(|| resync.take_due(interval, &mut cx)))
        };
        assert_eq!(stages_after(3).first(), Some(&Resync::OwnPolicy));
        assert!(!stages_after(27).contains(&Resync::Audit));
        assert_eq!(stages_after(1170), [Resync::Audit]);
    }
}
