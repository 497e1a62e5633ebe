//! How ports are attached to this host, for whoever counts or probes their traffic.

use std::net::IpAddr;

use model::{MacAddr, PortId, SegmentType};
use netfilter::Device;
use openflow::OfPort;
use plan::{BridgeId, DatapathType, Enforcer, LocalVlan, PortStatus};

use crate::agent::Agent;
use crate::diagnosis::{BridgeWiring, Cause, Fault, wiring};
use crate::health::ConntrackTable;
use crate::messages::ConnectionId;
use crate::report::State;

#[derive(Clone, Debug)]
pub struct Attachment {
    pub id: PortId,
    pub name: plan::PortName,
    pub ofport: Option<OfPort>,
    pub vlan: Option<LocalVlan>,
    /// The guest's tap, if there is a Linux bridge in front of the port.
    pub tap: Option<Device>,
    /// What filters it, and the table that its connections are in if it is stateful.
    pub filter: Option<(Enforcer, Option<ConntrackTable>)>,
    pub addresses: Vec<IpAddr>,
}

/// A port that forwards, or that an earlier agent left forwarding.
#[derive(Clone, Debug)]
pub struct OpenPort {
    pub attachment: Attachment,
    pub ofport: OfPort,
    pub vlan: LocalVlan,
    pub segment: SegmentType,
    pub port: Option<std::sync::Arc<model::Port>>,
    pub mtu: Option<u32>,
    device: String,
    pub is_waiting: bool,
}

impl OpenPort {
    pub fn label(&self) -> String {
        format!("{} ({})", self.attachment.id, self.device)
    }

    pub fn mac(&self) -> Result<MacAddr, String> {
        let unknown = || format!("the server has not described port {} yet", self.label());
        Ok(self.port.as_ref().ok_or_else(unknown)?.mac)
    }
}

impl Agent {
    pub fn connection(&self, bridge: BridgeId) -> Option<ConnectionId> {
        self.targets.flows.connection(bridge)
    }

    pub fn wiring(&self, id: BridgeId) -> Option<BridgeWiring> {
        let name = self.planner.config().bridge_name(id)?;
        Some(BridgeWiring {
            id,
            name: name.to_owned(),
            connection: self.connection(id),
            ports: wiring::ports_of(name, self.switch.replica(), &self.planner),
        })
    }

    /// The address that the `dhcp` extension offers a port.
    pub fn own_lease(&self, id: PortId) -> Result<Option<std::net::Ipv4Addr>, Fault> {
        let owner = plan::Owner::Port(self.open_port(id)?.attachment.name);
        let mut services = self
            .plans
            .get(&owner)
            .into_iter()
            .flat_map(|it| &it.services);
        Ok(services.find_map(|(_, service)| match service {
            plan::Service::Dhcp(lease) => Some(lease.v4.first()?.address),
            _ => None,
        }))
    }

    pub fn attachments(&self) -> Vec<Attachment> {
        let statuses = self.port_statuses();
        (statuses.filter_map(|(name, status)| self.attachment(name, status))).collect()
    }

    fn attachment(&self, name: &plan::PortName, status: &PortStatus) -> Option<Attachment> {
        let id = status.id?;
        let port = self.planner.port(id);
        let filtered = port.filter(|port| self.planner.groups_of(name, port).is_some());
        let filter = filtered.and_then(|port| {
            let enforcer = self.planner.enforcer_of(name, id)?;
            let table = match (enforcer, self.planner.config().datapath_type) {
                (Enforcer::Flows, DatapathType::Netdev) => ConntrackTable::Userspace,
                _ => ConntrackTable::Kernel,
            };
            let is_stateful = !self.planner.is_stateless(name, port);
            Some((enforcer, is_stateful.then_some(table)))
        });
        let is_bridged = self.planner.enforcer_of(name, id) == Some(Enforcer::Iptables);
        let tap = is_bridged.then(|| Device::new(&format!("tap{:.11}", id.to_string())).ok());
        Some(Attachment {
            id,
            name: name.clone(),
            ofport: status.ofport,
            vlan: self.vlan_of(name),
            tap: tap.flatten(),
            filter,
            addresses: port.map(|it| it.fixed_ips.to_vec()).unwrap_or_default(),
        })
    }

    /// The fault says why the port passes nothing.
    pub fn open_port(&self, id: PortId) -> Result<OpenPort, Fault> {
        let down = |why: &str| Cause::PortDown.because(format!("port {id} is {why}"));
        let statuses = self.port_statuses().filter(|(_, it)| it.id == Some(id));
        let (name, status) = (statuses.max_by_key(|(name, _)| self.vlan_of(name).is_some()))
            .ok_or_else(|| down("not plugged into the switch"))?;
        let state = self.state_of(name, status);
        let open = self.attachment(name, status).and_then(|attachment| {
            let vlan = attachment.vlan.filter(|_| state != State::Down)?;
            let record = self.planner.segment_on(vlan)?;
            Some(OpenPort {
                ofport: attachment.ofport?,
                vlan,
                segment: record.segment_type.clone(),
                port: self.planner.port(id).cloned().map(Into::into),
                mtu: self.planner.network(record.network).and_then(|it| it.mtu),
                device: self.device_of(name).to_owned(),
                is_waiting: state == State::Waiting,
                attachment,
            })
        });
        let open = open.ok_or_else(|| down(&self.describe(name, status).condition()))?;
        match self.dead_device(name) {
            Some(device) => Err(down(&format!("open, but its device {device} has no link"))),
            None => Ok(open),
        }
    }

    /// For a trunk's ports, the guest's own on the trunk bridge.
    pub(super) fn device_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.planner.behind_trunk(name).map_or(name, |it| it)
    }

    /// The guest's device, if the switch finds it without a link.
    pub(super) fn dead_device(&self, name: &str) -> Option<String> {
        let device = self.device_of(name);
        let (_, interface) = self.switch.replica().interface_named(device)?;
        wiring::is_down(interface).then(|| device.to_owned())
    }
}
