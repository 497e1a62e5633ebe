//! Tap services, tap flows and tap mirrors.
//!
//! The server has no call that lists a host's taps, so they are kept on the switch in this form,
//! which later releases must read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{PortId, TunnelType};

/// The server's `taas_id`: the tunnel key of a service's copies, and their VLAN between bridges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct TapKey(u16);

impl TapKey {
    pub fn get(self) -> u16 {
        self.0
    }
}

impl TryFrom<u32> for TapKey {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        match u16::try_from(number) {
            Ok(key @ 1..=4094) => Ok(Self(key)),
            _ => Err(format!(
                "taas_id {number} is not from 1 to 4094: see the server's [taas] vlan_range_start and vlan_range_end"
            )),
        }
    }
}

impl fmt::Display for TapKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// As the tapped guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[derive(strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum TapDirection {
    In,
    Out,
    Both,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tap {
    /// The port that is tapped, or a service's, which gets the copies.
    pub port: PortId,
    /// Where that port is bound.
    pub host: String,
    pub role: TapRole,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TapRole {
    Service(TapKey),
    Flow(TapFlow),
    Mirror(TapMirror),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TapFlow {
    pub direction: TapDirection,
    pub key: TapKey,
    pub service: Uuid,
    pub service_port: PortId,
    pub service_host: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TapMirror {
    pub kind: MirrorKind,
    pub collector: IpAddr,
    /// The tunnel id of each direction.
    pub tunnels: BTreeMap<TapDirection, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MirrorKind {
    Gre,
    ErspanV1,
}

impl Tap {
    pub fn key(&self) -> Option<TapKey> {
        match &self.role {
            TapRole::Service(key) | TapRole::Flow(TapFlow { key, .. }) => Some(*key),
            TapRole::Mirror(_) => None,
        }
    }

    /// The port that gets the copies, and its host. A mirror has none.
    pub fn monitor(&self) -> Option<(PortId, &str)> {
        match &self.role {
            TapRole::Service(_) => Some((self.port, &self.host)),
            TapRole::Flow(flow) => Some((flow.service_port, &flow.service_host)),
            TapRole::Mirror(_) => None,
        }
    }

    /// Whether either end is on `host`.
    pub fn concerns(&self, host: &str) -> bool {
        self.host == host || self.monitor().is_some_and(|(_, other)| other == host)
    }

    /// The host at the other end of a flow that has just one end on `host`.
    pub fn far_host(&self, host: &str) -> Option<&str> {
        let (_, monitors) = self.monitor()?;
        match (self.host == host, monitors == host) {
            (true, false) => Some(monitors),
            (false, true) => Some(&self.host),
            _ => None,
        }
    }

    pub fn noun(&self) -> &'static str {
        match self.role {
            TapRole::Service(_) => "tap service",
            TapRole::Flow(_) => "tap flow",
            TapRole::Mirror(_) => "tap mirror",
        }
    }
}

/// The taps that have an end on one host, and all that it takes to carry them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Taps {
    pub by_id: BTreeMap<Uuid, Tap>,
    /// The tunnel addresses of the hosts at the other ends.
    pub addresses: BTreeMap<String, IpAddr>,
    /// The types of tunnel in which no network has the key. One that is missing is not checked yet.
    pub free_keys: BTreeMap<TapKey, BTreeSet<TunnelType>>,
    /// What the stock agent copied, and the server has yet to describe.
    pub sought: BTreeSet<(PortId, TapKey)>,
}

impl Taps {
    /// A line for each tap that copies from `port`, or to it.
    pub fn describe(&self, port: PortId) -> impl Iterator<Item = String> {
        self.by_id.iter().filter_map(move |(id, tap)| {
            let work = match &tap.role {
                TapRole::Flow(flow) if tap.port == port => {
                    format!(
                        "copies its traffic ({}) to port {}",
                        flow.direction, flow.service_port
                    )
                }
                TapRole::Flow(flow) if flow.service_port == port => {
                    format!(
                        "brings it the traffic ({}) of port {}",
                        flow.direction, tap.port
                    )
                }
                _ if tap.port != port => return None,
                TapRole::Mirror(mirror) => {
                    let directions = Vec::from_iter(mirror.tunnels.keys().map(|it| it.to_string()));
                    format!(
                        "copies its traffic ({}) to {}",
                        directions.join(", "),
                        mirror.collector
                    )
                }
                _ => format!("takes copies, with taas_id {}", tap.key()?),
            };
            Some(format!("{} {id} {work}", tap.noun()))
        })
    }
}
