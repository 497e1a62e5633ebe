//! The task that changes the host's network devices, by itself or through `root_helper`.

mod changes;
mod helper;

mod record;

use std::ffi::OsString;
use std::io;
use std::sync::Arc;

use agent::{Event, HostChange, HostEvent};
use tokio::sync::mpsc;

use self::helper::Outcomes;
pub(super) use self::helper::serve;
use self::record::Record;
use super::input::{Input, Inputs};
use crate::settings::Settings;
use crate::state_dir::StateDir;

pub(super) struct Host(mpsc::Sender<Vec<HostChange>>);

impl Host {
    /// Also returns what earlier runs have left.
    pub fn start(
        settings: &Settings,
        dir: Option<Arc<StateDir>>,
        inputs: Inputs,
    ) -> io::Result<(Self, HostEvent)> {
        let command = settings.helper_command("host-helper")?;
        let mut record = Record::open(dir);
        let found = HostEvent::Found(record.items.iter().cloned().collect());
        // The agent sends one list at a time.
        let (sender, mut requests) = mpsc::channel::<Vec<HostChange>>(1);
        tokio::spawn(async move {
            while let Some(changes) = requests.recv().await {
                let applied =
                    HostEvent::Applied(apply_and_record(&changes, &command, &mut record).await);
                inputs.send(Input::Event(Event::Host(applied))).await.ok();
            }
        });
        Ok((Self(sender), found))
    }

    pub fn submit(&self, changes: Vec<HostChange>) {
        if self.0.try_send(changes).is_err() {
            tracing::error!("A change to network devices was lost");
        }
    }
}

/// An item is on record from before it is made until after it is removed.
async fn apply_and_record(
    changes: &[HostChange],
    command: &[OsString],
    record: &mut Record,
) -> Outcomes {
    let made = changes
        .iter()
        .filter(|it| it.is_wanted && !it.item.is_permanent());
    record.items.extend(made.map(|it| it.item.clone()));
    record.save();
    let outcomes = apply(changes, command).await;
    let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); changes.len()]);
    for (HostChange { item, is_wanted }, outcome) in changes.iter().zip(&outcomes) {
        if *outcome == Ok(true) {
            tracing::info!("{} {item}", if *is_wanted { "Set up" } else { "Removed" });
        }
        if outcome.is_ok() && !is_wanted {
            record.items.remove(item);
        }
    }
    record.save();
    outcomes
}

async fn apply(changes: &[HostChange], command: &[OsString]) -> Result<Outcomes, String> {
    let outcomes = changes::apply(changes)
        .await
        .map_err(|error| error.to_string())?;
    let is_denied = |it: &io::Result<bool>| {
        it.as_ref()
            .is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
    };
    if !outcomes.iter().any(is_denied) {
        return Ok(outcomes
            .into_iter()
            .map(|it| it.map_err(|error| error.to_string()))
            .collect());
    }
    helper::ask(command, changes).await.map_err(|error| {
        format!(
            "{error}. The agent needs that helper because it lacks CAP_NET_ADMIN: add that to its ambient \
             capabilities, or let [agent] root_helper run it as root (for neutron-rootwrap, install ferrule.filters)"
        )
    })
}
