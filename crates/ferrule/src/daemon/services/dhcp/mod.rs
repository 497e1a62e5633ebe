//! The answers of the `dhcp` extension. It keeps no state: a port's addresses are its lease.

#[cfg(test)]
mod tests;
mod v4;
mod v6;

use std::collections::BTreeMap;

use plan::service::{DhcpConfig, DhcpOption, Lease};

use super::frame::Ends;

/// The answer, and between which ends it goes.
pub(super) fn answer(lease: &Lease, ends: Ends, request: &[u8]) -> Option<(Ends, Vec<u8>)> {
    if ends.guest.address.is_ipv4() {
        v4::answer(lease, ends, request)
    } else {
        v6::answer(lease, ends, request)
    }
}

/// The values for one client, by code.
fn options_for(options: &[DhcpOption], is_ipxe: bool) -> BTreeMap<u16, Vec<u8>> {
    let meant = options.iter().filter(|it| it.for_ipxe != Some(!is_ipxe));
    let mut values = BTreeMap::from_iter(meant.map(|it| (it.code, it.value.clone())));
    values.retain(|_, value| !value.is_empty());
    values
}

/// Leaves out options until the rest fits in `room`: the longest first, of those not asked for.
fn fit(options: &mut BTreeMap<u16, Vec<u8>>, room: usize, is_asked: impl Fn(u16) -> bool) {
    // Four bytes are DHCPv6's header, and two of DHCPv4's, which splits a long value.
    let size = |value: &Vec<u8>| value.len() + 4 * value.len().div_ceil(255);
    while options.values().map(size).sum::<usize>() > room
        && let Some((&code, _)) =
            (options.iter()).max_by_key(|&(&code, it)| (!is_asked(code), it.len()))
    {
        options.remove(&code);
    }
}

/// T1 and T2.
fn renewal_times(config: &DhcpConfig) -> (u32, u32) {
    let eighths = |count| match config.lease_time {
        u32::MAX => u32::MAX,
        seconds => (u64::from(seconds) * count / 8) as u32,
    };
    let renewal = config.renewal_time.map(u32::from);
    let rebinding = config.rebinding_time.map_or(eighths(7), u32::from);
    (renewal.unwrap_or(eighths(4)).min(rebinding), rebinding)
}
