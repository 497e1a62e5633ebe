//! nova-compute and libvirt on a hypervisor.

use std::fs;

use anyhow::Result;

use super::config::{self, NOVA, STATE};
use super::{Nova, python_command, with_programs};
use crate::hypervisor::Hypervisor;
use crate::ini::Setting;
use crate::libvirt::Libvirt;
use crate::paths::workspace;
use crate::process::Daemon;

/// Only this host's libvirt and nova-compute see it.
const OWN_STATE: &str = "/var/lib/nova";

/// It and its guests end with their hypervisor.
pub struct Compute {
    daemon: Daemon,
    _libvirt: Libvirt,
    _taps: Daemon,
}

impl Nova {
    /// Starts libvirt and nova-compute on each host, with further options, and waits until Nova
    /// can place guests there.
    pub fn add_computes(&self, hosts: &[(&Hypervisor, &[Setting])]) -> Result<Vec<Compute>> {
        let computes = hosts
            .iter()
            .map(|(host, extra)| self.spawn_compute(host, extra));
        let computes = computes.collect::<Result<Vec<_>>>()?;
        for ((host, _), compute) in hosts.iter().zip(&computes) {
            compute.daemon.wait_ready(|| self.knows(host))?;
        }
        Ok(computes)
    }

    fn spawn_compute(&self, host: &Hypervisor, extra: &[Setting]) -> Result<Compute> {
        let libvirt = Libvirt::start_in(host, &with_programs(host.switch().place().clone()))?;
        let address = host.management_ip().to_string();
        (libvirt.place()).run(&["mkdir", "-p", &format!("{OWN_STATE}/instances")])?;
        // By this `nova/ssh` and `nova/scp` find the host.
        fs::create_dir_all(format!("{STATE}/hosts"))?;
        let pid = libvirt.pid()?.to_string();
        fs::write(format!("{STATE}/hosts/{address}"), pid)?;

        let script = workspace().join("crates/lab/nova/mend-taps");
        let taps = Daemon::new("mend-taps", host.logs());
        taps.start(host.switch().place().command(script))?;

        let ovsdb = format!("unix:{}", host.switch().db_socket().display());
        let own = [
            ("DEFAULT", "host", host.name()),
            ("DEFAULT", "my_ip", &address),
            ("libvirt", "live_migration_inbound_addr", &address),
            ("os_vif_ovs", "ovsdb_connection", &ovsdb),
        ];
        let file = host.logs().join("nova.conf");
        let config = config::nova_compute(&self.transport_url, OWN_STATE, &own).with(extra);
        fs::write(&file, config.to_string())?;
        let mut command = python_command(libvirt.place().clone(), "nova-compute");
        command.arg("--config-file").arg(file);
        let daemon = Daemon::new("nova-compute", host.logs());
        daemon.start(command)?;
        Ok(Compute {
            daemon,
            _libvirt: libvirt,
            _taps: taps,
        })
    }

    /// The API lists a hypervisor once it is mapped to a cell, and Placement once it has room.
    fn knows(&self, host: &Hypervisor) -> bool {
        let name = host.name();
        let listed = |api, path: &str| {
            let reply = self.client.get(api, path);
            reply.is_ok_and(|reply| reply.to_string().contains(&format!("\"{name}\"")))
        };
        listed(&NOVA, "os-hypervisors")
            && listed(&config::PLACEMENT, "resource_providers?resources=VCPU:1")
    }
}
