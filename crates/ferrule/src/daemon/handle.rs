//! How other tasks reach the agent, which one task owns.

use std::time::Instant;

use agent::report::Status;
use agent::{Agent, Event, StepContext};
use tokio::sync::{mpsc, oneshot};

use super::broker::Broker;

const QUEUED_VISITS: usize = 16;

pub(super) struct Running {
    pub agent: Agent,
    pub cx: StepContext,
    pub started: Instant,
    /// `None` until OVSDB has been reached, and the guard passed.
    pub broker: Option<Broker>,
    /// What the guard waits for, while it keeps all inputs from the agent.
    pub takeover_awaits: Option<String>,
}

impl Running {
    pub fn handle(&mut self, event: Event) {
        self.cx.now = Instant::now();
        self.agent.handle(event, &mut self.cx);
    }
}

pub(super) type Visit = Box<dyn FnOnce(&mut Running) + Send>;

#[derive(Clone)]
pub(super) struct AdminHandle(mpsc::Sender<Visit>);

impl AdminHandle {
    pub fn new() -> (Self, mpsc::Receiver<Visit>) {
        let (sender, visits) = mpsc::channel(QUEUED_VISITS);
        (Self(sender), visits)
    }

    /// Runs `visit` in the agent's task. The error is for the operator to read.
    pub async fn run<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Running) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let (respond, response) = oneshot::channel();
        let visit = |running: &mut Running| {
            // Whoever has stopped waiting has been told that the agent did not answer.
            if !respond.is_closed() {
                running.cx.now = Instant::now();
                respond.send(visit(running)).ok();
            }
        };
        self.0.send(Box::new(visit)).await.ok();
        response
            .await
            .unwrap_or_else(|_| Err("the agent is stopping".into()))
    }

    pub async fn status(&self) -> Result<Status, String> {
        let status = |it: &mut Running| {
            let broker = it.broker.as_ref().and_then(|broker| broker.bus.condition());
            let mut status = it.agent.status(it.started, &it.cx, broker);
            if let Some(awaited) = &it.takeover_awaits {
                (status.takeover_pending, status.awaiting) = (true, vec![awaited.clone()]);
                status.links.clear();
            }
            Ok(status)
        };
        self.run(status).await
    }
}
