//! Hardware offload, as far as the datapath's flows show it. A veth stands for a representor: the lab
//! has no NIC that could take them.

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Guest, Hypervisor, Network, NetworkType, Test, json, start_all, wait_until,
};
use serde_json::Value;

use super::calls::{CLOSED, Call, group};
use crate::qos::support::Policy;
use crate::support::{all_flows, replace_agent, settle, vsctl};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        unicast_is_filtered_and_neither_floods_nor_matches_what_tc_lacks,
    )]
}

/// As the datapath's flows spell them.
const OBSTACLES: [&str; 2] = ["skb_mark(", "ct_tuple4("];

/// os-vif puts a representor on the switch itself, whatever the firewall.
fn boot_function(
    cloud: &Cloud,
    host: &Hypervisor,
    network: &Network,
    groups: &Value,
) -> Result<Guest> {
    let fields = json!({
        "binding:vnic_type": "direct",
        "binding:profile": {"capabilities": ["switchdev"]},
        "security_groups": groups,
    });
    let mut port = host.create_port_with(network, fields)?;
    port.json["binding:vif_details"]["ovs_hybrid_plug"] = false.into();
    let guest = host.plug(&port)?;
    cloud.neutron().wait_for_status(&port, "ACTIVE")?;
    Ok(guest)
}

fn datapath_flows(host: &Hypervisor) -> Result<Vec<String>> {
    let dump = host.switch().appctl(&["dpctl/dump-flows", "--names"])?;
    let ipv4 = dump
        .lines()
        .filter(|flow| flow.contains("eth_type(0x0800)"));
    Ok(ipv4.map(str::to_owned).collect())
}

/// How many ports a flow sends to.
fn outputs(flow: &str) -> usize {
    let (mut depth, mut outer) = (0, String::new());
    for letter in flow.split_once("actions:").unwrap_or_default().1.chars() {
        depth -= usize::from(letter == ')');
        outer.extend((depth == 0).then_some(letter));
        depth += usize::from(letter == '(');
    }
    let is_output = |action: &&str| match action.strip_suffix("()") {
        Some(name) => name == "clone",
        None => !["pop_vlan", "ct_clear", "drop"].contains(action),
    };
    outer.split(',').filter(is_output).count()
}

/// The flows that the calls leave in each host's datapath, once all that can be learned has been.
fn flows_of(calls: &[Call<'_>], hosts: &[Hypervisor]) -> Result<Vec<String>> {
    calls.iter().try_for_each(|call| call.works())?;
    for host in hosts {
        // As when a peer's MAC ages out, because NORMAL has not seen it.
        host.switch().appctl(&["fdb/flush", "br-int"])?;
        settle(host)?;
    }
    let mut flows = Vec::new();
    for call in calls {
        call.works()?;
        call.echo(56)?;
        call.connect()?.callee_speaks()?;
        for host in hosts {
            flows.extend(datapath_flows(host)?);
        }
    }
    Ok(flows)
}

fn unicast_is_filtered_and_neither_floods_nor_matches_what_tc_lacks(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let hosts = &start_all(["openvswitch", "iptables_hybrid"].map(|firewall| {
        let host = cloud.host(Agent::Ferrule).set("agent", "extensions", "qos");
        host.set("securitygroup", "firewall_driver", firewall)
    }))?;
    let ([native, hybrid], groups) = (hosts, &group(cloud)?);
    let tunnelled = &neutron.dual_stack_network(NetworkType::Vxlan)?;
    let provider = &neutron.network(NetworkType::Vlan)?;
    let one = &boot_function(cloud, native, tunnelled, groups)?;
    let other = &boot_function(cloud, hybrid, tunnelled, groups)?;
    let tagged = &boot_function(cloud, native, provider, groups)?;
    let peer = &boot_function(cloud, hybrid, provider, groups)?;
    // What is flooded would reach this port. Its minimum is what needs the mark.
    let policy = Policy::new(cloud)?;
    policy.add("minimum_bandwidth", json!({"min_kbps": 1000}))?;
    let bystander = &native.boot_with(
        provider,
        json!({"port_security_enabled": false, "qos_policy_id": policy.id}),
    )?;
    let calls = [
        Call::new(one, other.ip()?, other),
        Call::new(tagged, peer.ip()?, peer),
    ];

    for call in calls {
        let flows = flows_of(&[call], hosts)?.concat();
        ensure!(
            OBSTACLES.iter().all(|it| flows.contains(it)),
            "without offload: {flows}"
        );
    }
    wait_until("a broadcast to show as a flood", || {
        tagged
            .run(&["ping", "-bc1", "-W0.1", "255.255.255.255"])
            .ok();
        Ok(datapath_flows(native)?.iter().any(|flow| outputs(flow) > 1))
    })?;

    for host in hosts {
        // Or else the kernel would run a veth's flows, beside the userspace datapath.
        vsctl(
            host,
            "set Open_vSwitch . other_config:tc-policy=skip_sw other_config:hw-offload=true",
        )?;
        wait_until("the agent to follow the switch", || {
            let text = all_flows(host)?.concat() + &vsctl(host, "list Interface")?;
            Ok(!text.contains("pkt_mark"))
        })?;
    }
    let is_offloadable = || {
        let flows = flows_of(&calls, hosts)?;
        ensure!(
            flows.iter().any(|flow| flow.contains("ct_state(")),
            "no flow is tracked: {flows:#?}"
        );
        let is_bad = |flow: &&String| {
            // An ICMP answer is judged by its request's type, in software.
            let flow = &flow.replace("ct_tuple4(tp_src=8)", "");
            outputs(flow) > 1
                || flow.contains("skb_priority")
                || OBSTACLES.iter().any(|it| flow.contains(it))
        };
        let bad = Vec::from_iter(flows.iter().filter(is_bad));
        ensure!(bad.is_empty(), "no NIC would take {bad:#?}");
        Ok(())
    };
    is_offloadable()?;

    for (caller, callee) in [(one, other), (other, one)] {
        for &address in &callee.port().ips {
            let call = Call::new(caller, address, callee);
            call.datagram(0, 3000)?;
            call.echo(3000)?;
            call.is_refused(CLOSED)?;
        }
    }
    let frame = format!(
        "in_port={},dl_src={},dl_dst={}",
        native.ofport(bystander.port())?,
        bystander.mac(),
        peer.mac()
    );
    let trace = native
        .switch()
        .appctl(&["ofproto/trace", "br-int", &frame])?;
    ensure!(
        trace.contains("set_queue:"),
        "the minimum has no queue: {trace}"
    );

    replace_agent(native, Agent::Stock)?;
    calls.iter().try_for_each(|call| call.works())?;
    replace_agent(native, Agent::Ferrule)?;
    is_offloadable().context("after a takeover")?;
    native.switch().restart_vswitchd()?;
    is_offloadable().context("after a restart of the switch")
}
