//! Smart NICs. A veth stands for the representor, and the guest behind it for the bare-metal server.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Guest, Hypervisor, Network, NetworkType, Port, Test, json, wait_until};
use serde_json::Value;

use super::calls::{CLOSED, Call, group};
use crate::support::{Log, Writes, replace_agent, same, vsctl};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(a_representor_follows_its_binding),
        Test::shared(a_binding_takes_no_device_that_is_in_use),
    ]
}

const SERVER: &str = "5e7f0a52-0000-4000-8000-000000000001";

fn smart_nic(cloud: &Cloud, firewall: &str) -> Result<Hypervisor> {
    let host = cloud
        .host(Agent::Ferrule)
        .set("agent", "baremetal_smartnic", "true");
    host.set("securitygroup", "firewall_driver", firewall)
        .start()
}

fn unbound_port(cloud: &Cloud, network: &Network, groups: &Value) -> Result<Port> {
    let fields = json!({
        "binding:vnic_type": "smart-nic",
        "device_owner": "baremetal:none",
        "device_id": SERVER,
        "security_groups": groups,
    });
    cloud.neutron().create_port(network, fields)
}

/// A server whose NIC has this representor, which is not on the switch.
fn server(cloud: &Cloud, host: &Hypervisor, port: &Port, device: &str) -> Result<Guest> {
    let guest = Guest::new(cloud.neutron(), port)?;
    guest.create_tap(host)?;
    host.run(&["ip", "link", "set", &port.tap(), "down"])?;
    host.run(&["ip", "link", "set", &port.tap(), "name", device, "up"])?;
    Ok(guest)
}

/// As Ironic does it.
fn bind(cloud: &Cloud, port: &Port, host: &Hypervisor, device: &str) -> Result<()> {
    let links = json!([{"hostname": host.name(), "port_id": device}]);
    let fields = json!({"binding:host_id": host.name(), "binding:profile": {"local_link_information": links}});
    let bound = cloud.neutron().update_port(port, fields)?;
    same(
        "the VIF type",
        &bound.json["binding:vif_type"],
        &json!("ovs"),
    )
}

fn unbind(cloud: &Cloud, port: &Port) -> Result<()> {
    let fields = json!({"binding:host_id": "", "binding:profile": {}});
    cloud.neutron().update_port(port, fields).map(drop)
}

fn wait_until_unplugged(host: &Hypervisor, device: &str) -> Result<()> {
    wait_until(&format!("{device} to be unplugged"), || {
        Ok(!vsctl(host, "list-ports br-int")?
            .lines()
            .any(|it| it == device))
    })
}

fn a_representor_follows_its_binding(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), &smart_nic(cloud, "openvswitch")?);
    let (network, groups) = (&neutron.network(NetworkType::Vxlan)?, &group(cloud)?);
    let neighbour = &host.boot_with(network, json!({"security_groups": groups}))?;
    let [first, second] = &[
        unbound_port(cloud, network, groups)?,
        unbound_port(cloud, network, groups)?,
    ];
    let servers = [
        server(cloud, host, first, "rep0")?,
        server(cloud, host, second, "rep1")?,
    ];
    let calls = [0, 1].map(|it| Ok(Call::new(neighbour, servers[it].ip()?, &servers[it])));
    let [to_first, to_second]: [Result<_>; 2] = calls;
    let (to_first, to_second) = (to_first?, to_second?);
    let get = |column: &str| vsctl(host, &format!("get Interface rep0 {column}"));

    bind(cloud, first, host, "rep0")?;
    neutron.wait_for_status(first, "ACTIVE")?;
    to_first.is_refused(CLOSED)?;
    same(
        "its server",
        get("external_ids:vm-uuid")?,
        format!("{SERVER:?}"),
    )?;
    same(
        "its MTU",
        get("mtu_request")?,
        neutron.show("network", &network.id)?["mtu"].to_string(),
    )?;
    let row = get("_uuid")?;
    neutron.update("network", &network.id, json!({"mtu": 1400}))?;
    wait_until("its MTU to follow", || Ok(get("mtu")? == "1400"))?;

    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.kill_agent();
    host.start_agent()?;
    log.wait_for(&[&first.id, "is up"])?;
    writes.ensure_database_untouched()?;
    host.switch().restart_vswitchd()?;
    to_first.works()?;
    same("its row", get("_uuid")?, row)?;
    vsctl(host, "del-port rep0")?;
    wait_until("it to be plugged again", || get("_uuid").map(|_| true))?;
    to_first.works()?;

    host.kill_agent();
    unbind(cloud, first)?;
    bind(cloud, second, host, "rep1")?;
    host.start_agent()?;
    wait_until_unplugged(host, "rep0")?;
    to_second.works()?;

    replace_agent(host, Agent::Stock)?;
    to_second.works()?;
    // It is now as os-vif makes it, which the lab's stock agent cannot have done.
    vsctl(host, "remove Interface rep1 external_ids smartnic-port")?;
    replace_agent(host, Agent::Ferrule)?;
    wait_until("it to be adopted", || {
        vsctl(host, "get Interface rep1 external_ids:smartnic-port").map(|_| true)
    })?;
    to_second.works()?;
    neutron.delete_port(second)?;
    wait_until_unplugged(host, "rep1")?;

    bind(cloud, first, host, "rep0")?;
    to_first.works()?;
    unbind(cloud, first)?;
    wait_until_unplugged(host, "rep0")
}

fn a_binding_takes_no_device_that_is_in_use(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), &smart_nic(cloud, "iptables_hybrid")?);
    let (network, groups) = (&neutron.network(NetworkType::Vlan)?, &group(cloud)?);
    let neighbour = &host.boot_with(network, json!({"security_groups": groups}))?;
    let [holder, rival] = &[
        unbound_port(cloud, network, groups)?,
        unbound_port(cloud, network, groups)?,
    ];
    let held = &server(cloud, host, holder, "rep0")?;
    bind(cloud, holder, host, "rep0")?;
    let call = Call::new(neighbour, held.ip()?, held);
    call.is_refused(CLOSED)?;
    let devices = "ip link add spare0 type veth peer name spare1
        ip link add spare2 type veth peer name spare3
        ip link add bridge0 type bridge
        ip link set spare0 master bridge0";
    host.run(&["sh", "-ec", devices])?;
    vsctl(
        host,
        "add-br br-other -- set Bridge br-other datapath_type=netdev -- add-bond br-other bond0 spare2 spare3",
    )?;

    let rows = || {
        let interfaces = vsctl(host, "--columns=_uuid,name,external_ids list Interface")?;
        let mut rows = Vec::from_iter(interfaces.split("\n\n").map(str::to_owned));
        rows.sort();
        anyhow::Ok(rows)
    };
    let before = rows()?;
    for (device, reason) in [
        ("rep0", "is in use"),
        ("physnet1", "is in use"),
        ("int-br-phys1", "is in use"),
        ("spare2", "is in use"),
        ("management", "it has the address"),
        ("spare0", "it is part of a bridge"),
        ("bridge0", "another device is built on it"),
        ("missing", "No such device"),
        (
            &neighbour.port().ovs_name(),
            "is named as no representor is",
        ),
        ("rep0\nforged", "is not the name of a device"),
    ] {
        let log = Log::from_now(host);
        bind(cloud, rival, host, device)?;
        log.wait_for(&[&device.escape_debug().to_string(), reason])?;
        same(&format!("the rows, with {device} named"), &rows()?, &before)?;
    }
    ensure!(
        neutron.status(rival)? == "DOWN",
        "a port without a device is up"
    );
    call.works()?;

    // It gets the device once that is free.
    bind(cloud, rival, host, "rep0")?;
    unbind(cloud, holder)?;
    neutron.wait_for_status(rival, "ACTIVE")
}
