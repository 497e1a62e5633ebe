//! How the host's networking stands, beyond the agent's own links. As JSON this is an interface.

use std::collections::BTreeMap;
use std::net::IpAddr;

use model::DropReason;
use serde::{Deserialize, Serialize};

use crate::diagnosis::{Cause, Fault};

/// Of a conntrack table, in per cent.
const NEARLY_FULL: u64 = 90;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub problems: Vec<Fault>,
    pub uplinks: Vec<Uplink>,
    /// The far ends of tunnels that are sent to, and from which nothing comes.
    pub silent_tunnels: Vec<IpAddr>,
    /// The tables that filters use, and that the agent may read.
    pub conntrack: Vec<ConntrackUse>,
    pub closed_ports: BTreeMap<String, usize>,
    pub drops: BTreeMap<DropReason, u64>,
    /// By bridge.
    pub foreign_flows: BTreeMap<String, usize>,
}

/// The way to other hosts for one physical network, or for all tunnels.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Uplink {
    /// The physical network, or `tunnels`.
    pub name: String,
    pub up: bool,
    /// Its devices, or why it is down.
    pub detail: String,
    pub mtu: Option<u32>,
    /// What the largest network on it needs.
    pub needed_mtu: Option<u32>,
    /// How many of this host's networks use it.
    pub networks: usize,
}

/// The host's own device that tunnels leave by.
#[derive(Clone, Debug, Default)]
pub struct Underlay {
    /// The one that has `local_ip`, and whether it has a carrier.
    pub device: Option<(String, bool)>,
    /// Of the route to another host, or why there is none.
    pub mtu: Option<Result<u32, String>>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ConntrackTable {
    Kernel,
    /// That of Open vSwitch's userspace datapath.
    Userspace,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ConntrackUse {
    pub table: ConntrackTable,
    pub entries: u64,
    pub limit: u64,
}

impl Uplink {
    pub const TUNNELS: &str = "tunnels";

    pub fn outage(&self) -> Option<Fault> {
        (!self.up).then(|| Cause::UplinkDown.because(&self.detail))
    }

    pub fn shortfall(&self) -> Option<Fault> {
        let (mtu, needed) = self
            .mtu
            .zip(self.needed_mtu)
            .filter(|(mtu, needed)| mtu < needed)?;
        let (name, detail) = (&self.name, &self.detail);
        let text = format!("the MTU for {name} is {mtu} ({detail}), and a network needs {needed}");
        Some(Cause::UnderlayMtu.because(text))
    }
}

impl ConntrackUse {
    /// Linux evicts entries to make room, so its count hovers just below the limit.
    pub fn is_full(self) -> bool {
        self.entries >= self.limit - self.limit / 1000
    }

    pub fn fault(self) -> Fault {
        let Self {
            table,
            entries,
            limit,
        } = self;
        Cause::ConntrackFull.because(format!(
            "the {table} conntrack table holds {entries} of {limit} connections"
        ))
    }
}

impl Health {
    /// Works out `problems` from the rest.
    pub fn assess(&mut self) {
        // Many a site maps a physical network on hosts that have no cable to it.
        let used = self.uplinks.iter().filter(|it| it.networks > 0);
        let uplinks = used.flat_map(|it| it.outage().or_else(|| it.shortfall()));
        let tables = self.conntrack.iter();
        let crowded = tables.filter(|it| it.entries * 100 >= it.limit * NEARLY_FULL);
        self.problems = uplinks.chain(crowded.map(|it| it.fault())).collect();
    }
}
