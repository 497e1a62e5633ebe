//! What the journal holds. As JSON this is an interface: keys may be added, never changed.

use std::collections::BTreeSet;

use model::{GroupId, SetId, Uuid};
use serde::{Deserialize, Serialize};

use crate::naming::PortNames;

const LONGEST_TEXT: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub kind: Kind,
    pub text: String,
    /// Of the server's requests that caused it. A sum of many has the first few.
    #[serde(default)]
    pub request_ids: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<Subject>,
    /// The security group whose rules changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupId>,
    /// The security group or address group whose members changed, or that the rule names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<Uuid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    RuleAdded,
    RuleRemoved,
    Group,
    Members,
    /// What the server says of a port, but for its binding.
    Port,
    Binding,
    Up,
    Down,
    Removed,
    Drift,
    Foreign,
    Pause,
    Start,
    Reload,
    Stop,
    /// Changes that the disk did not take.
    Lost,
    /// A later release's.
    #[serde(other)]
    Other,
}

/// A port, with all that it takes to find it and its policy's changes while no agent runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    #[serde(flatten)]
    pub names: PortNames,
    pub security_groups: BTreeSet<GroupId>,
    /// What the rules of those groups name.
    pub remote_sets: BTreeSet<Uuid>,
}

impl Change {
    pub fn new(kind: Kind, text: impl AsRef<str>) -> Self {
        Self {
            kind,
            text: text.as_ref().chars().take(LONGEST_TEXT).collect(),
            request_ids: Vec::new(),
            port: None,
            group: None,
            set: None,
        }
    }
}

impl Subject {
    pub(crate) fn new(
        names: PortNames,
        groups: impl IntoIterator<Item = GroupId>,
        planner: &plan::Planner,
    ) -> Self {
        let security_groups = BTreeSet::from_iter(groups);
        let known = security_groups.iter().filter_map(|&id| planner.group(id));
        Self {
            names,
            remote_sets: known.flat_map(model::Group::sets).map(uuid_of).collect(),
            security_groups,
        }
    }
}

pub(crate) fn uuid_of(set: SetId) -> Uuid {
    match set {
        SetId::Group(id) => id.0,
        SetId::AddressGroup(id) => id.0,
    }
}
