//! Ports that come up, go down and are removed.

use std::collections::BTreeMap;

use plan::{DownReason, Planner, PortName, PortState, PortStatus, Tagging};

use crate::changes::{Change, Kind, Subject};
use crate::naming::PortNames;
use crate::support::context::StepContext;

#[derive(PartialEq)]
enum Standing {
    Up,
    Down(DownReason),
    /// An earlier agent knew why.
    FoundDown,
}

#[derive(Default)]
pub(super) struct Standings {
    /// The ports that were on the switch at start have been seen.
    pub has_started: bool,
    /// Waiting is left out, so a port that is only planned again is no news.
    last: BTreeMap<PortName, Standing>,
}

impl Standings {
    pub fn changed(
        &mut self,
        name: &PortName,
        old: Option<&PortStatus>,
        new: Option<&PortStatus>,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        let mut record = |kind, status: &PortStatus, words: &str| {
            cx.record(change(kind, name, status, words, planner));
        };
        if let Some(old) = old {
            if new.is_none_or(|new| (new.id, new.incarnation) != (old.id, old.incarnation)) {
                self.last.remove(name);
                record(Kind::Removed, old, "was removed from the switch");
            } else if new.is_some_and(|new| new.ofport != old.ofport) {
                self.last.remove(name);
            }
        }
        let Some(new) = new else { return };
        if !self.has_started && old.is_none() {
            // A port on an ancillary bridge has no tag.
            let tagging = planner.switch_port(name).map(|port| port.tagging);
            let found = match tagging {
                None | Some(Tagging::Access(_)) => Standing::Up,
                Some(_) => Standing::FoundDown,
            };
            self.last.insert(name.clone(), found);
        }
        let (standing, kind, words) = match &new.state {
            PortState::Awaiting(_) | PortState::Closed(DownReason::OfportPending) => return,
            PortState::Closed(reason) => (
                Standing::Down(reason.clone()),
                Kind::Down,
                format!("is down: {reason}"),
            ),
            PortState::Forwarding(vlan) => (Standing::Up, Kind::Up, format!("is up on {vlan}")),
            PortState::Ancillary => (
                Standing::Up,
                Kind::Up,
                "is up on an ancillary bridge".into(),
            ),
        };
        let is_news = match self.last.get(name) {
            Some(Standing::FoundDown) => standing == Standing::Up,
            last => last != Some(&standing),
        };
        self.last.insert(name.clone(), standing);
        if is_news {
            record(kind, new, &words);
        }
    }
}

fn change(kind: Kind, name: &str, status: &PortStatus, words: &str, planner: &Planner) -> Change {
    let port = status.id.and_then(|id| planner.port(id));
    let names = PortNames {
        id: status.id,
        name: Some(name.to_owned()),
        ..port.map(PortNames::of).unwrap_or_default()
    };
    let groups = port
        .into_iter()
        .flat_map(|port| port.security_groups.iter().copied());
    let text = match status.id {
        Some(id) => format!("Port {id} ({name}) {words}"),
        None => format!("Port {name} {words}"),
    };
    Change {
        port: Some(Subject::new(names, groups, planner)),
        ..Change::new(kind, text)
    }
}
