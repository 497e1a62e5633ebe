use std::time::{Duration, Instant};

use model::{Peer, Tap, TapDirection, TapFlow, TapKey, TapRole, TunnelType, Uuid};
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
            TapRole::Flow(_) => Kind::Flow,
            TapRole::Mirror(_) => Kind::Mirror,
        },
        id: id(number),
        port: PortId(id(number)),
        host: Some(HERE.into()),
        role: Some(role),
        is_active: true,
        is_late: false,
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

fn mirror(number: u8) -> Cast {
    let mirror = model::TapMirror {
        kind: model::MirrorKind::Gre,
        collector: [192, 0, 2, 9].into(),
        tunnels: [(TapDirection::In, 7)].into(),
    };
    cast(number, TapRole::Mirror(mirror))
}

fn late(cast: Cast) -> Cast {
    Cast {
        is_late: true,
        ..cast
    }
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
        self.0.on_cast(cast, HERE, &mut self.1);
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

    fn carried(&mut self) -> Vec<u8> {
        self.0.publish(HERE, &mut self.1);
        let ids = self.0.told.iter().flat_map(|it| it.taps.by_id.keys());
        ids.map(|id| id.as_bytes()[0]).collect()
    }

    /// How many syncs are asked for in that time. Each repeats service 1.
    fn syncs_within(&mut self, seconds: u64) -> usize {
        let mut count = 0;
        for _ in 0..seconds {
            self.check_after(1);
            if let Some(request) = self.answer(Ok(Reply::Done)) {
                assert_eq!(request, Request::Taas(taas::Request::Sync(HERE.into())));
                self.hear(&service(1));
                count += 1;
            }
        }
        count
    }

    /// With service 1, and the start's sync behind it.
    fn settled() -> Self {
        let mut scene = Self::new();
        assert_eq!(scene.syncs_within(10), 1);
        scene
    }

    fn check_after(&mut self, seconds: u64) {
        self.1.now += Duration::from_secs(seconds);
        let taas = &mut self.0;
        (taas.absence).step(&mut taas.book, &mut taas.checks, HERE, &mut self.1);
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

fn new_flow_from(host: &str) -> Cast {
    Cast {
        host: Some(host.into()),
        is_active: false,
        ..flow(2, 1)
    }
}

#[test]
fn another_hosts_flow_is_taken_only_once_it_is_repeated_as_active() {
    let mut scene = Scene::settled();
    scene.hear(&new_flow_from("there"));
    assert_eq!(scene.syncs_within(1), 1);
    scene.syncs_within(30);
    assert_eq!((scene.taps(), scene.carried()), (vec![1, 2], vec![1]));
    scene.hear(&Cast {
        is_active: true,
        ..new_flow_from("there")
    });
    assert_eq!(scene.carried(), [1, 2]);
    assert_eq!(scene.syncs_within(300), 0);
}

#[test]
fn a_flow_that_stays_down_is_given_up_after_a_few_syncs() {
    let mut scene = Scene::settled();
    scene.hear(&new_flow_from("there"));
    assert_eq!((scene.syncs_within(1000), scene.taps()), (8, vec![1]));
}

#[test]
fn a_new_flow_from_here_starts_at_once_and_one_from_nowhere_is_ignored() {
    for (host, taps) in [(HERE, vec![1, 2]), ("", vec![1])] {
        let mut scene = Scene::settled();
        scene.hear(&new_flow_from(host));
        assert_eq!((scene.taps(), scene.carried()), (taps.clone(), taps));
        assert_eq!(scene.syncs_within(10), 0);
    }
}

#[test]
fn a_flow_to_an_unknown_service_here_is_asked_about_once() {
    let mut scene = Scene::settled();
    let mut stray = flow(2, 9);
    if let Some(TapRole::Flow(flow)) = &mut stray.role {
        flow.key = 3901.try_into().unwrap();
    }
    for syncs in [1, 0] {
        scene.hear(&stray);
        assert_eq!(scene.syncs_within(2), syncs);
    }
}

#[test]
fn a_host_is_sought_only_by_a_type_of_tunnel_that_both_have() {
    let mut scene = Scene::new();
    let config = plan::TunnelConfig {
        bridge: String::new(),
        integration_patch: String::new(),
        tunnel_patch: String::new(),
        local_ip: [192, 0, 2, 1].into(),
        types: [TunnelType::Vxlan, TunnelType::Geneve].into(),
        vxlan_udp_port: 4789,
        dont_fragment: true,
        checksum: false,
        dscp: None,
        l2_population: false,
        arp_responder: false,
    };
    let mut asked = |announced: Option<TunnelType>| {
        let ways = &mut scene.0.ways;
        ways.need(&["there"].into(), BTreeSet::new());
        if let Some(kind) = announced {
            let address = [192, 0, 2, 2].into();
            ways.endpoint_announced(Peer { kind, address }, &config.types);
        }
        ways.step(&config, &mut scene.1);
        match scene.answer(Ok(Reply::Tunnels(Vec::new()))) {
            Some(Request::TunnelSync { kind, .. }) => Some(kind),
            _ => None,
        }
    };
    assert_eq!(asked(None), config.types.first().copied());
    assert_eq!(asked(Some(TunnelType::Gre)), None);
    for &kind in &config.types {
        assert_eq!(asked(Some(kind)), Some(kind));
    }
}

fn port_on(number: u8, host: &str) -> Object {
    let binding = model::Binding {
        host: host.into(),
        active: true,
        migrating_to: None,
        vif_type: model::VifType::Ovs,
        vnic: model::Vnic::Normal,
    };
    let port = model::Port {
        id: PortId(id(number)),
        network: model::NetworkId(id(6)),
        mac: model::MacAddr::nil(),
        admin_state_up: true,
        active: true,
        device_owner: "compute:nova".into(),
        fixed_ips: Default::default(),
        address_pairs: Vec::new(),
        port_security: true,
        security_groups: BTreeSet::new(),
        qos_policy: None,
        bindings: vec![binding],
        levels: Vec::new(),
        tx_steering: None,
        dhcp: Default::default(),
        labels: Default::default(),
    };
    Object {
        id: id(number),
        version: neutron::Version(1, 0),
        revision: 1,
        body: Body::Port(Known::Is(port.into())),
    }
}

#[test]
fn a_recorded_mirror_follows_its_port_only_if_that_was_seen_here() {
    for (first_home, is_handed_over) in [(HERE, true), ("there", false)] {
        let mut scene = Scene::settled();
        scene.0.book.inherit(id(5), mirror(5).tap().unwrap());
        for home in [first_home, "there"] {
            scene.0.checks.survey(id(5));
            scene.check_after(1);
            scene.answer(Ok(Reply::Objects(neutron::Objects(vec![port_on(5, home)]))));
        }
        scene.check_after(1);
        let request = scene.answer(Ok(Reply::Done));
        let is_handover = matches!(request, Some(Request::Taas(taas::Request::HandOver { .. })));
        assert_eq!((is_handover, scene.taps()), (is_handed_over, vec![1]));
    }
}

#[test]
fn a_mirror_that_was_made_and_deleted_in_the_agents_absence_never_starts() {
    let mut scene = Scene::settled();
    scene.hear(&late(mirror(5)));
    scene.hear(&late(mirror(6)));
    assert_eq!(scene.carried(), [1]);
    scene.hear(&Cast {
        role: None,
        ..late(mirror(5))
    });
    scene.check_after(1);
    assert_eq!(scene.carried(), [1, 6]);
}

#[test]
fn a_late_flow_is_reported_but_starts_only_when_it_is_repeated() {
    let mut scene = Scene::settled();
    scene.hear(&late(new_flow_from(HERE)));
    scene.hear(&late(service(1)));
    assert!(scene.report(Ok(Reply::Done)).is_some());
    assert_eq!(scene.carried(), [1]);
    scene.hear(&flow(2, 1));
    assert_eq!(scene.carried(), [1, 2]);
}

#[test]
fn lost_casts_end_the_recorded_mirrors_and_nothing_else() {
    let taps = |casts: &[Cast]| casts.iter().map(|it| (it.id, it.tap().unwrap())).collect();
    let record = Taps {
        by_id: taps(&[service(1), mirror(5)]),
        ..Taps::default()
    };
    let mut taas = Taas::new();
    taas.on_found(&FoundTaps::Record(record), HERE);
    taas.on_found(&FoundTaps::StockMirrors(taps(&[mirror(6)])), HERE);
    taas.on_missed(HERE);
    assert_eq!(Vec::from_iter(taas.book.taps.into_keys()), [id(1), id(6)]);
}

#[test]
fn a_late_flow_outlasts_a_server_that_takes_no_report() {
    let mut scene = Scene::settled();
    scene.hear(&late(new_flow_from(HERE)));
    scene.check_after(1);
    let ports = [1, 2].map(|number| port_on(number, HERE));
    scene.answer(Ok(Reply::Objects(neutron::Objects(ports.into()))));
    scene.syncs_within(300);
    assert_eq!(scene.taps(), [1, 2]);
    assert!(scene.report(Ok(Reply::Done)).is_some());
    assert_eq!(scene.syncs_within(1), 1);
}

#[test]
fn a_stock_agents_mirror_takes_its_whole_id_from_a_late_cast() {
    let mut scene = Scene::settled();
    let short = plan::taps::short_id(id(5));
    scene.0.book.inherit(short, mirror(5).tap().unwrap());
    scene.hear(&late(mirror(5)));
    scene.check_after(1);
    assert_eq!(
        Vec::from_iter(scene.0.book.taps.into_keys()),
        [id(1), id(5)]
    );
}

#[test]
fn casts_that_are_lost_while_ovsdb_is_away_start_no_mirror_and_have_the_rest_checked() {
    let mut scene = Scene::settled();
    scene.hear(&late(mirror(5)));
    for is_lost in [true, false] {
        scene.0.on_found(&FoundTaps::Database { is_lost }, HERE);
    }
    scene.check_after(60);
    assert_eq!(scene.carried(), [1]);
    scene.0.on_missed(HERE);
    scene.check_after(1);
    assert_eq!(scene.taps(), [1]);
    let ports = neutron::Objects(vec![port_on(1, HERE)]);
    assert!(scene.answer(Ok(Reply::Objects(ports))).is_some());
    assert_eq!(scene.syncs_within(10), 1);
}
