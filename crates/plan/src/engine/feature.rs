//! The interface of every feature.

use std::any::Any;
use std::collections::BTreeSet;

use model::GroupId;

use super::facts::Facts;
use super::tracked::Stale;
use super::view::View;
use crate::pipeline::hold::{FoundFlow, HoldScope};
use crate::port::local_vlans::Assignment;
use crate::port::phase::{BoundPort, Gate, PluggedPort, PortBinding, Unbound};
use crate::{
    BridgeId, Config, DownReason, Extension, Fact, LocalVlan, Owner, OwnerPlan, PortName, Vif,
};

/// The features that are on.
pub(crate) type Features = [Box<dyn Feature>];

/// What has changed since the last revision, of what ports ask for.
pub(crate) struct Changes {
    /// Each gained, changed or lost its segment.
    pub vlans: Vec<LocalVlan>,
    /// Each has other rules or other enforcers.
    pub groups: BTreeSet<GroupId>,
}

/// A feature adds to the plans of owners, from the facts that it reads. What it no longer plans is
/// removed, so it has no code to undo anything. It never looks at what other features have planned.
///
/// Its value is its state. A plan reads a `Tracked` or `Demands` field through the [`View`], and is
/// made again when that changes. For any other field, the feature names the stale owners itself.
#[allow(unused_variables)]
pub(crate) trait Feature: Any + Send {
    /// Its name in `[agent] extensions`, if that is what turns it on.
    fn name() -> Option<&'static str>
    where
        Self: Sized,
    {
        None
    }

    /// One that is off is asked for nothing but [`Self::hold_scope`].
    fn is_on(config: &Config) -> bool
    where
        Self: Sized,
    {
        Self::name().is_none_or(|name| config.extensions.contains(&Extension(name)))
    }

    /// What holds a flow on the switch, if this feature or its counterpart in the stock agent wrote
    /// it. No two features may claim a flow. One that none claims is held by what it matches.
    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope>
    where
        Self: Sized,
    {
        None
    }

    fn learn(&mut self, fact: &Fact, config: &Config, stale: &mut Stale) {}

    /// Notes what a port now asks of the plans of other owners.
    fn demands(&mut self, view: &View<'_>, port: &PortBinding<'_>, stale: &mut Stale) {}

    /// Brings its state up to date, after the demands and before the plans.
    fn settle(&mut self, facts: &Facts, changes: &Changes, stale: &mut Stale) {}

    /// Whether [`Self::settle`] has work to do though no fact has changed.
    fn is_unsettled(&self) -> bool {
        false
    }

    /// Why a port must be deleted from the switch, whatever the server says of it.
    fn removes(&self, view: &View<'_>, name: &PortName, vif: &Vif) -> Option<DownReason> {
        None
    }

    /// Keeps a port from its network altogether: it gets no VLAN and makes no demands. To wait for
    /// something, prefer [`Self::gate`], which lets the rest of the port's plan go on.
    fn check_binding(&self, view: &View<'_>, port: &BoundPort<'_>) -> Result<(), Unbound> {
        Ok(())
    }

    fn gate(&self, view: &View<'_>, port: &BoundPort<'_>) -> Gate {
        Gate::Open
    }

    /// Whether an earlier agent's port that has to wait may forward meanwhile, as it was found.
    fn may_hold(&self, view: &View<'_>, name: &PortName) -> bool {
        true
    }

    /// Whether it would add something that the port can do without. If the port's plan is rejected,
    /// the port is planned again, and that must be left out: see [`View::extras_refusal`].
    fn has_extras(&self, view: &View<'_>, port: &BoundPort<'_>) -> bool {
        false
    }

    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {}

    fn plan_network(&self, view: &View<'_>, network: &Assignment, plan: &mut OwnerPlan) {}

    /// For a Neutron port on a managed bridge, in every phase.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {}

    /// For every owner, even one that has gone. Such a one must get nothing, and read nothing.
    fn plan_owner(&self, view: &View<'_>, all: &Features, owner: &Owner, plan: &mut OwnerPlan) {}

    /// The owners that exist because of this feature.
    fn owners(&self, facts: &Facts) -> Vec<Owner> {
        Vec::new()
    }
}

/// What can be asked of a feature that may be off.
pub(crate) struct Registration {
    pub name: fn() -> Option<&'static str>,
    pub hold_scope: fn(&FoundFlow<'_>) -> Option<HoldScope>,
    /// `None` if it is off.
    pub start: fn(&Config) -> Option<Box<dyn Feature>>,
}

impl Registration {
    pub const fn of<F: Feature + Default>() -> Self {
        Self {
            name: F::name,
            hold_scope: F::hold_scope,
            start: |config| F::is_on(config).then(|| Box::<F>::default() as _),
        }
    }
}
