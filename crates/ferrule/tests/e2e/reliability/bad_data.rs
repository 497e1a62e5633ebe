//! Faults that concern some ports must disturb no other.

use anyhow::{Context, Result};
use lab::{Cloud, Frame, Guest, Hypervisor, Mac, Neutron, Test, json};

use super::scene::{Grant, Link, Scene};
use super::support::datagram;
use super::traffic::Kind;
use crate::operators::says;
use crate::support::{DEAD_VLAN, Log, vsctl, wait_for_tag};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        a_rejected_flow_or_a_senseless_object_affects_only_the_ports_concerned,
    )]
}

/// A further guest on one of the scene's networks, with a group of its own.
struct Victim<'a> {
    host: &'a Hypervisor,
    guest: Guest,
    /// The scene's guest beside it, and the one on the other host.
    near: &'a Guest,
    far: &'a Guest,
}

impl Victim<'_> {
    fn ensure_open(&self, neutron: &Neutron) -> Result<()> {
        neutron.wait_for_status(self.guest.port(), "ACTIVE")?;
        let frame = datagram(&self.guest, self.far, open_port())?;
        self.far.nic().receives(&self.guest.nic(), &frame).map(drop)
    }

    fn ensure_closed(&self, neutron: &Neutron) -> Result<()> {
        wait_for_tag(self.host, self.guest.port(), DEAD_VLAN)?;
        neutron.wait_for_status(self.guest.port(), "DOWN")?;
        self.host.switch().appctl(&["revalidator/wait"])?;
        let frame = |from| datagram(from, self.far, open_port());
        self.far.nic().never_receives(
            (&self.guest.nic(), &frame(&self.guest)?),
            (&self.near.nic(), &frame(self.near)?),
        )
    }
}

/// The scene's guests admit anyone here, and none of its streams uses it.
fn open_port() -> u16 {
    Kind::ByRule.ports().end - 1
}

fn a_rejected_flow_or_a_senseless_object_affects_only_the_ports_concerned(
    cloud: &Cloud,
) -> Result<()> {
    let (scene, neutron) = (Scene::start(cloud)?, cloud.neutron());
    let group = neutron.security_group(&[json!({"protocol": "tcp"})])?;
    let boot = |host: &Hypervisor, link: &Link| {
        host.boot_with(&link.network, json!({"security_groups": [group]}))
    };
    let victims = scene.with_interruption("plugging", || {
        Ok([
            Victim {
                host: &scene.native,
                guest: boot(&scene.native, &scene.vxlan)?,
                near: &scene.vxlan.native,
                far: &scene.vxlan.hybrid,
            },
            Victim {
                host: &scene.hybrid,
                guest: boot(&scene.hybrid, &scene.vlan)?,
                near: &scene.vlan.hybrid,
                far: &scene.vlan.native,
            },
        ])
    })?;
    let ensure_open = || (victims.iter()).try_for_each(|victim| victim.ensure_open(neutron));
    let restart_until_left_out = |what: &str| {
        for victim in &victims {
            let (log, id) = (restart(victim.host)?, &victim.guest.port().id);
            log.wait_for(&[what, "is left out"])?;
            log.wait_for(&[id, "is up"])?;
            says(
                victim.host,
                &format!("explain {id}"),
                0,
                &[what, "is left out"],
            )?;
        }
        ensure_open()
    };
    ensure_open()?;

    scene.without_loss("the switch rejects flows", || {
        // These tables have a flow for each address that a port may claim.
        for (victim, table) in victims.iter().zip([71, 24]) {
            overflow(neutron, victim, table)?;
            victim.ensure_closed(neutron)?;
        }
        // The other ports still follow the server.
        scene.revoke(Grant::Member)?;
        scene.wait_until_enforced()?;
        for victim in &victims {
            neutron.update_port(victim.guest.port(), json!({"allowed_address_pairs": []}))?;
            vsctl(victim.host, "clear Bridge br-int flow_tables")?;
        }
        ensure_open()
    })?;

    scene.without_loss("a rule makes no sense", || {
        let set_range = |low: &str, high: &str| {
            let statement = format!(
                "UPDATE securitygrouprules SET port_range_min = {low}, port_range_max = {high} \
                 WHERE security_group_id = '{group}' AND protocol = 'tcp'"
            );
            cloud.sql(&statement)
        };
        set_range("90", "80")?;
        restart_until_left_out("does not fit protocol")?;
        scene.restore(Grant::Member)?;
        scene.wait_until_enforced()?;
        set_range("NULL", "NULL")?;
        scene.on_both(|host| restart(host).map(drop))?;
        ensure_open()
    })?;

    scene.without_loss("an address pair has a short MAC", || {
        let (mac, address) = (Mac::new(0, 0, 0x5e, 0, 1, 1), [10, 99, 0, 1].into());
        let pairs = json!([{"mac_address": "0:0:5e:0:1:1", "ip_address": "10.99.0.1"}]);
        for Victim { guest, far, .. } in &victims {
            neutron.update_port(guest.port(), json!({"allowed_address_pairs": pairs}))?;
            let to = (far.mac(), far.port().ipv4()?);
            let frame = Frame::udp((mac, address), to, open_port(), b"from the pair");
            far.nic().receives(&guest.nic(), &frame)?;
        }
        ensure_open()
    })?;

    let set_pairs = |mac: &str| {
        victims.iter().try_for_each(|victim| {
            let id = &victim.guest.port().id;
            let statements = format!(
                "DELETE FROM allowedaddresspairs WHERE port_id = '{id}';
                 INSERT INTO allowedaddresspairs (port_id, mac_address, ip_address)
                 VALUES ('{id}', '{mac}', '10.99.0.1')"
            );
            cloud.sql(&statements).map(drop)
        })
    };
    // A failed pull says nothing about a port, so it keeps the filters that it has.
    scene.without_loss("the server fails on a port", || {
        set_pairs("junk")?;
        scene.on_both(|host| restart(host)?.wait_for(&["Cannot pull Port"]))?;
        scene.revoke(Grant::Rule)?;
        scene.wait_until_enforced()?;
        scene.restore(Grant::Rule)?;
        scene.wait_until_enforced()?;
        ensure_open()
    })?;

    scene.without_loss("an address pair makes no sense", || {
        // The server takes an EUI-64 for a MAC.
        set_pairs("02:00:00:00:00:00:00:01")?;
        restart_until_left_out("is not a MAC address")?;
        scene.revoke(Grant::Member)?;
        scene.wait_until_enforced()
    })
}

fn restart(host: &Hypervisor) -> Result<Log<'_>> {
    host.kill_agent();
    let log = Log::from_now(host);
    host.spawn_agent().map(|()| log)
}

/// Leaves a table a little room, and gives the victim more addresses than fit.
fn overflow(neutron: &Neutron, victim: &Victim, table: u8) -> Result<()> {
    let (host, port) = (victim.host, victim.guest.port());
    let prefix = format!("table={table},");
    let flows = host.flows("br-int")?;
    let limit = flows
        .lines()
        .filter(|flow| flow.starts_with(&prefix))
        .count()
        + 2;
    let command = format!(
        "-- --id=@limit create Flow_Table flow_limit={limit} overflow_policy=refuse \
         -- set Bridge br-int flow_tables:{table}=@limit"
    );
    vsctl(host, &command)?;
    let log = Log::from_now(host);
    let pairs = (1..=4).map(|number| json!({"ip_address": format!("10.99.0.{number}")}));
    let fields = json!({"allowed_address_pairs": pairs.collect::<Vec<_>>()});
    neutron.update_port(port, fields)?;
    log.wait_for(&[&port.id, "the switch rejected a flow"])
        .with_context(|| format!("table {table}"))
}
