//! The body of the `openflow` fuzz target.

use tokio::sync::oneshot;

use super::session::{Command, Exchange, Session};
use super::watch;
use crate::trace::{Bridge, Conntrack, Packet, Port, Tracer};
use crate::wire::flow::put_change;
use crate::{CountedFlow, FlowMod, OfPort};

/// Takes `input` for all that a switch sends, with requests 1 to 9 under way, and then follows,
/// prints and encodes the flows that it dumped. True if the exchange came to its end.
pub fn fuzz(input: &[u8]) -> bool {
    let mut session = Session::new();
    let (done, mut replies) = oneshot::channel();
    let exchange = Exchange {
        first: 1,
        barrier: 9,
    };
    session.obey(Command::Expect(exchange, done));
    let (feed, _watch) = watch::channel();
    session.obey(Command::Watch(feed));
    let mut received = Vec::new();
    for piece in input.chunks(61) {
        received.extend_from_slice(piece);
        if session.consume(&mut received).is_err() {
            return false;
        }
    }
    let Ok(replies) = replies.try_recv() else {
        return false;
    };
    if let Some((_, refusal)) = replies.first_refusal {
        assert!(!refusal.to_string().is_empty());
    }
    replies.meters.finish();
    let mut bridge = Bridge::new([(OfPort(1), Port::default())].into());
    bridge.add_table(0, replies.flows.clone());
    let tracer = Tracer {
        bridges: &[bridge],
        conntrack: &mut Conntrack::default(),
        is_reply: false,
        toward: &|_| [(0, OfPort(1))].into(),
    };
    tracer.trace((0, OfPort(2)), Packet::default());
    for CountedFlow { installed, .. } in replies.flows {
        assert!(!installed.to_string().contains(char::is_control));
        let (flow, cookie) = (installed.flow, installed.cookie);
        let delete = FlowMod::DeleteStrict(flow.key.clone());
        for change in [delete, FlowMod::Add { flow, cookie }] {
            put_change(&mut Vec::new(), 1, 1, &change).ok();
        }
    }
    true
}
