//! `ferrule diagnose`.

use super::cloud;
use super::output::{Page, or_dash, show};
use crate::admin::client::{exchange, exchange_within};
use crate::admin::protocol::{LONGEST_ANSWER, Request, TraceRequest};
use crate::cli::{PacketArgs, QueryArgs};
use crate::diagnosis::Verdict;
use crate::diagnosis::checks::{self, Report};
use crate::error::Error;
use crate::settings;

pub fn diagnose(query: &QueryArgs, args: PacketArgs) -> Result<Verdict, Error> {
    let request = TraceRequest::from(args);
    let state_path = settings::load_state_path(&query.config)?;
    // Without an agent here, the server finds all.
    let local = [&request.from, &request.to].map(|text| {
        let answer = exchange(&state_path, &Request::Locate { port: text.clone() });
        answer.ok().and_then(Result::ok).unwrap_or_default()
    });
    let asked = cloud::ask(&query.config, async |directory| {
        checks::run(request.clone(), local.clone(), directory).await
    });
    let report = match asked {
        // A host whose conntrack table is full can open no connection, but its agent has one.
        Err(unreached @ Error::NoBroker(_)) => {
            let request = Request::Diagnose { request, local };
            let answer = exchange_within(LONGEST_ANSWER, &state_path, &request);
            answer.ok().and_then(Result::ok).ok_or(unreached)?
        }
        asked => asked?,
    };
    show(query, &report, draw)?;
    Ok(report.verdict)
}

fn draw(page: &mut Page, report: &Report) {
    let place = match (&report.between, &report.host) {
        (Some([one, other]), _) => format!(" between {one} and {other}"),
        (_, Some(host)) => format!(" on {host}"),
        _ => String::new(),
    };
    let verdict = match (report.verdict, report.cause) {
        (_, Some(cause)) => format!("fails{place} ({cause})"),
        (Verdict::Passes, _) => "passes".into(),
        _ => "may or may not pass".into(),
    };
    page.line(format!("{} {verdict}: {}", report.packet, report.detail));
    for note in report.advice.iter().chain(&report.notes) {
        page.line(format!("  {note}"));
    }
    page.section("Ends");
    let ends = [("from", Some(&report.from)), ("to", report.to.as_ref())];
    for (role, end) in ends
        .into_iter()
        .filter_map(|(role, end)| Some((role, end?)))
    {
        let labelled =
            |word, value: &Option<String>| value.as_ref().map(|it| format!("{word} {it}"));
        let labels = [
            labelled("port", &end.port.map(|id| id.to_string())),
            labelled("named", &end.port_name),
            labelled("device", &end.device_id),
            labelled("project", &end.project_id),
        ];
        let labels = Vec::from_iter(labels.into_iter().flatten()).join(", ");
        page.row(&[
            &format_args!("  {role}"),
            &end.address,
            &or_dash(end.host.as_ref()),
            &labels,
        ]);
    }
    page.section("Path");
    for hop in &report.hops {
        let verdict = match hop.verdict {
            Verdict::Passes => "ok",
            Verdict::Fails => "FAILS",
            Verdict::Unknown => "unknown",
        };
        page.row(&[
            &format_args!("  {}", or_dash(hop.host.as_ref())),
            &hop.subject,
            &verdict,
            &hop.detail,
        ]);
    }
}
