use std::time::{Duration, Instant};

use model::{Subport, Uuid};
use plan::{DownReason, OwnerPlan};

use super::*;
use crate::messages::Effect;
use crate::reports::port_status::PortStatuses;

const TRUNK: TrunkId = TrunkId(Uuid::from_u128(7));
const PARENT: PortId = port(100);

const fn port(number: u128) -> PortId {
    PortId(Uuid::from_u128(number))
}

/// The trunk calls of an agent, against a server that cannot bind port 1.
struct Bench {
    trunks: Trunks,
    objects: Objects,
    cx: StepContext,
    state: Option<State>,
    status: Status,
    installed: u64,
}

impl Bench {
    fn new() -> Self {
        Self {
            trunks: Trunks::new(),
            objects: Objects::new("here".into(), &Config::default()),
            cx: StepContext::new(Instant::now(), 1),
            state: None,
            status: Status::Down,
            installed: 1,
        }
    }

    fn stand(&mut self, home: ParentBinding, unbound: &[u128], progress: WiringState) {
        self.replace(Some(State {
            parent: PARENT,
            home,
            unbound: unbound.iter().copied().map(port).collect(),
            progress,
        }));
    }

    fn with_shared(&mut self, act: impl FnOnce(&mut Trunks, &mut Shared<'_>, &mut StepContext)) {
        let mut shared = Shared {
            host: "here",
            planner: &Planner::new(Config::default(), "here".into()),
            objects: &mut self.objects,
            statuses: &mut PortStatuses::new(),
            is_registered: true,
            installed: Generation(self.installed),
            switch_is_alive: true,
        };
        act(&mut self.trunks, &mut shared, &mut self.cx);
    }

    fn replace(&mut self, new: Option<State>) {
        let old = std::mem::replace(&mut self.state, new.clone());
        let [old, new] = &[old, new].map(|it| OwnerPlan {
            trunk: it.map(Box::new),
            ..OwnerPlan::default()
        });
        let owner = &Owner::Trunk(bridge_name(TRUNK));
        let change = PlanChange {
            owner,
            old,
            new,
            generation: Generation(1),
        };
        self.with_shared(|trunks, shared, cx| trunks.plan_changed(&change, shared, cx));
    }

    fn reply(&mut self, id: CallId, result: Result<api::Reply, CallError>) {
        self.with_shared(|trunks, shared, cx| trunks.answered(&Answer { id, result }, shared, cx));
    }

    fn keeps(&self, id: PortId) -> bool {
        self.objects
            .cache
            .keeps(neutron::Query::ById(neutron::ResourceType::Port), id.0)
    }

    fn next_call(&mut self) -> Option<(CallId, Request)> {
        self.with_shared(|trunks, shared, cx| trunks.step(shared, cx));
        assert!(self.cx.effects.len() <= 1, "two calls about one trunk");
        match self.cx.effects.pop()? {
            Effect::Call(call, api::Request::Trunk(request)) => Some((call, request)),
            other => panic!("{other:?}"),
        }
    }

    fn answer(&mut self, (call, request): (CallId, Request)) -> String {
        let (reply, word) = match request {
            Request::Pull(_) => {
                let subport = |number| Subport {
                    port: port(number),
                    vlan: Some(number as u16),
                };
                let trunk = Trunk {
                    id: TRUNK,
                    parent: PARENT,
                    subports: [1, 2].map(subport).into(),
                };
                (Reply::Trunks(vec![(trunk, self.status)]), "pull".into())
            }
            Request::Bind(_, ports) => {
                let fails = ports.contains(&port(1));
                self.status = if fails { Status::Error } else { Status::Build };
                let numbers: Vec<_> = ports.iter().map(|port| port.0.as_u128()).collect();
                let bound = ports.into_iter().filter(|_| !fails).collect();
                (Reply::Bound(bound), format!("bind {numbers:?}"))
            }
            Request::SetStatus(_, status) => {
                self.status = status;
                (Reply::StatusSet, format!("{status:?}"))
            }
        };
        self.reply(call, Ok(api::Reply::Trunk(reply)));
        word
    }

    /// Answers calls until there are no more, and names them.
    fn calls(&mut self) -> String {
        let answer = || self.next_call().map(|call| self.answer(call));
        Vec::from_iter(std::iter::from_fn(answer).take(20)).join(", ")
    }

    fn push(&mut self) {
        self.trunks.pushed(
            &TrunkPush {
                changed: [TRUNK].into(),
                ..TrunkPush::default()
            },
            &mut self.cx,
        );
    }
}

#[test]
fn a_host_without_trunks_makes_no_call() {
    let mut bench = Bench::new();
    bench.push();
    bench.with_shared(|trunks, shared, cx| trunks.port_changed(PARENT, &Known::Absent, shared, cx));
    bench.with_shared(|trunks, shared, cx| trunks.resync(Resync::Audit, shared, cx));
    assert_eq!(bench.calls(), "");
    assert_eq!(bench.cx.next_wake_time(), None);
}

#[test]
fn active_waits_for_the_flows_and_is_said_once() {
    let mut bench = Bench::new();
    bench.stand(ParentBinding::Here, &[], WiringState::Building);
    assert_eq!(bench.calls(), "pull");
    bench.installed = 0;
    bench.stand(ParentBinding::Here, &[], WiringState::Wired);
    assert_eq!(bench.calls(), "");
    bench.installed = 1;
    assert_eq!(bench.calls(), "Active");
    bench.with_shared(|trunks, shared, cx| trunks.resync(Resync::Audit, shared, cx));
    assert_eq!(bench.calls(), "pull");
    bench.stand(
        ParentBinding::Here,
        &[],
        WiringState::Failed(DownReason::NoLocalVlan),
    );
    assert_eq!(bench.calls(), "Error");
}

#[test]
fn a_subport_that_cannot_be_bound_fails_alone_and_is_seldom_tried_again() {
    let mut bench = Bench::new();
    bench.stand(ParentBinding::Here, &[1, 2], WiringState::Wired);
    assert_eq!(
        bench.calls(),
        "pull, bind [1, 2], pull, bind [1], pull, bind [2]"
    );
    bench.stand(ParentBinding::Here, &[1], WiringState::Wired);
    assert_eq!(bench.calls(), "Degraded");
    let (end, mut retries) = (bench.cx.now + Duration::from_secs(3600), 0);
    while bench.cx.now < end {
        bench.cx.now += Duration::from_secs(1);
        retries += bench.calls().matches("bind").count();
        assert_eq!(bench.status, Status::Degraded);
    }
    assert!((8..20).contains(&retries), "{retries} retries in an hour");
}

#[test]
fn a_push_that_overtakes_a_pull_holds_the_report_back() {
    let mut bench = Bench::new();
    bench.stand(ParentBinding::Here, &[], WiringState::Wired);
    let pull = bench.next_call().unwrap();
    bench.push();
    bench.answer(pull);
    assert_eq!(bench.calls(), "pull, Active");

    // Nor is a subport bound that the push may have removed.
    bench.stand(ParentBinding::Here, &[2], WiringState::Wired);
    let pull = bench.next_call().unwrap();
    bench.push();
    bench.answer(pull);
    assert_eq!(bench.calls(), "pull, bind [2]");
}

#[test]
fn an_unanswered_report_is_made_again() {
    let mut bench = Bench::new();
    bench.stand(ParentBinding::Here, &[], WiringState::Wired);
    let pull = bench.next_call().unwrap();
    bench.answer(pull);
    let (report, _) = bench.next_call().unwrap();
    let lost = Err(CallError::Unanswered("timeout".into()));
    bench.reply(report, lost);
    assert_eq!(bench.calls(), "pull");
    bench.cx.now = bench.cx.next_wake_time().unwrap();
    assert_eq!(bench.calls(), "Active");
}

#[test]
fn only_the_parents_sole_host_says_that_the_guest_has_gone() {
    for (home, while_plugged, afterwards) in [
        (ParentBinding::Here, "pull, Active", "Down"),
        (ParentBinding::Shared, "pull, Active", ""),
        (ParentBinding::Elsewhere, "pull", ""),
    ] {
        let mut bench = Bench::new();
        bench.stand(home, &[], WiringState::Wired);
        assert_eq!(bench.calls(), while_plugged);
        assert!(bench.keeps(PARENT) && bench.keeps(port(2)));
        bench.replace(None);
        assert_eq!(bench.calls(), afterwards);
        assert!(!bench.keeps(PARENT) && !bench.keeps(port(2)) && bench.trunks.parents.is_empty());
    }
}
