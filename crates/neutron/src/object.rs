//! Versioned objects: the form in which the server pushes resources and answers pulls.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::{AddressGroup, GroupObject, MacAddr, Network, Port, QosPolicy, Rule, Subnet, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ResourceType {
    Port,
    Network,
    Subnet,
    SecurityGroup,
    SecurityGroupRule,
    AddressGroup,
    QosPolicy,
}

impl ResourceType {
    pub const ALL: [Self; 7] = [
        Self::Port,
        Self::Network,
        Self::Subnet,
        Self::SecurityGroup,
        Self::SecurityGroupRule,
        Self::AddressGroup,
        Self::QosPolicy,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Port => "Port",
            Self::Network => "Network",
            Self::Subnet => "Subnet",
            Self::SecurityGroup => "SecurityGroup",
            Self::SecurityGroupRule => "SecurityGroupRule",
            Self::AddressGroup => "AddressGroup",
            Self::QosPolicy => "QosPolicy",
        }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What this host knows of a resource. Unknown is not absent.
#[derive(Debug, PartialEq)]
pub enum Known<T> {
    /// The server has not answered yet.
    Unknown,
    /// The server has no such resource.
    Absent,
    /// The server's data makes no sense, for this reason.
    Invalid(Arc<str>),
    Is(Arc<T>),
}

impl<T> Clone for Known<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Unknown => Self::Unknown,
            Self::Absent => Self::Absent,
            Self::Invalid(reason) => Self::Invalid(reason.clone()),
            Self::Is(value) => Self::Is(value.clone()),
        }
    }
}

impl<T> Known<T> {
    pub(crate) fn map<U>(&self, convert: impl FnOnce(&T) -> U) -> Known<U> {
        match self {
            Self::Unknown => Known::Unknown,
            Self::Absent => Known::Absent,
            Self::Invalid(reason) => Known::Invalid(reason.clone()),
            Self::Is(value) => Known::Is(Arc::new(convert(value))),
        }
    }

    pub fn value(&self) -> Option<&Arc<T>> {
        match self {
            Self::Is(value) => Some(value),
            _ => None,
        }
    }
}

/// One pushed or pulled object. A body that cannot be read spoils only its own object.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub id: Uuid,
    pub version: Version,
    pub revision: u64,
    pub body: Body,
}

impl Object {
    pub(crate) fn absent(kind: ResourceType, id: Uuid) -> Self {
        Self {
            id,
            version: Version(0, 0),
            revision: 0,
            body: Body::absent(kind),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Port(Known<Port>),
    Network(Known<Network>),
    Subnet(Known<Subnet>),
    Group(Known<GroupObject>),
    Rule(Known<Rule>),
    AddressGroup(Known<AddressGroup>),
    QosPolicy(Known<QosPolicy>),
}

impl Body {
    pub fn resource_type(&self) -> ResourceType {
        match self {
            Self::Port(_) => ResourceType::Port,
            Self::Network(_) => ResourceType::Network,
            Self::Subnet(_) => ResourceType::Subnet,
            Self::Group(_) => ResourceType::SecurityGroup,
            Self::Rule(_) => ResourceType::SecurityGroupRule,
            Self::AddressGroup(_) => ResourceType::AddressGroup,
            Self::QosPolicy(_) => ResourceType::QosPolicy,
        }
    }

    pub(crate) fn absent(kind: ResourceType) -> Self {
        match kind {
            ResourceType::Port => Self::Port(Known::Absent),
            ResourceType::Network => Self::Network(Known::Absent),
            ResourceType::Subnet => Self::Subnet(Known::Absent),
            ResourceType::SecurityGroup => Self::Group(Known::Absent),
            ResourceType::SecurityGroupRule => Self::Rule(Known::Absent),
            ResourceType::AddressGroup => Self::AddressGroup(Known::Absent),
            ResourceType::QosPolicy => Self::QosPolicy(Known::Absent),
        }
    }

    fn read(kind: ResourceType, data: &RawValue) -> Self {
        fn known<'a, T: Deserialize<'a>>(data: &'a RawValue) -> Known<T> {
            match serde_json::from_str(data.get()) {
                Ok(value) => Known::Is(Arc::new(value)),
                Err(error) => Known::Invalid(error.to_string().into()),
            }
        }
        match kind {
            ResourceType::Port => Self::Port(known(data)),
            ResourceType::Network => Self::Network(known(data)),
            ResourceType::Subnet => Self::Subnet(known(data)),
            ResourceType::SecurityGroup => Self::Group(known(data)),
            ResourceType::SecurityGroupRule => Self::Rule(known(data)),
            ResourceType::AddressGroup => Self::AddressGroup(known(data)),
            ResourceType::QosPolicy => Self::QosPolicy(known(data)),
        }
    }
}

/// A list of objects of one type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Objects(pub Vec<Object>);

impl Objects {
    /// Fails only if an object cannot even be named: then its absence from the list would be a lie.
    pub fn read(kind: ResourceType, list: &RawValue) -> serde_json::Result<Self> {
        let list: Vec<Wrapped<'_>> = serde_json::from_str(list.get())?;
        let objects = list.iter().map(|object| object.read(kind));
        objects.collect::<Result<_, _>>().map(Self)
    }
}

/// An object whose data is still text.
#[derive(Deserialize)]
pub(crate) struct Wrapped<'a> {
    #[serde(rename = "versioned_object.version")]
    version: Version,
    #[serde(rename = "versioned_object.data", borrow)]
    data: &'a RawValue,
}

impl Wrapped<'_> {
    pub fn read(&self, kind: ResourceType) -> serde_json::Result<Object> {
        self.with_body(Body::read(kind, self.data))
    }

    pub fn read_as_deleted(&self, kind: ResourceType) -> serde_json::Result<Object> {
        self.with_body(Body::absent(kind))
    }

    fn with_body(&self, body: Body) -> serde_json::Result<Object> {
        #[derive(Deserialize)]
        struct Header {
            id: Uuid,
            revision_number: Option<u64>,
        }
        let header: Header = serde_json::from_str(self.data.get())?;
        Ok(Object {
            id: header.id,
            version: self.version,
            revision: header.revision_number.unwrap_or_default(),
            body,
        })
    }
}

/// A child object, of which only the data matters.
#[derive(Deserialize)]
pub(crate) struct Child<T> {
    #[serde(rename = "versioned_object.data")]
    pub data: T,
}

/// Reads a list of child objects. Null is an empty list.
pub(crate) fn children<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let list = Option::<Vec<Child<T>>>::deserialize(deserializer)?;
    Ok(list.into_iter().flatten().map(|child| child.data).collect())
}

/// Reads a child object that may be null.
pub(crate) fn child<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    Ok(Option::<Child<T>>::deserialize(deserializer)?.map(|child| child.data))
}

pub(crate) fn mac<'de, D: Deserializer<'de>>(deserializer: D) -> Result<MacAddr, D::Error> {
    crate::parse_mac(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
