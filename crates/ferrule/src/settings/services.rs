//! The options of `dhcp`, `dns_forwarder` and `metadata_path`.

use std::net::{Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;
use hyper::http::uri::Authority;
use plan::service::{DhcpConfig, METADATA_PORT, METADATA_V4, METADATA_V6, ServiceConfig};
use ring::hmac;

use super::options::{self, Declared};
use super::reader::Reader;

const SHORTEST_LEASE: i64 = 5;

/// Whom the services ask on their guests' behalf.
#[derive(Clone, Debug, Default)]
pub struct Upstreams {
    pub resolvers: Resolvers,
    pub nova: Option<Nova>,
    /// Of each port.
    pub packet_rate: Option<NonZeroU32>,
}

#[derive(Clone, Debug, Default)]
pub struct Resolvers {
    pub addresses: Vec<SocketAddr>,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Nova {
    pub url: Uri,
    pub tls: tls::Client,
    /// Its `Debug` shows nothing of the secret.
    pub key: hmac::Key,
    pub limits: Vec<RequestLimit>,
    /// Of the stock agent's haproxy.
    pub pid_file: PathBuf,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestLimit {
    pub requests: usize,
    pub window: Duration,
}

pub(super) fn plan(reader: &mut Reader, is_on: impl Fn(&'static str) -> bool) -> ServiceConfig {
    let [dhcp, dns, metadata] = ["dhcp", "dns_forwarder", "metadata_path"].map(is_on);
    if !(dhcp || dns || metadata) {
        return ServiceConfig::default();
    }
    ServiceConfig {
        packet_rate: NonZeroU32::new(reader.integer(&options::GUEST_PACKET_RATE)),
        dhcp: dhcp.then(|| self::dhcp(reader)),
        dns_addresses: if dns {
            dns_addresses(reader)
        } else {
            Vec::new()
        },
        metadata,
        dns_domain: dns_domain(reader),
    }
}

pub(super) fn upstreams(reader: &mut Reader, plan: &ServiceConfig) -> Upstreams {
    let mut upstreams = Upstreams {
        packet_rate: plan.packet_rate,
        ..Upstreams::default()
    };
    if !plan.dns_addresses.is_empty() {
        let option = &options::UPSTREAM_DNS_SERVERS;
        upstreams.resolvers = Resolvers {
            addresses: socket_addresses(reader, option),
            timeout: reader.seconds(&options::UPSTREAM_DNS_TIMEOUT),
        };
        if upstreams.resolvers.addresses.is_empty() {
            reader.notice(
                option,
                "is empty, so dns_forwarder resolves only the names of ports",
            );
        }
    }
    if plan.metadata {
        upstreams.nova = nova(reader);
    }
    upstreams
}

fn dhcp(reader: &mut Reader) -> DhcpConfig {
    let mac = model::parse_mac(&reader.text(&options::BASE_MAC)).ok();
    let mac = mac.filter(|it| it.is_unicast() && !it.is_nil());
    if mac.is_none() {
        reader.refuse(
            &options::BASE_MAC,
            "must be a unicast MAC, such as fa:16:3e:00:00:00",
        );
    }
    let option = &options::DHCP_LEASE_DURATION;
    let duration: i64 = reader.integer(option);
    if duration != -1 && duration < SHORTEST_LEASE {
        reader.refuse(option, format!("must be -1, or at least {SHORTEST_LEASE}"));
    }
    let lease_time = duration.try_into().unwrap_or(u32::MAX);
    let mut within_lease = |option| {
        let seconds = u32::try_from(reader.integer::<i64>(option)).ok();
        if seconds.is_some_and(|it| it >= lease_time) {
            reader.notice(
                option,
                "is not below [DEFAULT] dhcp_lease_duration, and so is not used",
            );
        }
        NonZeroU32::new(seconds.filter(|&it| it < lease_time)?)
    };
    DhcpConfig {
        renewal_time: within_lease(&options::DHCP_RENEWAL_TIME),
        rebinding_time: within_lease(&options::DHCP_REBINDING_TIME),
        ipv6: reader.is_on(&options::DHCP_ENABLE_IPV6),
        server_mac: mac.unwrap_or_default(),
        lease_time,
    }
}

fn dns_domain(reader: &mut Reader) -> String {
    let text = reader.text(&options::DNS_DOMAIN);
    let domain = text.trim_end_matches('.');
    if !domain.is_empty() && !plan::service::is_domain_name(domain) {
        reader.refuse(
            &options::DNS_DOMAIN,
            "must be a domain name, such as example.org",
        );
    }
    domain.to_lowercase()
}

fn dns_addresses(reader: &mut Reader) -> Vec<SocketAddr> {
    let option = &options::CLIENT_DNS_SERVERS;
    let addresses = socket_addresses(reader, option);
    let metadata = [
        (METADATA_V4, METADATA_PORT).into(),
        (METADATA_V6, METADATA_PORT).into(),
    ];
    if addresses.is_empty() {
        reader.refuse(
            option,
            "is empty; remove the setting, or the dns_forwarder extension",
        );
    } else if addresses.iter().any(|it| metadata.contains(it)) {
        reader.refuse(
            option,
            "names the metadata service; give the forwarder another port",
        );
    }
    addresses
}

/// A faulty item is named by position: it may hold the indented lines that follow it.
fn socket_addresses(reader: &mut Reader, option: &Declared) -> Vec<SocketAddr> {
    let is_usable = |it: &SocketAddr| it.port() != 0 && plan::service::is_one_host(it.ip());
    let mut addresses = Vec::new();
    for (position, item) in (1..).zip(reader.list(option)) {
        match item.parse().ok().filter(is_usable) {
            Some(address) if !addresses.contains(&address) => addresses.push(address),
            None if !item.is_empty() => reader.refuse(
                option,
                format!(
                    "item {position} is not one host's address and port; write such items, \
                     unquoted, as 192.0.2.1:53 or [2001:db8::1]:53, with commas between them"
                ),
            ),
            _ => {}
        }
    }
    addresses
}

fn nova(reader: &mut Reader) -> Option<Nova> {
    let protocol = reader.text(&options::NOVA_METADATA_PROTOCOL);
    let mut host = reader.required_text(&options::NOVA_METADATA_HOST);
    if host.parse::<Ipv6Addr>().is_ok() {
        host = format!("[{host}]");
    }
    let port: u16 = reader.integer(&options::NOVA_METADATA_PORT);
    let authority = format!("{host}:{port}").parse::<Authority>().ok();
    let url = authority.filter(|it| it.host() == host).and_then(|it| {
        let url = Uri::builder().scheme(protocol.as_str()).authority(it);
        url.path_and_query("/").build().ok()
    });
    if url.is_none() {
        reader.refuse(
            &options::NOVA_METADATA_HOST,
            "must be a name or an address, and no more",
        );
    }
    let secret = reader.text(&options::METADATA_SECRET);
    if secret.is_empty() {
        let message =
            "is not set in this section, so Nova refuses requests unless its own is empty";
        reader.notice(&options::METADATA_SECRET, message);
    }
    let windows = [
        (
            &options::METADATA_BASE_LIMIT,
            &options::METADATA_BASE_WINDOW,
        ),
        (
            &options::METADATA_BURST_LIMIT,
            &options::METADATA_BURST_WINDOW,
        ),
    ];
    let is_limited = reader.is_on(&options::METADATA_RATE_LIMIT);
    let limits = windows.into_iter().filter(|_| is_limited);
    let limits = Vec::from_iter(limits.map(|(requests, window)| RequestLimit {
        requests: reader.integer(requests),
        window: reader.seconds(window),
    }));
    let pids = reader
        .path(&options::EXTERNAL_PIDS)
        .unwrap_or_else(|| PathBuf::from(reader.text(&options::STATE_PATH)).join("external/pids"));
    Some(Nova {
        tls: nova_tls(reader, protocol == "https"),
        url: url?,
        key: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
        limits,
        pid_file: pids.join("host_metadata_proxy.pid.haproxy"),
    })
}

fn nova_tls(reader: &mut Reader, is_used: bool) -> tls::Client {
    let mut client = tls::Client {
        identity: None,
        trust: tls::Trust::Anyone,
        versions: tls::ALL_VERSIONS,
    };
    if !is_used {
        return client;
    }
    if !reader.is_on(&options::NOVA_METADATA_INSECURE) {
        let listed = |authorities| tls::Trust::Listed {
            authorities,
            checks_name: true,
        };
        client.trust = reader
            .path(&options::NOVA_CA_CERT)
            .map_or(tls::Trust::System, listed);
    }
    let key = reader.path(&options::NOVA_CLIENT_KEY);
    let key_option = match (reader.path(&options::NOVA_CLIENT_CERT), &key) {
        (None, Some(_)) => {
            reader.refuse(&options::NOVA_CLIENT_KEY, "needs nova_client_cert too");
            return client;
        }
        (certificate, _) => {
            client.identity = certificate.map(|certificate| tls::Identity {
                key: key.clone().unwrap_or_else(|| certificate.clone()),
                certificate,
            });
            key.map_or(&options::NOVA_CLIENT_CERT, |_| &options::NOVA_CLIENT_KEY)
        }
    };
    if reader.opens_other_files {
        for fault in client.faults() {
            let option = match fault.file {
                tls::File::Key => key_option,
                tls::File::Certificate => &options::NOVA_CLIENT_CERT,
                tls::File::Authorities => &options::NOVA_CA_CERT,
            };
            reader.refuse(option, fault.to_string());
        }
    }
    client
}
