//! Plans again the owners whose facts changed. It knows features only by their interface.

mod facts;
mod feature;
mod planner;
pub(crate) mod tracked;
mod view;

pub(crate) use self::facts::Facts;
pub(crate) use self::feature::{Changes, Feature, Features, Registration};
pub use self::planner::{Planner, Revision};
pub(crate) use self::view::View;
