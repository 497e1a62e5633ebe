//! The planner, against a model of the switch's database.

mod build;
mod engine;
mod fdb;
mod firewall;
mod host;
mod hybrid;
mod l2population;
mod local_ip;
mod local_vlans;
mod log;
mod mesh;
mod migration;
mod offload;
mod probes;
mod provider;
mod qos;
mod random;
mod routing;
mod services;
mod smart_nic;
mod snooping;
mod switching;
mod taas;
mod trunks;
