//! The planner, against a model of the switch's database.

mod build;
mod engine;
mod fdb;
mod firewall;
mod host;
mod hybrid;
mod l2population;
mod local_vlans;
mod mesh;
mod migration;
mod probes;
mod provider;
mod qos;
mod random;
mod routing;
mod services;
mod snooping;
mod switching;
mod taas;
mod trunks;
