//! Versioned objects: the form in which the server pushes resources and answers pulls.

use std::collections::BTreeMap;
use std::sync::Arc;

use model::{Known, Port, Rule};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::port::WirePort;
use super::resource_type::{KindName, ResourceType, Version};
use super::security_group::{AddressGroup, WireRule};
use crate::kinds::kind::AnyObject;

/// A security group as the server sends it. Its rules are resources of their own, pushed singly.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct GroupObject {
    pub stateful: bool,
    #[serde(deserialize_with = "rules")]
    pub rules: Objects,
}

fn rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Objects, D::Error> {
    match Option::<&RawValue>::deserialize(deserializer)? {
        Some(list) => {
            Objects::read(ResourceType::SecurityGroupRule, list).map_err(serde::de::Error::custom)
        }
        None => Ok(Objects::default()),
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
            body: Body::read(kind, None),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Port(Known<Port>),
    Group(Known<GroupObject>),
    Rule(Known<Rule>),
    AddressGroup(Known<AddressGroup>),
    Registered(KindName, Known<AnyObject>),
}

impl Body {
    pub fn resource_type(&self) -> ResourceType {
        match self {
            Self::Port(_) => ResourceType::Port,
            Self::Group(_) => ResourceType::SecurityGroup,
            Self::Rule(_) => ResourceType::SecurityGroupRule,
            Self::AddressGroup(_) => ResourceType::AddressGroup,
            Self::Registered(name, _) => ResourceType::Registered(*name),
        }
    }

    /// Unknown if it is of another type.
    pub fn subnet(&self) -> Known<model::Subnet> {
        match self {
            Self::Registered(_, body) if self.resource_type() == ResourceType::Subnet => {
                body.and_then(AnyObject::downcast)
            }
            _ => Known::Unknown,
        }
    }

    /// Without `data`, the object is absent.
    fn read(kind: ResourceType, data: Option<&RawValue>) -> Self {
        fn known<T>(read: Option<serde_json::Result<impl Into<T>>>) -> Known<T> {
            match read {
                None => Known::Absent,
                Some(Ok(value)) => Known::Is(Arc::new(value.into())),
                Some(Err(error)) => Known::Invalid(error.to_string().into()),
            }
        }
        use ResourceType as Type;
        match kind {
            Type::Port => Self::Port(known(data.map(WirePort::deserialize))),
            Type::SecurityGroup => Self::Group(known(data.map(GroupObject::deserialize))),
            Type::SecurityGroupRule => Self::Rule(known(data.map(WireRule::deserialize))),
            Type::AddressGroup => Self::AddressGroup(known(data.map(AddressGroup::deserialize))),
            Type::Registered(name) => Self::Registered(name, known(data.map(name.kind().decode))),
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
        if let Some(field) = kind.listed_by() {
            return Self::gather(kind, field, &list);
        }
        let objects = list.iter().map(|object| object.read(kind));
        objects.collect::<Result<_, _>>().map(Self)
    }

    /// Makes one object of all that have the same id in `field`.
    pub(crate) fn gather(
        kind: ResourceType,
        field: &'static str,
        list: &[Wrapped<'_>],
    ) -> serde_json::Result<Self> {
        let mut lists = BTreeMap::<Uuid, (Version, Vec<&RawValue>)>::new();
        for object in list {
            let fields = BTreeMap::<String, &RawValue>::deserialize(object.data)?;
            let id = fields.get(field);
            let id =
                id.ok_or_else(|| <serde_json::Error as serde::de::Error>::missing_field(field))?;
            let entry = lists.entry(Uuid::deserialize(*id)?);
            let (_, members) = entry.or_insert((object.version, Vec::new()));
            members.push(object.data);
        }
        let objects = lists.into_iter().map(|(id, (version, members))| {
            let members = serde_json::value::to_raw_value(&members)?;
            Ok(Object {
                id,
                version,
                revision: 0,
                body: Body::read(kind, Some(&members)),
            })
        });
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
        self.with_body(Body::read(kind, Some(self.data)))
    }

    pub fn read_as_deleted(&self, kind: ResourceType) -> serde_json::Result<Object> {
        self.with_body(Body::read(kind, None))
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
