//! Who wants which multicast groups.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use openflow::OfPort;

use crate::facts::Stale;
use crate::{LocalVlan, Owner};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listener {
    Port(OfPort),
    /// All of a network that is beyond this host.
    Uplink(LocalVlan),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Interest {
    Groups(BTreeSet<IpAddr>),
    /// It is a multicast router, or its groups are not all known.
    Everything {
        /// Its IGMP and MLD messages are not to be copied to the agent.
        muted: bool,
    },
}

#[derive(Default)]
pub(crate) struct Listeners {
    interests: BTreeMap<Listener, (LocalVlan, Interest)>,
    members: BTreeMap<(LocalVlan, IpAddr), BTreeSet<Listener>>,
}

impl Listeners {
    pub fn set(
        &mut self,
        listener: Listener,
        new: Option<(LocalVlan, Interest)>,
        stale: &mut Stale,
    ) {
        let old = super::replace(&mut self.interests, listener, new.clone());
        for (vlan, interest) in old.iter().chain(&new) {
            if let Interest::Everything { .. } = interest {
                stale.owners.insert(Owner::Network(*vlan));
            }
        }
        let [old, new] = [old, new].map(|interest| match interest {
            Some((vlan, Interest::Groups(groups))) => {
                groups.into_iter().map(|group| (vlan, group)).collect()
            }
            _ => BTreeSet::new(),
        });
        for &key in old.symmetric_difference(&new) {
            let members = self.members.entry(key).or_default();
            if !members.remove(&listener) {
                members.insert(listener);
            } else if members.is_empty() {
                self.members.remove(&key);
            }
            stale.owners.insert(Owner::Multicast(key.0, key.1));
        }
    }

    pub fn members(&self, vlan: LocalVlan, group: IpAddr) -> Option<&BTreeSet<Listener>> {
        self.members.get(&(vlan, group))
    }

    /// Those that get every group, each with whether it is muted. None of them is a group's member.
    pub fn of_everything(&self, vlan: LocalVlan) -> BTreeMap<Listener, bool> {
        let interests = self.interests.iter();
        let all = interests.filter_map(|(&listener, interest)| match *interest {
            (on, Interest::Everything { muted }) if on == vlan => Some((listener, muted)),
            _ => None,
        });
        all.collect()
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        let groups = self.members.keys();
        groups.map(|&(vlan, group)| Owner::Multicast(vlan, group))
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(ofport) => write!(f, "ofport {}", ofport.0),
            Self::Uplink(vlan) => write!(f, "the uplink of {vlan}"),
        }
    }
}
