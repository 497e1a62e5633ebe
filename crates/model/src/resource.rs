//! Resources of any type, by id, so that whoever passes them on needs no arm for each type.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use uuid::Uuid;

use crate::Known;

pub trait Resource: Debug + PartialEq + Send + Sync + 'static {
    /// What it is looked up by, which may be the id of the port that it belongs to.
    type Id: Copy + Into<Uuid> + From<Uuid>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceKey(Uuid, TypeId);

impl ResourceKey {
    pub fn of<T: Resource>(id: T::Id) -> Self {
        Self(id.into(), TypeId::of::<T>())
    }

    /// The id, if the key is that of a `T`.
    pub fn id<T: Resource>(self) -> Option<T::Id> {
        (self.1 == TypeId::of::<T>()).then(|| self.0.into())
    }
}

/// A `Known<T>` of some resource type.
trait AnyKnown: Any + Debug + Send + Sync {
    fn is_unknown(&self) -> bool;
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Resource> AnyKnown for Known<T> {
    fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown)
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

fn downcast<T: Resource>(known: &dyn Any) -> Option<&Known<T>> {
    known.downcast_ref()
}

/// What is now known of one resource.
#[derive(Clone, Debug)]
pub struct Update(ResourceKey, Arc<dyn AnyKnown>);

impl Update {
    pub fn new<T: Resource>(id: T::Id, known: Known<T>) -> Self {
        Self(ResourceKey::of::<T>(id), Arc::new(known))
    }

    pub fn key(&self) -> ResourceKey {
        self.0
    }

    /// `None` if it is about another type.
    pub fn get<T: Resource>(&self) -> Option<(T::Id, &Known<T>)> {
        self.0.id::<T>().zip(downcast(&*self.1))
    }
}

impl PartialEq for Update {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.equals(&*other.1)
    }
}

/// The latest update of each resource.
#[derive(Clone, Debug, Default)]
pub struct Resources(BTreeMap<ResourceKey, Arc<dyn AnyKnown>>);

impl Resources {
    /// Returns whether anything changed. An unknown resource takes no room.
    pub fn apply(&mut self, Update(key, known): Update) -> bool {
        if known.is_unknown() {
            return self.0.remove(&key).is_some();
        }
        let before = self.0.insert(key, known.clone());
        before.is_none_or(|before| !before.equals(&*known))
    }

    pub fn get<T: Resource>(&self, id: T::Id) -> &Known<T> {
        let known = self.0.get(&ResourceKey::of::<T>(id));
        (known.and_then(|known| downcast(&**known))).unwrap_or(&Known::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PortId, QosPolicy, Trunk};

    #[test]
    fn types_that_share_an_id_are_kept_apart() {
        let (port, rules) = (PortId(Uuid::nil()), Known::Is(QosPolicy::default().into()));
        let qos = Update::new::<QosPolicy>(port, rules.clone());
        assert_eq!(
            (qos.get::<QosPolicy>(), qos.get::<Trunk>()),
            (Some((port, &rules)), None)
        );
        assert_ne!(qos, Update::new::<QosPolicy>(port, Known::Absent));

        let mut resources = Resources::default();
        assert!(resources.apply(qos.clone()) && !resources.apply(qos));
        assert!(resources.apply(Update::new::<Trunk>(port, Known::Absent)));
        assert_eq!(resources.get::<QosPolicy>(port), &rules);
        assert!(resources.apply(Update::new::<QosPolicy>(port, Known::Unknown)));
        assert_eq!(resources.0.len(), 1);
        assert_eq!(resources.get::<Trunk>(port), &Known::Absent);
    }
}
