//! Typed flows, their OpenFlow 1.4 encoding with Open vSwitch's extensions, and a switch connection.
//!
//! Flows are kept in one canonical form, so a flow that was sent compares equal to the same flow
//! dumped back. They print in `ovs-ofctl` syntax.
//!
//! ```
//! use openflow::{Action, Flow, Match, OfPort};
//!
//! let from_provider = Match::any().in_port(OfPort(1)).vlan(100);
//! let flow = Flow::new(0, 3, from_provider, [Action::set_vlan(7), Action::GotoTable(60)]);
//! assert_eq!(
//!     flow.to_string(),
//!     "table=0,priority=3,in_port=1,dl_vlan=100 actions=set_field:4103->vlan_vid,goto_table:60"
//! );
//! ```

// Only a connection calls the codec.
#![cfg_attr(not(feature = "io"), allow(dead_code))]

// Lets the unit tests share a flow generator with the tests against a real switch.
#[cfg(test)]
extern crate self as openflow;

mod action;
#[cfg(feature = "io")]
mod connection;
mod error;
mod field;
mod flow;
mod matches;
mod meter;
mod text;
pub mod trace;
mod wire;

pub use action::{Action, Ct, CtZone, Learn, LearnSource, LearnSpec};
#[cfg(feature = "fuzzing")]
pub use connection::fuzzing::fuzz;
#[cfg(feature = "io")]
pub use connection::{FlowEvent, FlowWatch, Switch, Timeouts};
pub use error::{CommitError, Error};
pub use field::{CtState, Field, OfPort, Subfield, eth_type, ip_proto};
pub use flow::{CountedFlow, Flow, FlowKey, FlowMod, InstalledFlow};
pub use macaddr::MacAddr6 as MacAddr;
pub use matches::Match;
pub use meter::{InstalledMeter, Meter, MeterCounters, MeterId, MeterMod, MeterUnit};
pub use wire::membership::{Membership, MembershipFrame};
pub use wire::message::PacketIn;
pub use wire::port::PortCounters;
