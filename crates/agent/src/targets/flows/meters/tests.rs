use std::num::NonZeroU32;
use std::time::Instant;

use openflow::{Flow, Match, MeterUnit};

use super::*;

const ID: MeterId = MeterId(7);

fn limit(rate: u32) -> Meter {
    Meter {
        unit: MeterUnit::Kilobits,
        rate: NonZeroU32::new(rate).unwrap(),
        burst: None,
    }
}

fn metered(table: u8, id: MeterId) -> Flow {
    Flow::new(table, 1, Match::any(), [Action::Meter(id)])
}

/// The agent's side, and a switch that does as it is told unless it is full.
struct Scene {
    meters: Meters,
    cx: StepContext,
    switch: BTreeMap<MeterId, Meter>,
    in_use: BTreeSet<MeterId>,
    /// Of the agent's installed flows.
    actions: Vec<Action>,
    full: bool,
}

impl Scene {
    fn new(found: &[(MeterId, Meter)]) -> Self {
        Self::with_share(Share::All, found)
    }

    fn with_share(share: Share, found: &[(MeterId, Meter)]) -> Self {
        let mut meters = Meters {
            takes_over: Some(share),
            ..Meters::default()
        };
        meters.inherit(&[]);
        Self {
            meters,
            cx: StepContext::new(Instant::now(), 1),
            switch: found.iter().copied().collect(),
            in_use: BTreeSet::new(),
            actions: Vec::new(),
            full: false,
        }
    }

    fn plan(&mut self, old: &[(MeterId, Meter)], new: &[(MeterId, Meter)]) {
        self.meters.replace(&Owner::Port("tap".into()), old, new);
    }

    /// Runs until nothing is left to do, and returns the changes.
    fn settle(&mut self) -> Vec<MeterMod> {
        let mut all = Vec::new();
        for _ in 0..10 {
            let changes = self.meters.before_flows(&self.cx);
            let Some(changes) = changes.or_else(|| self.meters.after_flows(self.actions.iter()))
            else {
                return all;
            };
            for &change in changes.iter().filter(|_| !self.full) {
                match change {
                    MeterMod::Add(id, meter) | MeterMod::Modify(id, meter) => {
                        self.switch.insert(id, meter)
                    }
                    MeterMod::Delete(id) => self.switch.remove(&id),
                };
            }
            let found = self.switch.iter().map(|(&id, &meter)| InstalledMeter {
                id,
                meter: Some(meter),
                in_use: self.in_use.contains(&id),
            });
            (self.meters).read(found.collect(), None, &mut self.cx);
            all.extend(changes);
        }
        panic!("no end to {all:?}");
    }

    fn after(&mut self, seconds: u64) -> Vec<MeterMod> {
        self.cx.now += Duration::from_secs(seconds);
        self.settle()
    }

    fn rejects(&mut self) -> bool {
        let flow = metered(58, ID);
        !self
            .meters
            .should_resend(Some(&FlowMod::Add { flow, cookie: 0 }))
    }
}

#[test]
fn only_differences_are_written() {
    let mut scene = Scene::new(&[(ID, limit(1))]);
    scene.plan(&[], &[(ID, limit(1))]);
    assert_eq!(scene.settle(), []);
    scene.plan(&[(ID, limit(1))], &[(ID, limit(2))]);
    assert_eq!(scene.settle(), [MeterMod::Modify(ID, limit(2))]);
    scene.switch.clear();
    scene.meters.connection_lost();
    assert_eq!(scene.settle(), [MeterMod::Add(ID, limit(2))]);
}

#[test]
fn a_meter_outlasts_its_flows() {
    let mut scene = Scene::new(&[]);
    scene.plan(&[], &[(ID, limit(1))]);
    scene.settle();
    scene.in_use.insert(ID);
    scene.meters.flows_committed();
    scene.plan(&[(ID, limit(1))], &[]);
    assert_eq!(scene.settle(), []);
    scene.in_use.clear();
    scene.meters.flows_committed();
    assert_eq!(scene.settle(), [MeterMod::Delete(ID)]);
}

#[test]
fn an_earlier_agents_meters_go_and_other_peoples_stay() {
    let [foreign, later, controller] = [8, 9, 0xffff_fffe].map(MeterId);
    let mut scene = Scene::new(&[ID, foreign, controller].map(|id| (id, limit(1))));
    scene.meters.inherit(&[InstalledFlow {
        flow: metered(200, foreign),
        cookie: 0,
        idle_timeout: 0,
        hard_timeout: 0,
    }]);
    assert_eq!(scene.settle(), [MeterMod::Delete(ID)]);
    scene.switch.insert(later, limit(1));
    assert_eq!(scene.after(25), []);
}

#[test]
fn a_copys_meter_stays_only_while_a_flow_names_it() {
    let foreign = MeterId(8);
    let copy = |id| Action::Clone([Action::MeteredController(1, id)].into());
    let mut scene = Scene::new(&[ID, foreign].map(|id| (id, limit(1))));
    let flows = [(93, ID), (200, foreign)].map(|(table, id)| InstalledFlow {
        flow: Flow::new(table, 151, Match::any(), [copy(id)]),
        cookie: 0,
        idle_timeout: 0,
        hard_timeout: 0,
    });
    scene.meters.inherit(&flows);
    scene.actions.push(copy(ID));
    assert_eq!([scene.settle(), scene.after(25)], [[], []]);
    scene.actions.clear();
    scene.meters.flows_committed();
    assert_eq!(scene.settle(), [MeterMod::Delete(ID)]);
}

#[test]
fn without_qos_only_the_meters_of_services_and_logs_are_reclaimed() {
    let [service, log] = [6, 16].map(|range| MeterId((range << 24) + 3));
    let found = [ID, service, log].map(|id| (id, limit(1)));
    let mut scene = Scene::with_share(Share::Services, &found);
    scene.in_use.insert(service);
    assert_eq!(scene.settle(), [MeterMod::Delete(log)]);
    scene.in_use.clear();
    scene.meters.flows_committed();
    assert_eq!(scene.settle(), [MeterMod::Delete(service)]);

    assert!(!scene.meters.has_yet_to_inherit());
    scene.meters.takes_over = Some(Share::All);
    assert!(scene.meters.has_yet_to_inherit());
    scene.meters.inherit(&[]);
    assert_eq!(scene.after(25), [MeterMod::Delete(ID)]);
}

#[test]
fn the_share_follows_what_is_on() {
    let with = |names: &[&str]| Config {
        extensions: (names.iter().copied().filter_map(plan::Extension::named)).collect(),
        ..Config::default()
    };
    let mut serving = with(&[]);
    serving.services.packet_rate = NonZeroU32::new(1);
    assert_eq!(Share::of(&with(&[])), None);
    assert_eq!(Share::of(&serving), Some(Share::Services));
    assert_eq!(Share::of(&with(&["log"])), Some(Share::Services));
    assert_eq!(Share::of(&with(&["log", "qos"])), Some(Share::All));
}

#[test]
fn drift_is_repaired_after_15_to_25_seconds_but_not_in_a_pause() {
    let mut scene = Scene::new(&[(ID, limit(1))]);
    scene.plan(&[], &[(ID, limit(1))]);
    scene.settle();
    for _ in 0..50 {
        scene.switch.insert(ID, limit(2));
        assert_eq!(scene.after(14), []);
        assert_eq!(scene.after(11), [MeterMod::Modify(ID, limit(1))]);
    }
    scene.cx.pause = scene.cx.timer(Duration::from_secs(3600));
    scene.switch.clear();
    assert_eq!([scene.after(25), scene.after(25)], [[], []]);
    scene.cx.pause.stop();
    assert_eq!(scene.settle(), [MeterMod::Add(ID, limit(1))]);
}

#[test]
fn a_meter_deleted_just_before_a_bundle_closes_no_port_even_in_a_pause() {
    let mut scene = Scene::new(&[(ID, limit(1))]);
    scene.plan(&[], &[(ID, limit(1))]);
    scene.settle();
    scene.cx.pause = scene.cx.timer(Duration::from_secs(3600));
    for _ in 0..2 {
        scene.switch.clear();
        assert!(!scene.rejects());
        assert_eq!(scene.settle(), [MeterMod::Add(ID, limit(1))]);
    }
}

#[test]
fn a_meter_that_the_switch_refuses_fails_its_flow() {
    let mut scene = Scene::new(&[]);
    scene.full = true;
    scene.plan(&[], &[(ID, limit(1))]);
    assert_eq!(scene.settle(), [MeterMod::Add(ID, limit(1))]);
    assert!(!scene.rejects());
    scene.settle();
    assert!(scene.rejects());
}

#[test]
fn two_refused_meters_do_not_take_turns_for_ever() {
    let mut scene = Scene::new(&[]);
    scene.full = true;
    for id in [ID, MeterId(8)] {
        scene.plan(&[], &[(id, limit(1))]);
        assert_eq!(scene.settle(), [MeterMod::Add(id, limit(1))]);
    }
}
