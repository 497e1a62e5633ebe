//! What plugged ports ask of the plans of other owners.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use neutron::{GroupId, MacAddr, SegmentId};
use openflow::OfPort;

use crate::{Enforcer, LocalVlan, PortName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Group(GroupId, Enforcer),
    /// The port may have MACs behind it that the server does not know.
    Promiscuous(SegmentId, OfPort),
    /// The port stays on this VLAN as it was found, until the server says what it is.
    Held(LocalVlan),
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

    pub fn promiscuous(&self, segment: SegmentId) -> impl Iterator<Item = OfPort> {
        let range =
            Use::Promiscuous(segment, OfPort(0))..=Use::Promiscuous(segment, OfPort(u32::MAX));
        self.counts.range(range).filter_map(|(what, _)| match what {
            Use::Promiscuous(_, ofport) => Some(*ofport),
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
