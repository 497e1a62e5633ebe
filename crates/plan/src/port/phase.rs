//! A port as features see it, and what they may say about it.

use std::collections::BTreeSet;

use model::{Binding, GroupId, MacAddr, Port, SegmentId, SegmentType};
use openflow::OfPort;

use crate::switch::Interface;
use crate::{
    Awaited, DownReason, Enforcer, LocalVlan, PortName, PortState, SwitchPort, Tagging, Vif,
    VlanRecord,
};

pub(crate) type BindResult<'a> = Result<BoundPort<'a>, Unbound>;

pub(crate) struct PortBinding<'a> {
    pub name: &'a PortName,
    /// `None` if the switch has no such Neutron port.
    pub result: Option<BindResult<'a>>,
}

/// Why the server's data puts a plugged port on no segment.
pub(crate) enum Unbound {
    Unknown(Awaited),
    Refused(DownReason),
}

/// A plugged port that the server's data puts on a segment.
pub(crate) struct BoundPort<'a> {
    pub name: &'a PortName,
    pub switch: &'a SwitchPort,
    pub vif: &'a Vif,
    pub port: &'a Port,
    pub segment: SegmentId,
    pub segment_type: &'a SegmentType,
    /// `None` if no security group applies.
    pub policy: Option<Policy<'a>>,
    /// The interface that the port's last plan opened, if it did.
    pub last_opened: Option<Interface>,
}

/// A packet passes if any rule of any group allows it.
pub(crate) struct Policy<'a> {
    pub groups: &'a [GroupId],
    /// Whether the answers to what is allowed are allowed too.
    pub stateful: bool,
    pub enforcer: Enforcer,
}

/// A running guest keeps the MAC that it was plugged with when the server's changes.
pub(crate) fn own_macs(port: &Port, vif: &Vif) -> BTreeSet<MacAddr> {
    BTreeSet::from_iter([port.mac].into_iter().chain(vif.attached_mac))
}

impl<'a> BoundPort<'a> {
    /// The port's policy, if `enforcer` is what filters it.
    pub fn policy_in(&self, enforcer: Enforcer) -> Option<&Policy<'a>> {
        self.policy.as_ref().filter(|it| it.enforcer == enforcer)
    }

    pub fn own_macs(&self) -> BTreeSet<MacAddr> {
        own_macs(self.port, self.vif)
    }

    /// Whether its guest is migrating to `host`, or came there so. Only its row tells the second.
    pub fn came_by_migration(&self, host: &str) -> bool {
        let owner = &self.port.device_owner;
        let is_coming =
            |active: &Binding| active.host != host || active.migrating_to.as_deref() == Some(host);
        self.vif.migrated
            || (owner.is_compute() || owner.is_subport())
                && self.port.active_binding().is_some_and(is_coming)
    }

    /// Whether this very interface is on its VLAN already, by this agent's plan or an earlier one's.
    pub fn is_open(&self) -> bool {
        let is_ours = self.last_opened.is_some() && self.last_opened == self.switch.interface();
        let is_tagged = matches!(self.switch.tagging, Tagging::Access(_));
        (is_ours && is_tagged) || self.switch.inherited_vlan().is_some()
    }
}

/// What a feature says of a bound port. The strictest answer counts.
pub(crate) enum Gate {
    Open,
    /// The port opens, and is not reported up yet.
    NotUp(Awaited),
    /// The same, and the port keeps those of its flows that are no longer planned.
    KeepFlows(Awaited),
    /// The port is closed meanwhile, or held if an earlier agent left it forwarding.
    Wait(Awaited),
    Close(DownReason),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PortPhase {
    /// It waits for something, and goes on forwarding as an earlier agent left it.
    Held(LocalVlan),
    /// It waits for something, on the dead VLAN.
    Waiting,
    Closed,
    /// It is closed, and is deleted from the switch.
    Removed,
    Open,
}

impl PortPhase {
    pub fn is_closed(self) -> bool {
        matches!(self, Self::Waiting | Self::Closed | Self::Removed)
    }
}

/// A bound port that has what it needs of this host.
pub(crate) struct AdmittedPort<'a> {
    pub bound: BoundPort<'a>,
    pub ofport: OfPort,
    pub record: &'a VlanRecord,
}

/// A Neutron port on the switch, and what is to become of it.
pub(crate) struct PluggedPort<'a> {
    pub name: &'a PortName,
    pub switch: &'a SwitchPort,
    pub vif: &'a Vif,
    pub phase: PortPhase,
    pub state: PortState,
    /// If it is open, or only a feature's [`Gate::Wait`] keeps it from opening.
    pub admitted: Option<AdmittedPort<'a>>,
    /// The flows that the switch has for its ofport must stay.
    pub keeps_flows: bool,
}

impl<'a> PluggedPort<'a> {
    pub fn open(&self) -> Option<&AdmittedPort<'a>> {
        match self.phase {
            PortPhase::Open => self.admitted.as_ref(),
            _ => None,
        }
    }
}
