//! `ferrule config` and `ferrule reload`.

use oslo::config::Environment;

use super::error::{Answer, Error};
use super::output::{listed, show};
use super::query::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::settings::{Effective, Reloaded, Resolved, differences};

/// Shows what it can even of a configuration that the agent would refuse, and then fails. The
/// notes go to standard error, so that the output is the options alone.
pub fn config(query: &QueryArgs) -> Result<Answer, Error> {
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
        Ok(running) if differences(&options, &running).next().is_none() => {
            eprintln!("running agent: has the same values")
        }
        Ok(running) => {
            for (
                written,
                Resolved {
                    key, value, origin, ..
                },
            ) in differences(&options, &running)
            {
                let other = if written.value == *value {
                    " with another secret"
                } else {
                    ""
                };
                eprintln!(
                    "running agent: {}",
                    oslo::log::escape(format!("{key} is {value}{other}, from {origin}"))
                );
            }
        }
        Err(_) => eprintln!("running agent: none answers, so nothing is compared"),
    }
    for notice in verdict? {
        eprintln!("note: {notice}");
    }
    Ok(Answer::Yes)
}

pub fn reload(query: &QueryArgs) -> Result<Answer, Error> {
    let outcome: Reloaded = ask(&query.config, &Request::Reload).map_err(|error| match error {
        Error::Declined(reason) => Error::NotReloaded(reason),
        other => other,
    })?;
    show(query, &outcome, |page, outcome| {
        match &outcome.changed[..] {
            [] => page.row(&[&"Reloaded. Nothing has changed."]),
            changed => page.row(&[&format_args!("Reloaded. Changed: {}", listed(changed))]),
        }
        if !outcome.needs_restart.is_empty() {
            page.row(&[&format_args!(
                "Unchanged until a restart: {}",
                listed(&outcome.needs_restart)
            )]);
        }
        for notice in &outcome.notices {
            page.row(&[&format_args!("note: {notice}")]);
        }
    })?;
    Ok(outcome.needs_restart.is_empty().into())
}
