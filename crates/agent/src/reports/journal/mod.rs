//! Choosing and wording what goes into the journal of changes.

mod members;
mod ports;
mod standing;

use model::{Remote, Rule};
use neutron::News;
use plan::{Planner, PortName, PortStatus};

use self::members::Members;
use self::standing::Standings;
use crate::changes::{Change, Kind, uuid_of};
use crate::support::context::StepContext;
use crate::support::drift;

/// `req-` and a UUID take 40.
const LONGEST_REQUEST_ID: usize = 64;

/// How the agent heard of a change.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// With the server's request id.
    Push(Option<&'a str>),
    Pull,
}

impl Origin<'_> {
    fn request_id(self) -> Option<String> {
        match self {
            Self::Push(id) => Some(id?.chars().take(LONGEST_REQUEST_ID).collect()),
            Self::Pull => None,
        }
    }
}

pub(crate) struct Journal {
    host: String,
    members: Members,
    standings: Standings,
}

impl Journal {
    pub fn new(host: String) -> Self {
        Self {
            host,
            members: Members::default(),
            standings: Standings::default(),
        }
    }

    /// `news` is all that one push or one answer brought.
    pub fn heard(
        &mut self,
        news: Vec<News>,
        origin: Origin<'_>,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        let mut members = Vec::new();
        for news in news {
            let changes = match news {
                News::Port { id, before, after } => {
                    ports::changes(id, &before, &after, origin, &self.host, planner)
                }
                News::Rule(rule, is_added) => vec![rule_change(&rule, is_added)],
                News::Stateful(id, stateful) => {
                    let kind = if stateful { "stateful" } else { "stateless" };
                    let text = format!("Security group {id} is now {kind}");
                    vec![Change {
                        group: Some(id),
                        ..Change::new(Kind::Group, text)
                    }]
                }
                News::Member(set, member, has_joined) => {
                    members.push((set, member, has_joined));
                    continue;
                }
            };
            for mut change in changes {
                change.request_ids.extend(origin.request_id());
                log_and_record(change, cx);
            }
        }
        self.members.changed(members, origin, cx);
    }

    pub fn port_changed(
        &mut self,
        name: &PortName,
        old: Option<&PortStatus>,
        new: Option<&PortStatus>,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        self.standings.changed(name, old, new, planner, cx);
    }

    pub fn step(&mut self, knows_ports: bool, cx: &mut StepContext) {
        self.standings.has_started |= knows_ports;
        self.members.step(cx);
        for finding in drift::take_findings() {
            cx.record(finding);
        }
    }

    pub fn stop(&mut self, cx: &mut StepContext) {
        self.members.stop(cx);
    }
}

fn rule_change(rule: &Rule, is_added: bool) -> Change {
    let (kind, verb) = if is_added {
        (Kind::RuleAdded, "gained")
    } else {
        (Kind::RuleRemoved, "lost")
    };
    let Rule { id, group, allows } = rule;
    let (words, set) = match allows {
        Ok(spec) => (
            spec.to_string(),
            match spec.remote {
                Remote::Set(set) => Some(uuid_of(set)),
                Remote::Anywhere | Remote::Prefix(_) => None,
            },
        ),
        Err(reason) => (format!("it makes no sense: {reason}"), None),
    };
    let text = format!("Security group {group} {verb} rule {id}: {words}");
    Change {
        group: Some(*group),
        set,
        ..Change::new(kind, text)
    }
}

/// For the server's changes. The switch's are logged where they are found.
fn log_and_record(change: Change, cx: &mut StepContext) {
    match &change.request_ids[..] {
        [] => tracing::info!("{}", change.text),
        ids => tracing::info!("{} [{}]", change.text, ids.join(" ")),
    }
    cx.record(change);
}

/// The first few of `count` items.
fn some_of(items: impl IntoIterator<Item = String>, count: usize) -> String {
    let shown = Vec::from_iter(items.into_iter().take(SHOWN));
    match count.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// How many of a list's items one change names.
const SHOWN: usize = 8;
