//! Each port's packets, bytes and connections.

use std::collections::BTreeMap;

use agent::Attachment;
use agent::health::ConntrackTable;
use plan::{BridgeId, Enforcer};

use super::{Inspector, aside, text};
use crate::admin::protocol::{PortTraffic, Traffic};

impl Inspector {
    pub async fn traffic(&self, with_connections: bool) -> Result<Traffic, String> {
        let ports = self.read(|it| it.attachments()).await?;
        let counted = self
            .switch(BridgeId::Integration)
            .await?
            .count_ports()
            .await
            .map_err(text)?;
        let devices = aside(procfs::net::dev_status).await?.map_err(text)?;
        let seconds = self.started.elapsed().as_secs_f64();
        let counted = BTreeMap::from_iter(counted.into_iter().map(|it| (it.port, it)));
        let (mut connections, mut notes) = (BTreeMap::new(), Vec::new());
        for table in [ConntrackTable::Kernel, ConntrackTable::Userspace] {
            let tracked = ports
                .iter()
                .filter(|it| it.filter.is_some_and(|it| it.1 == Some(table)));
            let tracked = Vec::from_iter(tracked.filter(|_| with_connections));
            match self.connections(table, &tracked).await {
                Ok(counts) => connections.extend(tracked.iter().map(|it| it.id).zip(counts)),
                Err(why) => notes.push(format!("Connections are not counted: {why}.")),
            }
        }
        let ports = ports.iter().filter_map(|port| {
            // Behind a Linux bridge, the switch sees only what iptables lets through.
            let of_tap = port.tap.and_then(|tap| devices.get(tap.as_str()));
            let of_tap = of_tap.map(|it| {
                [
                    [it.recv_packets, it.recv_bytes],
                    [it.sent_packets, it.sent_bytes],
                ]
            });
            let of_switch = counted.get(&port.ofport?).map(|it| {
                [
                    [it.received_packets, it.received_bytes],
                    [it.sent_packets, it.sent_bytes],
                ]
            });
            // What the host receives, the guest has sent.
            let [sent, received] = of_tap.or(of_switch)?;
            Some(PortTraffic {
                port: port.id,
                sent,
                received,
                connections: connections.get(&port.id).copied(),
            })
        });
        Ok(Traffic {
            seconds,
            ports: ports.collect(),
            notes,
        })
    }

    /// Flows keep a network's connections in one zone, so a port's are told by its addresses.
    async fn connections(
        &self,
        table: ConntrackTable,
        ports: &[&Attachment],
    ) -> Result<Vec<u64>, String> {
        if ports.is_empty() {
            return Ok(Vec::new());
        }
        let keys = |port: &Attachment| {
            let zone = port
                .vlan
                .filter(|_| port.filter.is_some_and(|it| it.0 == Enforcer::Flows));
            let addresses = port.addresses.iter();
            Vec::from_iter(addresses.filter_map(|&address| Some((zone?.tag(), address))))
        };
        let mut by_address =
            BTreeMap::from_iter(ports.iter().flat_map(|it| keys(it)).map(|it| (it, 0)));
        let (mut by_zone, mut guests) = (BTreeMap::new(), BTreeMap::new());
        if table == ConntrackTable::Kernel {
            let counts = self
                .iptables
                .connections(by_address.keys().copied().collect())
                .await?;
            by_address.extend(
                counts
                    .by_address
                    .into_iter()
                    .map(|(zone, address, count)| ((zone, address), count)),
            );
            by_zone = counts.by_zone;
            if ports.iter().any(|it| it.tap.is_some()) {
                guests = self.iptables.guests().await?;
            }
        } else {
            let vswitchd = self.vswitchd.clone();
            by_address = aside(move || {
                let listed = vswitchd.each_connection(|zone, addresses| {
                    for address in addresses {
                        by_address
                            .entry((zone, address))
                            .and_modify(|count| *count += 1);
                    }
                });
                listed.map(|()| by_address)
            })
            .await??;
        }
        let count = |port: &&Attachment| {
            let own_zone = port
                .tap
                .and_then(|tap| by_zone.get(&guests.get(&tap)?.zone?));
            let shared = keys(port)
                .into_iter()
                .filter_map(|key| by_address.get(&key));
            shared.chain(own_zone).sum()
        };
        Ok(ports.iter().map(count).collect())
    }
}
