//! The commands that an operator runs beside the agent. Those that ask a question return whether
//! its answer is yes, for the exit status.

mod bundle;
mod capture;
mod changes;
mod check;
mod cloud;
mod config;
mod diagnose;
mod drops;
mod fleet;
mod output;
mod port_labels;
mod show;
mod top;
mod trace;

use std::io::Write;
use std::time::Duration;

pub use bundle::bundle;
pub use capture::{CaptureArgs, capture};
pub use changes::{ChangesArgs, changes};
pub use check::check;
pub use config::{config, reload};
pub use diagnose::diagnose;
pub use drops::drops;
pub use fleet::fleet;
pub use output::print_json_error;
pub use show::{explain, flows, networks, ports, status, tunnels};
pub use top::{Ranking, top};
pub use trace::trace;

pub use crate::diagnosis::Verdict;

use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::error::Error;
use crate::settings::ConfigArgs;

pub fn pause(args: &ConfigArgs, duration: Duration) -> Result<(), Error> {
    let seconds = duration.as_secs();
    ask::<()>(args, &Request::Pause { seconds })?;
    output::print(&match seconds {
        0 => "Repairs are on.\n".into(),
        _ => format!(
            "Repairs are paused for {seconds} s. `ferrule pause 0` ends the pause sooner.\n"
        ),
    })
}

pub fn forget_revoked() -> Result<(), Error> {
    if let Some(missing) = netfilter::missing_capabilities() {
        let advice = format!("this process lacks {missing}: run it as root");
        return Err(Error::Forget(netfilter::Error::Unavailable(advice)));
    }
    // A closed output is no reason to leave the other connections.
    let forgetting = netfilter::forget_revoked(|fate, connection| {
        _ = writeln!(std::io::stdout(), "{fate:?} {connection}");
    });
    crate::daemon::block_on(forgetting)?.map_err(Error::Forget)
}
