//! What the commands may ask about the host's iptables and conntrack. Errors are for an operator.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use netfilter::{
    BridgedPacket, ConnectionCounts, Device, DroppedPacket, GuestRules, Inspector, RuleTrace,
};

use crate::settings::Settings;

#[derive(Clone)]
pub(crate) struct Iptables(Inspector);

impl Iptables {
    /// Runs no tool and no helper before the first question.
    pub fn start(settings: &Settings) -> io::Result<Self> {
        let command = settings.helper_command("netfilter-helper");
        let command = command.map_err(|error| io::Error::other(error.to_string()))?;
        Inspector::start(command).map(Self)
    }

    pub async fn trace(&self, packets: Vec<BridgedPacket>) -> Result<Vec<RuleTrace>, String> {
        self.0.trace(packets).await.map_err(|it| it.to_string())
    }

    /// By tap.
    pub async fn guests(&self) -> Result<BTreeMap<Device, GuestRules>, String> {
        self.0.guests().await.map_err(|it| it.to_string())
    }

    pub async fn follow(&self, is_wanted: bool) -> Result<(), String> {
        self.0.follow(is_wanted).await.map_err(|it| it.to_string())
    }

    pub async fn dropped_packets(&self) -> Result<Vec<DroppedPacket>, String> {
        self.0.dropped_packets().await.map_err(|it| it.to_string())
    }

    /// Works under any firewall driver.
    pub async fn connections(&self, asked: Vec<(u16, IpAddr)>) -> Result<ConnectionCounts, String> {
        self.0.connections(asked).await.map_err(|it| it.to_string())
    }
}
