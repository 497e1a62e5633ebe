//! The types of versioned object, and their versions.

use std::fmt;
use std::ops::RangeInclusive;

use model::{Network, QosPolicy, Subnet};
use serde::Deserialize;

use crate::kinds::REGISTRY;
use crate::kinds::kind::{AnyKind, Kind};

/// Only the types that the cache has logic of its own for are variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ResourceType {
    Port,
    SecurityGroup,
    SecurityGroupRule,
    AddressGroup,
    Registered(KindName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KindName(&'static str);

impl KindName {
    pub(crate) fn of(kind: &AnyKind) -> Self {
        Self(kind.name)
    }

    pub(crate) fn kind(self) -> &'static AnyKind {
        let kind = REGISTRY.iter().find(|kind| kind.name == self.0);
        kind.expect("only registered kinds are named")
    }
}

#[expect(non_upper_case_globals, reason = "they are used as the variants are")]
impl ResourceType {
    pub const Network: Self = Self::Registered(KindName(Network::NAME));
    pub const Subnet: Self = Self::Registered(KindName(Subnet::NAME));
    pub const QosPolicy: Self = Self::Registered(KindName(QosPolicy::NAME));
}

impl ResourceType {
    /// In the order in which they are pulled.
    pub fn all() -> impl Iterator<Item = Self> {
        // Rules come first, since they are what revokes access.
        const FIRST: [ResourceType; 6] = [
            ResourceType::SecurityGroup,
            ResourceType::Port,
            ResourceType::Network,
            ResourceType::Subnet,
            ResourceType::SecurityGroupRule,
            ResourceType::AddressGroup,
        ];
        let registered = REGISTRY.iter().map(KindName::of).map(Self::Registered);
        (FIRST.into_iter()).chain(registered.filter(|kind| !FIRST.contains(kind)))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Port => "Port",
            Self::SecurityGroup => "SecurityGroup",
            Self::SecurityGroupRule => "SecurityGroupRule",
            Self::AddressGroup => "AddressGroup",
            Self::Registered(name) => name.0,
        }
    }

    /// See [`Kind::LISTED_BY`].
    pub(crate) fn listed_by(self) -> Option<&'static str> {
        match self {
            Self::Registered(name) => name.kind().listed_by,
            _ => None,
        }
    }

    /// The minor versions that servers 21 to 29 have as their own. All majors are 1.
    pub(crate) fn readable_minors(self) -> RangeInclusive<u16> {
        match self {
            Self::Port => 7..=11,
            Self::SecurityGroup => 5..=6,
            Self::SecurityGroupRule => 2..=3,
            Self::AddressGroup => 2..=2,
            Self::Registered(name) => name.kind().minors.clone(),
        }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Version(pub u16, pub u16);

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.split_once('.')
            .and_then(|(major, minor)| Some(Self(major.parse().ok()?, minor.parse().ok()?)))
            .ok_or_else(|| format!("{text:?} is not an object version"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
