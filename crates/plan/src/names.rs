//! The names of patch, tunnel and hybrid ports, which must be the stock agent's.

use std::net::IpAddr;

use blake2::Blake2b;
use blake2::digest::consts::U20;
use data_encoding::{BASE32, HEXLOWER};
use model::{Peer, PortId};
use sha1::{Digest, Sha1};

use crate::{BridgeId, Config, PortName};

const LONGEST_NAME: usize = 15;
/// How much of a port's id is in the names of its devices.
pub(crate) const ID_IN_DEVICE: usize = 11;
pub(crate) const HYBRID_PREFIX: &str = "qvo";
pub(crate) const INTEGRATION_PREFIX: &str = "int-";
pub const PHYSICAL_PREFIX: &str = "phy-";

/// The patch pair that joins a bridge to the integration bridge.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PatchPair {
    /// The end on the integration bridge.
    pub near: PortName,
    pub far: PortName,
}

pub(crate) fn patch_pair(config: &Config, bridge: BridgeId) -> Option<PatchPair> {
    let (near, far) = match bridge {
        BridgeId::Integration | BridgeId::Tap => return None,
        BridgeId::Tunnel => {
            let tunnels = config.tunnels.as_ref()?;
            (
                tunnels.integration_patch.clone(),
                tunnels.tunnel_patch.clone(),
            )
        }
        BridgeId::Physical(_) => {
            let name = config.bridge_name(bridge)?;
            (
                patch(INTEGRATION_PREFIX, name),
                patch(PHYSICAL_PREFIX, name),
            )
        }
    };
    Some(PatchPair {
        near: near.into(),
        far: far.into(),
    })
}

impl Config {
    /// The MTU of the veth pair that joins `bridge` to the integration bridge. `None` for patch ports.
    pub(crate) fn veth_mtu_to(&self, bridge: BridgeId) -> Option<u32> {
        match bridge {
            BridgeId::Physical(_) => self.veth_mtu,
            _ => None,
        }
    }
}

/// Whether `switch_port` is named as the way to port `id`'s own Linux bridge.
pub(crate) fn leads_to_linux_bridge(switch_port: &str, id: PortId) -> bool {
    let rest = switch_port.strip_prefix(HYBRID_PREFIX);
    rest.is_some_and(|rest| rest.len() == ID_IN_DEVICE && id.to_string().starts_with(rest))
}

/// The integration bridge's end of its link to `bridge`.
pub fn near_end(config: &Config, bridge: BridgeId) -> Option<PortName> {
    Some(patch_pair(config, bridge)?.near)
}

/// Both ends of that link, the integration bridge's first.
pub fn link_ends(config: &Config, bridge: BridgeId) -> Option<[PortName; 2]> {
    patch_pair(config, bridge).map(|PatchPair { near, far }| [near, far])
}

/// The name of the other end, if this could be the near end of a link to a physical bridge.
pub fn far_end(near: &str) -> Option<String> {
    Some(format!(
        "{PHYSICAL_PREFIX}{}",
        near.strip_prefix(INTEGRATION_PREFIX)?
    ))
}

fn patch(prefix: &str, bridge: &str) -> String {
    if prefix.len() + bridge.chars().count() <= LONGEST_NAME {
        return format!("{prefix}{bridge}");
    }
    let hash = HEXLOWER.encode(&Sha1::digest(bridge)[..3]);
    let kept: String = bridge
        .chars()
        .take(LONGEST_NAME - prefix.len() - hash.len())
        .collect();
    format!("{prefix}{kept}{hash}")
}

pub(crate) fn tunnel(peer: Peer) -> PortName {
    let suffix = match peer.address {
        IpAddr::V4(address) => HEXLOWER.encode(&address.octets()),
        IpAddr::V6(address) => BASE32
            .encode(&Blake2b::<U20>::digest(address.to_string()))
            .to_lowercase(),
    };
    let mut name = format!("{}-{suffix}", peer.kind);
    name.truncate(LONGEST_NAME);
    name.into()
}

/// Whether some release of an agent would give the tunnel to `peer` this name. The hash of an IPv6
/// address has changed over time and depends on its spelling, so any hash will do.
pub fn is_tunnel_name(name: &str, peer: Peer) -> bool {
    match peer.address {
        IpAddr::V4(_) => *tunnel(peer) == *name,
        IpAddr::V6(_) => name.len() == LONGEST_NAME && name.starts_with(&format!("{}-", peer.kind)),
    }
}

#[cfg(test)]
mod tests {
    use model::TunnelType;

    use super::*;

    #[test]
    fn names_are_the_stock_agents() {
        let name = |kind, address: &str| {
            tunnel(Peer {
                kind,
                address: address.parse().unwrap(),
            })
            .to_string()
        };
        assert_eq!(name(TunnelType::Geneve, "192.0.2.1"), "geneve-c0000201");
        assert_eq!(name(TunnelType::Vxlan, "2001:db8::2"), "vxlan-qtfsbtdew");
        assert_eq!(patch("int-", "br-provider"), "int-br-provider");
        assert_eq!(patch("int-", "br-provider-long"), "int-br-pr8034db");
    }
}
