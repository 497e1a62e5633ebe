//! What the host's kernel tells of devices, routes and conntrack. These calls block.

use std::fs;
use std::net::{IpAddr, UdpSocket};

use agent::health::{ConntrackTable, ConntrackUse, Underlay};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use rustix::net::sockopt;

use crate::vswitchd::Vswitchd;

/// Nothing is sent to it.
const DISCARD_PORT: u16 = 9;

/// Whether there is such a device, and it has a carrier.
pub(super) fn is_running(device: &str) -> bool {
    let mut devices = getifaddrs().into_iter().flatten();
    devices.any(|it| it.interface_name == device && it.flags.contains(InterfaceFlags::IFF_RUNNING))
}

pub(super) fn underlay((local_ip, peer): (IpAddr, Option<IpAddr>)) -> Underlay {
    let device = getifaddrs().into_iter().flatten().find(|it| {
        let v4 = it
            .address
            .and_then(|it| Some(it.as_sockaddr_in()?.ip().into()));
        let v6 = it
            .address
            .and_then(|it| Some(it.as_sockaddr_in6()?.ip().into()));
        v4.or(v6) == Some(local_ip)
    });
    // The route's, not the device's: in a routed fabric the address is on a loopback or a dummy.
    let mtu = |peer| {
        let socket = UdpSocket::bind((local_ip, 0))?;
        socket.connect((peer, DISCARD_PORT))?;
        Ok::<_, std::io::Error>(match peer {
            IpAddr::V4(_) => sockopt::ip_mtu(&socket)?,
            IpAddr::V6(_) => sockopt::ipv6_mtu(&socket)?,
        })
    };
    Underlay {
        device: device.map(|it| {
            (
                it.interface_name,
                it.flags.contains(InterfaceFlags::IFF_RUNNING),
            )
        }),
        mtu: peer.map(|peer| {
            mtu(peer).map_err(|why| format!("{peer} cannot be reached from {local_ip}: {why}"))
        }),
    }
}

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
