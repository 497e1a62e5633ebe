//! The life of a Neutron port, as far as it is the same whatever features are on.

pub(crate) mod binding;
pub(crate) mod groups;
pub(crate) mod life_cycle;
pub(crate) mod local_vlans;
pub(crate) mod phase;
pub(crate) mod policy;
mod zones;
