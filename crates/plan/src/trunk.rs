//! What the planner is told of trunk bridges, and what it wants of them. The names are the stock agent's.

use std::collections::BTreeMap;

use model::{MacAddr, PortId, TrunkId};

use crate::{DownReason, OfportState, PortName};

const BRIDGE_PREFIX: &str = "tbr-";
/// The prefixes of a patch pair's ends: on the integration bridge, and on the trunk bridge.
pub(crate) const PARENT_ENDS: [&str; 2] = ["tpi-", "tpt-"];
const SUBPORT_ENDS: [&str; 2] = ["spi-", "spt-"];

pub fn bridge_name(trunk: TrunkId) -> PortName {
    format!("{BRIDGE_PREFIX}{:.10}", trunk.to_string()).into()
}

pub fn is_bridge(name: &str) -> bool {
    name.starts_with(BRIDGE_PREFIX)
}

/// The end on the trunk bridge of a port's patch pair: its *outer* end. The *inner* end, on the
/// integration bridge, is wired like any guest's port.
pub fn outer_name(port: PortId, is_parent: bool) -> PortName {
    let [_, prefix] = if is_parent { PARENT_ENDS } else { SUBPORT_ENDS };
    format!("{prefix}{:.11}", port.to_string()).into()
}

/// `None` if `outer` is not named as an outer end is.
pub fn inner_of(outer: &str) -> Option<PortName> {
    [PARENT_ENDS, SUBPORT_ENDS]
        .into_iter()
        .find_map(|[to, from]| Some(format!("{to}{}", outer.strip_prefix(from)?).into()))
}

/// `None` if `inner` is not named as an inner end is.
pub fn outer_of(inner: &str) -> Option<PortName> {
    [PARENT_ENDS, SUBPORT_ENDS]
        .into_iter()
        .find_map(|[from, to]| Some(format!("{to}{}", inner.strip_prefix(from)?).into()))
}

/// A `tbr-` bridge, which whoever plugs the guest makes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bridge {
    /// Differs each time the bridge is made anew.
    pub incarnation: u128,
    pub guest: Option<Guest>,
    /// It has no port but its own and outer ends.
    pub vacant: bool,
    pub ends: BTreeMap<PortName, End>,
    /// Whether ovs-vswitchd has acted on the bridge as it now stands.
    pub settled: bool,
}

/// The interface on a trunk bridge that claims to be the parent port.
#[derive(Clone, Debug, PartialEq)]
pub struct Guest {
    pub name: PortName,
    pub id: PortId,
    pub mac: MacAddr,
    pub incarnation: u128,
    pub ofport: OfportState,
}

/// An outer end, as far as its rows can be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub port: Option<PortId>,
    pub mac: Option<MacAddr>,
    /// The tag that it carries, if it is an access port that is open and points at its inner end.
    pub vlan: Option<u16>,
}

/// A wanted patch pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pair {
    pub port: PortId,
    pub mac: MacAddr,
    /// The guest's tag, and 0 for the parent.
    pub vlan: u16,
}

/// What a trunk bridge should hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// By the name of the outer end. Any other outer end is removed.
    pub pairs: BTreeMap<PortName, Pair>,
    /// The guest's port, on which the trunk and its subports are noted for the stock agent.
    pub noted_on: Option<(Guest, TrunkId)>,
}

/// How a trunk bridge with a guest stands, for the server's sake.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub parent: PortId,
    pub home: ParentBinding,
    /// The subports that this host should have the server bind. They do not count for `progress`.
    pub unbound: Vec<PortId>,
    pub progress: WiringState,
}

/// Where the parent port is bound. Only its own host speaks for a trunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentBinding {
    Elsewhere,
    Here,
    /// Here, while a migration involves another host too.
    Shared,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WiringState {
    /// The server has no trunk for this port that this bridge could belong to.
    NoTrunk,
    Building,
    /// Every port forwards, or is administratively down.
    Wired,
    /// The parent is wired, and this subport cannot be.
    Degraded(PortId, DownReason),
    /// The parent cannot be wired.
    Failed(DownReason),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_the_stock_agents() {
        let id = "0123abcd-ef45-4000-8000-000000000000".parse().unwrap();
        assert_eq!(&*bridge_name(TrunkId(id)), "tbr-0123abcd-e");
        for (is_parent, outer, inner) in [
            (true, "tpt-0123abcd-ef", "tpi-0123abcd-ef"),
            (false, "spt-0123abcd-ef", "spi-0123abcd-ef"),
        ] {
            assert_eq!(&*outer_name(PortId(id), is_parent), outer);
            assert_eq!(inner_of(outer).as_deref(), Some(inner));
            assert_eq!(outer_of(inner).as_deref(), Some(outer));
            assert_eq!((inner_of(inner), outer_of(outer)), (None, None));
        }
    }
}
