//! What the I/O tasks send to the one that owns the agent.

use agent::{ConnectionId, Event, Refusal};

pub(crate) enum Input {
    Event(Event),
    DatabaseConnected(ovsdb::Client),
    BridgeConnected(ConnectionId, openflow::Switch),
    Refused(Refusal),
}

pub(crate) type Inputs = tokio::sync::mpsc::Sender<Input>;
