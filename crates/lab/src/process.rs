//! Commands and daemons that cannot outlive the process that started them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::paths::{other_ovs, venv};
use crate::wait::{PATIENCE, at_this_pace, poll, wait_for};

/// Locks without regard to poison: a failed test must still clean up.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The namespaces and environment in which commands run. Nothing else is inherited.
#[derive(Clone, Default)]
pub(crate) struct Place {
    nsenter: Vec<String>,
    env: Vec<(&'static str, OsString)>,
}

impl Place {
    /// Adds an option of `nsenter`.
    pub fn entering(mut self, option: String) -> Self {
        self.nsenter.push(option);
        self
    }

    pub fn with_env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name, value.as_ref().to_owned()));
        self
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]);
        if !self.nsenter.is_empty() {
            command.arg("nsenter").args(&self.nsenter);
        }
        let mut path = venv().join("bin").into_os_string();
        if let Some(root) = other_ovs() {
            path.push(":");
            path.push(root.join("bin"));
        }
        path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
        command
            .arg(program)
            .env_clear()
            .env("PATH", path)
            .env("LANG", "C.UTF-8")
            .env("TMPDIR", std::env::temp_dir())
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    /// Runs a program with its arguments, and returns what it printed.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        let (program, args) = words.split_first().context("the command is empty")?;
        output(self.command(program).args(args))
    }

    /// Runs shell commands that the lab wrote, stopping at the first that fails.
    pub fn shell(&self, script: &str) -> Result<()> {
        self.run(&["sh", "-ec", script]).map(drop)
    }
}

/// Runs a command to its end, and returns its standard output without the final newline.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    output_within(command, PATIENCE)
}

pub(crate) fn output_within(command: &mut Command, limit: Duration) -> Result<String> {
    let limit = at_this_pace(limit);
    let words: Vec<_> = command.get_args().map(OsStr::to_string_lossy).collect();
    let shown = words.get(2..).unwrap_or_default().join(" ");
    // Files, since a pipe stays open for as long as any grandchild holds it.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = command
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run `{shown}`"))?;
    let pid = pid_of(&child);
    let (finished, watch) = mpsc::channel::<()>();
    thread::spawn(move || {
        if watch.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = kill(pid, Signal::SIGKILL);
        }
    });
    let start = Instant::now();
    let status = child.wait()?;
    drop(finished);
    let (stdout, stderr) = (read_back(stdout)?, read_back(stderr)?);
    ensure!(start.elapsed() < limit, "`{shown}` took over {limit:?}");
    if !status.success() {
        let message = format!("`{shown}` failed ({status}): {stderr}{stdout}");
        return Err(Failure { status, message }.into());
    }
    Ok(stdout.trim_end_matches('\n').to_owned())
}

/// The error of a command that ran and did not succeed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub status: ExitStatus,
    message: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

fn read_back(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

/// The kernel sends the parent-death signal when the parent *thread* ends, so daemons are
/// started by a thread that never does.
fn spawn_from_lasting_thread(command: Command) -> Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply))?;
    Ok(child.recv()??)
}

/// How a process ended.
#[derive(Debug, Clone, Copy)]
pub struct Exit {
    pub status: ExitStatus,
    /// The time from the signal, or from the start of the wait, to the end.
    pub took: Duration,
}

/// A daemon that can be started and stopped many times, and appends its output to one log.
pub(crate) struct Daemon {
    name: String,
    log: PathBuf,
    child: Mutex<Option<Child>>,
}

impl Daemon {
    pub fn new(name: &str, logs: &Path) -> Self {
        Self {
            name: name.to_owned(),
            log: logs.join(format!("{name}.log")),
            child: Mutex::new(None),
        }
    }

    pub fn start(&self, mut command: Command) -> Result<()> {
        ensure!(!self.is_running(), "{} is running already", self.name);
        let log = File::options().create(true).append(true).open(&self.log)?;
        command
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        let child = spawn_from_lasting_thread(command)
            .with_context(|| format!("cannot start {}", self.name))?;
        *lock(&self.child) = Some(child);
        Ok(())
    }

    /// Polls `ready`, and gives up at once if the daemon ends.
    pub fn wait_ready(&self, mut ready: impl FnMut() -> bool) -> Result<()> {
        let what = format!("{} to be ready (see {})", self.name, self.log.display());
        wait_for(&what, || {
            self.ensure_running()?;
            Ok(ready().then_some(()))
        })
    }

    pub fn ensure_running(&self) -> Result<()> {
        let Some(status) = self.status()? else {
            return Ok(());
        };
        bail!("{} ended ({status}):\n{}", self.name, tail(&self.log, 15))
    }

    pub fn is_running(&self) -> bool {
        matches!(self.status(), Ok(None))
    }

    fn status(&self) -> Result<Option<ExitStatus>> {
        self.with_child(|child| Ok(child.try_wait()?))
    }

    fn with_child<T>(&self, action: impl FnOnce(&mut Child) -> Result<T>) -> Result<T> {
        match lock(&self.child).as_mut() {
            Some(child) => action(child),
            None => bail!("{} has not been started", self.name),
        }
    }

    pub fn pid(&self) -> Result<u32> {
        self.ensure_running()?;
        self.with_child(|child| Ok(child.id()))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.ensure_running()?;
        self.with_child(|child| Ok(kill(pid_of(child), signal)?))
    }

    pub fn wait_exit(&self) -> Result<Exit> {
        let start = Instant::now();
        let status = poll(&format!("{} to end", self.name), PATIENCE, || self.status())?;
        let took = start.elapsed();
        Ok(Exit { status, took })
    }

    pub fn terminate(&self) -> Result<Exit> {
        self.signal(Signal::SIGTERM)?;
        self.wait_exit()
    }

    /// Kills the daemon and its process group, if it is running.
    pub fn kill(&self) {
        if let Some(child) = lock(&self.child).as_mut()
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = killpg(pid_of(child), Signal::SIGKILL);
            let _ = child.wait();
        }
    }

    pub fn log_text(&self) -> String {
        read_lossy(&self.log)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

fn read_lossy(path: &Path) -> String {
    // Logs are polled, and the strict check is many times faster than the lossy one.
    String::from_utf8(fs::read(path).unwrap_or_default())
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// The last lines of a log, each cut to a readable length.
pub(crate) fn tail(log: &Path, count: usize) -> String {
    let text = read_lossy(log);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..]
        .iter()
        .flat_map(|line| line.chars().take(300).chain(['\n']))
        .collect()
}
