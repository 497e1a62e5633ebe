use model::Uuid;
use openflow::OfPort;

use super::*;
use crate::messages::{CallId, Effect};

const ID: PortId = PortId(Uuid::from_u128(1));

struct Bench {
    statuses: PortStatuses,
    cx: StepContext,
    under_way: Option<CallId>,
}

fn vlan() -> LocalVlan {
    LocalVlan::new(1).unwrap()
}

impl Bench {
    fn new() -> Self {
        Self {
            statuses: PortStatuses::new(),
            cx: StepContext::new(Instant::now(), 1),
            under_way: None,
        }
    }

    fn forward(&mut self, ofport: u32, planned: u64) {
        let state = PortState::Forwarding(vlan());
        let status = PortStatus {
            id: Some(ID),
            incarnation: plan::Incarnation::default(),
            is_held: false,
            ofport: Some(OfPort(ofport)),
            state,
        };
        let shown = ServerPortState {
            bound_here: true,
            ..ServerPortState::default()
        };
        self.statuses.attach(
            ID,
            &"tap1".into(),
            &status,
            Some(shown),
            Generation(planned),
        );
    }

    /// Answers the report under way, and returns what the next one says.
    fn next(&mut self, installed: u64) -> &'static str {
        if let Some(id) = self.under_way.take() {
            let result = Ok(Reply::FailedDevices([].into()));
            self.statuses.answered(&Answer { id, result }, &mut self.cx);
        }
        self.statuses
            .flows_installed(Generation(installed), self.cx.now);
        self.statuses.step(20, &mut self.cx);
        let Some(Effect::Call(
            id,
            Request::UpdateDevices {
                up,
                down,
                refresh_tunnels,
            },
        )) = self.cx.effects.pop()
        else {
            return "nothing";
        };
        self.under_way = Some(id);
        match (&up[..], &down[..], refresh_tunnels) {
            ([ID], [], false) => "up",
            ([ID], [], true) => "up, with the table",
            ([], [ID], false) => "down",
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_port_is_up_only_once_its_flows_are_in() {
    let mut bench = Bench::new();
    bench.forward(5, 2);
    assert!(bench.statuses.awaits_flows(ID, "tap1"));
    assert_eq!(
        [1, 2, 2].map(|installed| bench.next(installed)),
        ["nothing", "up", "nothing"]
    );
    assert!(!bench.statuses.awaits_flows(ID, "tap1"));
}

#[test]
fn a_port_that_stays_down_is_reported_once_more() {
    for (active, second) in [(false, "up"), (true, "nothing")] {
        let mut bench = Bench::new();
        bench.forward(5, 1);
        assert_eq!([bench.next(1), bench.next(1)], ["up", "nothing"]);
        if active {
            let shown = bench.statuses.ports[&ID].shown;
            (bench.statuses).server_shows(ID, Some(ServerPortState { active, ..shown }));
        }
        let later = [(); 3].map(|()| {
            bench.cx.now += SECOND_REPORT;
            bench.next(1)
        });
        assert_eq!(later, [second, "nothing", "nothing"]);
    }
}

#[test]
fn a_reboot_between_two_looks_is_reported_down_and_then_up() {
    let mut bench = Bench::new();
    bench.forward(5, 1);
    assert_eq!(bench.next(1), "up");
    bench.forward(9, 2);
    assert_eq!(
        [2, 2, 2].map(|installed| bench.next(installed)),
        ["down", "up", "nothing"]
    );
}

#[test]
fn a_table_is_not_asked_for_while_a_request_is_under_way() {
    let mut bench = Bench::new();
    bench.forward(5, 1);
    bench.statuses.flows_installed(Generation(1), bench.cx.now);
    assert!(bench.statuses.request_table(vlan()));
    assert_eq!(bench.next(1), "up, with the table");
    assert!(!bench.statuses.request_table(vlan()));
    assert_eq!(bench.next(1), "nothing");
}

#[test]
fn a_port_whose_data_cannot_be_read_is_reported_down_once() {
    let mut bench = Bench::new();
    let status = PortStatus {
        id: Some(ID),
        incarnation: plan::Incarnation::default(),
        is_held: false,
        ofport: Some(OfPort(5)),
        state: PortState::Closed(DownReason::Invalid("junk".into())),
    };
    for report in ["down", "nothing"] {
        (bench.statuses).attach(ID, &"tap1".into(), &status, None, Generation(1));
        assert_eq!(bench.next(1), report);
    }
}

#[test]
fn a_port_that_is_bound_anew_is_reported_once_that_is_done() {
    let mut bench = Bench::new();
    bench.forward(5, 1);
    assert_eq!(bench.next(1), "up");
    for (being_bound, report) in [(true, "nothing"), (false, "up")] {
        let shown = ServerPortState {
            bound_here: true,
            being_bound,
            ..ServerPortState::default()
        };
        bench.statuses.server_shows(ID, Some(shown));
        assert_eq!(bench.next(1), report);
    }
}
