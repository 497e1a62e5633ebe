//! Runs end-to-end tests against one shared cloud.

use std::any::type_name;
use std::fs;
use std::ops::ControlFlow::{self, Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use libtest_mimic::{Arguments, Trial};

use crate::cloud::Cloud;
use crate::controller::Controller;
use crate::kernel;
use crate::process::{lock, tail};
use crate::purpose::Purpose;
use crate::wait::at_this_pace;

/// Tests mostly wait, so a few at a time suit even two cores. `--test-threads` overrides this.
const TESTS_AT_ONCE: usize = 4;
/// The virtual machine has one processor.
const TESTS_AT_ONCE_IN_QEMU: usize = 3;
const TEST_TIME_LIMIT: Duration = Duration::from_secs(900);
const LOG_LINES_SHOWN: usize = 15;

type Body = Box<dyn FnOnce(&Cloud) -> Result<()> + Send>;

/// A test, named after the path of its function.
pub struct Test {
    name: String,
    exclusive: bool,
    restarts_server: bool,
    ignored: bool,
    needs_stock_agent: bool,
    body: Body,
}

impl Test {
    /// A test that runs beside others, with hypervisors and networks of its own.
    pub fn shared<F: FnOnce(&Cloud) -> Result<()> + Send + 'static>(body: F) -> Self {
        let path = type_name::<F>();
        Self {
            name: path
                .split_once("::")
                .map_or(path, |(_, name)| name)
                .to_owned(),
            exclusive: false,
            restarts_server: false,
            ignored: false,
            needs_stock_agent: false,
            body: Box::new(body),
        }
    }

    /// A test that runs alone, and so may handle the broker and the server, or use a full mesh.
    pub fn exclusive<F: FnOnce(&Cloud) -> Result<()> + Send + 'static>(body: F) -> Self {
        Self::shared(body).alone()
    }

    /// Makes the test exclusive.
    pub fn alone(mut self) -> Self {
        self.exclusive = true;
        self
    }

    /// For an exclusive test that begins with [`Cloud::restart_server`], and so can take the
    /// server as the last test left it.
    pub fn restarting_server(mut self) -> Self {
        self.restarts_server = true;
        self
    }

    /// For a test of a takeover: even under emulation, no Ferrule stands in for the stock agent.
    pub fn needing_the_stock_agent(mut self) -> Self {
        self.needs_stock_agent = true;
        self
    }

    /// Has the test listed as ignored, for a release of Neutron that lacks its subject.
    pub fn ignored_if(mut self, ignored: bool) -> Self {
        self.ignored = ignored;
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gives a name to a test that is a closure.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }
}

/// The `main` of a test target with `harness = false`. `ferrule` is the agent's binary.
pub fn run_tests(ferrule: impl AsRef<Path>, mut tests: Vec<Test>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments
        .test_threads
        .get_or_insert(match kernel::is_inside() {
            true => TESTS_AT_ONCE_IN_QEMU,
            false => TESTS_AT_ONCE,
        });
    let purpose = match arguments.bench {
        true => Purpose::Show,
        false => Purpose::Tests,
    };
    // Under `cargo bench`, libtest-mimic would otherwise ignore them all.
    arguments.bench = false;
    // Exclusive tests leave a core idle, which `./dev test` fills with the other test programs.
    // Those that restart the server follow each other, so that it is put back only once.
    tests.sort_by_key(|test| (!test.exclusive, !test.restarts_server));
    let runner = Arc::new(Runner::default());
    let trials: Vec<_> = tests
        .into_iter()
        .map(|test| {
            let (runner, ignored) = (runner.clone(), test.ignored);
            Trial::test(test.name.clone(), move || {
                runner
                    .run(test)
                    .map_err(|error| format!("{error:#}").into())
            })
            .with_ignored_flag(ignored)
        })
        .collect();
    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        match start(purpose, ferrule.as_ref()) {
            Ok(Continue(controller)) => drop(runner.controller.set(controller)),
            Ok(Break(outcome)) => return outcome,
            Err(error) => {
                eprintln!("The lab did not start: {error:#}");
                return ExitCode::FAILURE;
            }
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Gives the controller for the tests, or their outcome if they ran in the virtual machine.
fn start(purpose: Purpose, ferrule: &Path) -> Result<ControlFlow<ExitCode, Arc<Controller>>> {
    if kernel::is_inside() {
        return Ok(Continue(Arc::new(kernel::join_controller(ferrule)?)));
    }
    let controller = Cloud::start_for(purpose, "test", ferrule)?.controller;
    if !kernel::on_kernel_datapath() {
        return Ok(Continue(controller));
    }
    Ok(Break(match kernel::run_inside(&controller)? {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    }))
}

#[derive(Default)]
struct Runner {
    controller: OnceLock<Arc<Controller>>,
    turn: RwLock<()>,
    /// Held while waiting for a turn. Otherwise a thread that ends one test would take the next
    /// turn too, ahead of those that wait.
    queue: Mutex<()>,
    /// Whether an exclusive test has run since the controller was last restored.
    disturbed: Mutex<bool>,
}

impl Runner {
    fn run(&self, test: Test) -> Result<()> {
        let (turn, first_in_queue) = (&self.turn, lock(&self.queue));
        let _alone = test
            .exclusive
            .then(|| turn.write().unwrap_or_else(PoisonError::into_inner));
        let _beside =
            (!test.exclusive).then(|| turn.read().unwrap_or_else(PoisonError::into_inner));
        drop(first_in_queue);
        let controller = self.controller.get().context("the lab is not running")?;
        self.prepare(controller, &test)?;

        let logs = controller
            .logs
            .join(test.name.replace("::", ".").replace('/', "."));
        let mut cloud = Cloud::view(controller.clone(), logs.clone(), test.exclusive)?;
        cloud.stands_in_for_stock = kernel::is_inside() && !test.needs_stock_agent;
        let _watchdog = watchdog(test.name.clone(), logs.clone());
        let start = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| (test.body)(&cloud)))
            .unwrap_or_else(|panic| Err(anyhow!("panicked: {}", panic_message(&*panic))));
        let cleaned = self.clean_up(&cloud, test.exclusive);
        println!("{:6.1} s  {}", start.elapsed().as_secs_f32(), test.name);
        outcome
            .and(cleaned)
            // Failures are printed only when the run ends, which one that is cut short never does.
            .inspect_err(|error| drop(fs::write(logs.join("failure.txt"), format!("{error:#}\n"))))
            .map_err(|error| anyhow!("{error:#}\n{}", log_tails(&logs, &controller.logs)))
    }

    fn prepare(&self, controller: &Controller, test: &Test) -> Result<()> {
        let mut disturbed = lock(&self.disturbed);
        if *disturbed && !test.restarts_server {
            controller.restore()?;
        }
        if *disturbed || test.exclusive {
            controller.forget_all_hosts()?;
        }
        *disturbed = test.exclusive;
        Ok(())
    }

    fn clean_up(&self, cloud: &Cloud, exclusive: bool) -> Result<()> {
        // The API cannot delete anything without the broker.
        if exclusive && !cloud.controller.broker.is_running() {
            cloud.controller.broker.start()?;
        }
        cloud.neutron().delete_flat_networks()
    }
}

/// Ends the run if a test hangs, unless the returned value is dropped first.
fn watchdog(name: String, logs: PathBuf) -> mpsc::Sender<()> {
    let (alive, ended) = mpsc::channel();
    thread::spawn(move || {
        let limit = at_this_pace(TEST_TIME_LIMIT);
        if ended.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("{name} hung for {limit:?}; see {}", logs.display());
            process::exit(101);
        }
    });
    alive
}

fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

fn log_tails(test_logs: &Path, controller_logs: &Path) -> String {
    let hosts = fs::read_dir(test_logs).into_iter().flatten().flatten();
    let mut logs: Vec<_> = hosts
        .flat_map(|host| {
            [
                ("agent", LOG_LINES_SHOWN),
                ("dhcp-agent", 5),
                ("l3-agent", 5),
                ("nova-compute", 5),
                ("ovs-vswitchd", 5),
            ]
            .map(|(name, lines)| (host.path().join(format!("{name}.log")), lines))
        })
        .filter(|(log, _)| log.exists())
        .collect();
    logs.sort();
    logs.push((controller_logs.join("neutron-rpc-server.log"), 5));
    let mut text = String::new();
    for (log, lines) in logs {
        text += &format!("\n==> {} <==\n{}", log.display(), tail(&log, lines));
    }
    text + &format!(
        "\nLogs, configuration and last flows: {}",
        test_logs.display()
    )
}
