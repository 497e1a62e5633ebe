//! Where the lab finds its parts.

use std::env;
use std::path::{Path, PathBuf};

const NEWEST_NEUTRON: u32 = 29;

/// The root of the source tree.
pub fn workspace() -> PathBuf {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab).to_owned()
}

/// The Python environment that holds Neutron, as `scripts/install` makes it.
pub fn venv() -> PathBuf {
    match neutron_release() {
        NEWEST_NEUTRON => workspace().join(".cache/venv"),
        older => workspace().join(format!(".cache/venv-{older}")),
    }
}

/// The major version of the server and the stock agents, as `./dev test --neutron` chooses it.
pub fn neutron_release() -> u32 {
    let chosen = env::var("FERRULE_LAB_NEUTRON").map(|release| release.parse());
    chosen.map_or(NEWEST_NEUTRON, |release| {
        release.expect("FERRULE_LAB_NEUTRON is a number")
    })
}

/// Whether the Python environment has tap-as-a-service.
pub fn has_taas() -> bool {
    let pinned = std::fs::read_to_string(venv().join("requirements.txt"));
    pinned.is_ok_and(|it| it.contains("\ntap-as-a-service=="))
}

/// The RabbitMQ that `./dev test --rabbitmq` chooses in place of Debian's.
pub(crate) fn other_rabbitmq() -> Option<PathBuf> {
    let version = env::var("FERRULE_LAB_RABBITMQ").ok()?;
    Some(workspace().join(format!(".cache/rabbitmq-{version}")))
}

/// The Open vSwitch that `./dev test --ovs` chooses in place of Debian 12's. It has a DPDK build too.
pub fn other_ovs() -> Option<PathBuf> {
    let version = env::var("FERRULE_LAB_OVS").ok()?;
    Some(workspace().join(format!(".cache/ovs-{version}")))
}
