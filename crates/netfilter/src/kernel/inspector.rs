//! Looks into iptables and conntrack on a thread of its own, with a helper of its own, so that no
//! question delays the agent. Between questions the thread sleeps, and the helper is gone.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::protocol::{Answer, Question, Reply};
use super::{Client, host, inspection};
use crate::{BridgedPacket, ConnectionCounts, Device, DroppedPacket, Error, GuestRules, RuleTrace};

const QUEUED_QUESTIONS: usize = 16;
/// Following ends this long after the last poll.
const LAPSE: Duration = Duration::from_secs(15);
const LONGEST_IDLE: Duration = Duration::from_secs(20);
/// What these tries leave goes at the agent's next start.
const MOST_REMOVALS: u8 = 3;

type Job = (Question, oneshot::Sender<Reply>);

/// The thread ends with the last clone.
#[derive(Clone)]
pub struct Inspector(mpsc::Sender<Job>);

impl Inspector {
    /// `helper_command` is as for [`Client::new`].
    pub fn start(helper_command: Vec<OsString>) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel(QUEUED_QUESTIONS);
        let thread = std::thread::Builder::new().name("iptables".into());
        thread.spawn(move || run(&helper_command, queue))?;
        Ok(Self(jobs))
    }

    /// Walks the rules as they are now, once for each packet.
    pub async fn trace(&self, packets: Vec<BridgedPacket>) -> Result<Vec<RuleTrace>, Error> {
        match self.ask(Question::Trace(packets)).await? {
            Answer::Traces(traces) => Ok(traces),
            _ => Err(unanswered()),
        }
    }

    /// By tap.
    pub async fn guests(&self) -> Result<BTreeMap<Device, GuestRules>, Error> {
        match self.ask(Question::Guests).await? {
            Answer::Guests(guests) => Ok(guests),
            _ => Err(unanswered()),
        }
    }

    /// Starts or stops copying dropped packets. It stops by itself if nobody fetches them.
    pub async fn follow(&self, is_wanted: bool) -> Result<(), Error> {
        self.ask(Question::Follow(is_wanted)).await.map(drop)
    }

    /// Those since the last call. An error if they are not followed.
    pub async fn dropped_packets(&self) -> Result<Vec<DroppedPacket>, Error> {
        match self.ask(Question::DroppedPackets).await? {
            Answer::Dropped(packets) => Ok(packets),
            _ => Err(unanswered()),
        }
    }

    /// Counts the kernel's conntrack entries. It needs no iptables.
    pub async fn connections(&self, asked: Vec<(u16, IpAddr)>) -> Result<ConnectionCounts, Error> {
        match self.ask(Question::Connections(asked)).await? {
            Answer::Counts(counts) => Ok(counts),
            _ => Err(unanswered()),
        }
    }

    async fn ask(&self, question: Question) -> Reply {
        let (asker, reply) = oneshot::channel();
        let sent = self.0.send((question, asker)).await;
        sent.map_err(|_| unanswered())?;
        reply.await.map_err(|_| unanswered())?
    }
}

fn unanswered() -> Error {
    Error::Unavailable("the question about netfilter got no answer".into())
}

/// A runtime would wake whenever any child of the process ends, so there is none while idle.
fn run(helper_command: &[OsString], mut queue: mpsc::Receiver<Job>) {
    while let Some(first) = queue.blocking_recv() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        match builder.enable_all().build() {
            Ok(runtime) => {
                let session = Session {
                    client: Client::for_questions(helper_command.to_vec()),
                    is_followed: false,
                    removal: None,
                };
                runtime.block_on(session.serve(first, &mut queue));
            }
            Err(cause) => {
                let cause = format!("cannot start a runtime: {cause}");
                _ = first.1.send(Err(Error::Unavailable(cause)));
            }
        }
    }
}

struct Session {
    client: Client,
    is_followed: bool,
    /// While iptables may hold copies: when to remove them, and how many tries are left.
    removal: Option<(Instant, u8)>,
}

impl Session {
    async fn serve(mut self, first: Job, queue: &mut mpsc::Receiver<Job>) {
        let mut job = Some(first);
        loop {
            if let Some((question, asker)) = job.take().filter(|it| !it.1.is_closed()) {
                _ = asker.send(self.answer(question).await);
            }
            if self.removal.is_some_and(|it| it.0 <= Instant::now()) {
                _ = self.unfollow().await;
            }
            let deadline = (self.removal).map_or_else(|| Instant::now() + LONGEST_IDLE, |it| it.0);
            match timeout_at(deadline, queue.recv()).await {
                Ok(Some(next)) => job = Some(next),
                Err(_) if self.removal.is_some() => {}
                Ok(None) | Err(_) => break,
            }
        }
        _ = self.unfollow().await;
    }

    async fn answer(&mut self, question: Question) -> Reply {
        match question {
            Question::Follow(false) => self.unfollow().await,
            Question::DroppedPackets if !self.is_followed => Err(Error::Refused(
                "dropped packets are not being followed".into(),
            )),
            Question::Follow(true) | Question::DroppedPackets => {
                let reply = self.client.ask(question).await;
                self.is_followed |= reply.is_ok();
                self.removal = Some((Instant::now() + LAPSE, MOST_REMOVALS));
                reply
            }
            // This takes fewer rights than iptables does.
            Question::Connections(asked) if host::may_read_conntrack() => {
                inspection::connections(asked).await.map(Answer::Counts)
            }
            _ => self.client.ask(question).await,
        }
    }

    async fn unfollow(&mut self) -> Reply {
        self.is_followed = false;
        let Some((_, tries)) = self.removal.take() else {
            return Ok(Answer::Done);
        };
        let reply = self.client.ask(Question::Follow(false)).await;
        if reply.is_err() && tries > 1 {
            self.removal = Some((Instant::now() + LAPSE, tries - 1));
        }
        reply
    }
}
