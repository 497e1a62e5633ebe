//! Answering the questions that commands on any host send through the broker.

use std::time::Duration;

use oslo::messaging::{Bus, Failure, Request};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Inspector, text};
use crate::diagnosis::questions::{LONGEST_ANSWER, Question};

const QUEUED_QUESTIONS: usize = 32;
const ANSWERED_AT_ONCE: usize = 8;
const LONGEST_WORK: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(in crate::daemon) struct Peers(mpsc::Sender<(Bus, Request, Question)>);

impl Peers {
    pub fn start(inspector: Inspector) -> Self {
        let (sender, mut questions) = mpsc::channel::<(Bus, Request, Question)>(QUEUED_QUESTIONS);
        tokio::spawn(async move {
            let mut answers = JoinSet::new();
            while let Some((bus, request, question)) = questions.recv().await {
                while answers.try_join_next().is_some() {}
                if answers.len() == ANSWERED_AT_ONCE {
                    answers.join_next().await;
                }
                let (inspector, pause) = (inspector.clone(), pause_after(&question));
                answers.spawn(async move {
                    let answer =
                        tokio::time::timeout(LONGEST_WORK, answer(&inspector, question)).await;
                    let answer = answer.unwrap_or_else(|_| Err("the answer took too long".into()));
                    bus.reply(&request, answer.map_err(refusal));
                });
                tokio::time::sleep(pause).await;
            }
        });
        Self(sender)
    }

    /// It never waits.
    pub fn offer(&self, bus: &Bus, request: Request) {
        let queued = Question::read(&request.method, &request.args).and_then(|question| {
            let sent = self.0.try_send((bus.clone(), request.clone(), question));
            sent.map_err(|_| "it is asked too much at once; try again".into())
        });
        if let Err(why) = queued {
            bus.reply(&request, Err(refusal(why)));
        }
    }
}

/// This limits the rate, and most for what reads all flows or all rules.
fn pause_after(question: &Question) -> Duration {
    Duration::from_millis(match question {
        Question::Trace { .. } | Question::Spoofing { .. } => 200,
        _ => 10,
    })
}

fn refusal(message: String) -> Failure {
    Failure {
        class: "RuntimeError".into(),
        module: "builtins".into(),
        message,
    }
}

async fn answer(inspector: &Inspector, question: Question) -> Result<Value, String> {
    match question {
        Question::Status {} => json(inspector.status().await?),
        Question::Examine { station, peer } => json(inspector.examine(station, peer).await?),
        Question::Trace { conversation } => json(inspector.trace_fully(*conversation).await?),
        Question::Spoofing { port, family } => json(inspector.spoofing(port, family).await?),
        Question::Listen {
            token,
            port,
            sender,
        } => json(inspector.listen(token, port, sender).await?),
        Question::Send { token, port, to } => json(inspector.send_probes(token, port, to).await?),
        Question::Heard { token, wanted } => json(inspector.heard(token, wanted).await?),
        Question::StopListening { token } => {
            inspector.stop_listening(token).await;
            json(())
        }
        Question::AskDhcp { server, client } => json(inspector.ask_dhcp(server, client).await?),
        Question::OwnLease { port } => json(inspector.read(move |it| it.own_lease(port)).await?),
    }
}

fn json(answer: impl Serialize) -> Result<Value, String> {
    let value = serde_json::to_value(answer).map_err(text)?;
    if value.to_string().len() > LONGEST_ANSWER {
        return Err("the answer is too large".into());
    }
    Ok(value)
}
