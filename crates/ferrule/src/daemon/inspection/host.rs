//! What the host's kernel tells of devices, routes and conntrack.

use std::fs;
use std::net::{IpAddr, UdpSocket};

use agent::health::{ConntrackTable, ConntrackUse, Underlay};
use futures_util::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rustix::net::sockopt;

use crate::vswitchd::Vswitchd;

/// Nothing is sent to it.
const DISCARD_PORT: u16 = 9;

/// Asks for one device, since listing all of them is slow on a full host.
async fn device(find: impl AsyncFnOnce(Handle) -> Option<LinkMessage>) -> Option<(String, bool)> {
    let (connection, netlink, _) = rtnetlink::new_connection().ok()?;
    let link = tokio::select! {
        () = connection => None,
        link = find(netlink) => link,
    }?;
    let name = link.attributes.into_iter().find_map(|it| match it {
        LinkAttribute::IfName(name) => Some(name),
        _ => None,
    });
    Some((name?, link.header.flags.contains(LinkFlags::Running)))
}

/// Whether there is such a device, and it has a carrier.
pub(super) async fn is_running(name: String) -> bool {
    let find = async move |netlink: Handle| {
        netlink
            .link()
            .get()
            .match_name(name)
            .execute()
            .try_next()
            .await
            .ok()?
    };
    device(find).await.is_some_and(|(_, is_running)| is_running)
}

pub(super) async fn underlay(local_ip: IpAddr, peers: Vec<IpAddr>) -> Underlay {
    let find = async move |netlink: Handle| {
        let addresses = netlink.address().get().set_address_filter(local_ip);
        let address = addresses.execute().try_next().await.ok()??;
        let links = netlink.link().get().match_index(address.header.index);
        links.execute().try_next().await.ok()?
    };
    // The route's, not the device's: in a routed fabric the address is on a loopback or a dummy.
    let mtu = |peer| {
        let socket = UdpSocket::bind((local_ip, 0))?;
        socket.connect((peer, DISCARD_PORT))?;
        Ok::<_, std::io::Error>(match peer {
            IpAddr::V4(_) => sockopt::ip_mtu(&socket)?,
            IpAddr::V6(_) => sockopt::ipv6_mtu(&socket)?,
        })
    };
    let routed = peers.iter().find(|&&peer| mtu(peer).is_ok());
    let best = routed.or(peers.first()).map(|&peer| mtu(peer));
    Underlay {
        device: device(find).await,
        mtu: best.map(|it| {
            it.map_err(|why| format!("no other host can be reached from {local_ip}: {why}"))
        }),
    }
}

/// This blocks.
pub(super) fn conntrack_use(
    table: ConntrackTable,
    vswitchd: &Vswitchd,
) -> Result<ConntrackUse, String> {
    let sysctl = |name: &str| {
        let text = fs::read_to_string(format!("/proc/sys/net/netfilter/{name}"));
        let number = text.ok().and_then(|it| it.trim().parse().ok());
        number.ok_or_else(|| format!("cannot read net.netfilter.{name}"))
    };
    let [entries, limit] = match table {
        ConntrackTable::Kernel => [sysctl("nf_conntrack_count")?, sysctl("nf_conntrack_max")?],
        ConntrackTable::Userspace => vswitchd.conntrack_use()?,
    };
    Ok(ConntrackUse {
        table,
        entries,
        // To Linux, zero is no limit.
        limit: if limit == 0 && table == ConntrackTable::Kernel {
            u32::MAX.into()
        } else {
            limit
        },
    })
}
