//! The rates and marks that guests really get.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Hypervisor, NetworkType, Test, json, start_all};

use super::flood::Rate;
use super::support::*;
use crate::support::phrases::{DRIFT, ERROR};
use crate::support::{all_flows, same, settle, wait_for_flows};

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(meters_and_marks_follow_the_policy_live),
        Test::shared(policing_and_queues_follow_the_policy_live),
    ]
}

fn reports_as_the_stock_agent_does(ours: &Hypervisor, stock: &Hypervisor) -> Result<()> {
    let report = |host: &Hypervisor| {
        let record = host.agent_record()?.unwrap_or_default();
        let mut report = record["configurations"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        report.retain(|key, _| key.starts_with("resource_provider") || key == "extensions");
        anyhow::Ok(json!(report).to_string().replace(host.name(), "HOST"))
    };
    let report = (report(ours)?, report(stock)?);
    ensure!(report.1.contains(r#""egress":9000"#), "{}", report.1);
    same("the report", report.0, report.1)
}

fn meters_and_marks_follow_the_policy_live(cloud: &Cloud) -> Result<()> {
    let host = |agent| {
        let options = [
            ("bandwidths", "br-phys1:9000:,rp_tunnelled"),
            ("hypervisors", "br-phys1:compute.example,unmapped:x"),
            ("packet_processing_without_direction", ":50,other"),
            ("inventory_defaults", "allocation_ratio:2,max_unit:7"),
        ];
        let host = with_qos(cloud, agent).set("ovs", "qos_meter_bandwidth", "true");
        options.iter().fold(host, |host, (option, value)| {
            host.set("ovs", &format!("resource_provider_{option}"), value)
        })
    };
    let ours = host(Agent::Ferrule).set("securitygroup", "firewall_driver", "openvswitch");
    // The oldest agent has neither meters for bandwidth nor `rp_tunnelled`.
    let is_comparable = !crate::support::is_oldest_neutron();
    let neighbour = if is_comparable {
        Agent::Stock
    } else {
        Agent::Ferrule
    };
    let [ours, stock] = start_all([ours, host(neighbour)])?;
    if is_comparable {
        reports_as_the_stock_agent_does(&ours, &stock)?;
    }

    let neutron = cloud.neutron();
    let (shared, own) = (Policy::new(cloud)?, Policy::new(cloud)?);
    let egress = shared.limit("egress", 2000, 200)?;
    shared.limit("ingress", 3000, 300)?;
    shared.add("dscp_marking", json!({"dscp_mark": 26}))?;
    let network = neutron.dual_stack_network(NetworkType::Vxlan)?;
    let group = neutron.security_group(&[json!({}), json!({"ethertype": "IPv6"})])?;
    let exempt = json!({"security_groups": [group], "qos_policy_id": Policy::new(cloud)?.id});
    let far = stock.boot_with(&network, exempt.clone())?;
    let mate = ours.boot_with(&network, exempt)?;
    let guest = ours.boot_with(&network, json!({"security_groups": [group]}))?;
    guest.ping(&far)?;
    let (port, flows) = (guest.port(), ours.flows("br-int")?);
    let wait_for_meters = |[egress, ingress]: [&str; 2], unit: &str| {
        let egress = format!("{unit}_{}_egress: {egress}", port.id);
        let ingress = format!("{unit}_{}_ingress: {ingress}", port.id);
        wait_for_limits(&ours, &[egress, ingress])
    };
    // The mark changes in the same bundle as the flows that name the meters.
    let wait_for_marks = |mark| {
        wait_for_mark(&guest, &far, far.port().ipv4()?.into(), mark)?;
        wait_for_mark(&guest, &far, far.port().ipv6()?.into(), mark)?;
        settle(&ours)
    };

    neutron.update("network", &network.id, shared.field())?;
    wait_for_meters(["kbps 2000/200", "kbps 3000/300"], "bps")?;
    wait_for_marks(26)?;
    let (out, back) = (Rate::kilobits(2000, 200), Rate::kilobits(3000, 300));
    out.is_kept("egress by meter", &guest, &far)?;
    back.is_kept("ingress by meter", &far, &guest)?;
    back.is_kept("ingress by meter from the same host", &mate, &guest)?;
    out.is_exceeded("a port with a policy of its own", &mate, &far)?;

    neutron.put(&egress, json!({"bandwidth_limit_rule": {"max_kbps": 1000}}))?;
    wait_for_meters(["kbps 1000/200", "kbps 3000/300"], "bps")?;
    Rate::kilobits(1000, 200).is_kept("egress by a changed meter", &guest, &far)?;

    own.limit_packets("egress", 1)?;
    own.limit_packets("ingress", 2)?;
    neutron.update_port(port, own.field())?;
    wait_for_meters(["pktps 1000", "pktps 2000"], "pps")?;
    wait_for_marks(0)?;
    Rate::packets(1000, 1000).is_kept("egress packets", &guest, &far)?;
    Rate::packets(2000, 2000).is_kept("ingress packets", &far, &guest)?;

    neutron.update("network", &network.id, json!({"qos_policy_id": null}))?;
    neutron.update_port(port, json!({"qos_policy_id": null}))?;
    wait_for_limits(&ours, &[])?;
    same("the flows", ours.flows("br-int")?, flows)?;
    let log = ours.agent_log();
    let openings = log
        .lines()
        .filter(|line| line.contains(&port.id) && line.contains("is up"));
    same("how often the port came up", openings.count(), 1)?;
    ensure!(!log.contains(DRIFT) && !log.contains(ERROR), "{log}");
    Ok(())
}

fn policing_and_queues_follow_the_policy_live(cloud: &Cloud) -> Result<()> {
    let (neutron, host) = (cloud.neutron(), with_qos(cloud, Agent::Ferrule).start()?);
    let (network, policy) = (neutron.network(NetworkType::Vlan)?, Policy::new(cloud)?);
    // The server refuses to change the minimum bandwidth of a port that Nova owns.
    let fields = json!({"qos_policy_id": policy.id, "device_owner": ""});
    let (mate, guest) = (host.boot(&network)?, host.boot_with(&network, fields)?);
    let flows = all_flows(&host)?;
    let rules = [
        policy.limit("egress", 4000, 0)?,
        policy.limit("ingress", 2000, 200)?,
        policy.add("minimum_bandwidth", json!({"min_kbps": 1000}))?,
    ];
    let mut wanted = all_limits(&host, guest.port())?;
    wanted.retain(|line| !line.starts_with("pps"));
    wait_for_limits(&host, &wanted)?;
    settle(&host)?;
    Rate::kilobits(2000, 200).is_kept("ingress by queue", &mate, &guest)?;
    // The userspace datapath reads a device before the kernel's policer does.
    if lab::on_kernel_datapath() {
        Rate::kilobits(4000, 3200).is_kept("egress by policing", &guest, &mate)?;
    }

    let ids = || {
        anyhow::Ok(Vec::from_iter(
            rows(&host)?.iter().map(|row| row[..36].to_owned()),
        ))
    };
    let ids_before = ids()?;
    neutron.put(
        &rules[1],
        json!({"bandwidth_limit_rule": {"max_kbps": 3000}}),
    )?;
    neutron.put(
        &rules[2],
        json!({"minimum_bandwidth_rule": {"min_kbps": 1500}}),
    )?;
    for line in &mut wanted {
        *line = line
            .replace("=2000000", "=3000000")
            .replace("=1000000", "=1500000");
    }
    wait_for_limits(&host, &wanted)?;
    same("the rows", ids()?, ids_before)?;
    settle(&host)?;
    Rate::kilobits(3000, 200).is_kept("ingress by a changed queue", &mate, &guest)?;

    rules.iter().try_for_each(|rule| neutron.delete(rule))?;
    wait_for_limits(&host, &[])?;
    wait_for_flows(&host, &flows)?;
    Rate::kilobits(3000, 200).is_exceeded("a port without rules", &mate, &guest)
}
