//! The agent's one path: facts, plan, diff with the switch, bundle, barrier, report.
//!
//! There is no I/O here. [`Agent::handle`] takes in events, and [`Agent::step`] does whatever they
//! made possible, so start-up, a plugged port and a restarted switch all run the same code.

mod agent;
pub mod changes;
pub mod diagnosis;
pub mod health;
mod inspect;
mod mark;
mod messages;
pub mod metrics;
pub mod naming;
mod options;
pub mod report;
mod reports;
mod server;
mod sources;
mod support;
mod targets;

pub use agent::Agent;
pub use inspect::attachments::{Attachment, OpenPort};
pub use mark::Mark;
pub use messages::{
    BridgeEvent, BridgeIdentity, CallError, CallId, ConnectionId, DatabaseEvent, DiskEvent, Effect,
    Event, HostChange, HostEvent, NetfilterEvent, NetfilterRequest, Refusal, SavedFacts,
    ServerEvent,
};
pub use options::Options;
pub use sources::switch::snooping::digest::Digest;
pub use support::context::StepContext;
pub use targets::services::ServiceChanges;
