//! What the agent hears, and what it asks to be done.

use std::collections::BTreeSet;
use std::time::Duration;

use neutron::Notification;
use neutron::api::{Reply, Request};
use openflow::{FlowMod, InstalledFlow, InstalledMeter, MeterMod};
use plan::HostItem;

use crate::changes::Change;
use crate::sources::switch::snooping::digest::Digest;
use crate::targets::services::ServiceChanges;

/// One OpenFlow connection. A bridge that dials in again gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// One call to the server. It comes back with the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub(crate) u64);

#[derive(Debug)]
pub enum Event {
    Database(DatabaseEvent),
    Bridge(ConnectionId, BridgeEvent),
    Server(ServerEvent),
    Netfilter(NetfilterEvent),
    Host(HostEvent),
    Disk(DiskEvent),
    Snooped(Digest),
    /// Drift is left as it is for this long from now. Zero ends a pause.
    Pause(Duration),
}

#[derive(Debug)]
pub enum DiskEvent {
    /// An earlier run's facts. They must come before any other event.
    Found(Box<SavedFacts>),
    /// [`Effect::ForgetFacts`] failed.
    Stuck,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SavedFacts {
    pub host: String,
    /// The switch's `external_ids:system-id`.
    pub system_id: Option<String>,
    /// How long ago they were last known to be the server's.
    pub age: Duration,
    pub snapshot: neutron::Snapshot,
}

/// Under the hybrid firewall, a `Read` must be the first event of all.
#[derive(Debug)]
pub enum NetfilterEvent {
    Read(Result<netfilter::Snapshot, netfilter::Error>),
    /// After an error, any of the edits may have been made.
    Applied(Vec<netfilter::Edit>, Result<(), netfilter::Error>),
    /// `None` if the sweep has more to do.
    Swept(Result<Option<netfilter::SweepSummary>, netfilter::Error>),
    /// Whether Linux bridges show their packets to iptables, and if not, why.
    Bridging(Result<(), String>),
}

#[derive(Debug)]
pub enum NetfilterRequest {
    Read,
    Apply(Vec<netfilter::Edit>),
    /// A slice of the sweep of conntrack for revoked connections.
    Sweep {
        afresh: bool,
    },
    /// A whole sweep as the agent stops, which is not answered.
    LastSweep,
    /// No more will come, so the helper can end.
    Close,
}

#[derive(Debug)]
pub enum HostEvent {
    /// What earlier runs made and did not remove.
    Found(Vec<HostItem>),
    /// For each change of [`Effect::Host`] in turn, whether anything had to be written.
    Applied(Vec<Result<bool, String>>),
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct HostChange {
    pub item: HostItem,
    /// If not, it is removed.
    pub is_wanted: bool,
}

#[derive(Debug)]
pub enum DatabaseEvent {
    /// The first after each connection is a snapshot.
    Update(ovsdb::Update),
    /// The outcome of [`Effect::Transact`]. Its updates came before it.
    Transacted(Result<(), ovsdb::Error>),
    Lost,
}

#[derive(Debug)]
pub enum BridgeEvent {
    Connected(BridgeIdentity),
    Dumped(Vec<InstalledFlow>),
    /// Someone else added, changed or removed this flow, or (`None`) may have done so to any.
    Disturbed(Option<InstalledFlow>),
    /// The switch is too old to tell of such changes.
    Unwatched,
    /// The meters after [`Effect::ChangeMeters`], and why the switch refused a change if it did.
    Meters(Vec<InstalledMeter>, Option<String>),
    Committed,
    /// The outcome of [`Effect::FlushZone`].
    ZoneFlushed,
    /// Nothing of the bundle was applied.
    Rejected {
        index: usize,
        reason: String,
    },
    /// Also ends a dump or a commit, whose outcome is then unknown.
    Closed {
        reason: String,
    },
}

#[derive(Debug)]
pub struct BridgeIdentity {
    pub datapath_id: u64,
    /// The start of the bridge's name, if it has a port of its own.
    pub local_port: Option<String>,
}

impl BridgeIdentity {
    /// OpenFlow cuts a port's name to 15 bytes.
    pub fn is_named(&self, bridge: &str) -> bool {
        (self.local_port.as_deref())
            .is_some_and(|port| port == bridge || (port.len() >= 15 && bridge.starts_with(port)))
    }
}

#[derive(Debug)]
pub enum ServerEvent {
    Connected,
    Disconnected,
    /// With the id under which the server logs the request that caused it.
    Notified(Notification, Option<String>),
    Answered(CallId, Result<Reply, CallError>),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// Says nothing about the request.
    #[error("{0}")]
    Unanswered(String),
    /// The broker took the request, so the answer may have been too slow or too large.
    #[error("no answer came in time")]
    TimedOut,
    /// The server failed on this request, or its answer makes no sense.
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug)]
pub enum Effect {
    Transact(ovsdb::Transaction),
    Dump(ConnectionId),
    Commit(ConnectionId, Vec<FlowMod>),
    FlushZone(ConnectionId, u16),
    /// Makes the changes, if there are any, and reads all meters.
    ChangeMeters(ConnectionId, Vec<MeterMod>),
    Disconnect(ConnectionId),
    Call(CallId, Request),
    /// The topics to be subscribed to from now on.
    Subscribe(BTreeSet<String>),
    Netfilter(NetfilterRequest),
    /// Replaces the file, when the disk gets to it.
    SaveFacts(Box<SavedFacts>),
    /// Removes the file, and cancels earlier saves, before any later effect is carried out.
    ForgetFacts,
    Host(Vec<HostChange>),
    Serve(ServiceChanges),
    /// Adds to the journal, with the time, when the disk gets to it.
    Record(Box<Change>),
    Stop(Refusal),
}

/// Why the agent will not start on this switch.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "bridge {bridge}, which [ovs] bridge_mappings gives for {physnet}, does not exist: \
         create it (ovs-vsctl add-br {bridge}) or correct the option"
    )]
    MissingBridge { physnet: String, bridge: String },
    #[error(
        "port {port} is on bridge {bridge}, and [ovs] tunnel_bridge names another: \
         delete the old tunnel bridge (ovs-vsctl del-br {bridge}) or correct the option"
    )]
    OldTunnelBridge { port: String, bridge: String },
    #[error("another agent runs on this switch ({0}): stop it first")]
    SecondAgent(String),
    #[error(
        "this host's ports are filtered by the {0} firewall, and [securitygroup] firewall_driver is \
         not set: check its spelling and its section, or set it to noop to remove all security groups"
    )]
    FirewallUnset(&'static str),
}
