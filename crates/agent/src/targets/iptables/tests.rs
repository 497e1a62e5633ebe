use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use netfilter::{Chain, Device, Error, Family, Match, Piece, Rule, Snapshot, SweepSummary};
use plan::OwnerPlan;

use super::outcomes::PATIENCE;
use super::*;
use crate::messages::NetfilterEvent;

struct Bench {
    iptables: Iptables,

    plans: BTreeMap<Owner, OwnerPlan>,
    planned: Generation,
    cx: StepContext,
}

impl Bench {
    fn new() -> Self {
        let mut bench = Self::under(FirewallDriver::Hybrid);
        bench.answer(NetfilterEvent::Read(Ok(Snapshot::default())));
        bench
    }

    /// Under the native driver, with a port that the hybrid one plugged.
    fn clearing() -> Self {
        let mut bench = Self::under(FirewallDriver::Native);
        bench.plan("qvo00000001-00", Vec::new());
        assert!(matches!(bench.later(), Some(NetfilterRequest::Read)));
        bench
    }

    fn under(driver: FirewallDriver) -> Self {
        let mut config = plan::Config::default();
        config.firewall.driver = driver;
        config.firewall.security_groups = true;
        Self {
            iptables: Iptables::new(&config),

            plans: BTreeMap::new(),
            planned: Generation::default(),
            cx: StepContext::new(Instant::now(), 1),
        }
    }

    fn plan(&mut self, port: &str, netfilter: Vec<Piece>) {
        let (owner, new) = (
            Owner::Port(port.into()),
            OwnerPlan {
                netfilter,
                ..OwnerPlan::default()
            },
        );
        self.planned.0 += 1;
        let old = self
            .plans
            .insert(owner.clone(), new.clone())
            .unwrap_or_default();
        self.iptables.replace(&PlanChange {
            owner: &owner,
            old: &old,
            new: &new,
            generation: self.planned,
        });
    }

    fn plug(&mut self, port: &str) {
        let rule = Rule::new(
            [Match::From(Device::new(port).unwrap())],
            netfilter::Target::Drop,
        );
        self.plan(port, vec![Piece::Rule(Chain::forward(Family::V4), rule)]);
    }

    /// A step after every timer has run out.
    fn later(&mut self) -> Option<NetfilterRequest> {
        self.cx.now += Duration::from_secs(600);
        self.step()
    }

    /// Sweeps end at once, and find nothing.
    fn step(&mut self) -> Option<NetfilterRequest> {
        let request = self.any_step();
        if !matches!(request, Some(NetfilterRequest::Sweep { .. })) {
            return request;
        }
        self.answer(NetfilterEvent::Swept(Ok(Some(SweepSummary::default()))));
        None
    }

    fn any_step(&mut self) -> Option<NetfilterRequest> {
        self.cx.now += Duration::from_secs(1);
        self.iptables.clear(self.planned, &mut self.cx);
        self.iptables.enforce(self.planned, &mut self.cx);
        self.cx.effects.pop().map(|effect| match effect {
            Effect::Netfilter(request) => request,
            other => panic!("{other:?}"),
        })
    }

    fn batch(&mut self) -> Vec<Edit> {
        match self.step() {
            Some(NetfilterRequest::Apply(edits)) => edits,
            Some(NetfilterRequest::Read) => {
                self.answer(NetfilterEvent::Read(Ok(self
                    .iptables
                    .reconciler
                    .snapshot()
                    .clone())));
                self.batch()
            }
            other => panic!("{other:?}"),
        }
    }

    fn apply(&mut self) {
        let edits = self.batch();
        self.answer(NetfilterEvent::Applied(edits, Ok(())));
    }

    /// Whether the next step sweeps, and if so, whether from the start.
    fn sweeps(&mut self, outcome: Result<Option<SweepSummary>, Error>) -> Option<bool> {
        let request = self.any_step()?;
        let NetfilterRequest::Sweep { afresh } = request else {
            panic!("{request:?}");
        };
        self.answer(NetfilterEvent::Swept(outcome));
        Some(afresh)
    }

    fn answer(&mut self, event: NetfilterEvent) {
        self.iptables.handle(event, &mut self.cx);
    }

    fn rejected(&self) -> Vec<&Owner> {
        let owners = self.cx.facts.iter().filter_map(|fact| match fact {
            Fact::Rejected(owner, _) => Some(owner),
            _ => None,
        });
        owners.collect()
    }

    fn installed(&mut self) -> u64 {
        self.iptables.installed(self.planned).0
    }
}

#[test]
fn a_generation_counts_as_installed_only_after_its_own_batch() {
    let mut bench = Bench::new();
    bench.plug("tap1");
    let first = bench.batch();
    bench.plug("tap2");
    assert!(bench.step().is_none());
    assert_eq!(bench.installed(), 0);
    bench.answer(NetfilterEvent::Applied(first, Ok(())));
    let second = bench.batch();
    assert_eq!(bench.installed(), 1);
    bench.answer(NetfilterEvent::Applied(second, Ok(())));
    assert!(bench.step().is_none());
    assert_eq!(bench.installed(), 2);
}

#[test]
fn a_lasting_outage_closes_the_ports_that_need_a_change_and_then_delays_no_other() {
    let gone = || Error::Unavailable("the helper ended".into());
    let mut bench = Bench::new();
    bench.plug("tap1");
    let edits = bench.batch();
    bench.answer(NetfilterEvent::Applied(edits, Ok(())));
    bench.plug("tap2");
    let edits = bench.batch();
    bench.answer(NetfilterEvent::Applied(edits, Err(gone())));
    for _ in 1..PATIENCE {
        assert!(matches!(bench.step(), Some(NetfilterRequest::Read)));
        assert!(bench.rejected().is_empty() && bench.installed() < 2);
        bench.answer(NetfilterEvent::Read(Err(gone())));
    }
    bench.step();
    assert_eq!(bench.rejected(), [&Owner::Port("tap2".into())]);
    bench.plan("tap2", Vec::new());
    bench.step();
    assert_eq!(bench.installed(), 3);
    bench.answer(NetfilterEvent::Read(Ok(Snapshot::default())));
    let is_back = |fact: &Fact| matches!(fact, Fact::IptablesBack);
    assert!(bench.cx.facts.iter().any(is_back));
}

#[test]
fn failed_inspections_with_good_reads_between_are_no_outage() {
    let mut bench = Bench::new();
    assert!(bench.step().is_none());
    for _ in 0..2 * PATIENCE {
        for outcome in [
            Err(Error::Unavailable("the helper ended".into())),
            Ok(Snapshot::default()),
        ] {
            assert!(matches!(bench.later(), Some(NetfilterRequest::Read)));
            bench.answer(NetfilterEvent::Read(outcome));
            assert_eq!(bench.iptables.access.outage, None);
        }
        assert!(bench.step().is_none());
    }
}

fn leftovers() -> NetfilterEvent {
    let mut snapshot = Snapshot::default();
    snapshot.record(Edit::Write(Chain::forward(Family::V4), Vec::new()));
    NetfilterEvent::Read(Ok(snapshot))
}

#[test]
fn the_move_to_native_outlasts_any_number_of_failed_writes() {
    let mut bench = Bench::clearing();
    let mut failures = 0..2 * PATIENCE;
    bench.answer(leftovers());
    for _ in 0..100 {
        match bench.later() {
            None => {}
            Some(NetfilterRequest::Read) => bench.answer(leftovers()),
            Some(NetfilterRequest::Apply(edits)) => {
                let outcome = match failures.next() {
                    Some(_) => Err(Error::Unavailable("the helper ended".into())),
                    None => Ok(()),
                };
                bench.answer(NetfilterEvent::Applied(edits, outcome));
            }
            Some(NetfilterRequest::Close) => break,
            other => panic!("{other:?}"),
        }
    }
    assert!(bench.iptables.reconciler.snapshot().is_empty() && bench.iptables.mode == Mode::Off);
}

#[test]
fn the_move_to_native_is_given_up_for_missing_rights_and_never_for_a_lock() {
    for (error, gives_up) in [
        (Error::Busy("the xtables lock is held".into()), false),
        (Error::Unavailable("a password is required".into()), true),
    ] {
        let mut bench = Bench::clearing();
        for _ in 1..PATIENCE {
            bench.answer(NetfilterEvent::Read(Err(error.clone())));
            assert!(matches!(bench.later(), Some(NetfilterRequest::Read)));
        }
        bench.answer(NetfilterEvent::Read(Err(error)));
        match bench.later() {
            Some(NetfilterRequest::Close) if gives_up => {}
            Some(NetfilterRequest::Read) if !gives_up => {}
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn conntrack_is_swept_after_a_start_and_a_removal_and_for_a_grant_only_if_it_has_tombstones() {
    let done = |has_tombstones| {
        Ok(Some(SweepSummary {
            revoked: 0,
            has_tombstones,
        }))
    };
    let mut bench = Bench::new();
    assert_eq!(bench.sweeps(done(false)), Some(true));
    bench.plug("tap1");
    bench.apply();
    bench.step();
    bench.plug("tap2");
    bench.apply();
    assert_eq!(bench.sweeps(done(false)), None);
    bench.plan("tap2", Vec::new());
    bench.apply();
    assert_eq!(bench.sweeps(done(true)), Some(true));
    assert_eq!(bench.sweeps(done(true)), None);
    bench.plug("tap3");
    bench.apply();
    assert_eq!(bench.sweeps(done(false)), Some(true));
}

#[test]
fn a_sweep_gives_way_to_changes_and_is_never_left_unfinished() {
    let done = || Ok(Some(SweepSummary::default()));
    let mut bench = Bench::new();
    assert_eq!(bench.sweeps(Ok(None)), Some(true));
    bench.plug("tap1");
    bench.apply();
    assert_eq!(bench.sweeps(done()), Some(false));
    let gone = Error::Unavailable("the helper ended".into());
    assert_eq!(bench.sweeps(Err(gone)), Some(true));
    bench.iptables.stop(&mut bench.cx);
    let last = bench.cx.effects.pop();
    assert!(matches!(
        last,
        Some(Effect::Netfilter(NetfilterRequest::LastSweep))
    ));
    assert_eq!(bench.sweeps(done()), Some(true));
    bench.iptables.stop(&mut bench.cx);
    assert!(bench.cx.effects.is_empty() && bench.rejected().is_empty());
}
