//! What a diagnosis has found. As JSON this is an interface.

use std::net::IpAddr;

use agent::diagnosis::{Cause, Fault};
use model::{NetworkId, PortId};
use serde::Serialize;

use crate::commands::output::{Page, or_dash};
use crate::diagnosis::ends::End;
use crate::diagnosis::{Verdict, route};

#[derive(Clone, Serialize)]
pub(super) struct Report {
    pub packet: String,
    pub verdict: Verdict,
    pub cause: Option<Cause>,
    /// Where the cause lies or, if it is between two hosts, whose frames are lost.
    pub host: Option<String>,
    /// The two hosts, if the cause is on either of them or in the fabric.
    pub between: Option<[String; 2]>,
    pub detail: String,
    pub advice: Option<String>,
    pub from: Party,
    pub to: Option<Party>,
    pub hops: Vec<Hop>,
    pub notes: Vec<String>,
}

#[derive(Clone, Serialize)]
pub(super) struct Party {
    address: IpAddr,
    port: Option<PortId>,
    port_name: Option<String>,
    device_id: Option<String>,
    project_id: Option<String>,
    network: Option<NetworkId>,
    host: Option<String>,
}

#[derive(Clone, Serialize)]
pub(super) struct Hop {
    /// `None` for what is between hosts.
    host: Option<String>,
    subject: &'static str,
    verdict: Verdict,
    detail: String,
}

impl From<&End> for Party {
    fn from(End { port, address }: &End) -> Self {
        let label = |of: fn(&model::Labels) -> &str| {
            port.as_ref()
                .map(|it| of(&it.labels).to_owned())
                .filter(|it| !it.is_empty())
        };
        Self {
            address: *address,
            port: port.as_ref().map(|it| it.id),
            port_name: label(|it| &it.name),
            device_id: label(|it| &it.device_id),
            project_id: label(|it| &it.project),
            network: port.as_ref().map(|it| it.network),
            host: port.as_deref().and_then(route::host_of).map(str::to_owned),
        }
    }
}

/// The diagnosis ends at the first failure, which is in the report.
pub(super) struct Failed;

impl Report {
    pub fn new(packet: String, from: &End, to: Option<&End>) -> Self {
        Self {
            packet,
            verdict: Verdict::Passes,
            cause: None,
            host: None,
            between: None,
            detail: "nothing on the way stops it. What runs inside the guests is not checked"
                .into(),
            advice: None,
            from: from.into(),
            to: to.map(Party::from),
            hops: Vec::new(),
            notes: Vec::new(),
        }
    }

    fn add(&mut self, host: Option<&str>, subject: &'static str, verdict: Verdict, detail: String) {
        let host = host.map(str::to_owned);
        self.hops.push(Hop {
            host,
            subject,
            verdict,
            detail,
        });
    }

    pub fn pass(&mut self, host: Option<&str>, subject: &'static str, detail: impl Into<String>) {
        self.add(host, subject, Verdict::Passes, detail.into());
    }

    /// The diagnosis goes on, since a later failure is one all the same.
    pub fn unseen(&mut self, host: Option<&str>, subject: &'static str, detail: impl Into<String>) {
        let detail = detail.into();
        if self.verdict == Verdict::Passes {
            self.verdict = Verdict::Unknown;
            self.detail = format!("nothing that could be seen stops it, but {detail}");
        }
        self.add(host, subject, Verdict::Unknown, detail);
    }

    pub fn fail(&mut self, host: Option<&str>, subject: &'static str, fault: Fault) -> Failed {
        self.add(host, subject, Verdict::Fails, fault.detail.clone());
        self.verdict = Verdict::Fails;
        self.cause = Some(fault.cause);
        self.host = host.map(str::to_owned);
        self.detail = fault.detail;
        self.advice = Some(fault.advice);
        Failed
    }

    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn draw(page: &mut Page, report: &Self) {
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
}
