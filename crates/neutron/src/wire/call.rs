//! An RPC call, ready for whoever carries it.

use std::time::Duration;

use serde_json::Value;

pub const PLUGIN_TOPIC: &str = "q-plugin";

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub topic: &'static str,
    pub namespace: Option<&'static str>,
    pub version: &'static str,
    pub method: &'static str,
    /// An object of keyword arguments.
    pub args: Value,
    /// `None` leaves it to the carrier.
    pub timeout: Option<Duration>,
}
