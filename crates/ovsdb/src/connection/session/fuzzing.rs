//! The body of the `ovsdb` fuzz target.

use super::*;
use crate::Replica;

/// Takes `input` for all that a server sends, and applies its updates to a replica. Requests 1 to 4
/// are under way: a probe, a transaction, a lock and a monitor. True if it gave an event and no error.
pub fn fuzz(input: &[u8]) -> bool {
    let mut session = Session::new(mpsc::channel(1).0, Duration::MAX);
    let transaction = Purpose::Transaction;
    for purpose in [Purpose::Probe, transaction, Purpose::Lock, Purpose::Monitor] {
        session.request("any", Value::Null, purpose);
    }
    let (mut framer, mut replica, mut events) = (Framer::default(), Replica::default(), 0);
    let mut feed = |piece| {
        framer.push(piece);
        while let Some(message) = framer.next()? {
            let event = session.receive(message)?;
            events += usize::from(event.is_some());
            if let Some(Event::Update(update)) = event {
                replica.apply(update);
            }
        }
        Ok::<_, Error>(())
    };
    let outcome = input.chunks(61).try_for_each(&mut feed);
    outcome.is_ok() && events > 0
}
