//! The live migrations that this host takes part in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{MacAddr, PortId, SegmentId, SegmentType};

use crate::engine::tracked::{Stale, Tracked};
use crate::port::local_vlans::LocalVlans;
use crate::{LocalVlan, Planner};

/// Which end of a migration this host is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationEnd {
    Source,
    Target,
}

/// A port's migration, from its announcement until the other hosts have heard where the port is.
#[derive(Clone, Debug, PartialEq)]
pub struct Migration {
    pub end: MigrationEnd,
    /// The host at the other end.
    pub other_host: String,
    pub mac: MacAddr,
    pub segment: SegmentId,
    /// Whether the target's binding is the active one.
    pub is_activated: bool,
    /// Whether the target has stopped sending by the source.
    pub is_direct: bool,
}

#[derive(Default)]
pub(crate) struct Migrations {
    pub by_segment: Tracked<SegmentId, BTreeMap<PortId, Migration>>,
    /// The tunnel addresses of the hosts at the other ends.
    pub endpoints: Tracked<String, IpAddr>,
}

impl Migrations {
    /// A source passes frames on after its guest has gone, so the segment keeps its VLAN.
    pub fn set(
        &mut self,
        id: PortId,
        new: Option<Migration>,
        vlans: &mut LocalVlans,
        stale: &mut Stale,
    ) {
        let mut segments = self.by_segment.untracked().values();
        let old = segments.find_map(|it| it.get(&id)).cloned();
        if old == new {
            return;
        }
        for (migration, is_present) in [(old, false), (new, true)] {
            let Some(migration) = migration else { continue };
            let segment = migration.segment;
            if migration.end == MigrationEnd::Source {
                vlans.retain(segment, is_present);
            }
            let ports = self.by_segment.untracked().get(&segment);
            let mut ports = ports.cloned().unwrap_or_default();
            ports.remove(&id);
            ports.extend(is_present.then_some((id, migration)));
            (self.by_segment).set(segment, (!ports.is_empty()).then_some(ports), stale);
        }
    }
}

impl Planner {
    fn tunnelled_migrations(&self) -> impl Iterator<Item = (LocalVlan, &Migration)> {
        let segments = self.facts.migrations.by_segment.untracked().iter();
        let tunnelled = segments.filter_map(|(segment, ports)| {
            let vlan = *self.facts.vlans.by_segment.untracked().get(segment)?;
            let segment_type = &self.segment_on(vlan)?.segment_type;
            matches!(segment_type, SegmentType::Tunnel { .. }).then_some((vlan, ports))
        });
        tunnelled.flat_map(|(vlan, ports)| ports.values().map(move |it| (vlan, it)))
    }

    /// The hosts whose tunnel addresses the plan needs.
    pub fn migration_hosts(&self) -> BTreeSet<&str> {
        let migrations = self.tunnelled_migrations();
        migrations.map(|(_, it)| &*it.other_host).collect()
    }

    /// What [`crate::Fact::Endpoint`] has told.
    pub fn endpoints(&self) -> &BTreeMap<String, IpAddr> {
        self.facts.migrations.endpoints.untracked()
    }

    /// Whether a guest that has left may be sending by this host. A new planner would have no port
    /// to find its VLAN by.
    pub fn is_sending_on(&self) -> bool {
        self.tunnelled_migrations()
            .any(|(_, it)| it.end == MigrationEnd::Source && it.is_activated && !it.is_direct)
    }

    /// Whether a guest is migrating to this host on a tunnelled segment's VLAN.
    pub fn expects_guest(&self, vlan: LocalVlan) -> bool {
        self.tunnelled_migrations()
            .any(|(on, it)| on == vlan && it.end == MigrationEnd::Target && !it.is_activated)
    }
}
