//! The kinds of object that ports need by id. A new one is a file here and a line in [`REGISTRY`].

pub mod kind;
mod local_ip;
pub(crate) mod log;
mod network;
mod qos;
pub(crate) mod subnet;
#[cfg(test)]
mod tests;

use kind::AnyKind;

pub static REGISTRY: &[AnyKind] = &[
    NETWORK,
    LOG,
    AnyKind::of::<model::QosPolicy>(),
    SUBNET,
    AnyKind::of::<model::LocalIps>(),
    #[cfg(test)]
    AnyKind::of::<tests::Pool>(),
];

/// The one kind that others depend on.
pub const NETWORK: AnyKind = AnyKind::of::<model::Network>();
pub const SUBNET: AnyKind = AnyKind::of::<model::Subnet>();

/// Pulled as one list.
pub const LOG: AnyKind = AnyKind::of::<model::Log>();
