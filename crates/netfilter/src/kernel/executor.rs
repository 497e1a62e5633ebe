//! Carries out requests, in the helper or in a process that needs none.

use std::io;
use std::time::Duration;

use super::inspection::{Inspection, write_copies};
use super::prober::Prober;
use super::protocol::{Answer, Reply, Request, VERSION, lines, receive, send};
use super::sweep::Sweep;
use super::tools::Tools;
use crate::{Edit, Error, Snapshot, SweepSummary};

/// The longest that a sweep holds up a change of the rules.
const SLICE: Duration = Duration::from_millis(20);

/// Serves a [`crate::Client`] on standard input and output. A malformed request ends it.
pub async fn serve() -> io::Result<()> {
    let (mut input, mut output) = (lines(tokio::io::stdin()), tokio::io::stdout());
    let mut executor = Executor::default();
    let exchange = async {
        while let Some(request) = receive(&mut input).await? {
            send(&mut output, &executor.execute(&request).await).await?;
        }
        Ok(())
    };
    let outcome = exchange.await;
    executor.inspection.close().await;
    outcome
}

#[derive(Default)]
pub(crate) struct Executor {
    kernel: Option<Kernel>,
    inspection: Inspection,
}

struct Kernel {
    tools: Tools,
    /// What a sweep judges by. It is kept here so that no request can name an entry to delete.
    rules: Snapshot,
    is_stale: bool,
    sweep: Option<Sweep>,
    prober: Option<Prober>,
}

impl Executor {
    pub async fn execute(&mut self, request: &Request<'_>) -> Reply {
        match (request, &mut self.kernel) {
            (Request::Open { version, .. } | Request::OpenForQuestions { version }, _)
                if version != VERSION =>
            {
                Err(Error::Unavailable(format!(
                    "the helper is version {VERSION}, and the agent {version}: install one version, and restart the agent"
                )))
            }
            (Request::Open { needs_ipset, .. }, kernel) => {
                *kernel = Some(Kernel::open(*needs_ipset).await?);
                Ok(Answer::Done)
            }
            (Request::OpenForQuestions { .. }, _) => Ok(Answer::Done),
            (Request::Ask(question), _) => self.inspection.answer(question).await,
            (Request::RemoveCopies, Some(kernel)) => {
                write_copies(&kernel.tools, None).await?;
                Ok(Answer::Done)
            }
            (Request::Read, Some(kernel)) => {
                kernel.read().await?;
                Ok(Answer::Rules(kernel.rules.clone().into()))
            }
            (Request::Apply(edits), Some(kernel)) => {
                kernel.apply(edits).await.map(|()| Answer::Done)
            }
            (Request::Sweep { afresh }, Some(kernel)) => {
                if *afresh {
                    kernel.sweep = None;
                }
                if kernel.is_stale {
                    kernel.read().await?;
                }
                kernel.advance(SLICE).await.map(Answer::Swept)
            }
            (Request::SendProbes, Some(kernel)) => {
                if !kernel.prober.as_ref().is_some_and(Prober::is_running) {
                    kernel.prober = Some(Prober::start()?);
                }
                Ok(Answer::Done)
            }
            (_, None) => Err(Error::Unavailable("the first request must be Open".into())),
        }
    }
}

impl Kernel {
    async fn open(needs_ipset: bool) -> Result<Self, Error> {
        let mut kernel = Self {
            tools: Tools::open(needs_ipset).await?,
            rules: Snapshot::default(),
            is_stale: true,
            sweep: None,
            prober: None,
        };
        // Without rules, a sweep only finds the occupied zones. Filtering does not depend on it,
        // and the first real one reports the same error.
        _ = kernel.advance(Duration::MAX).await;
        Ok(kernel)
    }

    async fn read(&mut self) -> Result<(), Error> {
        self.is_stale = true;
        let found = self.tools.read().await?;
        self.rules = Snapshot {
            occupied: std::mem::take(&mut self.rules.occupied),
            ..found
        };
        self.note_zones();
        Ok(())
    }

    async fn apply(&mut self, edits: &[Edit]) -> Result<(), Error> {
        let was_stale = std::mem::replace(&mut self.is_stale, true);
        self.tools.apply(edits).await?;
        if !was_stale {
            edits.iter().for_each(|it| self.rules.record(it.clone()));
            self.note_zones();
        }
        Ok(())
    }

    /// A zone in use can get its first entry after a sweep has passed by.
    fn note_zones(&mut self) {
        self.is_stale = false;
        let zones = self.rules.zones().into_values();
        for zone in zones {
            self.rules.occupied.insert(zone);
            if let Some(sweep) = &mut self.sweep {
                sweep.zones.insert(zone);
            }
        }
    }

    async fn advance(&mut self, slice: Duration) -> Result<Option<SweepSummary>, Error> {
        let (sweep, rules) = (self.sweep.take(), std::mem::take(&mut self.rules));
        let work = tokio::task::spawn_blocking(move || {
            let outcome = sweep.map_or_else(Sweep::start, Ok).and_then(|mut sweep| {
                sweep.zones.extend(rules.zones().into_values());
                Ok((sweep.advance(&rules, slice, |_, _| ())?, sweep))
            });
            (rules, outcome)
        });
        let ended = |error| Error::Unavailable(format!("the sweep ended early: {error}"));
        let (rules, outcome) = work.await.map_err(ended)?;
        self.rules = rules;
        let (summary, sweep) = outcome?;
        match summary {
            Some(_) => self.rules.occupied = sweep.zones,
            None => self.sweep = Some(sweep),
        }
        Ok(summary)
    }
}
