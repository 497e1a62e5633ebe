//! An administrator's requests to log what security groups decide.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Direction, DropReason, GroupId, LogId, Port, PortId, Resource};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Verdict {
    Accept,
    Drop,
}

impl Verdict {
    pub const ALL: [Self; 2] = [Self::Accept, Self::Drop];
}

/// What a port's filter did with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Decision {
    pub verdict: Verdict,
    pub direction: Direction,
    /// Of a drop, unless another agent's flow made it.
    pub reason: Option<DropReason>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    pub id: LogId,
    pub project: String,
    /// It is enabled, and is for security groups rather than firewall groups or routers.
    pub is_active: bool,
    pub group: Option<GroupId>,
    pub port: Option<PortId>,
    /// `None` for both.
    pub verdict: Option<Verdict>,
}

impl Log {
    /// The narrowest of its port, its group and its project decides.
    pub fn covers(&self, port: &Port) -> bool {
        self.is_active
            && match (self.port, self.group) {
                (Some(id), _) => id == port.id,
                (None, Some(group)) => port.security_groups.contains(&group),
                (None, None) => self.project == port.labels.project,
            }
    }
}

/// The logs that cover a port, in the order of their ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortLogs(pub Vec<Arc<Log>>);

impl Resource for PortLogs {
    type Id = PortId;
}

impl PortLogs {
    pub fn of(&self, verdict: Verdict) -> impl Iterator<Item = &Log> {
        let logs = self.0.iter().map(Arc::as_ref);
        logs.filter(move |log| log.verdict.is_none_or(|it| it == verdict))
    }
}
