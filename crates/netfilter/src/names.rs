//! Names that are checked when they are made or received, and so are safe in a script.

use std::fmt;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub(crate) const PREFIX: &str = "neutron-openvswi-";
/// Accepts what a guest may send before it has an address. The switch checks its MAC.
pub const UNADDRESSED_CHAIN: &str = "unaddressed";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(prefix: IpNet) -> Self {
        match prefix {
            IpNet::V4(_) => Self::V4,
            IpNet::V6(_) => Self::V6,
        }
    }
}

/// In the order that a packet meets them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum Table {
    Raw,
    Nat,
    Filter,
}

impl Table {
    pub(crate) const ALL: [Self; 3] = [Self::Raw, Self::Nat, Self::Filter];
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a valid {1}")]
pub struct BadName(String, &'static str);

/// A name of at most `$longest` bytes, held inline.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $longest:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name([u8; $longest]);

        impl $name {
            pub fn new(text: &str) -> Result<Self, BadName> {
                let plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
                    && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
                if !plain || text.len() > $longest || !$is_valid(text) {
                    return Err(BadName(text.chars().take(64).collect(), $what));
                }
                let mut bytes = [0; $longest];
                bytes[..text.len()].copy_from_slice(text.as_bytes());
                Ok(Self(bytes))
            }

            pub fn as_str(&self) -> &str {
                str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(text: String) -> Result<Self, BadName> {
                Self::new(&text)
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.as_str().to_owned()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

name!(
    /// What follows `neutron-openvswi-` in a chain's name.
    ChainName, "chain name", 11, |_| true
);
name!(
    /// One network interface, never a wildcard.
    Device, "device name", 15, |_| true
);
name!(
    /// `NIPv4` or `NIPv6`, the start of a UUID, and `-n` if the stock agent left it half made, or
    /// `-x` for an [overflow](Self::overflow).
    SetName, "set name", 31, is_set_name
);

const SET_ID_LENGTH: usize = 24;
const OVERFLOW: &str = "-x";

fn is_set_name(text: &str) -> bool {
    let id = text.strip_prefix("NIPv4").or(text.strip_prefix("NIPv6"));
    let id = id.map(|id| (id.strip_suffix("-n").or(id.strip_suffix(OVERFLOW))).unwrap_or(id));
    id.is_some_and(|id| {
        id.len() == SET_ID_LENGTH
            && id
                .bytes()
                .all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    })
}

impl SetName {
    pub fn of(family: Family, uuid: &str) -> Result<Self, BadName> {
        Self::new(&format!(
            "NIP{}{uuid:.SET_ID_LENGTH$}",
            if family == Family::V4 { "v4" } else { "v6" }
        ))
    }

    /// The set for the members that this one has no room for.
    pub(crate) fn overflow(&self) -> Option<Self> {
        Self::new(&format!("{}{OVERFLOW}", self.as_str())).ok()
    }

    /// For an overflow, the set whose overflow it is.
    pub(crate) fn without_overflow(&self) -> Self {
        Self::new(self.as_str().trim_end_matches(OVERFLOW)).unwrap_or(*self)
    }

    pub(crate) fn is_overflow(&self) -> bool {
        self.as_str().ends_with(OVERFLOW)
    }

    pub fn family(&self) -> Family {
        if self.as_str().starts_with("NIPv4") {
            Family::V4
        } else {
            Family::V6
        }
    }
}

impl ChainName {
    pub(crate) fn from_full(text: &str) -> Option<Self> {
        Self::new(text.strip_prefix(PREFIX)?).ok()
    }
}

impl fmt::Display for ChainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Chain {
    pub family: Family,
    pub table: Table,
    pub name: ChainName,
}

/// Each entry chain's table and name, and the shared chain that jumps to it.
const ENTRIES: [(Table, &str, &str); 7] = [
    (Table::Raw, "PREROUTING", "PREROUTING"),
    (Table::Raw, "OUTPUT", "OUTPUT"),
    (Table::Nat, "PREROUTING", "PREROUTING"),
    (Table::Filter, "INPUT", "INPUT"),
    (Table::Filter, "FORWARD", "FORWARD"),
    (Table::Filter, "OUTPUT", "OUTPUT"),
    (Table::Filter, "local", "neutron-filter-top"),
];

impl Chain {
    /// The chain that packets pass on their way to a process of this host.
    pub fn input(family: Family) -> Self {
        Self::known(family, Table::Filter, "INPUT")
    }

    pub fn forward(family: Family) -> Self {
        Self::known(family, Table::Filter, "FORWARD")
    }

    pub fn prerouting(family: Family, table: Table) -> Self {
        Self::known(family, table, "PREROUTING")
    }

    /// The chains that give packets their conntrack zones, IPv4's last.
    pub(crate) fn of_zones() -> [Self; 2] {
        [Family::V6, Family::V4].map(|family| Self::prerouting(family, Table::Raw))
    }

    pub(crate) fn entries() -> impl Iterator<Item = Self> {
        let of = |family| ENTRIES.map(|(table, name, _)| Self::known(family, table, name));
        Family::ALL.into_iter().flat_map(of)
    }

    fn known(family: Family, table: Table, name: &'static str) -> Self {
        let name = ChainName::new(name).expect("the names of built-in chains are valid");
        Self {
            family,
            table,
            name,
        }
    }

    /// For an entry chain, the shared chain that jumps to it.
    pub(crate) fn hook(&self) -> Option<&str> {
        let own = (self.table, self.name.as_str());
        ENTRIES.iter().find(|it| (it.0, it.1) == own).map(|it| it.2)
    }

    pub(crate) fn sibling(self, name: ChainName) -> Self {
        Self { name, ..self }
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = if self.family == Family::V4 { 4 } else { 6 };
        write!(f, "IPv{version} {} chain {}", self.table, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_have_the_stock_agents_names() {
        let name = SetName::of(Family::V6, "0f3c1a52-7d0e-4b7b-9c55-0123456789ab").unwrap();
        assert_eq!(
            (name.as_str(), name.family()),
            ("NIPv60f3c1a52-7d0e-4b7b-9c55-", Family::V6)
        );
        assert!(SetName::new("NIPv60f3c1a52-7d0e-4b7b-9c55--n").is_ok());
    }

    #[test]
    fn no_name_can_carry_script_or_reach_further() {
        for text in [
            "",
            "-F",
            "a b",
            "a\n-F",
            "tap+",
            "a\"",
            "é",
            "a\0",
            "a234567890123456",
        ] {
            assert!(
                Device::new(text).is_err() && ChainName::new(text).is_err(),
                "{text:?}"
            );
        }
        for text in ["blocklist", "NIPv4", "NIPv4KUBE-CLUSTER-IP-xxxxxxxx"] {
            assert!(SetName::new(text).is_err(), "{text:?}");
        }
    }
}
