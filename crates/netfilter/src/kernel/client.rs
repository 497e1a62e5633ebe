//! Reaches netfilter with this process's own capabilities, or else through the helper.

use std::ffi::OsString;
use std::time::Duration;

use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::executor::Executor;
use super::protocol::{self, Answer, Question, Reply, Request};
use super::{host, tools};
use crate::{Edit, Error, Snapshot, SweepSummary};

/// The helper bounds each tool that it runs. This is for a helper that hangs itself.
const LONGEST_REQUEST: Duration = Duration::from_secs(180);
const LONGEST_EXIT: Duration = Duration::from_secs(1);

pub struct Client {
    helper_command: Vec<OsString>,
    /// The first request of each session.
    opening: Request<'static>,
    session: Option<Session>,
}

enum Session {
    Direct(Box<Executor>),
    Helper(Box<Helper>),
}

impl Client {
    /// `helper_command` must run [`crate::serve`] with privileges. It is started at the first
    /// request, if at all, and again if it ends.
    pub fn new(helper_command: Vec<OsString>, needs_ipset: bool) -> Self {
        Self {
            helper_command,
            opening: Request::Open {
                version: protocol::VERSION.into(),
                needs_ipset,
            },
            session: None,
        }
    }

    pub(super) fn for_questions(helper_command: Vec<OsString>) -> Self {
        let version = protocol::VERSION.into();
        Self {
            helper_command,
            opening: Request::OpenForQuestions { version },
            session: None,
        }
    }

    pub(super) async fn ask(&mut self, question: Question) -> Reply {
        self.request(&Request::Ask(question)).await
    }

    /// Removes the rules that [`crate::Inspector::follow`] added.
    pub async fn remove_copies(&mut self) -> Result<(), Error> {
        self.request(&Request::RemoveCopies).await.map(drop)
    }

    pub async fn read(&mut self) -> Result<Snapshot, Error> {
        match self.request(&Request::Read).await? {
            Answer::Rules(snapshot) => Ok(*snapshot),
            _ => Err(Error::Unavailable("the helper sent no rules".into())),
        }
    }

    /// Does a short slice of [`crate::forget_revoked`]'s work. `None` if there is more to do.
    pub async fn sweep(&mut self, afresh: bool) -> Result<Option<SweepSummary>, Error> {
        match self.request(&Request::Sweep { afresh }).await? {
            Answer::Swept(summary) => Ok(summary),
            _ => Err(Error::Unavailable("the helper did not sweep".into())),
        }
    }

    pub async fn apply(&mut self, edits: &[Edit]) -> Result<(), Error> {
        self.request(&Request::Apply(edits.into())).await.map(drop)
    }

    /// Has [`crate::Target::Probe`] take effect until the helper ends. It may be asked again.
    pub async fn send_probes(&mut self) -> Result<(), Error> {
        self.request(&Request::SendProbes).await.map(drop)
    }

    async fn request(&mut self, request: &Request<'_>) -> Reply {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.open().await?,
        };
        let reply = session.request(request).await?;
        self.session = Some(session);
        reply
    }

    async fn open(&self) -> Result<Session, Error> {
        let mut session = if host::missing_capabilities().is_none() {
            Session::Direct(Box::default())
        } else {
            Session::Helper(Helper::start(&self.helper_command)?.into())
        };
        match session.request(&self.opening).await? {
            Ok(_) => Ok(session),
            Err(Error::Refused(cause)) => Err(Error::Unavailable(cause)),
            Err(error) => Err(error),
        }
    }
}

impl Session {
    /// The outer error ends the session.
    async fn request(&mut self, request: &Request<'_>) -> Result<Reply, Error> {
        match self {
            Self::Direct(executor) => Ok(executor.execute(request).await),
            Self::Helper(helper) => helper.request(request).await,
        }
    }
}

/// It runs as root and cannot be killed from here, so it ends when its input is closed.
struct Helper {
    command: String,
    child: Child,
    input: ChildStdin,
    output: ChildStdout,
    stderr: JoinHandle<String>,
}

impl Helper {
    fn start(words: &[OsString]) -> Result<Self, Error> {
        let command = words.join(" ".as_ref()).to_string_lossy().into_owned();
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Unavailable(format!("cannot start the helper ({command}): {cause}"))
        };
        let (program, arguments) = words
            .split_first()
            .ok_or_else(|| failed(&"the command is empty"))?;
        let spawned = tools::spawn_piped(Command::new(program).args(arguments));
        let (child, input, output, stderr) = spawned.map_err(|cause| failed(&cause))?;
        Ok(Self {
            command,
            child,
            input,
            output,
            stderr: tokio::spawn(tools::read_stderr(stderr)),
        })
    }

    async fn request(&mut self, request: &Request<'_>) -> Result<Reply, Error> {
        let exchange = async {
            protocol::send(&mut self.input, request).await?;
            // Each request has one reply, and a buffer that was kept would stay as large as a snapshot.
            protocol::receive(&mut protocol::lines(&mut self.output)).await
        };
        let cause = match timeout(LONGEST_REQUEST, exchange).await {
            Ok(Ok(Some(reply))) => return Ok(reply),
            Err(_) => {
                let command = &self.command;
                let cause = format!("the helper ({command}) did not answer in {LONGEST_REQUEST:?}");
                return Err(Error::Busy(cause));
            }
            Ok(broken) => match (timeout(LONGEST_EXIT, self.child.wait()).await, broken) {
                (Ok(Ok(status)), _) => {
                    let stderr = timeout(LONGEST_EXIT, &mut self.stderr).await;
                    format!(
                        "ended ({status}): {}",
                        stderr.ok().and_then(Result::ok).unwrap_or_default()
                    )
                }
                (_, Err(cause)) => format!("cannot be understood: {cause}"),
                _ => "closed its output".into(),
            },
        };
        Err(Error::Unavailable(format!(
            "the helper ({}) {cause}",
            self.command
        )))
    }
}
