//! The words in which features are written: the interface, the plan, and the pipeline.

pub(super) use openflow::{Action, Field, Flow, Match, OfPort};

pub(super) use crate::engine::tracked::{Demands, Stale, Topic, Tracked, replace, toggle};
pub(super) use crate::engine::{Changes, Facts, Feature, Features, View};
pub(super) use crate::pipeline::hold::FoundFlow;
pub(super) use crate::pipeline::*;
pub(super) use crate::port::local_vlans::Assignment;
pub(super) use crate::port::phase::*;
pub(super) use crate::{
    Awaited, BridgeId, Config, DatapathType, DownReason, Enforcer, Fact, FirewallConfig,
    FirewallDriver, HoldScope, LocalVlan, Migration, MigrationEnd, Owner, OwnerPlan, Planner,
    PortName, PortState, Row, Vif,
};
