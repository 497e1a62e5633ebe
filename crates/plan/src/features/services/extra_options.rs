//! A port's `extra_dhcp_opts`, which are written as for dnsmasq.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;
use model::{ExtraDhcpOption, Family, Port};

use self::Form::*;
use crate::service::DhcpOption;

#[derive(Clone, Copy)]
enum Form {
    Addresses,
    Text,
    /// Of this many bytes.
    Number(usize),
    Names,
    Routes,
    /// Each with its length.
    Parameters,
}

const V4: &[(&str, u16, Form)] = &[
    ("netmask", 1, Addresses),
    ("time-offset", 2, Number(4)),
    ("router", 3, Addresses),
    ("dns-server", 6, Addresses),
    ("log-server", 7, Addresses),
    ("lpr-server", 9, Addresses),
    ("hostname", 12, Text),
    ("boot-file-size", 13, Number(2)),
    ("domain-name", 15, Text),
    ("swap-server", 16, Addresses),
    ("root-path", 17, Text),
    ("extension-path", 18, Text),
    ("ip-forward-enable", 19, Number(1)),
    ("default-ttl", 23, Number(1)),
    ("mtu", 26, Number(2)),
    ("broadcast", 28, Addresses),
    ("router-discovery", 31, Number(1)),
    ("static-route", 33, Addresses),
    ("arp-timeout", 35, Number(4)),
    ("tcp-ttl", 37, Number(1)),
    ("tcp-keepalive", 38, Number(4)),
    ("nis-domain", 40, Text),
    ("nis-server", 41, Addresses),
    ("ntp-server", 42, Addresses),
    ("netbios-ns", 44, Addresses),
    ("netbios-dd", 45, Addresses),
    ("netbios-nodetype", 46, Number(1)),
    ("netbios-scope", 47, Text),
    ("T1", 58, Number(4)),
    ("T2", 59, Number(4)),
    ("vendor-class", 60, Text),
    ("tftp-server", 66, Text),
    ("bootfile-name", 67, Text),
    ("smtp-server", 69, Addresses),
    ("pop3-server", 70, Addresses),
    ("posix-timezone", 100, Text),
    ("tzdb-timezone", 101, Text),
    ("ipv6-only", 108, Number(4)),
    ("domain-search", 119, Names),
    ("classless-static-route", 121, Routes),
    ("tftp-server-address", 150, Addresses),
    ("path-prefix", 210, Text),
    ("ms-classless-static-route", 249, Routes),
    ("wpad", 252, Text),
    ("server-ip-address", DhcpOption::BOOT_SERVER, Addresses),
];

const V6: &[(&str, u16, Form)] = &[
    ("sip-server-domain", 21, Names),
    ("sip-server", 22, Addresses),
    ("dns-server", 23, Addresses),
    ("domain-search", 24, Names),
    ("nis-server", 27, Addresses),
    ("nis-domain", 29, Names),
    ("sntp-server", 31, Addresses),
    ("information-refresh-time", 32, Number(4)),
    ("posix-timezone", 41, Text),
    ("tzdb-timezone", 42, Text),
    ("bootfile-url", 59, Text),
    ("bootfile-param", 60, Parameters),
];

/// Those that can be used. Each other one adds a warning.
pub(super) fn of(port: &Port, family: Family, warnings: &mut Vec<String>) -> Vec<DhcpOption> {
    let mut options = Vec::new();
    // A guest is known by its port, so it needs no client id.
    let is_meant = |it: &&ExtraDhcpOption| it.family == family && it.name != "client-id";
    for extra in port.dhcp.options.iter().filter(is_meant) {
        match parse(extra) {
            Ok(option) => options.push(option),
            Err(why) => warnings.push(format!("DHCP option {:?} is left out: {why}", extra.name)),
        }
    }
    // One for a kind of client replaces one for all.
    options.sort_by_key(|it| it.for_ipxe.is_some());
    options
}

fn parse(extra: &ExtraDhcpOption) -> Result<DhcpOption, &'static str> {
    let (tag, name) = match extra.name.rsplit_once(',') {
        Some((tag, name)) => (Some(tag.trim()), name),
        None => (None, extra.name.as_str()),
    };
    let for_ipxe = match tag.map(|it| it.strip_prefix("tag:").unwrap_or(it)) {
        None => None,
        Some("ipxe" | "ipxe6" | "175") => Some(true),
        Some("!ipxe" | "!ipxe6" | "!175") => Some(false),
        Some(_) => return Err("the only tags are ipxe and ipxe6"),
    };
    let name = name.trim().trim_start_matches("option:");
    let name = name.trim_start_matches("option6:");
    let (known, is_protocol): (_, fn(u16) -> bool) = match extra.family {
        Family::V4 => (V4, |it| matches!(it, 0 | 50..=57 | 61 | 82 | 256..)),
        Family::V6 => (V6, |it| matches!(it, 0..=9 | 11..=14 | 18..=20 | 25 | 26)),
    };
    let is_named =
        |it: &&(&str, u16, _)| it.0.eq_ignore_ascii_case(name) || name.parse() == Ok(it.1);
    let (code, form) = match known.iter().find(is_named) {
        Some(&(_, code, form)) => (code, Some(form)),
        None => (
            name.parse()
                .map_err(|_| "its name is unknown; give its number")?,
            None,
        ),
    };
    if is_protocol(code) {
        return Err("no tenant can set an option of that number");
    }
    let text = extra.value.trim();
    let value = match form {
        _ if text.is_empty() => Vec::new(),
        Some(form) => encode(form, text, extra.family).ok_or("its value has the wrong form")?,
        None => guess(text, extra.family),
    };
    Ok(DhcpOption {
        code,
        value,
        for_ipxe,
    })
}

fn encode(form: Form, text: &str, family: Family) -> Option<Vec<u8>> {
    let items = Vec::from_iter(text.split(',').map(|it| it.trim().trim_matches('"')));
    let each = |encode: &dyn Fn(&str) -> Option<Vec<u8>>| {
        let parts: Option<Vec<_>> = items.iter().map(|it| encode(it)).collect();
        Some(parts?.concat())
    };
    match form {
        Text => Some(text.trim_matches('"').into()),
        Addresses => each(&|item| {
            let address: IpAddr = item.trim_matches(['[', ']']).parse().ok()?;
            (Family::of(address.into()) == family).then(|| octets(address))
        }),
        Number(length) => {
            let (number, bits) = (text.parse::<i64>().ok()?, 8 * length);
            let fits = (-1 << (bits - 1)..1 << bits).contains(&number);
            fits.then(|| number.to_be_bytes()[8 - length..].into())
        }
        Names => each(&labels),
        Parameters => each(&|item| {
            let length = u16::try_from(item.len()).ok()?;
            Some([&length.to_be_bytes(), item.as_bytes()].concat())
        }),
        Routes => {
            let routes = items
                .chunks(2)
                .map(|pair| Some(route(pair[0].parse().ok()?, pair.get(1)?.parse().ok()?)));
            Some(routes.collect::<Option<Vec<_>>>()?.concat())
        }
    }
}

/// An option without a name has whichever form its value looks like.
fn guess(text: &str, family: Family) -> Vec<u8> {
    let hex = || {
        let byte = |it| u8::from_str_radix(it, 16).ok();
        (text.split(':').map(byte).collect::<Option<_>>()).filter(|_| text.contains(':'))
    };
    let forms = [Addresses, Number(1), Number(2), Number(4)].into_iter();
    let mut fitting = forms.filter_map(|form| encode(form, text, family));
    let value = fitting.next().filter(|_| !text.starts_with('"'));
    (value.or_else(hex)).unwrap_or_else(|| text.trim_matches('"').into())
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(it) => it.octets().into(),
        IpAddr::V6(it) => it.octets().into(),
    }
}

/// As in RFC 3442.
pub(super) fn route(to: Ipv4Net, next_hop: Ipv4Addr) -> Vec<u8> {
    let significant = &to.network().octets()[..usize::from(to.prefix_len().div_ceil(8))];
    [&[to.prefix_len()], significant, &next_hop.octets()].concat()
}

/// A domain name as DNS writes it. `None` if it is not one.
pub(super) fn labels(name: &str) -> Option<Vec<u8>> {
    let mut encoded = Vec::new();
    for label in name.trim_end_matches('.').split('.') {
        let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"-_".contains(&it);
        if !(1..64).contains(&label.len()) || !label.bytes().all(is_plain) {
            return None;
        }
        encoded.push(label.len() as u8);
        encoded.extend(label.bytes());
    }
    encoded.push(0);
    (encoded.len() < 256).then_some(encoded)
}
