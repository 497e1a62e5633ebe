//! Making changes to network devices, with whatever rights this process has.

mod fdb;
mod hub;
mod netlink;
mod spare;
mod veth;

use std::io;

use agent::HostChange;
use plan::HostItem;

/// For each change, whether anything had to be written. What is already so needs no rights.
pub(super) async fn apply(changes: &[HostChange]) -> io::Result<Vec<io::Result<bool>>> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    let applying = async {
        let mut outcomes = Vec::new();
        let mut fdb = fdb::Table::default();
        for change in changes {
            outcomes.push(match &change.item {
                HostItem::Veth {
                    ends,
                    mtu,
                    may_create,
                } => veth::ensure(&netlink, ends, *mtu, *may_create).await,
                HostItem::Hub { bridge } => hub::ensure(&netlink, bridge).await,
                HostItem::SpareDevice { device } => {
                    spare::check(&netlink, device).await.map(|()| false)
                }
                HostItem::FdbEntry { device, mac } => {
                    fdb.set(&netlink, device, *mac, change.is_wanted).await
                }
            });
        }
        outcomes
    };
    tokio::select! {
        () = connection => Err(io::ErrorKind::ConnectionAborted.into()),
        outcomes = applying => Ok(outcomes),
    }
}
