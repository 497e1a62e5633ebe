//! Policies, and what the switch holds for them.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Context, Result};
use lab::{Agent, Cloud, Guest, HostBuilder, Hypervisor, Neutron, Port, json, wait_until};
use serde_json::Value;

use crate::support::{same, vsctl};

pub fn with_qos(cloud: &Cloud, agent: Agent) -> HostBuilder<'_> {
    cloud.host(agent).set("agent", "extensions", "qos")
}

pub struct Policy<'a> {
    neutron: &'a Neutron,
    pub id: String,
}

impl<'a> Policy<'a> {
    pub fn new(cloud: &'a Cloud) -> Result<Self> {
        let neutron = cloud.neutron();
        let created = neutron.post("qos/policies", json!({"policy": {"name": "test"}}))?;
        let id = created["policy"]["id"].as_str().context("no id")?.into();
        Ok(Self { neutron, id })
    }

    /// A rule of every kind that a host enforces, as [`all_limits`] shows them.
    pub fn with_every_rule(cloud: &'a Cloud) -> Result<Self> {
        let policy = Self::new(cloud)?;
        policy.limit("egress", 4000, 0)?;
        policy.limit("ingress", 2000, 200)?;
        policy.limit_packets("egress", 5)?;
        policy.limit_packets("ingress", 6)?;
        policy.add("dscp_marking", json!({"dscp_mark": 26}))?;
        policy.add("minimum_bandwidth", json!({"min_kbps": 1000}))?;
        Ok(policy)
    }

    /// Returns the rule's path.
    pub fn add(&self, kind: &str, fields: Value) -> Result<String> {
        let (name, policy) = (format!("{kind}_rule"), &self.id);
        let path = format!("qos/policies/{policy}/{name}s");
        let created = self.neutron.post(&path, json!({&name: fields}))?;
        let id = created[&name]["id"].as_str().context("no id")?;
        Ok(format!("{path}/{id}"))
    }

    pub fn limit(&self, direction: &str, kbps: u32, burst: u32) -> Result<String> {
        let fields = json!({"direction": direction, "max_kbps": kbps, "max_burst_kbps": burst});
        self.add("bandwidth_limit", fields)
    }

    pub fn limit_packets(&self, direction: &str, kpps: u32) -> Result<String> {
        let fields = json!({"direction": direction, "max_kpps": kpps});
        self.add("packet_rate_limit", fields)
    }

    /// The field that gives it to a port or network.
    pub fn field(&self) -> Value {
        json!({"qos_policy_id": self.id})
    }
}

/// The bridge's meters, sorted, as `ID UNIT RATE[/BURST]`.
pub fn meters(host: &Hypervisor) -> Result<Vec<String>> {
    let dump = host
        .switch()
        .ofctl(&["-OOpenFlow13", "dump-meters", "br-int"])?;
    let meters = dump.split("meter=").skip(1).map(|meter| {
        let words: Vec<_> = meter.split_whitespace().collect();
        (words.join(" ").replace(" burst ", " "))
            .replace("bands= type=drop rate=", "")
            .replace(" burst_size=", "/")
    });
    Ok(sorted(meters))
}

pub fn has_a_meter_dropped(host: &Hypervisor) -> Result<bool> {
    let stats = host
        .switch()
        .ofctl(&["-OOpenFlow13", "meter-stats", "br-int"])?;
    let mut bands = stats
        .lines()
        .filter_map(|it| it.strip_prefix("0: packet_count:"));
    Ok(bands.any(|count| !count.starts_with("0 ")))
}

fn sorted(lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    lines
}

fn list(host: &Hypervisor, columns: &str, command: &str) -> Result<Vec<String>> {
    let line = format!("--format=csv --data=bare --no-headings --columns={columns} {command}");
    Ok(vsctl(host, &line)?.lines().map(String::from).collect())
}

/// Every QoS and Queue row, with its id.
pub fn rows(host: &Hypervisor) -> Result<Vec<String>> {
    let rows = [
        list(
            host,
            "_uuid,type,queues,other_config,external_ids",
            "list QoS",
        )?,
        list(host, "_uuid,other_config,external_ids", "list Queue")?,
    ];
    Ok(sorted(rows.into_iter().flatten()))
}

/// All that the switch has for QoS but flows, sorted, and without the ids that an agent chooses.
/// A meter goes by the key that records it.
pub fn limits(host: &Hypervisor) -> Result<Vec<String>> {
    let policed = "find Interface ingress_policing_rate!=0";
    let mut lines = list(
        host,
        "name,ingress_policing_rate,ingress_policing_burst",
        policed,
    )?;
    let (mut rows, mut meters) = (rows(host)?, meters(host)?);
    let take = |from: &mut Vec<String>, id: &str| {
        let found = from.extract_if(.., |line| line.split([',', ' ']).next() == Some(id));
        found
            .last()
            .map_or("missing".into(), |line| line[id.len() + 1..].to_owned())
    };
    for port in list(host, "name,qos,other_config", "list Port")? {
        let [name, qos, keys] = port.splitn(3, ',').collect::<Vec<_>>()[..] else {
            anyhow::bail!("cannot read {port}");
        };
        for (key, id) in keys.split(' ').filter_map(|pair| pair.split_once('=')) {
            if key.ends_with("gress") {
                lines.push(format!("{key}: {}", take(&mut meters, id)));
            }
        }
        if !qos.is_empty() {
            let row = take(&mut rows, qos);
            let [kind, queues, config, ids] = row.split(',').collect::<Vec<_>>()[..] else {
                anyhow::bail!("cannot read {row}");
            };
            let purpose = ids.split(" id=").next().unwrap_or_default();
            lines.push(format!("{name}: {kind} {config} {purpose}"));
            for (number, queue) in queues.split(' ').filter_map(|pair| pair.split_once('=')) {
                lines.push(format!("{name} queue {number}: {}", take(&mut rows, queue)));
            }
        }
    }
    let strays = rows
        .into_iter()
        .chain(meters)
        .map(|it| format!("stray {it}"));
    Ok(sorted(lines.into_iter().chain(strays)))
}

/// The [`limits`] of a port with [`Policy::with_every_rule`], under either agent.
pub fn all_limits(host: &Hypervisor, port: &Port) -> Result<Vec<String>> {
    let (tap, id, ofport) = (port.ovs_name(), &port.id, host.ofport(port)?);
    let most = "max-rate=34359738367";
    Ok(vec![
        format!("{tap},4000,3200"),
        format!("{tap}: linux-htb {most} _type=bandwidth_limit"),
        format!(
            "{tap} queue 0: burst=200000 max-rate=2000000,port={tap} queue-num=0 type=bandwidth_limit"
        ),
        format!("physnet1: linux-htb {most} _type=minimum_bandwidth"),
        format!(
            "physnet1 queue {ofport}: {most} min-rate=1000000,port={id} queue-num={ofport} type=minimum_bandwidth"
        ),
        format!("pps_{id}_egress: pktps 5000"),
        format!("pps_{id}_ingress: pktps 6000"),
    ])
}

pub fn wait_for_limits(host: &Hypervisor, wanted: &[String]) -> Result<()> {
    let wanted = sorted(wanted.iter().cloned());
    wait_until("the switch to have the limits", || {
        same("the limits", limits(host)?, &wanted[..]).map(|()| true)
    })
}

/// Waits until datagrams to `address`, which is `to`'s, arrive with this DSCP mark.
pub fn wait_for_mark(from: &Guest, to: &Guest, address: IpAddr, mark: u8) -> Result<()> {
    const PAYLOAD: &[u8] = b"which mark have I got?";
    let any = if address.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let (socket, mut capture) = (
        from.enter(|| Ok(UdpSocket::bind(any)?))?,
        to.nic().capture()?,
    );
    wait_until(&format!("the mark {mark} to reach {address}"), || {
        socket.send_to(PAYLOAD, (address, 9))?;
        let mut frames = capture.frames()?.iter();
        let header = frames.rfind(|frame| frame.0.ends_with(PAYLOAD));
        let header = header.context("nothing arrives")?.payload();
        let class = match address {
            IpAddr::V4(_) => header[1],
            IpAddr::V6(_) => header[0] << 4 | header[1] >> 4,
        };
        same("the mark", class >> 2, mark).map(|()| true)
    })
}

/// Waits until the switch would meter and mark the port's frames, and put them in its queue on the
/// uplink. The userspace datapath hands no queue on to the kernel, so no packet could show that.
pub fn wait_for_treatment(host: &Hypervisor, port: &Port) -> Result<()> {
    let (ofport, mac) = (host.ofport(port)?, port.mac);
    let frame = format!("in_port={ofport},dl_src={mac},dl_dst=02:00:00:00:00:09,udp");
    wait_until("the port's frames to be treated", || {
        let trace = host.switch().appctl(&["ofproto/trace", "br-int", &frame])?;
        let (steps, actions) = trace
            .split_once("Datapath actions:")
            .context("no actions")?;
        let physical = steps
            .split_once("bridge(\"br-phys1\")")
            .unwrap_or_default()
            .1;
        let is_treated = physical.contains(&format!("set_queue:{ofport}\n"))
            && ["meter(", "tos=0x68", "skb_priority"]
                .iter()
                .all(|part| actions.contains(part));
        anyhow::ensure!(is_treated, "{trace}");
        Ok(true)
    })
}
