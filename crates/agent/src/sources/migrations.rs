//! Following the live migrations that this host takes part in, until every host has had time to
//! hear where the guest is.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use model::{FdbEntries, FdbEntry, Known, Port, PortId};
use neutron::Notification;
use plan::{DETOUR_SECONDS, Fact, Migration, MigrationEnd, Planner};

use super::source::{Shared, Source};
use crate::support::context::{StepContext, Timer};

// These count from when the server shows the guest's ports ACTIVE on the target.
/// A stock agent takes a moment to make its tunnel to the target.
const TARGET_DETOURS: Duration = Duration::from_secs(3);
const SOURCE_FLOODS: Duration = Duration::from_secs(4);
const SOURCE_RELAYS: Duration = Duration::from_secs(DETOUR_SECONDS as u64 + 5);
/// The source's down report comes within this time.
const TARGET_LISTENS: Duration = Duration::from_secs(60);
/// From the activation, or from when the guest's port was unplugged on the source.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A guest's interface, with the subports behind it.
struct Interface {
    end: MigrationEnd,
    other_host: String,
    /// Each is kept in the cache. `None` until its segment is known.
    ports: BTreeMap<PortId, Option<Migration>>,
    /// When the target no longer sends by the source, and when the migration is forgotten.
    detour: Timer,
    expires: Timer,
    /// A subport does not wait for the others: once it is announced, hosts soon drop the source.
    subport_detours: BTreeMap<PortId, Timer>,
    /// The ports that l2population has placed on this host, which can be seconds before they are ACTIVE.
    heard_of: BTreeSet<PortId>,
}

#[derive(Default)]
pub(super) struct Migrations {
    interfaces: BTreeMap<PortId, Interface>,
    /// What the planner has been told.
    told: BTreeMap<PortId, Migration>,
}

/// This host's end of the port's migration and the host at the other, before the activation.
fn announced<'a>(port: &'a Port, host: &str) -> Option<(MigrationEnd, &'a str)> {
    let active = port.active_binding()?;
    if !port.device_owner.is_compute() {
        None
    } else if port.migrating_from() == Some(host) {
        Some((MigrationEnd::Source, active.migrating_to.as_deref()?))
    } else {
        (port.is_migrating_to(host)).then_some((MigrationEnd::Target, &active.host))
    }
}

fn home(port: &Port) -> Option<&str> {
    Some(&port.active_binding()?.host)
}

/// The endpoints at which these entries have the port.
fn hosts_of(port: &Port, tables: &[FdbEntries]) -> impl Iterator<Item = IpAddr> {
    let tables = tables.iter().filter(|it| it.network == port.network);
    let entries = tables.flat_map(|it| &it.entries);
    let own = entries.filter(|it| matches!(it.1, FdbEntry::Unicast(mac, _) if mac == port.mac));
    own.map(|it| it.0)
}

impl Interface {
    /// A source's subports lose their patch pairs with the guest, and are still relayed to.
    fn keep_ports(&mut self, id: PortId, is_activated: bool, shared: &mut Shared<'_>) {
        let mut ports = BTreeSet::from_iter(shared.planner.trunked_with(id));
        let is_wired = !ports.insert(id);
        if is_wired && !is_activated {
            for (port, _) in self.ports.extract_if(.., |port, _| !ports.contains(port)) {
                shared.objects.release_port(port);
            }
        }
        for port in ports {
            self.ports.entry(port).or_insert_with(|| {
                shared.objects.keep_port(port);
                None
            });
        }
    }

    /// Whether the server has the port on the target, or beyond. `None` if it has it nowhere.
    fn has_moved(&self, port: &Port, host: &str) -> Option<bool> {
        let is_here = home(port)? == host;
        Some(is_here == (self.end == MigrationEnd::Target))
    }

    /// Returns whether it is still to be followed.
    fn follow(&mut self, id: PortId, shared: &mut Shared<'_>, cx: &mut StepContext) -> bool {
        let host = shared.host;
        let Some(parent) = shared.objects.cache.port(id) else {
            return false;
        };
        let has_moved = self.has_moved(parent, host);
        if has_moved == Some(false) && announced(parent, host).is_none() {
            return false;
        }
        let (is_activated, parents_home) =
            (has_moved == Some(true), home(parent).map(String::from));
        self.keep_ports(id, is_activated, shared);
        let (detour, expires) = match self.end {
            MigrationEnd::Source => (SOURCE_FLOODS, SOURCE_RELAYS),
            MigrationEnd::Target => (TARGET_DETOURS, TARGET_LISTENS),
        };
        let (mut is_up, parent_id) = (is_activated, id);
        for (&id, migration) in &mut self.ports {
            let port = shared.objects.cache.port(id);
            let has_arrived =
                port.is_none_or(|it| it.active && home(it) == parents_home.as_deref());
            is_up &= has_arrived;
            let own_detour = self.subport_detours.entry(id).or_default();
            let is_direct = self.detour.has_expired(cx) || own_detour.has_expired(cx);
            if is_activated && (has_arrived || self.heard_of.contains(&id)) && id != parent_id {
                if !own_detour.is_set() {
                    *own_detour = cx.timer(detour);
                }
            } else if !is_direct {
                own_detour.stop();
            }
            // A port has no segment while it is bound anew.
            let segment = port.and_then(|it| Some(it.segment(host)?.id));
            let segment = migration.as_ref().map(|it| it.segment).or(segment);
            *migration = port.zip(segment).map(|(port, segment)| Migration {
                end: self.end,
                other_host: self.other_host.clone(),
                mac: port.mac,
                segment,
                is_activated,
                is_direct,
            });
        }
        let is_source = self.end == MigrationEnd::Source;
        if is_up && !self.detour.is_set() {
            (self.detour, self.expires) = (cx.timer(detour), cx.timer(expires));
        } else if is_activated || (is_source && !shared.statuses.is_plugged(id)) {
            self.expires.expire_by(cx.now + LONGEST_WAIT, cx);
        } else {
            self.expires.stop();
        }
        !self.expires.has_expired(cx)
    }

    fn release(&self, shared: &mut Shared<'_>) {
        (self.ports.keys()).for_each(|&port| shared.objects.release_port(port));
    }
}

impl Source for Migrations {
    fn port_changed(
        &mut self,
        id: PortId,
        port: &Known<Port>,
        shared: &Shared<'_>,
        _: &mut StepContext,
    ) {
        let Some((end, other_host)) = port.value().and_then(|it| announced(it, shared.host)) else {
            return;
        };
        let old = self.interfaces.remove(&id);
        let interface = Interface {
            end,
            other_host: other_host.to_owned(),
            ports: old.map(|it| it.ports).unwrap_or_default(),
            detour: Timer::default(),
            expires: Timer::default(),
            subport_detours: BTreeMap::new(),
            heard_of: BTreeSet::new(),
        };
        self.interfaces.insert(id, interface);
    }

    fn notified(&mut self, cast: &Notification, shared: &mut Shared<'_>, _: &mut StepContext) {
        let own = shared
            .planner
            .config()
            .tunnels
            .as_ref()
            .map(|it| it.local_ip);
        let here = (self.interfaces.values_mut()).filter(|it| it.end == MigrationEnd::Target);
        for Interface {
            ports, heard_of, ..
        } in here
        {
            for port in ports.keys().filter_map(|&id| shared.objects.cache.port(id)) {
                match cast {
                    Notification::FdbAdd(added)
                        if hosts_of(port, added).any(|it| Some(it) == own) =>
                    {
                        heard_of.insert(port.id);
                    }
                    // A stock agent removes a MAC's entry whichever host the removal names, so the
                    // source's down report would take the target's entry with it.
                    Notification::FdbRemove(removed)
                        if port.is_active_on(shared.host)
                            && hosts_of(port, removed).next().is_some() =>
                    {
                        shared.statuses.report_again(port.id);
                    }
                    _ => {}
                }
            }
        }
    }

    fn derive_facts(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        let is_over = |id: &PortId, it: &mut Interface| !it.follow(*id, shared, cx);
        for (_, interface) in Vec::from_iter(self.interfaces.extract_if(.., is_over)) {
            interface.release(shared);
        }
        let ports = self.interfaces.values().flat_map(|it| &it.ports);
        let mut now = BTreeMap::from_iter(ports.filter_map(|(&id, it)| Some((id, it.as_ref()?))));
        now.retain(|_, it| it.end == MigrationEnd::Source || !it.is_direct);
        let ids = self.told.keys().chain(now.keys());
        for id in Vec::from_iter(ids.copied()) {
            let migration = now.get(&id).copied();
            if self.told.get(&id) != migration {
                // A down report would have the other hosts stop sending here. Until the
                // activation, a subport closes only for reasons of its own.
                let relays = migration.is_some_and(|it| {
                    it.end == MigrationEnd::Source
                        && (it.is_activated || self.interfaces.contains_key(&id))
                });
                shared.statuses.withhold_down(id, relays);
                self.told.remove(&id);
                self.told.extend(migration.map(|it| (id, it.clone())));
                cx.learn(Fact::Migration(id, migration.cloned()));
            }
        }
    }

    fn replay(&mut self, _: &Planner, _: &mut Shared<'_>, cx: &mut StepContext) {
        let told = self.told.iter();
        (cx.facts).extend(told.map(|(&id, it)| Fact::Migration(id, Some(it.clone()))));
    }
}
