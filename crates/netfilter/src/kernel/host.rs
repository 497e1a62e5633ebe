//! What any user can learn about the host.

use std::fs;
use std::path::Path;

use caps::{CapSet, Capability};

use crate::Family;

/// iptables looks up sets, and reaches the legacy backend, through a raw socket.
const CAPABILITIES: [Capability; 2] = [Capability::CAP_NET_ADMIN, Capability::CAP_NET_RAW];

/// Whether Linux bridges show their packets to iptables. The error says why not, and what to do.
pub fn bridges_are_filtered() -> Result<(), String> {
    Family::ALL.into_iter().try_for_each(sysctl_is_on)
}

/// One bridge can show its packets even if the others do not.
pub(crate) fn bridge_is_filtered(bridge: &str, family: Family) -> Result<(), String> {
    let option = format!("/sys/class/net/{bridge}/bridge/nf_call_{}", tool(family));
    let asks_itself = Path::new("/proc/sys/net/bridge").exists()
        && fs::read_to_string(option).is_ok_and(|it| it.trim() == "1");
    if asks_itself {
        Ok(())
    } else {
        sysctl_is_on(family)
    }
}

fn sysctl_is_on(family: Family) -> Result<(), String> {
    let name = format!("bridge-nf-call-{}", tool(family));
    match fs::read_to_string(Path::new("/proc/sys/net/bridge").join(&name)) {
        Ok(value) if value.trim() == "1" => Ok(()),
        Ok(_) => Err(format!("net.bridge.{name} is off: set it to 1 with sysctl")),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(format!(
            "net.bridge.{name} does not exist: run modprobe br_netfilter"
        )),
        Err(error) => Err(format!("net.bridge.{name} cannot be read: {error}")),
    }
}

pub(crate) fn tool(family: Family) -> &'static str {
    match family {
        Family::V4 => "iptables",
        Family::V6 => "ip6tables",
    }
}

/// `is_likely` says that whoever used the legacy backend would have made this table.
pub(crate) fn may_have_legacy_table(family: Family, table: &str, is_likely: bool) -> bool {
    let ip = tool(family).trim_end_matches("tables");
    match fs::read_to_string(format!("/proc/thread-self/net/{ip}_tables_names")) {
        Ok(names) => names.contains(table),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => false,
        // Only root may read that. A legacy rule needs the module, unless that is built in, and
        // whoever wrote it left the lock file.
        Err(_) => {
            Path::new(&format!("/sys/module/{ip}table_{table}")).exists()
                || is_likely && Path::new("/run/xtables.lock").exists()
        }
    }
}

pub(crate) fn may_read_conntrack() -> bool {
    caps::has_cap(None, CapSet::Effective, Capability::CAP_NET_ADMIN).unwrap_or(false)
}

pub(crate) fn has_ipv6() -> bool {
    Path::new("/proc/net/if_inet6").exists()
}

/// What the programs that this process starts would lack to change netfilter.
pub fn missing_capabilities() -> Option<String> {
    let passed_on = if nix::unistd::geteuid().is_root() {
        CapSet::Effective
    } else {
        CapSet::Ambient
    };
    let is_missing = |it: &&Capability| !caps::has_cap(None, passed_on, **it).unwrap_or(false);
    let names = Vec::from_iter(
        CAPABILITIES
            .iter()
            .filter(is_missing)
            .map(Capability::to_string),
    );
    (!names.is_empty()).then(|| names.join(" and "))
}
