//! The ageing time of a hybrid port's Linux bridge. With none, it passes every frame to the guest.

use std::io;

use rtnetlink::packet_route::link::{InfoBridge, InfoData, LinkAttribute, LinkInfo};
use rtnetlink::{Handle, LinkBridge};

use super::netlink::{find, plain};

/// Returns whether it wrote.
pub(super) async fn ensure(netlink: &Handle, bridge: &str) -> io::Result<bool> {
    // As root for another user, this must touch no other bridge.
    if !bridge.starts_with("qbr") {
        return Err(io::Error::other("that is not the name of a port's bridge"));
    }
    let link = find(netlink, bridge).await?;
    let is_hub = |info: &LinkInfo| matches!(info, LinkInfo::Data(InfoData::Bridge(it)) if it.contains(&InfoBridge::AgeingTime(0)));
    let is_hub = (link.attributes.iter())
        .any(|it| matches!(it, LinkAttribute::LinkInfo(infos) if infos.iter().any(is_hub)));
    if is_hub {
        return Ok(false);
    }
    let change = LinkBridge::new(bridge).ageing_time(0).build();
    netlink
        .link()
        .change(change)
        .execute()
        .await
        .map_err(plain)?;
    Ok(true)
}
