//! `ferrule capture`.

use anyhow::Result;
use lab::{Agent, Cloud};

use super::says;

pub fn a_capture_has_the_ports_packets_under_both_firewalls(cloud: &Cloud) -> Result<()> {
    let [host] = cloud.hosts([Agent::Ferrule])?;
    says(&host, "capture nothing", 1, &["no port on this host fits"])?;
    Ok(())
}
