//! The demo, and the commands that reach into one that was kept. `./dev` runs this.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode, Stdio};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use lab::{Agent, Demo, RunningLab};

/// The run name of a demo that stays up.
const KEPT: &str = "kept-demo";
/// What the background process prints when the cloud is ready.
const READY: &str = "The cloud stays up. Try:";
const NOVA_HINTS: &str =
    "  ./dev openstack server create --image tiny --flavor tiny --network vxlan --wait mine
  ./dev openstack server migrate --live-migration --wait mine";
const HINTS: &str = "  ./dev openstack network agent list
  ./dev openstack port list
  ./dev guest vxlan1 ping -c 3 10.0.0.22    (with no command: a shell)
  ./dev host hv1 ferrule status
  ./dev host hv1 ferrule diagnose vxlan1 vxlan2 tcp/22
Take it down with:
  ./dev down";

#[derive(Parser)]
#[command(bin_name = "./dev")]
enum Cli {
    /// Build a small cloud, show that it works, and clean up
    Demo {
        /// Leave the cloud up
        #[arg(long)]
        keep: bool,
        /// Add the real Nova, and boot and migrate a guest in QEMU
        #[arg(long)]
        nova: bool,
        /// The agent that the hypervisors run
        #[arg(long, value_enum, default_value = "ferrule")]
        agent: Agent,
        /// Ferrule's binary [default: `ferrule` beside this program]
        #[arg(long)]
        ferrule: Option<PathBuf>,
        /// Be the background process of --keep
        #[arg(long, hide = true)]
        background: bool,
    },
    /// Run the openstack client against the kept demo
    #[command(disable_help_flag = true)]
    Openstack {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run a command or a shell in a guest of the kept demo
    Guest(Visit),
    /// Run a command or a shell on a hypervisor of the kept demo
    Host(Visit),
    /// Take the kept demo down
    Down,
}

#[derive(clap::Args)]
struct Visit {
    name: String,
    #[arg(
        trailing_var_arg = true,
        allow_hyphen_values = true,
        default_value = "bash"
    )]
    command: Vec<String>,
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    match cli {
        Cli::Demo {
            keep,
            nova,
            agent,
            ferrule,
            background,
        } => {
            let ferrule = ferrule.unwrap_or(env::current_exe()?.with_file_name("ferrule"));
            ensure!(
                agent == Agent::Stock || ferrule.is_file(),
                "{} is missing: build it, or name it with --ferrule",
                ferrule.display()
            );
            match (background, keep) {
                (true, _) => stay_up(agent, nova, &ferrule),
                (_, true) => start_in_background(nova),
                _ => {
                    drop(Demo::run("demo", agent, nova, &ferrule)?);
                    println!("All is well, and the cloud is gone. With --keep it stays up.");
                    Ok(())
                }
            }
        }
        Cli::Openstack { args } => {
            let lab = kept_demo()?;
            let mut command = lab.command();
            // The caller's own cloud settings must play no part.
            let settings = env::vars_os().filter(|(name, _)| {
                let name = name.to_string_lossy().to_uppercase();
                !name.starts_with("OS_") && !name.ends_with("_PROXY")
            });
            command
                .env_clear()
                .envs(settings)
                .envs(Demo::client_environment(&lab))
                .arg(lab::venv().join("bin/openstack"));
            Err(command.args(args).exec().into())
        }
        Cli::Guest(visit) => enter("guest", visit),
        Cli::Host(visit) => enter("host", visit),
        Cli::Down => {
            match RunningLab::find(KEPT)? {
                Some(lab) => lab.end().map(|()| println!("The cloud is gone."))?,
                None => println!("No kept demo is running."),
            }
            Ok(())
        }
    }
}

fn kept_demo() -> Result<RunningLab> {
    RunningLab::find(KEPT)?.context("no kept demo is running: start one with `./dev demo --keep`")
}

fn enter(kind: &str, visit: Visit) -> Result<()> {
    let lab = kept_demo()?;
    let door = Demo::door(&lab, kind, &visit.name)?;
    Err(lab.command().args(door).args(visit.command).exec().into())
}

/// Relays the progress of a detached demo, and leaves it running once it is ready.
fn start_in_background(nova: bool) -> Result<()> {
    ensure!(
        RunningLab::find(KEPT)?.is_none(),
        "a kept demo is running already: end it with `./dev down`"
    );
    let (progress, writer) = io::pipe()?;
    let mut demo = Command::new("setsid")
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg("--background")
        .stdin(Stdio::piped())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    for line in BufReader::new(progress).lines() {
        let line = line?;
        println!("{line}");
        if line == READY {
            demo.stdin.take().context("no pipe")?.write_all(b"stay")?;
            if nova {
                println!("{NOVA_HINTS}");
            }
            println!("{HINTS}");
            return Ok(());
        }
    }
    bail!("the demo failed ({})", demo.wait()?)
}

fn stay_up(agent: Agent, nova: bool, ferrule: &Path) -> Result<()> {
    // If the foreground process is interrupted, its pipe closes without a word. This thread runs
    // both outside and inside the namespaces, so each takes only one byte.
    thread::spawn(|| {
        if !matches!(nix::unistd::read(io::stdin(), &mut [0]), Ok(1)) {
            process::exit(1);
        }
    });
    let demo = Demo::run(KEPT, agent, nova, ferrule)?;
    demo.publish_doors()?;
    println!("{READY}");
    loop {
        thread::park();
    }
}
