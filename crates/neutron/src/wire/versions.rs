//! Which version of each resource type to pull, subscribe to and report.
//!
//! A pull that names no version is answered in the server's own, so ordinary pulls are the probe.
//! Until an object of a type has been seen, every version that this agent reads is subscribed to
//! and none is reported: the server always pushes its own, and reporting one that is too new would
//! break its pushes to other agents.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::resource_type::{ResourceType, Version};
use super::topics;

/// While servers are upgraded one by one, an old one must not be asked to push the new version.
const UPGRADE_SETTLING: Duration = Duration::from_secs(30 * 60);

fn newest_readable(kind: ResourceType) -> Version {
    Version(1, *kind.readable_minors().end())
}

#[derive(Debug)]
struct Agreement {
    chosen: Version,
    servers_own: Version,
    newer_since: Option<Instant>,
    /// The next pull is a probe, even if its answer may be too new to read.
    in_doubt: bool,
}

#[derive(Debug, Default)]
pub struct Versions(BTreeMap<ResourceType, Agreement>);

impl Versions {
    /// Whether objects in `version` can be read.
    pub fn reads(kind: ResourceType, version: Version) -> bool {
        version <= newest_readable(kind)
    }

    /// Takes note of the version in which a pull that named none was answered.
    pub fn probed(&mut self, kind: ResourceType, servers_own: Version, now: Instant) {
        let best = servers_own.min(newest_readable(kind));
        let fresh = || Agreement {
            chosen: best,
            servers_own,
            newer_since: None,
            in_doubt: false,
        };
        let agreement = self.0.entry(kind).or_insert_with(fresh);
        agreement.servers_own = servers_own;
        agreement.in_doubt = false;
        if best <= agreement.chosen
            || now >= *agreement.newer_since.get_or_insert(now) + UPGRADE_SETTLING
        {
            *agreement = fresh();
        }
    }

    /// Makes the next pull a probe again, without changing what is subscribed to.
    pub fn probe_again(&mut self) {
        for agreement in self.0.values_mut() {
            agreement.in_doubt = true;
        }
    }

    pub fn is_agreed(&self, kind: ResourceType) -> bool {
        self.0.contains_key(&kind)
    }

    /// The version that a pull must name, if the server's own is too new to read.
    pub fn for_pull(&self, kind: ResourceType) -> Option<Version> {
        let agreement = self.0.get(&kind).filter(|agreement| !agreement.in_doubt)?;
        (!Self::reads(kind, agreement.servers_own)).then(|| newest_readable(kind))
    }

    /// Whether the server pushes some chosen version only because it is reported.
    pub fn trails_server(&self) -> bool {
        self.0
            .values()
            .any(|agreement| agreement.chosen < agreement.servers_own)
    }

    pub fn to_report(&self) -> BTreeMap<ResourceType, Version> {
        self.0
            .iter()
            .map(|(&kind, agreement)| (kind, agreement.chosen))
            .collect()
    }

    /// The fanout topics to subscribe to for `kinds`.
    pub fn topics(&self, kinds: &[ResourceType]) -> BTreeSet<String> {
        let mut topics = BTreeSet::new();
        for &kind in kinds {
            let versions: Vec<_> = match self.0.get(&kind) {
                // Its own version too, in case the older one's report has lapsed on the server.
                Some(agreement) if Self::reads(kind, agreement.servers_own) => {
                    vec![agreement.chosen, agreement.servers_own]
                }
                Some(agreement) => vec![agreement.chosen],
                None => kind
                    .readable_minors()
                    .map(|minor| Version(1, minor))
                    .collect(),
            };
            topics.extend(versions.into_iter().map(|it| topics::pushes(kind, it)));
        }
        topics
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ResourceType::Port;

    fn port_topics(versions: &Versions) -> Vec<String> {
        versions.topics(&[Port]).into_iter().collect()
    }

    #[test]
    fn nothing_is_reported_before_the_server_is_known() {
        let versions = Versions::default();
        assert!(versions.to_report().is_empty());
        assert_eq!(port_topics(&versions).len(), 5);
        assert_eq!(versions.for_pull(Port), None);
    }

    #[test]
    fn the_newest_version_that_both_know_is_chosen() {
        for (servers, chosen, pulled) in
            [(7, 7, None), (11, 11, None), (14, 11, Some(Version(1, 11)))]
        {
            let mut versions = Versions::default();
            versions.probed(Port, Version(1, servers), Instant::now());
            assert_eq!(versions.to_report()[&Port], Version(1, chosen));
            assert_eq!(
                port_topics(&versions),
                [format!("neutron-vo-Port-1.{chosen}")]
            );
            assert_eq!(versions.for_pull(Port), pulled);
            assert_eq!(versions.trails_server(), servers > chosen);
        }
    }

    #[test]
    fn probing_again_changes_no_subscription() {
        for servers in [10, 14] {
            let mut versions = Versions::default();
            versions.probed(Port, Version(1, 9), Instant::now());
            versions.probed(Port, Version(1, servers), Instant::now());
            let topics = port_topics(&versions);
            versions.probe_again();
            assert_eq!(
                (port_topics(&versions), versions.for_pull(Port)),
                (topics, None)
            );
        }
    }

    #[test]
    fn an_upgrade_is_followed_once_no_old_server_answers() {
        let start = Instant::now();
        let mut versions = Versions::default();
        for (minute, servers, reported) in [
            (0, 9, 9),
            (1, 10, 9),
            (20, 9, 9),
            (35, 10, 9),
            (65, 10, 10),
            (66, 8, 8),
        ] {
            versions.probed(
                Port,
                Version(1, servers),
                start + Duration::from_secs(minute * 60),
            );
            assert_eq!(
                versions.to_report()[&Port],
                Version(1, reported),
                "minute {minute}"
            );
        }
    }
}
