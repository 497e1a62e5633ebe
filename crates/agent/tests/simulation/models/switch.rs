//! ovs-vswitchd: the bridges as they forward, which is not yet as the database says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use openflow::{Action, Flow, InstalledFlow, Match, Meter, MeterId, OfPort};
use ovsdb::Uuid;

use super::database::{Atom, Database, ROOT};
use super::flows::Flows;

const LOCAL_OFPORT: i64 = 65534;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// A network device. One that is made anew under the same name has another number.
    Device(u64),
    Patch(String),
    Tunnel(IpAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Vlans {
    Access(u16),
    /// Empty for all of them.
    Trunk(Vec<u16>),
}

impl Vlans {
    pub fn carry(&self, vlan: u16) -> bool {
        match self {
            Self::Access(own) => *own == vlan,
            Self::Trunk(vlans) => vlans.is_empty() || vlans.contains(&vlan),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub ofport: u32,
    pub kind: Kind,
    pub vlans: Vlans,
    /// Names this stay of this interface on this ofport.
    pub serial: u64,
    /// It came on a VLAN, or on an ofport for which there may be flows.
    pub came_exposed: bool,
    /// It is still on the VLAN that it was on when there were no flows for it.
    pub has_old_tag: bool,
    interface: Uuid,
}

#[derive(Clone)]
pub struct Bridge {
    pub name: String,
    /// Names this run of the bridge.
    pub serial: u64,
    pub datapath_id: u64,
    pub has_controller: bool,
    pub ports: BTreeMap<u32, Port>,
    pub flows: Flows,
    pub meters: BTreeMap<MeterId, Meter>,
    /// It starts with a flow that sends everything to NORMAL.
    is_standalone: bool,
    row: Uuid,
    last_ofport: u32,
    used_ofports: BTreeSet<u32>,
}

impl Bridge {
    /// Returns the flows that went with it.
    pub fn delete_meter(&mut self, id: MeterId) -> Vec<InstalledFlow> {
        self.meters.remove(&id);
        let users = Vec::from_iter(self.flows.using(id).cloned());
        for user in &users {
            self.flows.put(&user.flow.key, None);
        }
        users
    }
}

#[derive(Clone, Default)]
pub struct Switch {
    pub stopped: bool,
    pub bridges: BTreeMap<String, Bridge>,
    /// The kernel's network devices.
    pub devices: BTreeMap<String, u64>,
    /// Gives out the lowest free ofport, as `ofport_request` can make it.
    pub reuses_ofports: bool,
    /// The network whose connections each conntrack zone holds.
    pub zones: BTreeMap<u16, usize>,
    serials: u64,
}

impl Switch {
    pub fn port(&self, name: &str) -> Option<(&Bridge, &Port)> {
        self.bridges.values().find_map(|bridge| {
            Some((
                bridge,
                bridge.ports.values().find(|port| port.name == name)?,
            ))
        })
    }

    pub fn create_device(&mut self, name: &str) {
        self.serials += 1;
        self.devices.insert(name.into(), self.serials);
    }

    /// Ports keep their ofports, and the count of new ones starts over.
    pub fn stop(&mut self) {
        self.stopped = true;
        for bridge in self.bridges.values_mut() {
            self.serials += 1;
            bridge.serial = self.serials;
            bridge.flows = first_flows(bridge.is_standalone);
            bridge.last_ofport = 0;
            bridge.meters.clear();
            bridge
                .ports
                .values_mut()
                .for_each(|port| port.has_old_tag = true);
        }
    }

    pub fn lose_power(&mut self) {
        *self = Self {
            stopped: true,
            serials: self.serials,
            ..Self::default()
        };
    }

    /// Applies the database, and writes back ofports and `cur_cfg`. Returns whether any port changed.
    pub fn reconfigure(&mut self, database: &mut Database) -> bool {
        let mut before = std::mem::take(&mut self.bridges);
        let mut changed = false;
        for row in database.children(ROOT, "bridges") {
            let name = database.text(row, "name").to_owned();
            let found = before.remove(&name).filter(|bridge| bridge.row == row);
            let mut bridge = found.unwrap_or_else(|| self.new_bridge(database, row));
            let has_controller = !database.get(row, "controller").is_empty();
            if std::mem::replace(&mut bridge.has_controller, has_controller) != has_controller {
                bridge.flows = Flows::default();
            }
            bridge.is_standalone = is_standalone(database, row);
            changed |= self.attach_ports(database, &mut bridge);
            database.set(
                row,
                "datapath_id",
                [Atom::Text(format!("{:016x}", bridge.datapath_id))],
            );
            self.bridges.insert(name, bridge);
        }
        database.set(ROOT, "cur_cfg", database.get(ROOT, "next_cfg").clone());
        changed
    }

    fn new_bridge(&mut self, database: &Database, row: Uuid) -> Bridge {
        self.serials += 1;
        let is_standalone = is_standalone(database, row);
        Bridge {
            name: database.text(row, "name").into(),
            serial: self.serials,
            datapath_id: row.as_u64_pair().1,
            has_controller: false,
            ports: BTreeMap::new(),
            flows: first_flows(is_standalone),
            is_standalone,
            meters: BTreeMap::new(),
            row,
            last_ofport: 0,
            used_ofports: BTreeSet::new(),
        }
    }

    fn attach_ports(&mut self, database: &mut Database, bridge: &mut Bridge) -> bool {
        let before = std::mem::take(&mut bridge.ports);
        let mut newcomers = Vec::new();
        for row in database.children(bridge.row, "ports") {
            let interface = database.children(row, "interfaces")[0];
            let name = database.text(row, "name").to_owned();
            let Some(kind) = self.kind(database, interface) else {
                let ofport = if name == bridge.name {
                    LOCAL_OFPORT
                } else {
                    -1
                };
                database.set(interface, "ofport", [Atom::Number(ofport)]);
                continue;
            };
            let vlans = match (
                database.text(row, "vlan_mode"),
                database.numbers(row, "tag").next(),
            ) {
                ("" | "access", Some(tag)) => Vlans::Access(tag as u16),
                _ => Vlans::Trunk(
                    database
                        .numbers(row, "trunks")
                        .map(|vlan| vlan as u16)
                        .collect(),
                ),
            };
            let is_same = |old: &&Port| {
                old.interface == interface && (old.kind == kind || !matches!(kind, Kind::Device(_)))
            };
            match before.values().find(is_same) {
                Some(old) => drop(bridge.ports.insert(
                    old.ofport,
                    Port {
                        kind,
                        has_old_tag: old.has_old_tag && old.vlans == vlans,
                        vlans,
                        ..old.clone()
                    },
                )),
                None => newcomers.push((name, interface, kind, vlans)),
            }
        }
        // At start, interfaces get back the ofports that the database has for them.
        let recorded = |database: &Database, interface| {
            let ofport = database.numbers(interface, "ofport").next()?;
            u32::try_from(ofport).ok().filter(|_| before.is_empty())
        };
        newcomers.sort_by_key(|(_, interface, ..)| recorded(database, *interface).is_none());
        for (name, interface, kind, vlans) in newcomers {
            let ofport = recorded(database, interface).unwrap_or_else(|| {
                let first = if self.reuses_ofports {
                    1
                } else {
                    bridge.last_ofport + 1
                };
                bridge.last_ofport = (first..u32::MAX)
                    .find(|ofport| !bridge.ports.contains_key(ofport))
                    .unwrap();
                bridge.last_ofport
            });
            database.set(interface, "ofport", [Atom::Number(ofport.into())]);
            self.serials += 1;
            let has_old_tag = matches!(vlans, Vlans::Access(_));
            let came_exposed = !bridge.used_ofports.insert(ofport) || has_old_tag;
            let port = Port {
                name,
                ofport,
                kind,
                vlans,
                serial: self.serials,
                came_exposed,
                has_old_tag,
                interface,
            };
            bridge.ports.insert(ofport, port);
        }
        bridge.ports != before
    }

    fn kind(&self, database: &Database, interface: Uuid) -> Option<Kind> {
        let option = |key| database.value(interface, "options", key);
        match database.text(interface, "type") {
            "internal" => None,
            "" => self
                .devices
                .get(database.text(interface, "name"))
                .copied()
                .map(Kind::Device),
            "patch" => Some(Kind::Patch(option("peer")?.into())),
            "vxlan" => Some(Kind::Tunnel(option("remote_ip")?.parse().ok()?)),
            other => panic!("interfaces of type {other} are not modelled"),
        }
    }
}

fn is_standalone(database: &Database, bridge: Uuid) -> bool {
    database.text(bridge, "fail_mode") != "secure"
}

fn first_flows(is_standalone: bool) -> Flows {
    let mut flows = Flows::default();
    if is_standalone {
        let normal = Flow::new(0, 0, Match::any(), [Action::Output(OfPort::NORMAL)]);
        flows.add(normal, 0, 0);
    }
    flows
}
