//! Debian's kernel in QEMU, for tests on the kernel's datapath.
//!
//! The controller stays outside. The test program runs again inside, and builds its hypervisors
//! and guests there as it would anywhere, so a test need not know where it is.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::controller::Controller;
use crate::emulator;
use crate::fabric::{self, MANAGEMENT, MTU, Slot};
use crate::ini::Setting;
use crate::isolation::STATE;
use crate::paths::workspace;
use crate::process::{Place, tail};
use crate::wait::{PATIENCE, poll};

/// Set by `./dev test --kernel`.
const WANTED: &str = "FERRULE_LAB_KERNEL";
/// These are set only for the copy of the program that runs inside.
const LOGS: &str = "FERRULE_LAB_KERNEL_LOGS";
const BROKER_PORT: &str = "FERRULE_LAB_KERNEL_BROKER_PORT";

/// Where `kernel/init` mounts the run's log folder.
const SHARED: &str = "/run/shared";
/// Files in that folder.
const COMMAND: &str = "command";
const PASSED: &str = "passed";
const REQUEST: &str = "request";
const CONSOLE: &str = "console.log";

/// Opening a shared file takes round trips to QEMU. Touching it copies it to the layer in memory,
/// which halves the time that a command takes.
const COPY_TOOLS: &str = r"
    tools=$(which setpriv nsenter unshare sh env sleep mount ip sysctl ethtool ping iptables ipset \
        conntrack ovs-vsctl ovs-ofctl ovs-appctl ovs-vswitchd ovsdb-server ovsdb-tool \
        ovsdb-client python3 iptables-save iptables-restore arping keepalived)
    touch -c $tools $(ldd $tools | grep -o '/[^ ]*\.so[^ ]*' | sort -u) /etc/ld.so.cache \
        $(find /usr/lib/locale/C.utf8 /usr/lib/*/gconv/*.cache -type f)";

const TAP: &str = "kernel";
const TIME_LIMIT: Duration = Duration::from_secs(3 * 3600);

/// Whether this run is `./dev test --kernel`.
pub fn on_kernel_datapath() -> bool {
    env::var_os(WANTED).is_some()
}

pub(crate) fn is_inside() -> bool {
    env::var_os(LOGS).is_some()
}

fn unpacked() -> PathBuf {
    workspace().join(".cache/kernel")
}

/// Runs this program again in the virtual machine, and returns whether it succeeded.
pub(crate) fn run_inside(controller: &Controller) -> Result<bool> {
    let logs = &controller.logs;
    fs::write(logs.join(COMMAND), command_line(controller)?)?;
    Place::default().shell(&format!(
        "ip tuntap add {TAP} mode tap
         ip link set {TAP} up mtu {MTU} master {MANAGEMENT}"
    ))?;
    let status = serve(controller, qemu(logs)?.spawn()?)?;
    ensure!(status.success(), "QEMU failed ({status})");
    let passed = logs.join(PASSED).exists();
    if !passed {
        let console = logs.join(CONSOLE);
        eprintln!("==> {} <==\n{}", console.display(), tail(&console, 15));
    }
    Ok(passed)
}

/// The arguments of `env`, each ended by a NUL.
fn command_line(controller: &Controller) -> Result<Vec<u8>> {
    let mut logs = OsString::from(format!("{LOGS}="));
    logs.push(&controller.logs);
    let settings = [
        "PATH=/usr/sbin:/usr/bin".to_owned(),
        format!("TMPDIR={STATE}"),
        format!("{WANTED}=1"),
        format!("{BROKER_PORT}={}", controller.broker.port()),
    ];
    let seed = env::var("TEST_SEED").map(|seed| format!("TEST_SEED={seed}"));
    let words = (settings.into_iter().chain(seed).map(OsString::from))
        .chain([logs, env::current_exe()?.into()])
        .chain(env::args_os().skip(1));
    Ok(words
        .flat_map(|word| [word.as_bytes(), b"\0"].concat())
        .collect())
}

fn qemu(logs: &Path) -> Result<Command> {
    let image = unpacked().join("vmlinuz");
    ensure!(
        image.exists(),
        "{} is missing: run scripts/install --kernel",
        image.display()
    );
    let processor = match has_kvm() {
        true => "-accel kvm -cpu host",
        false => "-accel tcg -cpu qemu64,+rdrand",
    };
    // One processor, so that `Switch::start_vswitchd` can keep packets in order.
    let options = format!(
        "{processor} -smp 1 -m 6G -nodefaults -no-user-config -display none -no-reboot
         -serial file:{CONSOLE} -serial stdio
         -virtfs local,mount_tag=root,path=/,security_model=none,readonly=on,multidevs=remap
         -virtfs local,mount_tag=shared,path=.,security_model=none
         -netdev tap,id=cable,ifname={TAP},script=no,downscript=no
         -device virtio-net-pci,netdev=cable,host_mtu={MTU},romfile="
    );
    // At random addresses, the emulator would translate a program anew each time that it runs.
    let parameters = "console=ttyS0 loglevel=5 panic=-1 mitigations=off norandmaps";
    let mut command = emulator::command(&Place::default(), "", "qemu-system-x86_64")?;
    command
        .current_dir(logs)
        .args(options.split_whitespace())
        .args(["-append", parameters])
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(unpacked().join("initramfs.cpio"));
    Ok(command)
}

/// `/dev/kvm` can exist on a processor that cannot run an ordinary guest.
fn has_kvm() -> bool {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = processors.split_whitespace();
    Path::new("/dev/kvm").exists() && flags.any(|flag| flag == "vmx" || flag == "svm")
}

/// Does what the tests inside ask of the controller, until the machine is off.
fn serve(controller: &Controller, mut qemu: Child) -> Result<ExitStatus> {
    let file = controller.logs.join(REQUEST);
    poll("the virtual machine to end", TIME_LIMIT, || {
        if let Ok(request) = fs::read(&file) {
            let (name, owned): (String, Vec<[String; 3]>) = serde_json::from_slice(&request)?;
            let settings: Vec<Setting> = (owned.iter())
                .map(|[section, key, value]| (&**section, &**key, &**value))
                .collect();
            match name.as_str() {
                "restart_server" => controller.restart_server(&settings)?,
                "restore" => controller.restore()?,
                "forget_all_hosts" => controller.forget_all_hosts()?,
                _ => bail!("the controller cannot {name}"),
            }
            fs::remove_file(&file)?;
        }
        Ok(qemu.try_wait()?)
    })
}

/// From inside, has the controller's method of this name run outside.
pub(crate) fn ask_outside(name: &str, settings: &[Setting]) -> Result<()> {
    let file = Path::new(SHARED).join(REQUEST);
    let draft = file.with_extension("draft");
    fs::write(&draft, serde_json::to_vec(&(name, settings))?)?;
    fs::rename(draft, &file)?;
    poll(&format!("the controller to {name}"), 3 * PATIENCE, || {
        Ok((!file.exists()).then_some(()))
    })
}

/// Inside, sets the machine up and finds the controller.
pub(crate) fn join_controller(ferrule: &Path) -> Result<Controller> {
    let (logs, broker_port) = (env::var(LOGS)?, env::var(BROKER_PORT)?.parse()?);
    let modules = unpacked().join("usr/lib/modules");
    let machine = Place::default();
    for (from, to) in [
        (SHARED, logs.as_str()),
        (&modules.to_string_lossy(), "/usr/lib/modules"),
    ] {
        machine.run(&["mount", "--bind", "--mkdir", from, to])?;
    }
    machine.shell(COPY_TOOLS)?;
    // The kernel loads the other modules when they are first used.
    machine.shell(
        "modprobe --all virtio_net tun br_netfilter openvswitch
         sysctl -qw kernel.sched_rt_runtime_us=-1",
    )?;
    fabric::build(Slot::VIRTUAL_MACHINE)?;
    machine.shell(&format!("ip link set eth0 up master {MANAGEMENT}"))?;
    // Started before that, ovs-vswitchd 3.1.0 counts no processors and never handles an upcall.
    poll("the machine to be 10 s old", PATIENCE, || {
        let uptime = fs::read_to_string("/proc/uptime")?;
        let seconds = uptime.split_once('.').context("no uptime")?.0;
        Ok((seconds.parse::<u64>()? > 10).then_some(()))
    })?;
    let release = machine.run(&["uname", "--kernel-release"])?;
    eprintln!("Running on Linux {release} in QEMU");
    Controller::outside(logs.into(), ferrule, broker_port).context("cannot join the controller")
}
