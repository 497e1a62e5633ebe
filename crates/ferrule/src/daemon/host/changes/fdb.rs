//! A device's own forwarding entries, as `bridge fdb add MAC dev DEVICE` makes them.

use std::io;

use futures_util::TryStreamExt;
use model::MacAddr;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage};

use super::netlink::{find, plain};

/// The entries of all devices, read once when they are first needed.
#[derive(Default)]
pub(super) struct Table(Option<Vec<NeighbourMessage>>);

impl Table {
    /// Returns whether it wrote.
    pub async fn set(
        &mut self,
        netlink: &Handle,
        device: &str,
        mac: [u8; 6],
        is_wanted: bool,
    ) -> io::Result<bool> {
        // As root for another user, this must not touch multicast filters or a tunnel's flood list.
        let address = MacAddr::from(mac);
        if address.is_multicast() || address.is_nil() {
            return Err(io::Error::other("that is not a unicast MAC"));
        }
        let index = match find(netlink, device).await {
            // Its entries have gone with it.
            Err(error) if !is_wanted && error.raw_os_error() == Some(nix::libc::ENODEV) => {
                return Ok(false);
            }
            link => link?.header.index,
        };
        let entries = match &self.0 {
            Some(entries) => entries,
            None => self.0.insert(read(netlink).await?),
        };
        let address = NeighbourAttribute::LinkLayerAddress(mac.into());
        let found = (entries.iter())
            .find(|it| it.header.ifindex == index && it.attributes.contains(&address));
        let neighbours = netlink.neighbours();
        match (found, is_wanted) {
            (None, true) => {
                neighbours
                    .add_bridge(index, &mac)
                    .flags(NeighbourFlags::Own)
                    .execute()
                    .await
            }
            (Some(entry), false) => neighbours.del(entry.clone()).execute().await,
            _ => return Ok(false),
        }
        .map_err(plain)?;
        Ok(true)
    }
}

/// Without those that a Linux bridge keeps for its ports.
async fn read(netlink: &Handle) -> io::Result<Vec<NeighbourMessage>> {
    let request = netlink
        .neighbours()
        .get()
        .set_address_family(AddressFamily::Bridge);
    let mut entries: Vec<_> = request.execute().try_collect().await.map_err(plain)?;
    entries.retain(|it| it.header.flags.contains(NeighbourFlags::Own));
    Ok(entries)
}
