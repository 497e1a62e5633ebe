//! Ports, their addresses and their bindings.

use std::collections::BTreeSet;

use ipnet::IpNet;
use strum::{EnumString, IntoStaticStr};

use crate::{
    DeviceOwner, FixedIps, GroupId, MacAddr, Member, NetworkId, PortDhcp, PortId, QosPolicyId,
    Resource, Segment, SegmentType, SubnetId,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub id: PortId,
    pub network: NetworkId,
    pub mac: MacAddr,
    pub admin_state_up: bool,
    /// Whether the server shows the port as ACTIVE.
    pub active: bool,
    pub device_owner: DeviceOwner,
    pub fixed_ips: FixedIps,
    /// An error says why that pair is left out.
    pub address_pairs: Vec<Result<AddressPair, String>>,
    pub port_security: bool,
    pub security_groups: BTreeSet<GroupId>,
    pub qos_policy: Option<QosPolicyId>,
    pub bindings: Vec<Binding>,
    pub levels: Vec<BindingLevel>,
    pub tx_steering: Option<TxSteering>,
    pub dhcp: PortDhcp,
    pub labels: Labels,
}

/// What people know a port by. Tenants choose all but the project. Each is empty if unset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    pub name: String,
    /// The id of its instance or router.
    pub device_id: String,
    pub project: String,
}

impl Labels {
    /// In characters, as in the server's database.
    pub const LONGEST: usize = 255;
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPair {
    pub mac: MacAddr,
    pub prefix: IpNet,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub host: String,
    pub active: bool,
    pub migrating_to: Option<String>,
    pub vif_type: VifType,
    pub vnic: Vnic,
}

/// What stands for the port on the switch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Vnic {
    #[default]
    Normal,
    /// The representor of a virtual function, which Nova plugs: `direct` or `vdpa`.
    Function,
    /// A smart NIC's representor, which the agent plugs. Its name is as the profile has it, unchecked.
    SmartNic(Option<String>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VifType {
    /// The server has undone the binding, or not made it yet.
    Unbound,
    /// `ovs` or `vhostuser`.
    Ovs,
    /// Another driver's, as an SR-IOV port is, or a binding that failed.
    #[default]
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BindingLevel {
    pub host: String,
    pub level: u32,
    pub segment: Option<Segment>,
}

/// How the userspace datapath picks the queue on which it sends to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TxSteering {
    Hash,
    Thread,
}

impl TxSteering {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl Resource for Port {
    type Id = PortId;
}

impl Port {
    /// Whether anti-spoofing and security groups apply.
    pub fn is_filtered(&self) -> bool {
        self.port_security && !self.device_owner.is_trusted()
    }

    /// The address pairs that can be used.
    pub fn pairs(&self) -> impl Iterator<Item = &AddressPair> {
        self.address_pairs.iter().flatten()
    }

    /// What the port contributes to the sets of its groups.
    pub fn members(&self) -> impl Iterator<Item = Member> {
        let fixed = self.fixed_ips.iter().map(|&address| Member {
            prefix: address.into(),
            mac: None,
        });
        fixed.chain(self.pairs().map(|pair| Member {
            prefix: pair.prefix,
            mac: (pair.prefix.prefix_len() == 0).then_some(pair.mac),
        }))
    }

    /// The port without its addresses from deleted subnets, or `None` if it has none of them.
    pub fn without_subnets(&self, is_deleted: impl Fn(SubnetId) -> bool) -> Option<Self> {
        let fixed_ips = self.fixed_ips.without(is_deleted)?;
        Some(Self {
            fixed_ips,
            ..self.clone()
        })
    }

    pub fn active_binding(&self) -> Option<&Binding> {
        self.bindings.iter().find(|binding| binding.active)
    }

    /// Whenever a binding's profile or host changes, the server pushes the port without a segment,
    /// and then binds it anew.
    pub fn is_being_bound(&self) -> bool {
        self.active_binding()
            .is_some_and(|binding| binding.vif_type == VifType::Unbound && !binding.host.is_empty())
    }

    /// The host that its guest runs on, while Nova migrates it to another.
    pub fn migrating_from(&self) -> Option<&str> {
        let binding = self.active_binding()?;
        let target = binding.migrating_to.as_ref()?;
        (*target != binding.host).then_some(&binding.host)
    }

    /// Whether `host` is the target of a migration that is not activated yet. The source's binding
    /// is inactive too once the guest has left, but the activation has undone it.
    pub fn is_migrating_to(&self, host: &str) -> bool {
        let is_ready = |it: &Binding| it.host == host && it.vif_type != VifType::Unbound;
        self.active_binding().is_some_and(|active| {
            active.host != host
                && (active.migrating_to.as_deref() == Some(host)
                    || self.bindings.iter().any(is_ready))
        })
    }

    /// Whether the server shows the port as ACTIVE on `host`'s Open vSwitch.
    pub fn is_active_on(&self, host: &str) -> bool {
        let is_there = |binding: &Binding| binding.host == host && binding.vif_type == VifType::Ovs;
        self.active && self.active_binding().is_some_and(is_there)
    }

    /// Whether the port is bound to `host` or on its way there.
    pub fn concerns(&self, host: &str) -> bool {
        self.bindings
            .iter()
            .any(|binding| binding.host == host || binding.migrating_to.as_deref() == Some(host))
    }

    /// The segment on which l2population announces the port to `host`, if it surely does. Routers'
    /// ports are left out, since their binding does not say where they are active.
    pub fn announced_on(&self, host: &str) -> Option<&SegmentType> {
        let home = &self.active_binding()?.host;
        if !self.active
            || self.device_owner.is_router()
            || home == host
            || self.fixed_ips.is_empty()
        {
            return None;
        }
        self.segment(home)?.segment_type.as_ref().ok()
    }

    /// The segment at the bottom of `host`'s binding, or else of another host's: an HA router's
    /// port is bound on one host only, and plugged on all of them.
    pub fn segment(&self, host: &str) -> Option<&Segment> {
        let bottom = self
            .levels
            .iter()
            .max_by_key(|level| (level.host == host, level.level))?;
        bottom.segment.as_ref()
    }
}
