//! The agent's connections to its own host, and what Nova and the power supply do there.

use std::net::Ipv4Addr;

use agent::{
    BridgeEvent, BridgeIdentity, ConnectionId, DatabaseEvent, Event, NetfilterEvent,
    NetfilterRequest,
};
use netfilter::Edit;
use openflow::{FlowMod, InstalledFlow};
use ovsdb::{Transaction, Update};

use super::meters::lacks_meter;
use super::{BridgeDefect, Driver, INTEGRATION, Link, PHYSICAL, Service, UPLINK, World};
use crate::models::cloud::{HERE, Port};
use crate::models::database::{Atom, Database};
use crate::models::iptables::{self, Iptables};
use crate::models::switch::Vlans;

const DEAD_VLAN: i64 = 4095;

impl World {
    /// `isolated` puts the port on the dead VLAN, as os-vif does if it is asked to.
    pub fn plug(&mut self, number: u64, isolated: bool) {
        let Some(port) = self.server.cloud.ports.get(&number).cloned() else {
            return;
        };
        if port.is_subport || self.database.find("Bridge", INTEGRATION).is_none() {
            return;
        }
        // Some guests have no Linux bridge, as with vhost-user.
        let prefix = if self.setup.driver == Driver::Hybrid && port.is_guest && number % 4 != 3 {
            "qvo"
        } else {
            "tap"
        };
        let name = format!("{prefix}{:.11}", port.id().to_string());
        self.unplug(number);
        tracing::info!("port {number} is plugged as {name}, isolated: {isolated}");
        self.switch.create_device(&name);
        let bridge = self.bridge_for(number);
        let (row, interface) = self.database.add_port(&bridge, &name);
        let ids = [
            ("iface-id", port.id().to_string()),
            ("attached-mac", port.mac().to_string()),
        ];
        self.database.set(
            interface,
            "external_ids",
            ids.map(|(key, value)| Atom::Pair(key.into(), value)),
        );
        if isolated && bridge == INTEGRATION {
            self.database.set(row, "tag", [Atom::Number(DEAD_VLAN)]);
            self.database.set(row, "trunks", [Atom::Number(DEAD_VLAN)]);
            self.database
                .set(row, "vlan_mode", [Atom::Text("trunk".into())]);
        }
        self.guests.insert(name, number);
        self.record.replugged.insert(number);
        self.database_changed();
    }

    /// os-vif makes a trunk's bridge, and then adds the guest's port.
    fn bridge_for(&mut self, number: u64) -> String {
        let Some(trunk) = self.server.cloud.trunks.get(&number) else {
            return INTEGRATION.into();
        };
        let name = trunk.bridge();
        if self.database.find("Bridge", &name).is_none() {
            self.database.add_bridge(&name);
            self.database_changed();
        }
        name
    }

    /// Creates a port here, in the group that has the rules, and plugs it.
    pub fn boot(&mut self, number: u64, network: usize) {
        let address = Ipv4Addr::from_bits(0x0a00_0001 + number as u32);
        self.server.create_port(Port {
            groups: [0].into(),
            ..Port::new(number, network, address, HERE)
        });
        self.plug(number, true);
    }

    pub fn unplug(&mut self, number: u64) {
        let Some(name) = self.name_of(number) else {
            return;
        };
        tracing::info!("port {number} is unplugged");
        self.guests.remove(&name);
        self.switch.devices.remove(&name);
        self.database.delete("Port", &name);
        self.record.replugged.insert(number);
        self.database_changed();
        if let Some(trunk) = self.server.cloud.trunks.get(&number) {
            let (bridge, subports) = (trunk.bridge(), trunk.subports.keys());
            self.record.replugged.extend(subports);
            // Older releases of os-vif leave the bridge, and none removes its ends on br-int.
            if self.rng.bool() {
                tracing::info!("{bridge} is deleted");
                self.exercise("a trunk bridge that os-vif deletes");
                self.database.delete("Bridge", &bridge);
                self.database_changed();
            }
        }
    }

    /// Deletes a guest's device or makes it anew, and leaves its rows as they are.
    pub fn set_device(&mut self, number: u64, present: bool) {
        let Some(name) = self.name_of(number) else {
            return;
        };
        tracing::info!("the device of port {number} is there: {present}");
        self.switch.devices.remove(&name);
        if present {
            self.switch.create_device(&name);
        }
        self.record.replugged.insert(number);
        self.database_changed();
    }

    /// Whether the port, or the guest whose subport it is, was taken from under the agent.
    pub fn was_replugged(&self, number: u64) -> bool {
        let (replugged, trunk) = (&self.record.replugged, self.server.cloud.trunk_of(number));
        replugged.contains(&number) || trunk.is_some_and(|trunk| replugged.contains(&trunk.parent))
    }

    /// The VLAN that ovs-vswitchd has the port on, unless that is the dead one.
    pub fn tag_of(&self, number: u64) -> Option<u16> {
        match self.switch.port(&self.name_of(number)?)?.1.vlans {
            Vlans::Access(tag) => Some(tag),
            Vlans::Trunk(_) => None,
        }
    }

    pub fn name_of(&self, number: u64) -> Option<String> {
        self.guests
            .iter()
            .find(|(_, other)| **other == number)
            .map(|(name, _)| name.clone())
    }

    pub fn create_physical_bridge(&mut self) {
        self.database.delete("Bridge", PHYSICAL);
        self.database.add_bridge(PHYSICAL);
        self.database.add_port(PHYSICAL, UPLINK);
        self.reconfigure();
    }

    pub fn stop_switch(&mut self) {
        tracing::info!("ovs-vswitchd stops");
        self.switch.stop();
        self.record.switch_upset = true;
        self.lose_bridges(|_, _| true);
    }

    pub fn start_switch(&mut self) {
        if std::mem::take(&mut self.switch.stopped) {
            tracing::info!("ovs-vswitchd starts");
            self.reconfigure();
            self.connect_soon();
        }
    }

    /// Only the disk survives.
    pub fn lose_power(&mut self) {
        self.kill_agent();
        tracing::info!("the host loses power");
        self.boots += 1;
        self.just_booted = true;
        self.switch.lose_power();
        self.switch.create_device(UPLINK);
        self.iptables = Iptables::default();
        self.record.switch_upset = true;
    }

    pub fn database_changed(&mut self) {
        self.publish();
        if !std::mem::replace(&mut self.reconfiguring, true) {
            let delay = self.latency() + self.up_to(20);
            self.after(delay, |world| {
                world.reconfiguring = false;
                world.reconfigure();
            });
        }
    }

    /// A hand's deletions take effect at once: ovs-vswitchd hears of them when the agent does.
    pub fn reconfigure(&mut self) {
        if self.switch.stopped {
            return self.publish();
        }
        let dialling = |world: &Self| {
            Vec::from_iter(
                world
                    .switch
                    .bridges
                    .values()
                    .map(|bridge| (bridge.serial, bridge.has_controller)),
            )
        };
        let before = dialling(self);
        if self.switch.reconfigure(&mut self.database) {
            self.record.changed = true;
            for bridge in self.switch.bridges.values() {
                let ports = bridge
                    .ports
                    .values()
                    .map(|port| format!("{}:{} {:?}", port.ofport, port.name, port.vlans));
                tracing::debug!("{} has {}", bridge.name, Vec::from_iter(ports).join(", "));
            }
        }
        self.publish();
        if dialling(self) != before {
            self.lose_bridges(|world, link| world.bridge_behind(link).is_none());
            self.connect_soon();
        }
    }

    pub(super) fn connect_database(&mut self) {
        if self.process().database.is_none() && !self.is_out(Service::Database) {
            self.process().database = Some((self.open(), Database::default()));
            self.send_changes(Update::snapshot);
        }
    }

    pub(super) fn lose_database(&mut self) {
        if let Some((link, _)) = self
            .process
            .as_mut()
            .and_then(|process| process.database.take())
        {
            self.hang_up(link, Event::Database(DatabaseEvent::Lost));
        }
    }

    fn publish(&mut self) {
        self.send_changes(Update::delta);
    }

    fn send_changes(&mut self, read: fn(&str) -> Result<Update, ovsdb::Error>) {
        let Some((link, sent)) = self
            .process
            .as_mut()
            .and_then(|process| process.database.as_mut())
        else {
            return;
        };
        let Some(text) = self.database.changes_since(sent) else {
            return;
        };
        *sent = self.database.clone();
        let ports = self
            .switch
            .bridges
            .values()
            .flat_map(|bridge| bridge.ports.values());
        let serials = ports.map(|port| port.serial).collect();
        let link = *link;
        self.send(link, move |world| {
            tracing::trace!("OVSDB tells the agent {text}");
            world.process().ports_seen = serials;
            world.tell(Event::Database(DatabaseEvent::Update(read(&text).unwrap())));
        });
    }

    pub(super) fn transact(&mut self, transaction: Transaction) {
        let operations: Vec<_> = transaction.into_operations().collect();
        self.note_write(|| format!("to OVSDB {}", serde_json::json!(operations)));
        let Some((link, _)) = self.process().database else {
            return;
        };
        self.write(link, move |world| {
            let outcome = world.database.transact(&operations);
            tracing::debug!("OVSDB ends the transaction: {outcome:?}");
            world.database_changed();
            world.send(link, |world| {
                world.tell(Event::Database(DatabaseEvent::Transacted(outcome)))
            });
        });
    }

    pub(super) fn connect_bridges(&mut self) {
        if self.switch.stopped || self.is_out(Service::OpenFlow) {
            return;
        }
        let connected = Vec::from_iter(self.process().bridges.values().map(|(_, serial)| *serial));
        let waiting = self
            .switch
            .bridges
            .values()
            .filter(|bridge| bridge.has_controller && !connected.contains(&bridge.serial));
        let waiting = Vec::from_iter(
            waiting.map(|bridge| (bridge.name.clone(), bridge.serial, bridge.datapath_id)),
        );
        for (name, serial, datapath_id) in waiting {
            if self.has_defect(&name, BridgeDefect::DoesNotConnect) {
                continue;
            }
            let link = self.open();
            self.process().bridges.insert(link, (name.clone(), serial));
            self.reply(
                link,
                BridgeEvent::Connected(BridgeIdentity {
                    datapath_id,
                    local_port: Some(name),
                }),
            );
        }
    }

    fn has_defect(&self, bridge: &str, defect: BridgeDefect) -> bool {
        bridge == PHYSICAL && self.defects.physical_bridge == Some(defect)
    }

    /// Makes the physical bridge fail from now on, or (`None`) mends it.
    pub fn set_bridge_defect(&mut self, defect: Option<BridgeDefect>) {
        tracing::info!("the physical bridge's defect: {defect:?}");
        self.defects.physical_bridge = defect;
        self.lose_bridges(|world, link| {
            (world.bridge_behind(link)).is_some_and(|(name, _)| name == PHYSICAL)
        });
        self.connect_soon();
    }

    pub(super) fn lose_bridges(&mut self, which: impl Fn(&Self, Link) -> bool) {
        let links = self
            .process
            .iter()
            .flat_map(|process| process.bridges.keys().copied());
        for link in Vec::from_iter(links.filter(|&link| which(self, link))) {
            self.process().bridges.remove(&link);
            let closed = BridgeEvent::Closed {
                reason: "the simulation cut it".into(),
            };
            self.hang_up(link, Event::Bridge(ConnectionId(link.0), closed));
        }
    }

    /// The name and the serial of the bridge that dialled in, if it still runs.
    pub(super) fn bridge_behind(&self, link: Link) -> Option<(String, u64)> {
        let (name, serial) = self.process.as_ref()?.bridges.get(&link)?;
        (self.switch.bridges.get(name)?.serial == *serial).then(|| (name.clone(), *serial))
    }

    pub(super) fn reply(&mut self, link: Link, event: BridgeEvent) {
        self.send(link, move |world| {
            world.tell(Event::Bridge(ConnectionId(link.0), event))
        });
    }

    /// What a flow monitor says of a hand's change: the flow, or that it may have missed some.
    pub fn flows_disturbed(&mut self, bridge: &str, flow: InstalledFlow) {
        let mut links = self.process.iter().flat_map(|process| &process.bridges);
        if let Some((&link, _)) = links.find(|(_, (name, _))| name == bridge) {
            let flow = Some(flow).filter(|flow| flow.hard_timeout == 0 && self.rng.bool());
            self.reply(link, BridgeEvent::Disturbed(flow));
        }
    }

    pub(super) fn dump(&mut self, link: Link) {
        self.send(link, move |world| {
            let Some((name, _)) = world.bridge_behind(link) else {
                return;
            };
            let flows = Vec::from_iter(world.switch.bridges[&name].flows.iter().cloned());
            tracing::debug!("{name} dumps {} flows", flows.len());
            world.reply(link, BridgeEvent::Dumped(flows));
        });
    }

    pub(super) fn flush_zone(&mut self, link: Link, zone: u16) {
        self.record.flushed_zones.push(zone);
        self.write(link, move |world| {
            world.switch.zones.remove(&zone);
            let delay = world.defects.flush_time;
            world.after(delay, move |world| {
                world.reply(link, BridgeEvent::ZoneFlushed)
            });
        });
    }

    pub(super) fn commit(&mut self, link: Link, changes: Vec<FlowMod>) {
        let Some((name, serial)) = self.bridge_behind(link) else {
            return;
        };
        self.note_write(|| format!("to {name}: {}", digest(&changes)));
        let ports_seen = self.process().ports_seen.clone();
        self.write(link, move |world| {
            if world.has_defect(&name, BridgeDefect::RejectsFlows) {
                let (index, reason) = (0, "it takes no flows".into());
                return world.reply(link, BridgeEvent::Rejected { index, reason });
            }
            let rejected = world.chance(world.weather.rejected_bundles);
            let Some(bridge) = world
                .switch
                .bridges
                .get_mut(&name)
                .filter(|bridge| bridge.serial == serial)
            else {
                return;
            };
            if let Some(index) = changes.iter().position(|it| lacks_meter(bridge, it)) {
                let reason = "there is no such meter".into();
                return world.reply(link, BridgeEvent::Rejected { index, reason });
            }
            let additions = (0..changes.len())
                .filter(|&index| rejected && matches!(changes[index], FlowMod::Add { .. }));
            if let Some(index) = world.rng.choice(Vec::from_iter(additions)) {
                world.record.writes_failed = true;
                // The agent cannot stop what the switch refuses to drop.
                if let FlowMod::Add { flow, cookie } = changes[index].clone()
                    && flow.actions.is_empty()
                {
                    let place = (name, flow.key.clone());
                    let refused = InstalledFlow {
                        flow,
                        cookie,
                        idle_timeout: 0,
                        hard_timeout: 0,
                    };
                    world.record.meddling.flows.insert(place, Some(refused));
                }
                return world.reply(
                    link,
                    BridgeEvent::Rejected {
                        index,
                        reason: "the table is full".into(),
                    },
                );
            }
            tracing::debug!("{name} applies {} changes", changes.len());
            for key in changes.iter().flat_map(|change| bridge.flows.apply(change)) {
                world.record.meddling.flows.remove(&(name.clone(), key));
            }
            bridge.flows.delete_learned();
            if name == INTEGRATION {
                world.answered_for.extend(ports_seen);
            }
            world.record.changed = true;
            world.reply(link, BridgeEvent::Committed);
        });
    }

    pub(super) fn run_iptables(&mut self, request: NetfilterRequest) {
        let link = self.process().netfilter;
        match request {
            NetfilterRequest::Read => self.send(link, move |world| {
                let event = Event::Netfilter(NetfilterEvent::Read(Ok(world.iptables.snapshot())));
                world.send(link, |world| world.tell(event));
            }),
            NetfilterRequest::Apply(edits) => {
                self.note_write(|| {
                    format!(
                        "to iptables: {:?}",
                        Vec::from_iter(edits.iter().map(Edit::to_string))
                    )
                });
                let stages = iptables::stages(&edits).into_iter();
                self.run_stage(link, edits, stages);
            }
            // The model's iptables keeps no connections.
            NetfilterRequest::Sweep { .. } => self.send(link, move |world| {
                let event = NetfilterEvent::Swept(Ok(Some(netfilter::SweepSummary::default())));
                world.send(link, |world| world.tell(Event::Netfilter(event)));
            }),
            NetfilterRequest::LastSweep | NetfilterRequest::Close => {}
        }
    }

    fn run_stage(
        &mut self,
        link: Link,
        edits: Vec<Edit>,
        mut stages: std::vec::IntoIter<Vec<Edit>>,
    ) {
        let end = move |world: &mut Self, edits, outcome| {
            tracing::debug!("iptables ends the batch: {outcome:?}");
            world.send(link, |world| {
                world.tell(Event::Netfilter(NetfilterEvent::Applied(edits, outcome)))
            });
        };
        let Some(stage) = stages.next() else {
            return end(self, edits, Ok(()));
        };
        let boots = self.boots;
        self.write(link, move |world| {
            let outcome = match (
                world.chance(world.weather.failed_iptables),
                world.rng.bool(),
            ) {
                _ if world.boots != boots => return,
                (true, true) => Err(netfilter::Error::Unavailable("the helper died".into())),
                (true, false) => Err(netfilter::Error::Refused("out of memory".into())),
                (false, _) => world.iptables.apply(stage, world.setup.features.ipv6),
            };
            match outcome {
                Ok(changed) => {
                    world.record.changed |= changed;
                    world.run_stage(link, edits, stages);
                }
                Err(error) => {
                    world.record.writes_failed = true;
                    end(world, edits, Err(error));
                }
            }
        });
    }

    pub(super) fn note_write(&mut self, describe: impl Fn() -> String) {
        tracing::debug!("the agent writes {:.1500}", describe());
        if let Some(writes) = &mut self.record.writes {
            writes.push(describe());
        }
    }
}

fn digest(changes: &[FlowMod]) -> String {
    let shown = changes.iter().take(8).map(FlowMod::to_string);
    format!(
        "{} changes: {}",
        changes.len(),
        Vec::from_iter(shown).join("; ")
    )
}
