//! What the changes to network devices share.

use std::io;

use futures_util::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::LinkMessage;

pub(super) async fn find(netlink: &Handle, name: &str) -> io::Result<LinkMessage> {
    let mut links = netlink.link().get().match_name(name).execute();
    let link = links.try_next().await.map_err(plain)?;
    link.ok_or_else(|| io::ErrorKind::NotFound.into())
}

pub(super) fn plain(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}
