//! Where the other hosts are: the full mesh, or l2population's forwarding entries.

mod endpoints;
mod fdb_sync;
mod leaving_hosts;
mod missing_fdb;
mod previews;
mod tunnel_sync;

use model::FdbEntries;
use neutron::{Notification, topics};
use plan::{Config, Fact, Planner};

use self::endpoints::Endpoints;
use self::fdb_sync::FdbSync;
use self::leaving_hosts::LeavingHosts;
use self::missing_fdb::MissingFdbDetector;
use self::previews::Previews;
use self::tunnel_sync::TunnelSync;
use super::resync::Resync;
use super::source::{Shared, Source};
use crate::support::answer::Answer;
use crate::support::context::StepContext;

pub(super) struct Tunnels {
    endpoints: Endpoints,
    tunnel_sync: TunnelSync,
    fdb_sync: FdbSync,
    missing: MissingFdbDetector,
    previews: Previews,
    leaving: LeavingHosts,
}

impl Tunnels {
    pub fn new() -> Self {
        Self {
            endpoints: Endpoints::default(),
            tunnel_sync: TunnelSync::new(),
            fdb_sync: FdbSync::default(),
            missing: MissingFdbDetector::default(),
            previews: Previews::new(),
            leaving: LeavingHosts::default(),
        }
    }
}

impl Source for Tunnels {
    fn topics(&self, config: &Config) -> Vec<String> {
        let mut names = vec![topics::TUNNEL_UPDATE.into(), topics::TUNNEL_DELETE.into()];
        if config.l2_population() {
            names.push(topics::L2POPULATION.into());
        }
        names
    }

    fn notified(&mut self, cast: &Notification, shared: &mut Shared<'_>, cx: &mut StepContext) {
        let fdb = &mut self.fdb_sync;
        match cast {
            Notification::Push(objects) => {
                for object in &objects.0 {
                    self.missing.pushed(object, shared.host, shared.planner, cx);
                }
            }
            &Notification::TunnelUpdate(peer) => self.tunnel_sync.heard(peer, true, cx),
            &Notification::TunnelDelete(peer) => {
                self.endpoints.deleted(peer.address);
                self.tunnel_sync.heard(peer, false, cx);
            }
            Notification::FdbTables(tables) => {
                for table in tables {
                    fdb.table_came(table.clone(), &mut self.endpoints, shared.planner, cx);
                }
            }
            Notification::FdbAdd(all) => {
                for added in all {
                    self.leaving.came_back(added, cx);
                    fdb.heard(added.network, Fact::FdbAdd(added.clone()), cx);
                }
            }
            Notification::FdbRemove(all) => {
                let is_here = |it: &&FdbEntries| {
                    (shared.planner.fdb_vlan_of(it.network, &it.segment_type)).is_some()
                };
                for removal in all.iter().filter(is_here) {
                    let at_once = self.leaving.delay(removal, cx);
                    fdb.heard(removal.network, Fact::FdbRemove(at_once), cx);
                }
            }
            Notification::FdbUpdate(all) => all
                .iter()
                .for_each(|it| fdb.heard(it.network, Fact::FdbUpdate(it.clone()), cx)),
            _ => {}
        }
    }

    fn answered(&mut self, answer: &Answer, shared: &mut Shared<'_>, cx: &mut StepContext) {
        self.tunnel_sync.answered(answer, &mut self.endpoints, cx);
        if (self.previews).answered(answer, &mut self.endpoints, shared, cx) {
            self.tunnel_sync.register();
        }
        self.fdb_sync
            .remote_ports_pulled(answer, &mut self.endpoints, shared, cx);
        self.fdb_sync.down_ports_pulled(
            answer,
            &mut self.endpoints,
            &mut self.tunnel_sync,
            shared.planner,
            cx,
        );
    }

    fn derive_facts(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        while let Some(removal) = self.leaving.take_due(cx) {
            (self.fdb_sync).heard(removal.network, Fact::FdbRemove(removal), cx);
        }
        let (needed, told) = (shared.planner.migration_hosts(), shared.planner.endpoints());
        if self.endpoints.seek(needed.iter().copied()) {
            self.tunnel_sync.register();
        }
        for host in needed.iter().copied().chain(told.keys().map(|it| &**it)) {
            let address = self.endpoints.of(host).filter(|_| needed.contains(host));
            if told.get(host) != address.as_ref() {
                cx.learn(Fact::Endpoint(host.to_owned(), address));
            }
        }
    }

    fn step(&mut self, shared: &mut Shared<'_>, cx: &mut StepContext) {
        for vlan in self.missing.step(shared.planner, cx) {
            self.fdb_sync.mark_stale(vlan);
        }
        // The server announces a port at the tunnel address that it has from our state report.
        if shared.is_registered {
            self.tunnel_sync.step(shared.planner.config(), cx);
            self.fdb_sync.step(&self.endpoints, shared, cx);
            if self.endpoints.are_known() {
                self.previews.step(shared, cx);
            }
        }
    }

    fn reset_backoff(&mut self) {
        self.tunnel_sync.reset_backoff();
        self.previews.reset_backoff();
    }

    fn resync(&mut self, resync: Resync, shared: &mut Shared<'_>, _: &mut StepContext) {
        let planner = shared.planner;
        match resync {
            Resync::OwnPolicy => self.fdb_sync.start_over(),
            Resync::Rest => {
                self.fdb_sync.start_over();
                planner
                    .fdb_vlans()
                    .for_each(|vlan| self.fdb_sync.mark_stale(vlan));
                // Only the full mesh depends on the announcements that a gap may have lost.
                if !planner.config().l2_population() {
                    self.tunnel_sync.register();
                }
            }
            Resync::Audit => self
                .missing
                .audit(planner)
                .for_each(|vlan| self.fdb_sync.mark_stale(vlan)),
            Resync::Registration => self.tunnel_sync.register(),
        }
    }

    /// With another endpoint all is asked for again, and the switch keeps its flows meanwhile.
    fn replay(&mut self, old: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {
        let (old, new) = (old.config(), shared.planner.config());
        if !new.has_endpoint_of(old) {
            *self = Self::new();
        }
        self.tunnel_sync.replay(cx);
        if let (Some(old), Some(new)) = (&old.tunnels, &new.tunnels)
            && !new.types.is_subset(&old.types)
        {
            self.tunnel_sync.register();
        }
    }

    fn replay_by_vlan(&mut self, old: &Planner, shared: &mut Shared<'_>, cx: &mut StepContext) {
        if !shared.planner.config().has_endpoint_of(old.config()) {
            return;
        }
        cx.facts
            .extend(old.complete_fdb_tables().map(Fact::FdbTable));
        // Addresses are kept only for the ARP responder.
        if shared.planner.config().arp_responder() && !old.config().arp_responder() {
            for vlan in old.fdb_vlans() {
                self.fdb_sync.mark_stale(vlan);
            }
        }
    }
}
