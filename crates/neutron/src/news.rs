//! What the server has changed, as opposed to what the cache has merely come to know or to forget.

use std::sync::Arc;

use model::{GroupId, Known, Member, Port, PortId, Rule, SetId};

#[derive(Clone, Debug, PartialEq)]
pub enum News {
    /// `before` is unknown for a port that was not kept.
    Port {
        id: PortId,
        before: Known<Port>,
        after: Known<Port>,
    },
    /// A rule was added or removed.
    Rule(Arc<Rule>, bool),
    Stateful(GroupId, bool),
    /// An element joined or left a set.
    Member(SetId, Member, bool),
}
