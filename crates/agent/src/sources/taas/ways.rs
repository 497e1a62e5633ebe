//! What copies need to travel between hosts: the other host's address, and a key that no network has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{Known, Network, Peer, SegmentType, TapKey, TunnelType};
use neutron::api::{Filter, Reply, Request};
use neutron::{Body, Object, ResourceType};
use plan::TunnelConfig;

use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::support::job::Job;

const KEYS_PER_PULL: usize = 100;

pub(super) struct Ways {
    pub addresses: BTreeMap<String, IpAddr>,
    /// Whether `tunnel_sync` has answered in this run.
    pub has_listing: bool,
    /// Hosts for whose sake it was called. It writes to every agent, so each is asked about once.
    sought: BTreeSet<String>,
    /// By type of tunnel. `None` is for this host's first.
    listings: Job<Option<TunnelType>>,
    pub free_keys: BTreeMap<TapKey, BTreeSet<TunnelType>>,
    /// The keys that taps of this host travel under.
    keys: BTreeSet<TapKey>,
    pulls: Job<TapKey>,
    pub is_changed: bool,
}

/// The keys of a network's segments that a tap could have too.
fn keys_of(object: &Object) -> Vec<(TapKey, TunnelType)> {
    let Body::Registered(_, object) = &object.body else {
        return Vec::new();
    };
    let network = object.and_then(|it| it.downcast::<Network>());
    let segments = network.value().into_iter().flat_map(|it| &it.segments);
    let keys = segments.filter_map(|segment| match segment.segment_type {
        Ok(SegmentType::Tunnel { kind, key }) => Some((key.try_into().ok()?, kind)),
        _ => None,
    });
    keys.collect()
}

impl Ways {
    pub fn new() -> Self {
        Self {
            addresses: BTreeMap::new(),
            has_listing: false,
            sought: BTreeSet::new(),
            listings: Job::new(1),
            free_keys: BTreeMap::new(),
            keys: BTreeSet::new(),
            pulls: Job::new(1),
            is_changed: false,
        }
    }

    pub fn need(&mut self, hosts: &BTreeSet<&str>, keys: BTreeSet<TapKey>) {
        self.sought.retain(|host| hosts.contains(&**host));
        for &host in hosts.iter().filter(|it| !it.is_empty()) {
            if !self.addresses.contains_key(host) && self.sought.insert(host.to_owned()) {
                self.list();
            }
        }
        keys.difference(&self.keys)
            .for_each(|&it| self.pulls.add(it));
        self.free_keys.retain(|key, _| keys.contains(key));
        self.keys = keys;
    }

    pub fn list(&mut self) {
        if !self.listings.is_busy() {
            self.listings.add(None);
        }
    }

    pub fn check_keys(&mut self) {
        self.keys.iter().for_each(|&key| self.pulls.add(key));
    }

    pub fn endpoint_deleted(&mut self, address: IpAddr) {
        for (host, _) in self.addresses.extract_if(.., |_, it| *it == address) {
            self.sought.remove(&host);
            self.is_changed = true;
        }
    }

    /// A host that was missed may be the one that has come. Asking announces this host in turn, so
    /// it is done only for the type whose list will have the newcomer.
    pub fn endpoint_announced(
        &mut self,
        Peer { kind, address }: Peer,
        types: &BTreeSet<TunnelType>,
    ) {
        let is_missing = |host: &String| !self.addresses.contains_key(host);
        if types.contains(&kind)
            && self.sought.iter().any(is_missing)
            && !self.addresses.values().any(|it| *it == address)
        {
            self.listings.add(Some(kind));
        }
    }

    /// Every agent hears of a new network, long before it has a port anywhere.
    pub fn network_pushed(&mut self, object: &Object) {
        for (key, kind) in keys_of(object)
            .into_iter()
            .filter(|it| self.keys.contains(&it.0))
        {
            self.is_changed |= (self.free_keys.get_mut(&key)).is_some_and(|it| it.remove(&kind));
            self.pulls.add(key);
        }
        if matches!(object.body, Body::Registered(_, Known::Absent)) {
            let taken = self
                .free_keys
                .iter()
                .filter(|it| it.1.len() < TunnelType::ALL.len());
            taken.for_each(|(&key, _)| self.pulls.add(key));
        }
    }

    pub fn reset_backoff(&mut self) {
        self.listings.reset_backoff();
        self.pulls.reset_backoff();
    }

    pub fn step(&mut self, config: &TunnelConfig, cx: &mut StepContext) {
        if let Some(&first) = config.types.first()
            && let Some(batch) = self.listings.take(cx, 1, |_| true)
        {
            let (kind, address) = (batch.first().flatten().unwrap_or(first), config.local_ip);
            (self.listings).call(batch, (), Request::TunnelSync { kind, address }, cx);
        }
        if let Some(batch) = self.pulls.take(cx, KEYS_PER_PULL, |_| true) {
            let request = Request::Pull {
                kind: ResourceType::Network,
                version: None,
                filter: Filter::SegmentationIds(batch.items().map(|it| it.get().into()).collect()),
            };
            self.pulls.call(batch, (), request, cx);
        }
    }

    pub fn answered(&mut self, answer: &Answer, cx: &mut StepContext) {
        // Whoever asked for it.
        if let Ok(Reply::Tunnels(endpoints)) = &answer.result {
            let named = endpoints
                .iter()
                .filter_map(|it| Some((it.host.clone()?, it.address)));
            self.addresses.extend(named);
            (self.has_listing, self.is_changed) = (true, true);
        }
        match (self.listings.finish(answer.id), &answer.result) {
            (Some((batch, ())), Err(error)) => {
                tracing::warn!("Cannot look up the hosts of taps: {error}");
                self.listings.retry(batch, error.blame(), cx);
            }
            (Some(_), Ok(_)) => {
                for host in self
                    .sought
                    .iter()
                    .filter(|it| !self.addresses.contains_key(*it))
                {
                    tracing::warn!(
                        "Tap flows to or from host {host:?} copy nothing: the server lists no tunnel endpoint for it. Compare the two hosts' [agent] tunnel_types"
                    );
                }
            }
            (None, _) => {}
        }
        let Some((batch, ())) = self.pulls.finish(answer.id) else {
            return;
        };
        let networks = match answer.read(Reply::try_as_objects_ref) {
            Ok(networks) => networks,
            Err(error) => {
                tracing::warn!("Cannot check that no network has a tap service's key: {error}");
                return self.pulls.retry(batch, error.blame(), cx);
            }
        };
        self.pulls.succeeded();
        let taken = BTreeSet::from_iter(networks.0.iter().flat_map(keys_of));
        // A key that waits again was named by a push, which may be newer than this answer.
        for &key in batch.items().filter(|it| !self.pulls.is_waiting(it)) {
            let free = TunnelType::ALL
                .into_iter()
                .filter(|&it| !taken.contains(&(key, it)));
            self.free_keys.insert(key, free.collect());
            self.is_changed = true;
        }
    }
}
