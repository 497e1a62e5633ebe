//! Whether the switch may take a device, which would cut off whatever else uses it.

use std::io;
use std::net::IpAddr;

use futures_util::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};

use super::netlink::{find, plain};

/// Fails unless the device exists, and the host has no use for it.
pub(super) async fn check(netlink: &Handle, device: &str) -> io::Result<()> {
    let in_use = |how: &str| Err(io::Error::other(format!("it is in use, since {how}")));
    let link = find(netlink, device).await?;
    let index = link.header.index;
    if link.header.flags.contains(LinkFlags::Loopback) {
        return in_use("it is the loopback device");
    }
    // The switch would not know it for one that it has already.
    if !(link.attributes).contains(&LinkAttribute::IfName(device.into())) {
        return Err(io::Error::other(
            "that is only an alternative name of a device",
        ));
    }
    if (link.attributes.iter()).any(|it| matches!(it, LinkAttribute::Controller(1..))) {
        return in_use("it is part of a bridge, a bond or a switch");
    }

    let addresses = netlink.address().get().set_link_index_filter(index);
    let addresses: Vec<_> = addresses.execute().try_collect().await.map_err(plain)?;
    for attribute in addresses.iter().flat_map(|it| &it.attributes) {
        match attribute {
            // Every device that is up has one.
            AddressAttribute::Address(IpAddr::V6(address)) if address.is_unicast_link_local() => {}
            AddressAttribute::Address(address) => {
                return in_use(&format!("it has the address {address}"));
            }
            _ => {}
        }
    }

    let links = netlink.link().get().execute();
    let links: Vec<_> = links.try_collect().await.map_err(plain)?;
    if links.iter().any(|other| rests_on(other, index)) {
        return in_use("another device is built on it, or is part of it");
    }
    Ok(())
}

/// As a VLAN device does on its NIC, or a bridge's port on the bridge.
fn rests_on(link: &LinkMessage, index: u32) -> bool {
    let has = |attribute| link.attributes.contains(&attribute);
    // Then its link is only its peer, or has its number in another namespace.
    let is_unrelated = link.attributes.iter().any(|attribute| match attribute {
        LinkAttribute::LinkInfo(info) => info.contains(&LinkInfo::Kind(InfoKind::Veth)),
        LinkAttribute::LinkNetNsId(_) => true,
        _ => false,
    });
    let is_upper = has(LinkAttribute::Link(index)) && !is_unrelated && link.header.index != index;
    is_upper || has(LinkAttribute::Controller(index))
}
