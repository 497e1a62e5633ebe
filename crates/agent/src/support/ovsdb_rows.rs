//! What a Port or Interface row of OVSDB means.

use openflow::OfPort;
use ovsdb::{Interface, Port, Replica, Uuid};
use plan::pipeline::DEAD_VLAN;
use plan::{LocalVlan, OfportState, Tagging};

/// A bond is nobody's VIF, patch or tunnel.
pub(crate) fn sole_interface<'a>(
    replica: &'a Replica,
    port: &Port,
) -> Option<(Uuid, &'a Interface)> {
    if port.interfaces.len() != 1 {
        return None;
    }
    let uuid = *port.interfaces.first()?;
    Some((uuid, replica.interface(uuid)?))
}

pub(crate) fn tagging(port: &Port) -> Tagging {
    let mode = port.vlan_mode.as_deref();
    match port.tag.and_then(LocalVlan::new) {
        Some(vlan) if matches!(mode, None | Some("access")) && port.trunks.is_empty() => {
            Tagging::Access(vlan)
        }
        _ if port.tag == Some(DEAD_VLAN)
            && mode == Some("trunk")
            && port.trunks.iter().eq(&[DEAD_VLAN]) =>
        {
            Tagging::Dead
        }
        _ => Tagging::Other(port.tag),
    }
}

pub(crate) fn ofport(interface: &Interface) -> OfportState {
    match interface.ofport.map(u32::try_from) {
        None => OfportState::Pending,
        Some(Ok(number @ 1..0xff00)) => OfportState::Valid(OfPort(number)),
        Some(_) => OfportState::Failed,
    }
}

pub(crate) fn external_id<T: std::str::FromStr>(interface: &Interface, key: &str) -> Option<T> {
    interface.external_ids.get(key)?.parse().ok()
}

pub(crate) fn attached_mac(interface: &Interface) -> Option<model::MacAddr> {
    model::parse_mac(interface.external_ids.get("attached-mac")?).ok()
}

pub(crate) fn is_patch_to(interface: &Interface, peer: &str) -> bool {
    interface.kind == "patch" && interface.options.get("peer").is_some_and(|it| it == peer)
}

/// Early releases of the stock agent set no `vlan_mode`, which with a tag means the same.
pub(crate) fn access_tag(port: &Port) -> Option<u16> {
    let is_access = matches!(port.vlan_mode.as_deref(), None | Some("access"));
    if is_access && port.trunks.is_empty() {
        port.tag
    } else {
        None
    }
}
