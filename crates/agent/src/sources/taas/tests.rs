use std::time::{Duration, Instant};

use model::{Tap, TapDirection, TapFlow, TapKey, TapRole, Uuid};
use neutron::api::{Reply, Request};

use super::*;
use crate::messages::Effect;

const HERE: &str = "here";

struct Scene(Taas, StepContext);

fn id(number: u8) -> Uuid {
    Uuid::from_bytes([number; 16])
}

fn key() -> TapKey {
    3900.try_into().unwrap()
}

fn cast(number: u8, role: TapRole) -> Cast {
    Cast {
        kind: match role {
            TapRole::Service(_) => Kind::Service,
            _ => Kind::Flow,
        },
        id: id(number),
        port: PortId(id(number)),
        host: Some(HERE.into()),
        role: Some(role),
        is_active: true,
    }
}

fn service(number: u8) -> Cast {
    cast(number, TapRole::Service(key()))
}

fn flow(number: u8, service: u8) -> Cast {
    let flow = TapFlow {
        direction: TapDirection::Both,
        key: key(),
        service: id(service),
        service_port: PortId(id(service)),
        service_host: HERE.into(),
    };
    cast(number, TapRole::Flow(flow))
}

fn failure(text: &str) -> Result<Reply, CallError> {
    Err(CallError::Failed(text.into()))
}

impl Scene {
    fn new() -> Self {
        let mut taas = Taas::new();
        taas.on_found(&FoundTaps::Record(Taps::default()), HERE);
        Self(taas, StepContext::new(Instant::now(), 1))
    }

    fn hear(&mut self, cast: &Cast) {
        self.0.on_cast(cast, HERE, &self.1);
    }

    fn taps(&self) -> Vec<u8> {
        self.0
            .book
            .ours(HERE)
            .map(|(id, _)| id.as_bytes()[0])
            .collect()
    }

    fn answer(&mut self, result: Result<Reply, CallError>) -> Option<Request> {
        let Effect::Call(id, request) = self.1.effects.pop()? else {
            panic!("not a call");
        };
        self.0.on_answer(&Answer { id, result }, HERE, &mut self.1);
        Some(request)
    }

    fn report(&mut self, result: Result<Reply, CallError>) -> Option<Request> {
        self.0.statuses.step(&mut self.1);
        self.answer(result)
    }

    fn check_after(&mut self, seconds: u64) {
        self.1.now += Duration::from_secs(seconds);
        let taas = &mut self.0;
        taas.checks
            .step(&mut taas.book, &taas.statuses, HERE, &mut self.1);
    }
}

#[test]
fn a_key_that_is_given_out_again_ends_its_last_services_taps() {
    let mut scene = Scene::new();
    scene.hear(&service(1));
    scene.hear(&flow(2, 1));
    assert_eq!(scene.taps(), [1, 2]);
    scene.hear(&service(3));
    assert_eq!(scene.taps(), [3]);

    let recorded: Tap = flow(4, 1).tap().unwrap();
    scene.0.book.inherit(id(4), recorded);
    assert_eq!(scene.taps(), [3]);
}

#[test]
fn a_repeated_cast_does_not_undo_a_deletion() {
    let mut scene = Scene::new();
    scene.hear(&service(1));
    scene.hear(&flow(2, 1));
    scene.hear(&Cast {
        role: None,
        ..service(1)
    });
    scene.hear(&service(1));
    scene.hear(&flow(2, 1));
    assert_eq!(scene.taps(), [0; 0]);
}

#[test]
fn a_status_is_reported_until_the_right_plug_in_has_found_the_tap() {
    let mut scene = Scene::new();
    scene.hear(&Cast {
        is_active: false,
        ..service(1)
    });
    assert!(scene.report(failure("TapServiceNotFound: no")).is_some());
    assert!(
        scene
            .report(failure("AttributeError: 'TapMirrorPlugin' object"))
            .is_some()
    );
    assert!(scene.report(Ok(Reply::Done)).is_some());
    assert_eq!(
        (scene.report(Ok(Reply::Done)), scene.taps()),
        (None, vec![1])
    );
}

#[test]
fn a_tap_that_was_deleted_before_it_was_active_ends() {
    let mut scene = Scene::new();
    scene.hear(&Cast {
        is_active: false,
        ..service(1)
    });
    scene.1.now += Duration::from_secs(11);
    scene.report(failure("TapServiceNotFound: no"));
    assert_eq!(scene.taps(), [0; 0]);
}

#[test]
fn only_an_answered_sync_ends_what_it_does_not_repeat() {
    let mut scene = Scene::new();
    scene.hear(&service(1));
    scene.hear(&flow(2, 1));
    scene.check_after(60);
    assert!(scene.answer(Err(CallError::TimedOut)).is_some());
    scene.check_after(60);
    assert!(scene.answer(Ok(Reply::Done)).is_some());
    scene.check_after(1);
    scene.hear(&service(1));
    assert_eq!(scene.taps(), [1, 2]);
    scene.check_after(5);
    assert_eq!(scene.taps(), [1]);
}
