//! The messages of hosts that do not exist. They are the real server's about one real port, sent
//! again through the real broker with other names and addresses.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use lab::{Mac, Port, json};
use serde_json::Value;

use crate::bus::{Bus, Template};
use crate::scene::{Scene, address};

const HOSTS: u32 = 1000;
/// Above the addresses of local ports.
const FIRST_ADDRESS: usize = 1024;
const L2POPULATION: &str = "q-agent-notifier-l2population-update_fanout";

/// A port on another host.
pub struct Remote {
    pub number: u32,
    pub address: Ipv4Addr,
    pub network: String,
    pub segment: u32,
    pub group: String,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Pushed,
    EntryAdded,
    EntryRemoved,
    Deleted,
}

pub struct Replay {
    bus: Bus,
    /// In the order of [`Kind`].
    templates: [Template; 4],
    /// The texts that stand for the real port, in the order of [`Remote::texts`].
    originals: [String; 8],
}

impl Remote {
    /// A member of the scene's group, with the `index`th address of one of its networks.
    pub fn member(scene: &Scene, number: u32, network: usize, index: u32) -> Self {
        Self {
            number,
            address: address(network, FIRST_ADDRESS + index as usize),
            network: scene.networks[network].id.clone(),
            segment: scene.networks[network].segmentation_id.unwrap_or_default(),
            group: scene.group.clone(),
        }
    }

    pub fn mac(&self) -> Mac {
        let [_, a, b, c] = self.number.to_be_bytes();
        Mac::new(0xfa, 0x16, 0x40, a, b, c)
    }

    fn texts(&self) -> [String; 8] {
        let host = self.number % HOSTS;
        let endpoint = Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 1)) + host);
        [
            format!("{:08x}-0000-4000-8000-000000000000", self.number),
            self.network.clone(),
            self.group.clone(),
            lower(self.mac()),
            quoted(self.address),
            quoted(endpoint),
            quoted(format_args!("remote{}", host)),
            segment(self.segment),
        ]
    }
}

fn lower(mac: Mac) -> String {
    mac.to_string().to_lowercase()
}

/// As a string appears inside the envelope's own.
fn quoted(text: impl std::fmt::Display) -> String {
    format!(r#"\"{text}\""#)
}

fn segment(id: u32) -> String {
    format!(r#"\"segment_id\": {id}"#)
}

impl Replay {
    /// Records the life of a port on the scene's first network.
    pub fn record(scene: &Scene) -> Result<Self> {
        let Scene { cloud, host, .. } = scene;
        let mut bus = Bus::listen(cloud, "Port", &[L2POPULATION])?;
        let (neutron, network) = (cloud.neutron(), &scene.networks[0]);
        let port = host.create_port_with(network, json!({"security_groups": [scene.group]}))?;
        let dummy = host.plug_dummy(&port)?;
        neutron.wait_for_status(&port, "ACTIVE")?;
        scene.quiet()?;
        dummy.unplug()?;
        neutron.wait_for_status(&port, "DOWN")?;
        neutron.delete_port(&port)?;
        let templates = bus.choose(|text, call| kind(&port, text, call).map(|it| it as usize))?;
        let originals = [
            port.id.clone(),
            network.id.clone(),
            scene.group.clone(),
            lower(port.mac),
            quoted(port.ipv4()?),
            quoted(host.local_ip()),
            quoted(host.name()),
            segment(network.segmentation_id.context("no segment")?),
        ];
        scene.quiet()?;
        Ok(Self {
            bus,
            templates,
            originals,
        })
    }

    pub fn send(&self, kind: Kind, port: &Remote) -> Result<()> {
        let template = &self.templates[kind as usize];
        self.bus.send(template, &self.originals, &port.texts())
    }
}

/// None for a message that is no step in the life of this port.
fn kind(port: &Port, text: &str, call: &Value) -> Option<Kind> {
    let arguments = &call["args"];
    let is_active = arguments["resource_list"][0]["versioned_object.data"]["status"] == "ACTIVE";
    match (call["method"].as_str()?, arguments["event_type"].as_str()) {
        _ if !text.contains(&port.id) && !text.contains(&lower(port.mac)) => None,
        ("push", Some("updated")) if is_active => Some(Kind::Pushed),
        ("push", Some("deleted")) => Some(Kind::Deleted),
        ("add_fdb_entries", _) => Some(Kind::EntryAdded),
        ("remove_fdb_entries", _) => Some(Kind::EntryRemoved),
        _ => None,
    }
}
