//! Requests to log. No port names them, so they have a section of their own in the cache.

use std::ops::RangeInclusive;

use model::{GroupId, Known, Log, LogId, Network, Port, PortId, PortLogs, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::kind::{Kind, PublishedBy, SavedAs};

pub(crate) const FOR_GROUPS: &str = "security_group";

#[derive(Serialize, Deserialize)]
struct WireLog {
    id: LogId,
    project_id: Option<String>,
    resource_type: String,
    resource_id: Option<GroupId>,
    target_id: Option<PortId>,
    event: Event,
    enabled: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Event {
    All,
    #[serde(untagged)]
    Only(Verdict),
}

impl Kind for Log {
    const NAME: &str = "Log";
    const MINORS: RangeInclusive<u16> = 0..=0;
    const EXTENSION: Option<&str> = Some("log");
    const SAVED_AS: SavedAs = SavedAs::Map("logs");
    const PUBLISHED_BY: PublishedBy = PublishedBy::Port;
    type Published = PortLogs;

    fn decode(data: &RawValue) -> serde_json::Result<Self> {
        let wire = WireLog::deserialize(data)?;
        Ok(Self {
            id: wire.id,
            project: wire.project_id.unwrap_or_default(),
            is_active: wire.enabled && wire.resource_type == FOR_GROUPS,
            group: wire.resource_id,
            port: wire.target_id,
            verdict: match wire.event {
                Event::All => None,
                Event::Only(verdict) => Some(verdict),
            },
        })
    }

    fn encode(&self) -> Value {
        json!(WireLog {
            id: self.id,
            project_id: Some(self.project.clone()),
            resource_type: FOR_GROUPS.into(),
            resource_id: self.group,
            target_id: self.port,
            event: self.verdict.map_or(Event::All, Event::Only),
            enabled: self.is_active,
        })
    }

    /// The port does not tell. No log lets anything through, so none outdates saved facts either.
    fn needed_by(_: &Port, _: Option<&Network>) -> Option<Vec<Uuid>> {
        None
    }

    fn publish(logs: Vec<Known<Self>>) -> Known<PortLogs> {
        let logs = logs.iter().filter_map(Known::value).cloned();
        Known::Is(PortLogs(logs.collect()).into())
    }
}
