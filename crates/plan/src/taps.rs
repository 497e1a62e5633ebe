//! What the planner is told of taps, and the names that the `taas` extension shares with the stock one.

use std::collections::BTreeSet;
use std::net::IpAddr;

use model::{Peer, Tap, TapDirection, TapKey, Taps, TunnelType, Uuid};
use openflow::{Action, Flow, OfPort};

use crate::{Config, Extension, PortName, TunnelConfig};

pub const BRIDGE: &str = "br-tap";
/// The integration bridge's end of this agent's link to that bridge.
pub const LINK: &str = "patch-int-copy";
/// The stock agent's link from the integration bridge, near end first. It carries all that `NORMAL`
/// floods, so this agent has another.
pub const STOCK_LINK: [&str; 2] = ["patch-int-tap", "patch-tap-int"];
/// The key of the bridge's `other_config` under which [`Taps`] are kept.
pub const RECORD_KEY: &str = "taps";
pub(crate) const MIRROR_PREFIX: &str = "tm_";
pub(crate) const TAAS: Extension = Extension("taas");
/// How many hex digits of a mirror's id are in the names of its ports.
const ID_IN_NAME: usize = 6;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TapFacts {
    /// This host.
    pub host: String,
    pub taps: Taps,
    /// Those that only an earlier run has heard of. Their keys may be other tenants' by now.
    pub unconfirmed: BTreeSet<Uuid>,
    /// The keys that copies travelled under when this run began. `None` until the integration
    /// bridge's flows are read, and so before anything is written there.
    pub running_keys: Option<BTreeSet<TapKey>>,
    /// The keys of all the services that are known, on any host.
    pub keys_in_use: BTreeSet<TapKey>,
    /// Until the tap bridge's flows are read, any port there may be a mirror of the stock agent's.
    pub knows_all_mirrors: bool,
}

impl Config {
    pub fn has_taas(&self) -> bool {
        self.extensions.contains(&TAAS)
    }
}

impl TapFacts {
    /// The other end's address, and the types of tunnel that may carry the flow's copies, best first.
    pub(crate) fn way(
        &self,
        tap: &Tap,
        config: &TunnelConfig,
    ) -> Option<(IpAddr, Vec<TunnelType>)> {
        let address = *self.taps.addresses.get(tap.far_host(&self.host)?)?;
        let free = self.taps.free_keys.get(&tap.key()?)?;
        let kinds = [TunnelType::Vxlan, TunnelType::Geneve, TunnelType::Gre].into_iter();
        let usable = kinds.filter(|&kind| free.contains(&kind));
        let usable = usable.filter(|&kind| config.reaches(Peer { kind, address }));
        Some((address, usable.collect()))
    }

    /// The tunnels that taps need, even to a host that shares no network with this one.
    pub(crate) fn peers(&self, config: &TunnelConfig) -> BTreeSet<Peer> {
        let best = |tap| {
            let (address, kinds) = self.way(tap, config)?;
            Some(Peer {
                kind: *kinds.first()?,
                address,
            })
        };
        self.taps.by_id.values().filter_map(best).collect()
    }
}

/// The keys of the copies that a flow of the integration bridge sends to [`LINK`] or takes from it.
pub fn keys_on_link(flow: &Flow, link: OfPort) -> impl Iterator<Item = TapKey> {
    let sent = flow.actions.windows(2).filter_map(move |pair| {
        pair[0]
            .vlan_set()
            .filter(|_| pair[1] == Action::Output(link))
    });
    let matches = &flow.key.matches;
    let taken = matches
        .get_vlan()
        .filter(|_| matches.get_in_port() == Some(link));
    (sent.chain(taken)).filter_map(|tag| u32::from(tag).try_into().ok())
}

pub fn mirror_port(id: Uuid, direction: TapDirection) -> PortName {
    let digits = id.simple().to_string();
    format!("{MIRROR_PREFIX}{direction}_{digits:.ID_IN_NAME$}").into()
}

/// As much of a mirror's id as its ports' names have, and zeros for the rest.
pub fn short_id(id: Uuid) -> Uuid {
    Uuid::from_u128(id.as_u128() & !(u128::MAX >> (4 * ID_IN_NAME)))
}

/// The direction and the [`short_id`] in the name of a mirror's port.
pub fn read_mirror_port(name: &str) -> Option<(TapDirection, Uuid)> {
    let (direction, digits) = name.strip_prefix(MIRROR_PREFIX)?.split_once('_')?;
    let (direction, id) = (
        direction.parse().ok()?,
        format!("{digits:0<32}").parse().ok()?,
    );
    (*mirror_port(id, direction) == *name).then_some((direction, id))
}
