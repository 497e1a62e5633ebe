//! What any user can learn about the host.

use std::fs;
use std::path::Path;

use caps::{CapSet, Capability};

/// iptables looks up sets, and reaches the legacy backend, through a raw socket.
const CAPABILITIES: [Capability; 2] = [Capability::CAP_NET_ADMIN, Capability::CAP_NET_RAW];

/// Whether Linux bridges show their packets to iptables. The error says why not, and what to do.
pub fn bridges_are_filtered() -> Result<(), String> {
    for name in ["bridge-nf-call-iptables", "bridge-nf-call-ip6tables"] {
        match fs::read_to_string(Path::new("/proc/sys/net/bridge").join(name)) {
            Ok(value) if value.trim() == "1" => {}
            Ok(_) => return Err(format!("net.bridge.{name} is off: set it to 1 with sysctl")),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(format!(
                    "net.bridge.{name} does not exist: run modprobe br_netfilter"
                ));
            }
            Err(error) => return Err(format!("net.bridge.{name} cannot be read: {error}")),
        }
    }
    Ok(())
}

pub(crate) fn may_have_legacy_filter_table() -> bool {
    match fs::read_to_string("/proc/net/ip_tables_names") {
        Ok(names) => names.contains("filter"),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => false,
        // Only root may read that. A legacy rule needs the module, unless that is built in, and
        // whoever wrote it left the lock file.
        Err(_) => ["/sys/module/iptable_filter", "/run/xtables.lock"]
            .iter()
            .any(|path| Path::new(path).exists()),
    }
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
