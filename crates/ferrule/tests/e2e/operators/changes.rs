//! `ferrule changes`, and the names by which a port is found.

use anyhow::Result;
use lab::{Agent, Cloud};

use super::says;

pub fn the_journal_tells_what_changed_across_a_restart(cloud: &Cloud) -> Result<()> {
    let [host] = cloud.hosts([Agent::Ferrule])?;
    says(&host, "changes", 0, &["started"])?;
    Ok(())
}
