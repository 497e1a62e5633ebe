//! `ferrule host-helper`: one list of changes in, their outcomes out, for an agent without
//! `CAP_NET_ADMIN`.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use agent::HostChange;

use super::changes::apply;
use crate::root_helper;

const PATIENCE: Duration = Duration::from_secs(30);

pub(super) type Outcomes = Vec<Result<bool, String>>;

pub(crate) async fn serve() -> io::Result<()> {
    let changes: Vec<HostChange> = root_helper::read_request()?;
    let outcomes = apply(&changes).await?.into_iter();
    let outcomes: Outcomes = outcomes
        .map(|it| it.map_err(|error| error.to_string()))
        .collect();
    Ok(serde_json::to_writer(io::stdout(), &outcomes)?)
}

pub(super) async fn ask(command: &[OsString], changes: &[HostChange]) -> io::Result<Outcomes> {
    root_helper::ask(command, changes, PATIENCE).await
}
