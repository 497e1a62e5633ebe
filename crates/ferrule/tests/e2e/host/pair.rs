//! Two hosts that share a VLAN and a VXLAN network, for tests that disturb the first.

use anyhow::{Context, Result};
use lab::{Agent, Cloud, Guest, HostBuilder, Hypervisor, Network, NetworkType, Stream};

use crate::reliability::wait_for_entry;
use crate::support::{connected, live_tag, same};

pub struct Link {
    pub network: Network,
    pub near: Guest,
    pub far: Guest,
}

pub struct Pair {
    pub host: Hypervisor,
    pub far_host: Hypervisor,
    pub vlan: Link,
    pub vxlan: Link,
}

impl Pair {
    pub fn start(cloud: &Cloud, first: HostBuilder) -> Result<Self> {
        let [host, far_host] = lab::start_all([first, cloud.host(Agent::Ferrule)])?;
        let link = |kind| {
            let network = cloud.neutron().network(kind)?;
            let (near, far) = (host.boot(&network)?, far_host.boot(&network)?);
            anyhow::Ok(Link { network, near, far })
        };
        let (vlan, vxlan) = (link(NetworkType::Vlan)?, link(NetworkType::Vxlan)?);
        let pair = Self {
            host,
            far_host,
            vlan,
            vxlan,
        };
        wait_for_entry(&pair.host, pair.vxlan.far.port())?;
        wait_for_entry(&pair.far_host, pair.vxlan.near.port())?;
        pair.connected()?;
        Ok(pair)
    }

    pub fn links(&self) -> [&Link; 2] {
        [&self.vlan, &self.vxlan]
    }

    pub fn connected(&self) -> Result<()> {
        (self.links().iter()).try_for_each(|link| connected(&link.near, &link.far))
    }

    pub fn tags(&self) -> Result<Vec<u16>> {
        let tag = |link: &Link| live_tag(&self.host, link.near.port());
        self.links().into_iter().map(tag).collect()
    }

    /// Runs `action` under streams both ways on both networks. No datagram or tag may be lost.
    pub fn without_loss(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let (tags, mut streams) = (self.tags()?, Vec::new());
        for (kind, Link { near, far, .. }) in ["VLAN", "VXLAN"].into_iter().zip(self.links()) {
            streams.push((format!("{kind}, outbound"), Stream::start(near, far)?));
            streams.push((format!("{kind}, inbound"), Stream::start(far, near)?));
        }
        action()?;
        for (name, stream) in streams {
            stream.finish()?.ensure_no_loss().context(name)?;
        }
        same("the tags", self.tags()?, tags)
    }
}
