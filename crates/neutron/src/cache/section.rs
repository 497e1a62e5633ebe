//! What the cache asks of each part that keeps something for the sake of its ports.

use model::{Network, Port, PortId};
use uuid::Uuid;

use super::store::Stamp;
use crate::change::{Change, Query};
use crate::news::News;
use crate::saved::Snapshot;
use crate::wire::object::Object;
use crate::wire::resource_type::ResourceType;

/// Each section is shown every object and query, and passes over those that are not its own.
pub(super) trait Section: Send {
    /// The types whose pushes it needs.
    fn types(&self) -> Vec<ResourceType>;

    fn keeps(&self, query: Query, id: Uuid) -> bool;

    fn kept(&self) -> Vec<(Query, Uuid)>;

    /// What the port's wiring depends on.
    fn needs_of(&self, port: PortId) -> Vec<(Query, Uuid)>;

    /// A kept port, or its network, has changed. Without a value, the port needs nothing.
    fn set_port(
        &mut self,
        id: PortId,
        port: Option<&Port>,
        network: Option<&Network>,
        changes: &mut Vec<Change>,
    );

    fn pushed(&mut self, object: &Object, now: Stamp, changes: &mut Vec<Change>);

    fn pulled(&mut self, object: &Object, sent: Stamp, changes: &mut Vec<Change>);

    /// Takes the list of all ports that are in any of the groups.
    fn members_pulled(&mut self, _: &[Uuid], _sent: Stamp, _: &[Object], _: &mut Vec<Change>) {}

    /// Takes the list of all enabled logs.
    fn logs_pulled(&mut self, _sent: Stamp, _: &[Object]) {}

    /// For a section that pulls lists, which may hold what it did not keep when they were sent.
    fn remember_from(&mut self, _oldest_open_pull: Option<Stamp>) {}

    /// Publishes what had to wait for the end of a batch.
    fn settle(&mut self, changes: &mut Vec<Change>);

    /// Publishes again all that it has published. It must be settled.
    fn replay(&self, changes: &mut Vec<Change>);

    fn save(&self, snapshot: &mut Snapshot);

    /// Takes what was saved, as older than any word from the server. Returns whether it was there.
    fn restore(
        &mut self,
        snapshot: &Snapshot,
        query: Query,
        id: Uuid,
        changes: &mut Vec<Change>,
    ) -> bool;

    /// See [`super::Cache::compare_with`].
    fn compare_with(&mut self, _earlier: &Snapshot) {}

    fn take_news(&mut self) -> Vec<News> {
        Vec::new()
    }
}
