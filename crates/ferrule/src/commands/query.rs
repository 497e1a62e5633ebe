//! Asking the agent that runs with a configuration.

use serde::de::DeserializeOwned;

use super::error::Error;
use crate::admin::client::exchange;
use crate::admin::protocol::{Request, SOCKET};
use crate::settings::{self, ConfigArgs};
use crate::state_dir::StateDir;

pub(super) fn ask<T: DeserializeOwned>(args: &ConfigArgs, request: &Request) -> Result<T, Error> {
    let state_path = settings::load_state_path(args)?;
    let socket = StateDir::path_under(&state_path).join(SOCKET);
    let answer =
        exchange(&state_path, request).map_err(|cause| Error::Unreachable { socket, cause })?;
    answer.map_err(Error::Declined)
}
