//! What plugged ports ask of the plans of other owners.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use neutron::{GroupId, MacAddr, SegmentId};
use openflow::OfPort;

use crate::features::firewall::switching::Kind;
use crate::{Enforcer, LocalVlan, PortName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Group(GroupId, Enforcer),
    /// The port takes part in its network's switching.
    Switched(SegmentId, Kind, OfPort),
    /// The port has this MAC in an address pair.
    Borrowed(SegmentId, MacAddr, OfPort),
    /// Flows filter the port, which is closed but still on this VLAN.
    Closing(LocalVlan),
    /// The port stays on this VLAN as it was found, until the server says what it is.
    Held(LocalVlan),
    /// The port takes its network's multicast from NORMAL, while snooping is on.
    Snooping(SegmentId),
    /// The port is a distributed router's, with this address and MAC.
    Router(SegmentId, IpAddr, MacAddr),
}

#[derive(Default)]
pub(crate) struct Uses {
    by_port: BTreeMap<PortName, Vec<Use>>,
    counts: BTreeMap<Use, usize>,
}

impl Uses {
    pub fn contains(&self, what: Use) -> bool {
        self.counts.contains_key(&what)
    }

    pub fn switched(&self, segment: SegmentId) -> impl Iterator<Item = (Kind, OfPort)> {
        let first = Use::Switched(segment, Kind::Plain, OfPort(0));
        self.counts
            .range(first..)
            .map_while(move |(what, _)| match *what {
                Use::Switched(on, kind, ofport) if on == segment => Some((kind, ofport)),
                _ => None,
            })
    }

    pub fn borrowed(&self, segment: SegmentId) -> impl Iterator<Item = (MacAddr, OfPort)> {
        let first = Use::Borrowed(segment, MacAddr::nil(), OfPort(0));
        self.counts
            .range(first..)
            .map_while(move |(what, _)| match *what {
                Use::Borrowed(on, mac, ofport) if on == segment => Some((mac, ofport)),
                _ => None,
            })
    }

    pub fn routers(&self, segment: SegmentId) -> impl Iterator<Item = (IpAddr, MacAddr)> {
        let first = Use::Router(segment, Ipv4Addr::UNSPECIFIED.into(), MacAddr::nil());
        self.counts
            .range(first..)
            .map_while(move |(what, _)| match *what {
                Use::Router(on, address, mac) if on == segment => Some((address, mac)),
                _ => None,
            })
    }

    /// Returns the uses that began or ended.
    pub fn set(&mut self, port: &PortName, uses: Vec<Use>) -> Vec<Use> {
        let mut changed = Vec::new();
        for &what in &uses {
            let count = self.counts.entry(what).or_default();
            *count += 1;
            changed.extend((*count == 1).then_some(what));
        }
        let before = if uses.is_empty() {
            self.by_port.remove(port)
        } else {
            self.by_port.insert(port.clone(), uses)
        };
        for what in before.into_iter().flatten() {
            match self.counts.get_mut(&what) {
                Some(count) if *count > 1 => *count -= 1,
                _ => changed.extend(self.counts.remove(&what).map(|_| what)),
            }
        }
        changed
    }
}
