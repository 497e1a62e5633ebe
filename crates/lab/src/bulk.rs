//! Ports by the hundred.

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

use crate::cloud::Cloud;
use crate::frame::Mac;
use crate::hypervisor::Hypervisor;
use crate::neutron::Port;

/// What the server stores of a bound port, beside its own row.
const PORT_TABLES: [&str; 5] = [
    "ipallocations",
    "ml2_port_bindings",
    "ml2_port_binding_levels",
    "portsecuritybindings",
    "securitygroupportbindings",
];
/// Linux limits the length of a command's argument.
const COPIES_PER_SCRIPT: usize = 50;
const PLUGS_PER_COMMAND: usize = 250;

impl Cloud {
    /// Copies a port of one address in the server's database, since the API would take minutes.
    /// Nothing is pushed. The addresses must lie outside the subnet's pool, and a copy's `json` is
    /// the original's.
    pub fn copy_port(
        &self,
        original: &Port,
        addresses: impl Iterator<Item = Ipv4Addr>,
    ) -> Result<Vec<Port>> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let copy = |address: Ipv4Addr| {
            let number = NEXT.fetch_add(1, Ordering::Relaxed);
            let [_, a, b, c] = number.to_be_bytes();
            Port {
                // Devices and chains are named after the start of an id.
                id: format!("{number:06x}{}", &original.id[6..]),
                mac: Mac::new(0xfa, 0x16, 0x3f, a, b, c),
                ips: vec![address.into()],
                ..original.clone()
            }
        };
        let copies = Vec::from_iter(addresses.map(copy));
        for copies in copies.chunks(COPIES_PER_SCRIPT) {
            self.sql(&copy_script(&original.id, copies)?)?;
        }
        Ok(copies)
    }
}

fn copy_script(original: &str, copies: &[Port]) -> Result<String> {
    let mut script = String::from("BEGIN;");
    let keys = PORT_TABLES.map(|table| (table, "port_id"));
    for (table, key) in keys.into_iter().chain([("ports", "id")]) {
        write!(
            script,
            "CREATE TEMPORARY TABLE new_{table} SELECT * FROM {table} WHERE {key} = '{original}';"
        )?;
    }
    for copy in copies {
        let (id, mac, address) = (&copy.id, copy.attached_mac(), copy.ipv4()?);
        write!(
            script,
            "INSERT INTO standardattributes (resource_type, description, created_at, updated_at) \
                 VALUES ('ports', '', NOW(), NOW());
             UPDATE new_ports SET id = '{id}', mac_address = '{mac}', standard_attr_id = LAST_INSERT_ID();
             INSERT INTO ports SELECT * FROM new_ports;
             UPDATE new_ipallocations SET ip_address = '{address}';"
        )?;
        for table in PORT_TABLES {
            write!(
                script,
                "UPDATE new_{table} SET port_id = '{id}'; INSERT INTO {table} SELECT * FROM new_{table};"
            )?;
        }
    }
    Ok(script + "COMMIT")
}

impl Hypervisor {
    /// Plugs ports that exist only inside the switch, without waiting for the agent.
    pub fn plug_dummies(&self, ports: &[Port]) -> Result<()> {
        let kind = match crate::on_kernel_datapath() {
            true => "internal",
            false => "dummy",
        };
        for ports in ports.chunks(PLUGS_PER_COMMAND) {
            let mut line = String::new();
            for port in ports {
                // A port that migrates here still shows the binding of its source.
                let name = port.device(if self.is_hybrid() { "qvo" } else { "tap" });
                write!(
                    line,
                    " -- add-port br-int {name} -- set Interface {name} type={kind} \
                     external_ids:iface-id={} external_ids:attached-mac=\"{}\"",
                    port.id,
                    port.attached_mac()
                )?;
            }
            self.switch()
                .vsctl(&Vec::from_iter(line.split_whitespace()))?;
        }
        Ok(())
    }
}
