//! Why a command fails: the agent itself, one of its helpers, or an operator's.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use agent::Refusal;

use crate::settings::SettingsError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(#[from] SettingsError),
    #[error("cannot start logging: {0}")]
    Log(String),
    #[error("cannot start: {0}")]
    Runtime(#[from] io::Error),
    #[error(
        "cannot listen for OpenFlow on {address}: {cause}. If another agent runs on this host, stop it; \
         otherwise see [ovs] of_listen_address and of_listen_port"
    )]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("cannot subscribe to the server's messages: {0}")]
    Subscribe(#[from] oslo::messaging::Error),
    #[error("the iptables_hybrid firewall cannot work: {0}")]
    Netfilter(netfilter::Error),
    #[error(
        "the iptables_hybrid firewall cannot work: {cause}. The agent needs that helper because it lacks \
         {missing}: add that to its ambient capabilities, or let [agent] root_helper run the helper as root \
         (for neutron-rootwrap, install ferrule.filters)"
    )]
    Helper {
        missing: String,
        cause: netfilter::Error,
    },
    #[error("cannot serve the agent's request: {0}")]
    Request(io::Error),
    #[error("{0}")]
    Refused(#[from] Refusal),
    /// The reasons are escaped.
    #[error(
        "the takeover would harm working ports, so nothing was changed:\n  {}\nStart the last agent again \
         and solve this, or accept it with [agent] accept_on_takeover = {accept}",
        reasons.join("\n  ")
    )]
    HarmfulTakeover {
        reasons: Vec<String>,
        accept: String,
    },
    #[error("cannot forget the revoked connections: {0}")]
    Forget(netfilter::Error),
    #[error(
        "cannot reach the agent at {}: {cause}. It must be running with this [DEFAULT] state_path, \
         and only its user and root may ask",
        socket.display()
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    #[error("{0}")]
    Declined(String),
    #[error("cannot reach the broker: {0}. `ferrule trace` works without it")]
    NoBroker(String),
    #[error("the agent keeps its configuration: {0}")]
    NotReloaded(String),
    #[error("cannot read the changes in {}: {cause}. Only the agent's user and root may", dir.display())]
    Journal { dir: PathBuf, cause: io::Error },
    #[error("cannot capture: {0}")]
    Capture(String),
    #[error("cannot write the output: {0}")]
    Output(io::Error),
}
