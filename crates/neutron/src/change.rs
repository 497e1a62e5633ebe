//! What the cache tells its user, and asks of it.

use model::{PolicyChange, Update};
use uuid::Uuid;

use crate::kinds::LOG;
use crate::wire::api::Filter;
use crate::wire::resource_type::{KindName, ResourceType};

/// What a pull asks about its ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    ById(ResourceType),
    /// The ports in these security groups.
    Members,
    /// All logs of security groups. Its one id is nil.
    Logs,
}

impl Query {
    /// In the order in which they are sent.
    pub fn all() -> impl Iterator<Item = Self> {
        let by_id = ResourceType::all().map(Self::ById);
        by_id.chain([Self::Members, Self::Logs])
    }

    pub fn answer_type(self) -> ResourceType {
        match self {
            Self::ById(kind) => kind,
            Self::Members => ResourceType::Port,
            Self::Logs => ResourceType::Registered(KindName::of(&LOG)),
        }
    }

    pub fn filter(self, ids: Vec<Uuid>) -> Filter {
        match self {
            Self::ById(kind) if let Some(field) = kind.listed_by() => Filter::By(field, ids),
            Self::ById(_) => Filter::Ids(ids),
            Self::Members => Filter::InGroups(ids),
            Self::Logs => Filter::LogsOfGroups,
        }
    }
}

/// A resource is unknown again once it is no longer kept.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// A port, or what a registered kind publishes.
    Resource(Update),
    Policy(PolicyChange),
    /// Something is needed, and only a pull will bring it.
    Missing(Query, Uuid),
}
