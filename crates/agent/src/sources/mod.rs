//! Sources: what the server, the switch and the disk say, as facts for the planner.

mod dvr_macs;
mod migrations;
pub mod objects;
pub mod resync;
pub mod saved_facts;
mod smart_nic;
pub mod source;
pub mod switch;
mod taas;
mod trunks;
mod tunnels;
mod unplugged;

use self::source::Source;

/// Those that learn from the server by calls and casts of their own. Each reads in the
/// configuration whether it has anything to do.
pub fn all() -> Vec<Box<dyn Source>> {
    vec![
        Box::new(dvr_macs::DvrMacs::new()),
        Box::new(tunnels::Tunnels::new()),
        Box::new(trunks::Trunks::new()),
        Box::new(taas::Taas::new()),
        Box::<migrations::Migrations>::default(),
        Box::new(smart_nic::SmartNicPorts::new()),
        Box::new(unplugged::Unplugged::new()),
    ]
}
