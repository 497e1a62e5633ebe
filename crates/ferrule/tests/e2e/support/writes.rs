//! The switch's own record of what the agent writes.

use std::collections::BTreeSet;

use anyhow::Result;
use lab::Hypervisor;

use super::{database_file, same};

pub struct Writes<'a> {
    host: &'a Hypervisor,
    database: String,
    log_start: usize,
}

impl<'a> Writes<'a> {
    pub fn from_now(host: &'a Hypervisor) -> Result<Self> {
        let switch = host.switch();
        switch.appctl(&["vlog/set", "vconn:console:dbg"])?;
        switch.appctl(&["vlog/disable-rate-limit", "vconn"])?;
        Ok(Self {
            host,
            database: database_file(host)?,
            log_start: switch.vswitchd_log().len(),
        })
    }

    /// The flow changes that came from the bridges' controller.
    pub fn flow_changes(&self) -> Vec<String> {
        self.received("_FLOW_MOD")
    }

    pub fn meter_changes(&self) -> Vec<String> {
        self.received("_METER_MOD")
    }

    /// How many bundles have had a flow change that contains `text`.
    pub fn bundles_naming(&self, text: &str) -> usize {
        let changes = self.flow_changes();
        let named = changes.iter().filter(|it| it.contains(text));
        let ids = named.filter_map(|it| it.split_once("bundle_id=")?.1.split(' ').next());
        BTreeSet::from_iter(ids).len()
    }

    fn received(&self, message: &str) -> Vec<String> {
        let log = self.host.switch().vswitchd_log().split_off(self.log_start);
        let received = log.split("|vconn|DBG|").filter(|entry| {
            entry.starts_with("tcp:127.0.0.1:6633: received") && entry.contains(message)
        });
        received.map(str::to_owned).collect()
    }

    pub fn ensure_database_untouched(&self) -> Result<()> {
        let now = database_file(self.host)?;
        same(
            "the new records",
            now.strip_prefix(&self.database),
            Some(""),
        )
    }
}
