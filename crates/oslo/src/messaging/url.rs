//! `transport_url`, read as oslo.messaging reads it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const MAX_BYTES: usize = 16 << 10;
const DEFAULT_PORT: u16 = 5672;
const DEFAULT_ACCOUNT: &str = "guest";

/// `rabbit://user:password@host:port,user:password@host:port/vhost?option=value`
#[derive(Clone, PartialEq, Eq)]
pub struct TransportUrl {
    hosts: Vec<Host>,
    virtual_host: String,
    query: Vec<(String, String)>,
}

/// One broker, with credentials of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: String,
    pub port: u16,
    pub user: String,
    pub password: Password,
}

/// A secret that does not print.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(String);

/// Why a URL was refused. It quotes nothing: any part of a broken URL may be a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("only RabbitMQ is supported: write rabbit://USER:PASSWORD@HOST:PORT/VHOST")]
    Scheme,
    #[error(
        "host number {0} is not HOST, HOST:PORT or [IPV6]:PORT; \
         in a password, write , as %2C"
    )]
    Host(usize),
    #[error(
        "there is an @ after the hosts; in a password or virtual host, \
         write / as %2F, ? as %3F, # as %23 and @ as %40"
    )]
    Unescaped,
    #[error("it ends in a comment, which counts as part of the value; give it a line of its own")]
    Comment,
    #[error(
        "there is white space around a user, a host or the virtual host; \
         remove it, or write %20 where a space is meant"
    )]
    Blank,
    #[error(
        "the indented line below it counts as part of the virtual host; \
         remove the leading white space"
    )]
    SwallowedLine,
    #[error("it is longer than 16 KiB; list fewer hosts")]
    TooLong,
}

impl TransportUrl {
    /// The brokers as written; never empty.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    pub fn virtual_host(&self) -> &str {
        &self.virtual_host
    }

    /// Overrides of `[oslo_messaging_rabbit]` options. A repeated key's values are joined by commas.
    pub fn query(&self) -> &[(String, String)] {
        &self.query
    }
}

impl Default for TransportUrl {
    fn default() -> Self {
        Self {
            hosts: vec![Host::default()],
            virtual_host: "/".into(),
            query: Vec::new(),
        }
    }
}

impl Default for Host {
    fn default() -> Self {
        Self {
            name: "localhost".into(),
            port: DEFAULT_PORT,
            user: DEFAULT_ACCOUNT.into(),
            password: Password(DEFAULT_ACCOUNT.into()),
        }
    }
}

impl Password {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for TransportUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        if text.len() > MAX_BYTES {
            return Err(UrlError::TooLong);
        }
        if has_comment(text) {
            return Err(UrlError::Comment);
        }
        let spans_lines = text.trim().contains('\n');
        // Python's URL parser drops these, which lets a host list span lines of a file.
        let text = text.trim().replace(['\t', '\r', '\n'], "");
        let (scheme, rest) = text.split_once("://").ok_or(UrlError::Scheme)?;
        if !matches!(scheme.to_ascii_lowercase().as_str(), "rabbit" | "kombu") {
            return Err(UrlError::Scheme);
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if tail.contains('@') {
            return Err(UrlError::Unescaped);
        }
        let (tail, _fragment) = split(tail, '#');
        let (path, query) = split(tail, '?');
        let path = path.strip_prefix('/').unwrap_or(path);
        if spans_lines && path.contains(['=', ' ', '[']) {
            return Err(UrlError::SwallowedLine);
        }
        if is_padded(path) || authority.split(',').any(has_padded_part) {
            return Err(UrlError::Blank);
        }

        let mut hosts = Vec::new();
        for entry in authority.split(',').filter(|entry| !entry.is_empty()) {
            // A later host with a user but no password is the tail of a password with a comma.
            let torn = !hosts.is_empty()
                && (entry.rsplit_once('@')).is_some_and(|(login, _)| !login.contains(':'));
            match parse_host(entry) {
                Some(host) if !torn => hosts.push(host),
                _ => return Err(UrlError::Host(hosts.len() + 1)),
            }
        }
        if hosts.is_empty() {
            hosts.push(Host::default());
        }
        Ok(Self {
            hosts,
            virtual_host: decode_or(path, "/"),
            query: parse_query(query),
        })
    }
}

fn has_comment(text: &str) -> bool {
    // The first password may hold anything.
    let hosts = text.split_once("://").map_or(text, |(_, rest)| rest);
    let login = hosts
        .find(['@', '/'])
        .filter(|&end| hosts[end..].starts_with('@'));
    let rest = &hosts[login.unwrap_or(0)..];
    // After a tab or a line break, which are dropped, `#` starts a fragment and does no harm.
    let starts_one = |(blank, mark): (char, char)| {
        blank.is_whitespace() && (mark == ';' || mark == '#' && !blank.is_control())
    };
    rest.chars().zip(rest.chars().skip(1)).any(starts_one)
}

fn is_padded(text: &str) -> bool {
    text.trim() != text
}

fn has_padded_part(entry: &str) -> bool {
    let (login, address) = entry.rsplit_once('@').unwrap_or(("", entry));
    is_padded(split(login, ':').0) || is_padded(address)
}

fn parse_host(entry: &str) -> Option<Host> {
    let (login, address) = entry.rsplit_once('@').unwrap_or(("", entry));
    let (user, password) = split(login, ':');
    let (name, port) = if let Some(bracketed) = address.strip_prefix('[') {
        match bracketed.split_once(']')? {
            (name, "") => (name, None),
            (name, port) => (name, Some(port.strip_prefix(':')?)),
        }
    } else {
        match address.split_once(':') {
            Some((name, port)) if !port.contains(':') => (name, Some(port)),
            _ => (address, None),
        }
    };
    let (unscoped, _zone) = split(name, '%');
    if name.contains([' ', '[', ']']) || name.contains(':') && unscoped.parse::<Ipv6Addr>().is_err()
    {
        return None;
    }
    let port = port.map(str::parse).transpose().ok()?;
    Some(Host {
        name: if name.is_empty() { "localhost" } else { name }.into(),
        port: port.filter(|&port| port != 0).unwrap_or(DEFAULT_PORT),
        user: decode_or(user, DEFAULT_ACCOUNT),
        password: Password(decode_or(password, DEFAULT_ACCOUNT)),
    })
}

fn parse_query(query: &str) -> Vec<(String, String)> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for pair in query.replace('+', " ").split('&') {
        let (key, value) = split(pair, '=');
        if value.is_empty() {
            continue;
        }
        let (key, value) = (decode_or(key, ""), decode_or(value, ""));
        match pairs.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => *values = format!("{values},{value}"),
            None => pairs.push((key, value)),
        }
    }
    pairs
}

fn split(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn decode_or(text: &str, default: &str) -> String {
    if text.is_empty() {
        return default.into();
    }
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The address alone.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]:{}", self.name, self.port)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}

/// For people: passwords are masked and the query is left out.
impl fmt::Display for TransportUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lead = "rabbit://";
        for host in &self.hosts {
            write!(f, "{lead}{}:****@{host}", host.user)?;
            lead = ",";
        }
        match self.virtual_host.as_str() {
            "/" => f.write_str("/"),
            name => write!(f, "/{name}"),
        }
    }
}

impl fmt::Debug for TransportUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("****")
    }
}
