//! The hosts' MACs for distributed routing.
//!
//! The server casts the whole list at each change, but casts can overtake each other and a call's
//! answer. So a cast only adds, and a MAC goes only when an answer lacks it.

use std::collections::BTreeSet;
use std::time::Duration;

use model::MacAddr;
use neutron::api::{Reply, Request};
use neutron::{HostMac, Notification, topics};
use plan::{Config, Fact, Planner};

use super::resync::Resync;
use super::source::{Shared, Source};
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::support::job::{Blame, Job};

/// Every host hears the same cast, so they spread their calls about it.
const RECHECK_SPREAD: Duration = Duration::from_secs(10);

pub(super) struct DvrMacs {
    own: Option<MacAddr>,
    /// `None` until the server has listed them.
    listed: Option<BTreeSet<MacAddr>>,
    /// The last list lacked this host. Only then is its MAC asked for, which writes to every agent.
    must_register: bool,
    /// With what was cast since the call was made.
    calls: Job<(), BTreeSet<MacAddr>>,
    recheck: Timer,
}

impl DvrMacs {
    pub fn new() -> Self {
        let mut calls = Job::new(1);
        calls.add(());
        Self {
            own: None,
            listed: None,
            must_register: false,
            calls,
            recheck: Timer::default(),
        }
    }

    fn on_cast(&mut self, entries: &[HostMac], cx: &mut StepContext) {
        let cast = macs_of(entries);
        let mut lacks_a_mac = false;
        for known in self.calls.notes_mut().chain(&mut self.listed) {
            lacks_a_mac |= !known.is_subset(&cast);
            known.extend(&cast);
        }
        if lacks_a_mac {
            self.recheck_soon(cx);
        }
        self.publish(cx);
    }

    fn recheck_soon(&mut self, cx: &mut StepContext) {
        if !self.recheck.is_set() {
            self.recheck = cx.jittered_timer(RECHECK_SPREAD);
        }
    }

    fn on_answer(&mut self, answer: &Answer, host: &str, cx: &mut StepContext) {
        let Some((batch, heard)) = self.calls.finish(answer.id) else {
            return;
        };
        let entries = match answer.read(Reply::try_as_host_macs_ref) {
            Ok(entries) => entries,
            Err(error) => {
                tracing::error!("Cannot get the hosts' DVR MACs from the server: {error}");
                return self.calls.retry(batch, Blame::Peer, cx);
            }
        };
        let own = if std::mem::take(&mut self.must_register) {
            self.listed.get_or_insert_default().extend(macs_of(entries));
            entries.first()
        } else {
            // A cast that overtook the answer may have told of a removal.
            if !heard.is_empty() && !macs_of(entries).is_subset(&heard) {
                self.recheck_soon(cx);
            }
            self.listed = Some(&macs_of(entries) | &heard);
            // The server's database may spell the host in another case.
            let is_own = |entry: &&HostMac| entry.host == host || Some(entry.mac) == self.own;
            entries.iter().find(is_own)
        };
        match own {
            Some(own) if self.own.replace(own.mac) != Some(own.mac) => {
                tracing::info!("This host's DVR MAC is {}", own.mac);
            }
            Some(_) => {}
            None => {
                self.must_register = true;
                self.calls.add(());
            }
        }
        self.publish(cx);
    }

    fn call_if_due(&mut self, cx: &mut StepContext) {
        if self.recheck.fire(cx) {
            self.calls.add(());
        }
        if let Some(batch) = self.calls.take(cx, 1, |()| true) {
            let request = if self.must_register {
                Request::OwnHostMac
            } else {
                Request::HostMacs
            };
            self.calls.call(batch, BTreeSet::new(), request, cx);
        }
    }

    fn publish(&self, cx: &mut StepContext) {
        if let (Some(own), Some(mut others)) = (self.own, self.listed.clone()) {
            others.remove(&own);
            cx.learn(Fact::DvrMacs { own, others });
        }
    }
}

impl Source for DvrMacs {
    fn topics(&self, config: &Config) -> Vec<String> {
        if config.distributed_routing {
            vec![topics::HOST_MACS.into()]
        } else {
            Vec::new()
        }
    }

    fn notified(&mut self, cast: &Notification, _: &mut Shared<'_>, cx: &mut StepContext) {
        if let Notification::HostMacs(entries) = cast {
            self.on_cast(entries, cx);
        }
    }

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        self.on_answer(answer, shared.host, cx);
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if shared.planner.config().distributed_routing {
            self.call_if_due(cx);
        }
    }

    fn reset_backoff(&mut self) {
        self.calls.reset_backoff();
    }

    fn resync(&mut self, resync: Resync, _: &mut Shared<'_>, _: &mut StepContext) {
        if matches!(resync, Resync::Rest | Resync::Audit) {
            self.calls.add(());
        }
    }

    fn replay(&mut self, _: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if !shared.planner.config().distributed_routing {
            *self = Self::new();
        }
        self.publish(cx);
    }
}

fn macs_of(entries: &[HostMac]) -> BTreeSet<MacAddr> {
    entries.iter().map(|entry| entry.mac).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::messages::{CallError, CallId, Effect};

    const LONGEST_RETRY: Duration = Duration::from_secs(15);

    /// Host `n` is called "n", and its MAC ends in `n`. This one is host 1.
    struct Scene(DvrMacs, StepContext, CallId);

    fn mac(host: u8) -> MacAddr {
        MacAddr::new(0xfa, 0x16, 0x3f, 0, 0, host)
    }

    fn entries(hosts: &[u8]) -> Vec<HostMac> {
        let entry = |&host: &u8| HostMac {
            host: host.to_string(),
            mac: mac(host),
        };
        hosts.iter().map(entry).collect()
    }

    fn known(others: &[u8]) -> Option<Fact> {
        let others = others.iter().copied().map(mac).collect();
        Some(Fact::DvrMacs {
            own: mac(1),
            others,
        })
    }

    impl Scene {
        fn new() -> Self {
            Self(
                DvrMacs::new(),
                StepContext::new(Instant::now(), 1),
                CallId(0),
            )
        }

        fn call_within(&mut self, wait: Duration) -> Option<Request> {
            self.1.now += wait;
            self.0.call_if_due(&mut self.1);
            let Effect::Call(id, request) = self.1.effects.pop()? else {
                panic!("not a call");
            };
            self.2 = id;
            Some(request)
        }

        fn reply(&mut self, result: Result<Reply, CallError>) -> Option<Fact> {
            self.0
                .on_answer(&Answer { id: self.2, result }, "1", &mut self.1);
            self.1.facts.pop()
        }

        #[track_caller]
        fn answer(&mut self, request: Request, hosts: &[u8]) -> Option<Fact> {
            assert_eq!(self.call_within(LONGEST_RETRY), Some(request));
            self.reply(Ok(Reply::HostMacs(entries(hosts))))
        }

        fn cast(&mut self, hosts: &[u8]) -> Option<Fact> {
            self.0.on_cast(&entries(hosts), &mut self.1);
            self.1.facts.pop()
        }
    }

    #[test]
    fn a_mac_is_asked_for_only_if_the_list_lacks_this_host() {
        let mut scene = Scene::new();
        assert_eq!(scene.answer(Request::HostMacs, &[2]), None);
        assert_eq!(scene.answer(Request::OwnHostMac, &[1]), known(&[2]));
        assert_eq!(scene.call_within(LONGEST_RETRY), None);

        let mut restarted = Scene::new();
        assert_eq!(restarted.answer(Request::HostMacs, &[1, 2]), known(&[2]));
        assert_eq!(restarted.call_within(LONGEST_RETRY), None);
    }

    #[test]
    fn a_cast_adds_at_once_but_only_an_answer_removes() {
        let mut scene = Scene::new();
        scene.answer(Request::HostMacs, &[1, 2]);
        assert_eq!(scene.cast(&[1, 2, 3]), known(&[2, 3]));
        assert_eq!(scene.call_within(LONGEST_RETRY), None);
        assert_eq!(scene.cast(&[1, 4]), known(&[2, 3, 4]));
        assert_eq!(scene.answer(Request::HostMacs, &[1, 3, 4]), known(&[3, 4]));
    }

    #[test]
    fn an_answer_does_not_undo_a_cast_that_overtook_it() {
        let mut scene = Scene::new();
        scene.call_within(Duration::ZERO);
        assert_eq!(scene.cast(&[1, 2]), None);
        let answer = Ok(Reply::HostMacs(entries(&[1])));
        assert_eq!(scene.reply(answer), known(&[2]));
    }

    #[test]
    fn a_failed_call_is_made_again_after_a_pause() {
        let mut scene = Scene::new();
        scene.call_within(Duration::ZERO);
        let failure = Err(CallError::Unanswered("no reply".into()));
        assert_eq!(scene.reply(failure), None);
        assert_eq!(scene.call_within(Duration::ZERO), None);
        assert_eq!(scene.answer(Request::HostMacs, &[1]), known(&[]));
    }
}
