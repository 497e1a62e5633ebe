//! The veth pairs that join physical bridges under `use_veth_interconnection`.

use std::io;

use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags,
};
use rtnetlink::{Handle, LinkUnspec, LinkVeth};

use super::netlink::{find, plain};

/// Brings both ends up with their MTU. Returns whether it wrote.
pub(super) async fn ensure(
    netlink: &Handle,
    ends: &[String; 2],
    mtu: u32,
    may_create: bool,
) -> io::Result<bool> {
    // As root for another user, this must touch no other device.
    let [near, far] = ends;
    if plan::far_end(near).as_ref() != Some(far) {
        return Err(io::Error::other(
            "those are no names of a link between bridges",
        ));
    }
    let mut has_written = false;

    if find(netlink, near).await.is_err() {
        if !may_create {
            return Ok(false);
        }
        let request = netlink.link().add(LinkVeth::new(near, far).down().build());
        request.execute().await.map_err(plain)?;
    }
    for name in ends {
        let link = find(netlink, name).await?;
        let is_up = link.header.flags.contains(LinkFlags::Up);
        if is_up && link.attributes.contains(&LinkAttribute::Mtu(mtu)) {
            continue;
        }
        has_written = true;
        // The host's own solicitations would enter a flat network. A kernel may have no IPv6.
        // Under the packaged unit /proc/sys is read-only, so the link-local address is turned off too.
        std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1").ok();
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let change = LinkUnspec::new_with_index(link.header.index)
            .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![no_address]));
        netlink.link().set(change.build()).execute().await.ok();
        let change = LinkUnspec::new_with_index(link.header.index).mtu(mtu).up();
        let request = netlink.link().set(change.build());
        request.execute().await.map_err(plain)?;
    }
    Ok(has_written)
}
