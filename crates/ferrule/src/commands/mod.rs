//! The commands that an operator runs beside the agent.

mod check;
mod config;
mod error;
mod output;
mod query;
mod show;
mod trace;

use std::io::Write;
use std::time::Duration;

pub use check::check;
pub use config::{config, reload};
pub use error::{Answer, Error};
pub use show::{explain, flows, networks, ports, status, tunnels};
pub use trace::trace;

use self::query::ask;
use crate::admin::protocol::Request;
use crate::settings::ConfigArgs;

pub fn pause(args: &ConfigArgs, duration: Duration) -> Result<Answer, Error> {
    let seconds = duration.as_secs();
    ask::<()>(args, &Request::Pause { seconds })?;
    output::print(&match seconds {
        0 => "Repairs are on.\n".into(),
        _ => format!(
            "Repairs are paused for {seconds} s. `ferrule pause 0` ends the pause sooner.\n"
        ),
    })?;
    Ok(Answer::Yes)
}

pub fn forget_revoked() -> Result<Answer, Error> {
    if let Some(missing) = netfilter::missing_capabilities() {
        let advice = format!("this process lacks {missing}: run it as root");
        return Err(Error::Forget(netfilter::Error::Unavailable(advice)));
    }
    // A closed output is no reason to leave the other connections.
    let forgetting = netfilter::forget_revoked(|fate, connection| {
        _ = writeln!(std::io::stdout(), "{fate:?} {connection}");
    });
    crate::daemon::block_on(forgetting)?.map_err(Error::Forget)?;
    Ok(Answer::Yes)
}
