//! Prefixes in the spellings of Python's netaddr. The server checks an address pair with
//! that library, and then passes on what the user typed.

use std::net::IpAddr;

use ipnet::IpNet;

/// An address, alone or with a length, a netmask or a host mask. Host bits are cleared.
pub(crate) fn parse_prefix(text: &str) -> Result<IpNet, String> {
    let read = || {
        let Some((address, suffix)) = text.split_once('/') else {
            return text.parse::<IpAddr>().ok().map(IpNet::from);
        };
        let address = address.parse().ok()?;
        let length = match suffix.parse() {
            Ok(mask) => mask_length(address, mask)?,
            // Python's integers may have a sign, and underscores.
            Err(_) => u8::try_from(suffix.replace('_', "").parse::<i16>().ok()?).ok()?,
        };
        IpNet::new(address, length).ok()
    };
    let prefix = read().ok_or_else(|| format!("{text:?} is not an address or a CIDR"))?;
    Ok(prefix.trunc())
}

/// A mask that could be either, being all ones or all zeros, is a netmask.
fn mask_length(address: IpAddr, mask: IpAddr) -> Option<u8> {
    let inverse: IpAddr = match (address, mask) {
        (IpAddr::V4(_), IpAddr::V4(mask)) => (!mask).into(),
        (IpAddr::V6(_), IpAddr::V6(mask)) => (!mask).into(),
        _ => return None,
    };
    let mut masks = [mask, inverse].into_iter();
    masks.find_map(|mask| ipnet::ip_mask_to_prefix(mask).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_server_refuses_is_not_guessed_at() {
        for text in [
            "10/8",
            "192.0.2.9/",
            "192.0.2.9/33",
            "192.0.2.9/-8",
            "192.0.2.9/ffff::",
            "2001:db8::9/256",
            "2001:db8::9/ffff:0:ffff::",
        ] {
            assert!(parse_prefix(text).is_err(), "{text}");
        }
    }
}
