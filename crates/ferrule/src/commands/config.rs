//! `ferrule config` and `ferrule reload`.

use oslo::config::Environment;

use super::output::{listed, show};
use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::error::Error;
use crate::settings::{Effective, Reloaded, Resolved, differences};

/// Shows what it can even of a configuration that the agent would refuse, and then fails. The
/// notes go to standard error, so that the output is the options alone.
pub fn config(query: &QueryArgs) -> Result<bool, Error> {
    let Effective {
        files,
        options,
        verdict,
    } = Effective::load(&query.config, &Environment::of_this_process())?;
    let values = options.iter().map(|it| (it.key.clone(), it.value.clone()));
    show(query, &serde_json::Map::from_iter(values), |page, _| {
        page.header("OPTION FROM VALUE");
        for option in &options {
            page.row(&[&option.key, &option.origin, &option.value]);
        }
    })?;
    for file in files {
        eprintln!("read: {}", oslo::log::escape(file.display()));
    }
    // The command must work where no agent runs, and for users who may not ask it.
    match ask::<Vec<Resolved>>(&query.config, &Request::Config) {
        Ok(running) => compare(&options, &running),
        Err(_) => eprintln!("running agent: none answers, so nothing is compared"),
    }
    for notice in verdict? {
        eprintln!("note: {notice}");
    }
    Ok(true)
}

fn compare(written: &[Resolved], running: &[Resolved]) {
    if differences(written, running).next().is_none() {
        eprintln!("running agent: has the same values");
    }
    for (written, running) in differences(written, running) {
        let mut text = format!("{} is {}", running.key, running.value);
        if written.value == running.value {
            text += " with another secret";
        }
        text += &format!(", from {}", running.origin);
        eprintln!("running agent: {}", oslo::log::escape(text));
    }
}

pub fn reload(query: &QueryArgs) -> Result<bool, Error> {
    let outcome: Reloaded = ask(&query.config, &Request::Reload).map_err(|error| match error {
        Error::Declined(reason) => Error::NotReloaded(reason),
        other => other,
    })?;
    show(query, &outcome, |page, outcome| {
        match &outcome.changed[..] {
            [] => page.line("Reloaded. Nothing has changed."),
            changed => page.line(format!("Reloaded. Changed: {}", listed(changed))),
        }
        if !outcome.needs_restart.is_empty() {
            let options = listed(&outcome.needs_restart);
            page.line(format!("Unchanged until a restart: {options}"));
        }
        for notice in &outcome.notices {
            page.line(format!("note: {notice}"));
        }
    })?;
    Ok(outcome.needs_restart.is_empty())
}
