//! `ferrule changes`.

use std::collections::BTreeMap;

use agent::changes::{Change, Kind, Subject};
use agent::naming::{self, PortNames};
use jiff::{Span, Timestamp, Zoned, civil};

use super::output::{clock, listed, show};
use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::cli::QueryArgs;
use crate::error::Error;
use crate::journal::{Entry, read_changes};
use crate::settings;
use crate::state_dir::StateDir;

#[derive(Debug, clap::Args)]
pub struct ChangesArgs {
    /// A duration such as 15m or 2d, or a time such as 03:12 or 2027-01-02T03:12
    #[arg(long, value_name = "TIME", value_parser = |text: &str| since(text, &Zoned::now()))]
    since: Option<Timestamp>,
    /// Only those of this port, named as for explain, and of its groups and their remote sets
    #[arg(long)]
    port: Option<String>,
    #[command(flatten)]
    query: QueryArgs,
}

pub fn changes(args: &ChangesArgs) -> Result<bool, Error> {
    let state_path = settings::load_state_path(&args.query.config)?;
    let mut entries = read_changes(&state_path).map_err(|cause| {
        let dir = StateDir::path_under(&state_path);
        Error::Journal { dir, cause }
    })?;
    if let Some(text) = &args.port {
        // The journal also knows ports that have left, and answers while no agent does.
        let request = Request::Subject { port: text.clone() };
        let port = match ask(&args.query.config, &request) {
            Ok(port) => port,
            Err(error) => find(text, &entries)?.ok_or_else(|| match error {
                Error::Declined(_) => error,
                _ => Error::Declined(format!(
                    "no agent answers, and no port in the journal fits {text:?}"
                )),
            })?,
        };
        keep_those_of(port, &mut entries);
    }
    entries.retain(|entry| args.since.is_none_or(|since| entry.time >= since));
    show(&args.query, &entries, |page, entries| {
        page.header("TIME KIND CHANGE");
        for Entry { time, change } in entries {
            let text = match &change.request_ids[..] {
                [] => change.text.clone(),
                ids => format!("{} [{}]", change.text, ids.join(" ")),
            };
            page.row(&[&clock(*time), &change.kind, &text]);
        }
    })?;
    Ok(true)
}

fn identity(names: &PortNames) -> Option<String> {
    names.id.map(|id| id.to_string()).or(names.name.clone())
}

fn find(text: &str, entries: &[Entry]) -> Result<Option<Subject>, Error> {
    let ports = entries
        .iter()
        .filter_map(|entry| entry.change.port.as_ref());
    let ports = naming::fitting(text, ports.collect(), |port| port.names.clone());
    let ports = ports
        .into_iter()
        .filter_map(|port| Some((identity(&port.names)?, port)));
    let mut ports = BTreeMap::from_iter(ports);
    if ports.len() > 1 {
        let (count, ids) = (ports.len(), listed(ports.keys().take(5)));
        return Err(Error::Declined(format!(
            "{text:?} fits {count} ports: {ids}"
        )));
    }
    Ok(ports.pop_first().map(|(_, port)| port.clone()))
}

/// A group that the port once had counts too, since its loss may be what is looked for.
fn keep_those_of(mut port: Subject, entries: &mut Vec<Entry>) {
    let id = identity(&port.names);
    let is_it = |other: &Subject| identity(&other.names) == id;
    let changes = || entries.iter().map(|entry| &entry.change);
    for earlier in changes()
        .filter_map(|it| it.port.as_ref())
        .filter(|it| is_it(it))
    {
        // The server's changes do not name the device.
        port.names.name = port.names.name.take().or(earlier.names.name.clone());
        port.security_groups.extend(&earlier.security_groups);
        port.remote_sets.extend(&earlier.remote_sets);
    }
    let is_its_groups = |change: &Change| {
        change
            .group
            .is_some_and(|id| port.security_groups.contains(&id))
    };
    port.remote_sets.extend(
        changes()
            .filter(|it| is_its_groups(it))
            .filter_map(|it| it.set),
    );
    port.remote_sets
        .extend(port.security_groups.iter().map(|id| id.0));
    entries.retain(|Entry { change, .. }| match change.kind {
        Kind::Members => change
            .set
            .is_some_and(|set| port.remote_sets.contains(&set)),
        Kind::Drift | Kind::Foreign => {
            let names = [&port.names.name, &port.names.mac];
            names
                .into_iter()
                .flatten()
                .any(|name| change.text.contains(name))
        }
        // These tell where the journal has gaps.
        Kind::Start | Kind::Stop | Kind::Lost => true,
        _ => is_its_groups(change) || change.port.as_ref().is_some_and(is_it),
    });
}

/// A time of day is its last occurrence.
fn since(text: &str, now: &Zoned) -> Result<Timestamp, &'static str> {
    let zone = now.time_zone();
    let read = || {
        // 3:12:30 would pass for a duration too.
        if let Ok(span) = text.parse::<Span>()
            && !text.contains(':')
        {
            return Some(now.checked_sub(span.abs()).ok()?.timestamp());
        }
        if let Ok(time) = text.parse() {
            return Some(time);
        }
        if let Ok(time) = text.parse::<civil::DateTime>() {
            return zone.to_timestamp(time).ok();
        }
        // A bare number would be read as an hour.
        let time = ["%H:%M", "%H:%M:%S%.f"]
            .iter()
            .find_map(|form| civil::Time::strptime(form, text).ok())?;
        let day = if time <= now.time() {
            now.date()
        } else {
            now.date().yesterday().ok()?
        };
        zone.to_timestamp(day.to_datetime(time)).ok()
    };
    read().ok_or("give a duration such as 15m or 2d, or a time such as 03:12 or 2027-01-02T03:12")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_takes_a_duration_or_a_local_time() {
        let now: Timestamp = "2027-01-02T10:00Z".parse().unwrap();
        let now = now.to_zoned(jiff::tz::offset(2).to_time_zone());
        for (text, wanted) in [
            ("15m", "2027-01-02T09:45Z"),
            ("1d2h", "2027-01-01T08:00Z"),
            ("03:12", "2027-01-02T01:12Z"),
            ("3:12:30", "2027-01-02T01:12:30Z"),
            ("23:00", "2027-01-01T21:00Z"),
            ("2027-01-02T03:12", "2027-01-02T01:12Z"),
            ("2027-01-02 03:12:01.500", "2027-01-02T01:12:01.5Z"),
            ("2027-01-02T03:12Z", "2027-01-02T03:12Z"),
            ("2027-01-02", "2027-01-01T22:00Z"),
        ] {
            assert_eq!(since(text, &now), Ok(wanted.parse().unwrap()), "{text}");
        }
        for text in ["", "15", "soon", "25:00", "19000y"] {
            assert!(since(text, &now).is_err(), "{text}");
        }
    }
}
