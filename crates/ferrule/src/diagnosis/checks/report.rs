//! What a diagnosis has found. As JSON this is an interface.

use std::net::IpAddr;

use agent::diagnosis::{Cause, Fault};
use model::{NetworkId, PortId};
use serde::{Deserialize, Serialize};

use crate::diagnosis::ends::End;
use crate::diagnosis::{Verdict, route};

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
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

#[derive(Clone, Serialize, Deserialize)]
pub struct Party {
    pub address: IpAddr,
    pub port: Option<PortId>,
    pub port_name: Option<String>,
    pub device_id: Option<String>,
    pub project_id: Option<String>,
    pub network: Option<NetworkId>,
    pub host: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    /// `None` for what is between hosts.
    pub host: Option<String>,
    pub subject: String,
    pub verdict: Verdict,
    pub detail: String,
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
    pub(super) fn new(packet: String, from: &End, to: Option<&End>) -> Self {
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

    fn add(&mut self, host: Option<&str>, subject: &str, verdict: Verdict, detail: String) {
        let host = host.map(str::to_owned);
        self.hops.push(Hop {
            host,
            subject: subject.into(),
            verdict,
            detail,
        });
    }

    pub(super) fn pass(&mut self, host: Option<&str>, subject: &str, detail: impl Into<String>) {
        self.add(host, subject, Verdict::Passes, detail.into());
    }

    /// The diagnosis goes on, since a later failure is one all the same.
    pub(super) fn unseen(&mut self, host: Option<&str>, subject: &str, detail: impl Into<String>) {
        let detail = detail.into();
        if self.verdict == Verdict::Passes {
            self.verdict = Verdict::Unknown;
            self.detail = format!("nothing that could be seen stops it, but {detail}");
        }
        self.add(host, subject, Verdict::Unknown, detail);
    }

    pub(super) fn fail(&mut self, host: Option<&str>, subject: &str, fault: Fault) -> Failed {
        self.add(host, subject, Verdict::Fails, fault.detail.clone());
        self.verdict = Verdict::Fails;
        self.cause = Some(fault.cause);
        self.host = host.map(str::to_owned);
        self.detail = fault.detail;
        self.advice = Some(fault.advice);
        Failed
    }

    pub(super) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
