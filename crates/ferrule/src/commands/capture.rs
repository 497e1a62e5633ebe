//! `ferrule capture`: finds a port's device, and becomes tcpdump on it.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::num::NonZeroU32;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use agent::report::{Device, Port};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, setns};

use crate::admin::client::ask;
use crate::admin::protocol::Request;
use crate::error::Error;
use crate::settings::ConfigArgs;

const NAMESPACES: &str = "/run/netns";

#[derive(Debug, clap::Args)]
pub struct CaptureArgs {
    /// Named as for explain
    port: String,
    /// A filter in tcpdump's language
    filter: Vec<String>,
    /// Write a pcap to this file, or with - to standard output, as happens if that is no terminal
    #[arg(short, long = "write", value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(short, long)]
    count: Option<NonZeroU32>,
    #[command(flatten, next_help_heading = "The agent's configuration")]
    config: ConfigArgs,
}

/// Returns only if tcpdump could not be started.
pub fn capture(args: &CaptureArgs) -> Result<bool, Error> {
    let port = args.port.clone();
    let device: Device = ask(&args.config, &Request::Device { port })?;
    let name = enter(&device).map_err(Error::Capture)?;
    let is_pcap = args.write.is_some() || !io::stdout().is_terminal();
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args(arguments(
        &name,
        device.vlan,
        &args.filter,
        args.count,
        is_pcap,
    ));
    // tcpdump gives up root before it opens a file, and a guest's packets are not for all to read.
    if let Some(path) = args.write.as_ref().filter(|path| *path != Path::new("-")) {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path);
        tcpdump.stdout(file.map_err(|error| {
            Error::Capture(format!("cannot write {}: {error}", path.display()))
        })?);
    }
    let error = tcpdump.exec();
    Err(Error::Capture(format!("cannot run tcpdump: {error}")))
}

/// Moves this process to the namespace of the device that has the port's frames, and names that device.
fn enter(device: &Device) -> Result<String, String> {
    let Device {
        port,
        interface,
        kind,
        ..
    } = device;
    let label = port.label();
    if kind.starts_with("dpdk") {
        return Err(format!(
            "port {label} is a vhost-user or DPDK port, which the kernel does not see: use `ovs-tcpdump -i {interface}`"
        ));
    }
    if kind == "patch" {
        return Err(format!("the guest of port {label}'s trunk is not plugged"));
    }
    // Behind a Linux bridge, only the tap shows what the guest sends and gets.
    let tap = interface.strip_prefix("qvo").map(|id| format!("tap{id}"));
    let exists = |name: &String| if_nametoindex(name.as_str()).is_ok();
    if let Some(name) = tap.into_iter().chain([interface.clone()]).find(exists) {
        return Ok(name);
    }
    for namespace in namespaces(port) {
        let entered = File::open(Path::new(NAMESPACES).join(&namespace))
            .and_then(|file| Ok(setns(file, CloneFlags::CLONE_NEWNET)?));
        match entered {
            Ok(()) if exists(interface) => return Ok(interface.clone()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(format!(
                    "cannot enter namespace {namespace}, which needs root: {error}"
                ));
            }
            _ => {}
        }
    }
    Err(format!(
        "port {label} has no device {interface}, here or in a namespace of its router or network under {NAMESPACES}"
    ))
}

/// Where the L3 and DHCP agents may have put the port's device.
fn namespaces(port: &Port) -> Vec<String> {
    // Tenants can set `device_id`, so nothing but a UUID goes into a path.
    let router = port
        .device_id
        .as_ref()
        .and_then(|id| id.parse::<model::Uuid>().ok());
    let routers = router
        .into_iter()
        .flat_map(|id| [format!("qrouter-{id}"), format!("snat-{id}")]);
    let networks = port
        .network
        .into_iter()
        .flat_map(|id| [format!("qdhcp-{id}"), format!("fip-{id}")]);
    routers.chain(networks).collect()
}

fn arguments(
    device: &str,
    vlan: Option<u16>,
    filter: &[String],
    count: Option<NonZeroU32>,
    is_pcap: bool,
) -> Vec<String> {
    let output: &[_] = if is_pcap {
        &["-U", "-w", "-"]
    } else {
        &["-l", "-e"]
    };
    let options = ["-n", "--immediate-mode", "-i", device]
        .into_iter()
        .chain(output.iter().copied());
    let mut words = Vec::from_iter(options.map(str::to_owned));
    words.extend(
        count
            .into_iter()
            .flat_map(|count| ["-c".into(), count.to_string()]),
    );
    let filter = filter.join(" ");
    let filter = match (vlan, filter.trim()) {
        (None, _) => filter,
        (Some(vlan), "") => format!("vlan {vlan}"),
        (Some(vlan), _) => format!("vlan {vlan} and ({filter})"),
    };
    // Whatever the filter begins with, it is no option.
    words.extend(["--".into(), filter]);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_is_one_word_behind_the_options() {
        let words = |vlan, filter: &[&str], is_pcap| {
            let filter = Vec::from_iter(filter.iter().map(ToString::to_string));
            arguments("tap1", vlan, &filter, NonZeroU32::new(2), is_pcap)[4..].join("|")
        };
        assert_eq!(words(None, &["-c", "9"], true), "-U|-w|-|-c|2|--|-c 9");
        assert_eq!(words(Some(7), &[], false), "-l|-e|-c|2|--|vlan 7");
        assert_eq!(
            words(Some(7), &["arp", "or", "icmp"], false),
            "-l|-e|-c|2|--|vlan 7 and (arp or icmp)"
        );
    }
}
