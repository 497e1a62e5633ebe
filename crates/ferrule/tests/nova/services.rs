//! A guest of Nova in a cloud that has no DHCP agent, metadata agent or router.

use std::io::read_to_string;
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, NetworkType, Nova, PATIENCE, Upstream, json, start_all, wait_until};

/// Where `crates/lab/nova/init` shows what it gets.
const SERVICES_SEEN: u16 = 11;
const ANSWER: &str = "192.0.2.77";

pub fn a_guest_needs_no_other_agent(cloud: &Cloud, firewall: &str) -> Result<()> {
    let (nova, neutron) = (cloud.nova()?, cloud.neutron());
    let hosts = start_all([(); 2].map(|()| {
        let host = (cloud.host(Agent::Ferrule))
            .set("securitygroup", "firewall_driver", firewall)
            .set("agent", "extensions", "dhcp,dns_forwarder,metadata_path")
            .set(
                "dns_forwarder",
                "upstream_dns_server_ports",
                "127.0.0.1:5301",
            );
        let options = Nova::metadata_options().into_iter();
        options.fold(host, |host, (key, value)| host.set("metadata", key, &value))
    }))?;
    let known = format!("--address=/example/{ANSWER}");
    let resolvers = hosts
        .iter()
        .map(|it| Upstream::resolver(it, 5301, &[&known]));
    let _resolvers = resolvers.collect::<Result<Vec<_>>>()?;
    let _computes = nova.add_computes(&[(&hosts[0], &[]), (&hosts[1], &[])])?;
    let network = neutron.bare_network(NetworkType::Vxlan, json!({}))?;
    neutron.subnet(&network, "10.77.0.0/24", json!({"enable_dhcp": true}))?;
    let group = neutron.security_group(&[json!({"protocol": "tcp"})])?;
    let peer = hosts[0].boot_with(&network, json!({"security_groups": [group]}))?;

    let server = nova.boot(&hosts[0], &network, &group)?;
    let ports = neutron.list(&format!("ports?device_id={}", server.id()))?;
    let id = ports.first().and_then(|port| port["id"].as_str());
    let address = (
        neutron.port(id.context("Nova made no port")?)?.ipv4()?,
        SERVICES_SEEN,
    );
    let is_served = || {
        let mut stream = None;
        wait_until("the guest to have its address", || {
            stream = Some(peer.enter(|| Ok(TcpStream::connect(address)?))?);
            Ok(true)
        })?;
        let stream = stream.context("no connection")?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let seen = read_to_string(stream)?;
        let uuid = format!(r#""uuid": "{}""#, server.id());
        ensure!(
            seen.contains(&uuid) && seen.contains(ANSWER),
            "the guest saw: {seen}"
        );
        Ok(())
    };
    is_served()?;
    server.live_migrate(&hosts[1])?;
    is_served().context("after a live migration")?;
    server.delete()
}
