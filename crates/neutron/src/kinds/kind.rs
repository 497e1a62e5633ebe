//! What the cache must be told about a kind of object that ports need by id.

use std::any::Any;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::Arc;

use model::{Known, Network, Port, Resource, Update};
use serde_json::Value;
use serde_json::value::RawValue;
use uuid::Uuid;

/// Implemented by the object as it is read.
pub trait Kind: Sized + Debug + PartialEq + Send + Sync + 'static {
    /// The server's name for the versioned object.
    const NAME: &str;
    /// The minor versions that servers 21 to 29 have as their own. All majors are 1.
    const MINORS: RangeInclusive<u16>;
    /// The agent extension that turns it on. Without one, it is always on.
    const EXTENSION: Option<&str>;
    const SAVED_AS: SavedAs;
    const PUBLISHED_BY: PublishedBy;
    /// For objects with no id or revision of their own, the field that they are pulled by. All that
    /// share its value are then one object with that id, and are decoded as a list.
    const LISTED_BY: Option<&str> = None;
    type Published: Resource;

    /// Reads the data of a versioned object, or what [`Self::encode`] wrote.
    fn decode(data: &RawValue) -> serde_json::Result<Self>;

    /// As the server would send it, less all that is never read.
    fn encode(&self) -> Value;

    /// The objects that a port needs. `None` if that depends on a network that is not known.
    fn needed_by(port: &Port, network: Option<&Network>) -> Option<Vec<Uuid>>;

    /// Is given the one object with the id, or all that the port needs.
    fn publish(objects: Vec<Known<Self>>) -> Known<Self::Published>;
}

/// Under which key of the saved facts, and in which shape.
#[derive(Clone, Copy)]
pub enum SavedAs {
    /// Each object holds its `id`. Written even if empty: facts without the key are damaged.
    List(&'static str),
    /// By id. Left out if empty, so this is for a kind that earlier releases did not save.
    Map(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum PublishedBy {
    Id,
    /// A port keeps what it has until all that it needs next is known, so a change leaves no gap.
    Port,
}

/// A [`Kind`] without its type.
pub struct AnyKind {
    pub name: &'static str,
    pub minors: RangeInclusive<u16>,
    pub extension: Option<&'static str>,
    pub saved_as: SavedAs,
    pub published_by: PublishedBy,
    pub listed_by: Option<&'static str>,
    pub decode: fn(&RawValue) -> serde_json::Result<AnyObject>,
    pub needed_by: fn(&Port, Option<&Network>) -> Option<Vec<Uuid>>,
    pub publish: fn(Uuid, &[Known<AnyObject>]) -> Update,
    /// Makes unknown what was published under the id.
    pub withdraw: fn(Uuid) -> Update,
    /// The id that an update is published under, if it is of this kind.
    pub subject: fn(&Update) -> Option<Uuid>,
}

impl AnyKind {
    pub const fn of<K: Kind>() -> Self {
        Self {
            name: K::NAME,
            minors: K::MINORS,
            extension: K::EXTENSION,
            saved_as: K::SAVED_AS,
            published_by: K::PUBLISHED_BY,
            listed_by: K::LISTED_BY,
            decode: |data| Ok(AnyObject(Arc::new(K::decode(data)?))),
            needed_by: K::needed_by,
            publish: |id, objects| {
                let objects = objects.iter().map(|it| it.and_then(AnyObject::downcast));
                Update::new(id.into(), K::publish(objects.collect()))
            },
            withdraw: |id| Update::new::<K::Published>(id.into(), Known::Unknown),
            subject: |update| update.key().id::<K::Published>().map(Into::into),
        }
    }
}

trait Erased: Any + Debug + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
    fn to_json(&self) -> Value;
}

impl<K: Kind> Erased for K {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn to_json(&self) -> Value {
        self.encode()
    }
}

/// An object of any registered kind.
#[derive(Debug)]
pub struct AnyObject(Arc<dyn Erased>);

impl AnyObject {
    /// Unknown if it is of another kind.
    pub fn downcast<T: Send + Sync + 'static>(&self) -> Known<T> {
        let object: Arc<dyn Any + Send + Sync> = self.0.clone();
        object.downcast().map_or(Known::Unknown, Known::Is)
    }

    pub(crate) fn encode(&self) -> Value {
        self.0.to_json()
    }
}

impl PartialEq for AnyObject {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(&*other.0)
    }
}
