//! What l2population has told of the ports on other hosts.

use std::collections::BTreeMap;
use std::net::IpAddr;

use model::{FdbEntry, MacAddr};
use plan::LocalVlan;

use crate::agent::Agent;
use crate::naming::mac_text;
use crate::support::drift::samples;

pub(super) struct RemotePort {
    /// The tunnel address of its host.
    pub host: IpAddr,
    /// Known only with the ARP responder.
    pub addresses: Vec<IpAddr>,
}

impl Agent {
    pub(super) fn remote_ports(&self, vlan: LocalVlan) -> BTreeMap<MacAddr, RemotePort> {
        let mut ports = BTreeMap::new();
        for (host, entry) in self
            .planner
            .fdb_entries(vlan)
            .into_iter()
            .flat_map(|it| it.entries)
        {
            if let FdbEntry::Unicast(mac, address) = entry {
                let addresses = Vec::new();
                let port = ports.entry(mac).or_insert(RemotePort { host, addresses });
                port.addresses
                    .extend((!address.is_unspecified()).then_some(address));
            }
        }
        ports
    }

    /// Where the port with this MAC or address is, if it is known to be on another host.
    pub(super) fn whereabouts(&self, text: &str) -> Option<String> {
        let (mac, address) = (text.parse().ok(), text.parse().ok());
        let mut places = Vec::new();
        for segment in self
            .planner
            .segments()
            .filter(|_| mac.is_some() || address.is_some())
        {
            for (its, port) in self.remote_ports(segment.vlan) {
                if mac == Some(its) || address.is_some_and(|it| port.addresses.contains(&it)) {
                    let (mac, network, host) = (mac_text(its), segment.network, port.host);
                    places.push(format!(
                        "on network {network} it is {mac}, at the host with tunnel address {host}"
                    ));
                }
            }
        }
        (!places.is_empty()).then(|| samples(&places))
    }
}
