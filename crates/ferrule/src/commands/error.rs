//! What a command comes to.

use std::io;
use std::path::PathBuf;

use crate::settings::SettingsError;

/// What a command that worked has found, for its exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(is_yes: bool) -> Self {
        if is_yes { Self::Yes } else { Self::No }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(#[from] SettingsError),
    #[error("cannot start: {0}")]
    Runtime(#[from] io::Error),
    #[error("cannot forget the revoked connections: {0}")]
    Forget(netfilter::Error),
    #[error(
        "cannot reach the agent at {}: {cause}. It must be running with this [DEFAULT] state_path, \
         and only its user and root may ask",
        socket.display()
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    #[error("{0}")]
    Declined(String),
    #[error("the agent keeps its configuration: {0}")]
    NotReloaded(String),
    #[error(
        "cannot ask ovs-vswitchd by its control socket in {dir:?}: {cause}. That usually needs root; see also --ovs-rundir"
    )]
    Switch { dir: PathBuf, cause: io::Error },
    #[error("cannot write the output: {0}")]
    Output(io::Error),
}
