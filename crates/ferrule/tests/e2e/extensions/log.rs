//! The `log` extension.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use lab::{
    Agent, Cloud, Frame, Guest, Hypervisor, NetworkType, Neutron, Signal, Stream, Test, json,
    wait_until,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::hybrid::rights::Unprivileged;
use crate::operators::says;
use crate::support::{Log, Writes, all_flows, replace_agent, same, settle, vsctl, wait_for_flows};

/// The first of a hundred UDP ports each: those that the logged group admits from the client's
/// group, those that the server's other group admits, and those that neither does.
const LOGGED: u16 = 5000;
const UNLOGGED: u16 = 6000;
const REFUSED: u16 = 7000;
/// Of a flood. One datagram a round stays within the burst limit.
const ROUNDS: u16 = 20;
const EACH: u16 = 30;

pub fn tests() -> Vec<Test> {
    vec![
        Test::shared(events_are_logged_or_counted_under_openvswitch),
        Test::shared(events_are_logged_or_counted_under_iptables_hybrid),
        Test::shared(lines_are_the_stock_agents_through_a_takeover_and_back),
    ]
}

struct Scene<'a> {
    neutron: &'a Neutron,
    host: Hypervisor,
    client: Guest,
    server: Guest,
    group: String,
    /// The one that admits the client to [`LOGGED`].
    rule: Value,
    file: PathBuf,
    _dir: TempDir,
}

impl<'a> Scene<'a> {
    fn new(cloud: &'a Cloud, agent: Agent, firewall: &str, format: &str) -> Result<Self> {
        let (neutron, dir) = (cloud.neutron(), TempDir::new()?);
        let file = dir.path().join("events");
        fs::write(&file, "")?;
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755))?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o666))?;
        let host = (cloud.host(agent).ovsdb_over_tcp())
            .set("securitygroup", "firewall_driver", firewall)
            .set("agent", "extensions", "log")
            .set(
                "network_log",
                "local_output_log_base",
                &file.to_string_lossy(),
            )
            .set("network_log", "output_format", format)
            .start()?;
        let udp = |first: u16| json!({"protocol": "udp", "port_range_min": first, "port_range_max": first + 99});
        let callers = neutron.security_group(&[])?;
        let streams =
            json!({"protocol": "udp", "port_range_min": 10_000, "port_range_max": 65_535});
        let other = neutron.security_group(&[udp(UNLOGGED), streams])?;
        let pings = json!({"protocol": "ipv6-icmp", "ethertype": "IPv6"});
        let group = neutron.security_group(&[pings])?;
        let admit = |remote: &str| {
            let mut rule = udp(LOGGED);
            rule["direction"] = "ingress".into();
            rule["security_group_id"] = group.clone().into();
            rule["remote_group_id"] = remote.into();
            neutron.create("security_group_rule", rule)
        };
        // Only the members tell the two apart.
        let (rule, _) = (admit(&callers)?["id"].clone(), admit(&other)?);
        let network = neutron.dual_stack_network(NetworkType::Vlan)?;
        let client = host.boot_with(&network, json!({"security_groups": [callers]}))?;
        let server = host.boot_with(&network, json!({"security_groups": [group, other]}))?;
        client.ping_address(server.port().ipv6()?)?;
        Ok(Self {
            neutron,
            host,
            client,
            server,
            group,
            rule,
            file,
            _dir: dir,
        })
    }

    /// Returns its path.
    fn create_log(&self, mut fields: Value) -> Result<String> {
        fields["resource_type"] = "security_group".into();
        let log = self.neutron.post("log/logs", json!({"log": fields}))?;
        Ok(format!(
            "log/logs/{}",
            log["log"]["id"].as_str().context("no id")?
        ))
    }

    fn lines(&self) -> Result<Vec<String>> {
        let text = fs::read_to_string(&self.file)?;
        let whole = text
            .split_inclusive('\n')
            .filter_map(|it| it.strip_suffix('\n'));
        Ok(whole.map(String::from).collect())
    }

    /// The JSON lines about a guest that `pick` wants.
    fn events(&self, guest: &Guest, pick: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        let lines = self.lines()?;
        let all = lines.iter().map(|line| Ok(serde_json::from_str(line)?));
        let mut all = all.collect::<Result<Vec<Value>>>()?;
        all.retain(|it| it["vm_port"] == guest.port().id && pick(it));
        Ok(all)
    }

    fn events_to(&self, guest: &Guest, port: u16) -> Result<Vec<Value>> {
        self.events(guest, |it| {
            it["packet"]["destination_port"] == port && it["packet"]["protocol"] == "udp"
        })
    }

    /// Has the client send to a port until the server's filter logs it, and returns the line.
    fn provoke(&self, port: u16, payload: &[u8]) -> Result<String> {
        let frame = datagram(&self.client, &self.server, port, payload)?;
        let (before, mut found) = (self.lines()?.len(), None);
        let forms = [
            format!("dst_port={port},"),
            format!("\"destination_port\":{port},"),
        ];
        let action = if port < REFUSED { "ACCEPT" } else { "DROP" };
        wait_until(&format!("{action} for UDP port {port}"), || {
            self.client.nic().send(&frame)?;
            found = self.lines()?.into_iter().skip(before).find(|line| {
                line.contains(&self.server.port().id)
                    && line.contains(action)
                    && forms.iter().any(|it| line.contains(it))
            });
            Ok(found.is_some())
        })?;
        found.context("no line")
    }

    fn ensure_logging(&self, offset: u16) -> Result<()> {
        for first in [LOGGED, REFUSED] {
            self.provoke(first + offset, b"")?;
        }
        Ok(())
    }

    fn nflog_rules(&self) -> Result<usize> {
        let rules = self
            .host
            .run(&["sh", "-ec", "iptables-save; ip6tables-save"])?;
        Ok(rules.matches("NFLOG").count())
    }
}

fn datagram(from: &Guest, to: &Guest, port: u16, payload: &[u8]) -> Result<Frame> {
    let end = |guest: &Guest| anyhow::Ok((guest.mac(), guest.port().ipv4()?));
    Ok(Frame::udp(end(from)?, end(to)?, port, payload))
}

/// Returns the paths of the logs: the server's, for one of its groups, and the client's.
fn events_are_told_apart(scene: &Scene<'_>) -> Result<[String; 2]> {
    let Scene { client, server, .. } = scene;
    let logs = [
        scene.create_log(json!({"resource_id": scene.group}))?,
        scene.create_log(json!({"target_id": client.port().id}))?,
    ];
    scene.ensure_logging(0)?;
    let sent = datagram(client, server, LOGGED, b"")?;
    wait_until("the client's log", || {
        client.nic().send(&sent)?;
        Ok(!scene.events_to(client, LOGGED)?.is_empty())
    })?;
    settle(&scene.host)?;

    let mut heard = server.nic().capture()?;
    client.run(&[
        "ping",
        "-nq",
        "-c3",
        "-i0.05",
        &server.port().ipv6()?.to_string(),
    ])?;
    let [refused, unlogged, logged] =
        [REFUSED, UNLOGGED, LOGGED].map(|first| datagram(client, server, first + 1, b""));
    let frames = [refused?, unlogged?, logged?];
    frames.iter().try_for_each(|it| client.nic().send(it))?;
    heard.wait_for("the logged datagram", |it| it.carries(&frames[2]))?;
    let all = heard.frames()?;
    let arrivals = (frames.each_ref()).map(|sent| all.iter().filter(|it| it.carries(sent)).count());
    same("the arrivals", arrivals, [0, 1, 1])?;
    wait_until("their lines", || {
        let count = |guest, first: u16| anyhow::Ok(scene.events_to(guest, first + 1)?.len());
        let counts = |guest| [REFUSED, UNLOGGED, LOGGED].map(|it| count(guest, it).ok());
        same("the server's lines", counts(server), [1, 0, 1].map(Some))?;
        same("the client's lines", counts(client), [1, 1, 1].map(Some))?;
        Ok(true)
    })?;
    let pings = scene.events(server, |it| it["packet"]["protocol"] == "icmp/128/0")?;
    same("the lines of one connection", pings.len(), 1)?;

    let fields = |guest, port| {
        let event = scene.events_to(guest, port)?.pop().context("no event")?;
        anyhow::Ok(json!([
            event["action"],
            event["direction"],
            event["reason"],
            event["rules"]
        ]))
    };
    let rules = json!([{"id": scene.rule, "security_group_id": scene.group}]);
    let accepted = json!(["ACCEPT", "ingress", null, rules]);
    same("the accept", fields(server, LOGGED + 1)?, accepted)?;
    let dropped = json!(["DROP", "ingress", "ingress_rule", []]);
    same("the drop", fields(server, REFUSED + 1)?, dropped)?;
    let sent = fields(client, LOGGED + 1)?;
    ensure!(
        sent[1] == "egress" && sent[3][0]["id"].is_string(),
        "{sent}"
    );

    let trace = |port| format!("trace {} {} udp/{port}", client.port().id, server.port().id);
    let rule = scene.rule.as_str().context("no id")?;
    says(&scene.host, &trace(LOGGED), 0, &[&rule[..8]])?;
    says(&scene.host, &trace(REFUSED), 3, &["no ingress rule"])?;
    let id = logs[0].rsplit('/').next().context("no id")?;
    says(
        &scene.host,
        &format!("explain {}", server.port().id),
        0,
        &[&format!("log: {id} (ALL)")],
    )?;
    Ok(logs)
}

fn a_flood_is_counted_and_costs_no_packet_and_no_neighbours_line(scene: &Scene<'_>) -> Result<()> {
    let Scene { client, server, .. } = scene;
    let (sender, mut heard) = (client.nic().capture()?, server.nic().capture()?);
    let accepted = datagram(client, server, LOGGED + 2, b"")?;
    let refused = datagram(client, server, REFUSED + 2, b"")?;
    // In rounds, so that the switch's own socket loses nothing.
    for round in 0..ROUNDS {
        for _ in 0..EACH {
            sender.send(&accepted)?;
            sender.send(&refused)?;
        }
        heard.send(&datagram(server, client, REFUSED + 3, b"")?)?;
        let last = datagram(client, server, UNLOGGED, &round.to_be_bytes())?;
        sender.send(&last)?;
        heard.wait_for("the round's end", |it| it.carries(&last))?;
    }
    let sent = u64::from(ROUNDS * EACH);
    let arrived = heard.frames()?.iter().filter(|it| it.carries(&accepted));
    same("the accepted datagrams", arrived.count() as u64, sent)?;
    wait_until("every event to be logged or counted", || {
        // The server's logged group lets it send its one datagram a round. The client's kernel may
        // add a router solicitation or two.
        for (action, wanted, strays) in [("ACCEPT", sent + u64::from(ROUNDS), 0), ("DROP", sent, 5)]
        {
            let notices = scene.events(server, |it| {
                it["unlogged"]["action"] == action && it["unlogged"]["cause"] == "rate_limit"
            })?;
            let lost: u64 = (notices.iter())
                .filter_map(|it| it["unlogged"]["events"].as_u64())
                .sum();
            let lines = scene.events(server, |it| {
                let port = &it["packet"]["destination_port"];
                it["action"] == action
                    && [LOGGED + 2, REFUSED + 2, REFUSED + 3]
                        .iter()
                        .any(|&it| *port == it)
            })?;
            let lines = lines.len() as u64;
            ensure!(
                lost > 0 && (wanted..=wanted + strays).contains(&(lost + lines)),
                "{action}: {lines} lines and {lost} more of {wanted}"
            );
        }
        let neighbours = scene.events_to(client, REFUSED + 3)?.len();
        same("the neighbour's drops", neighbours, usize::from(ROUNDS)).map(|()| true)
    })?;
    ensure_flood_is_counted(scene)
}

fn ensure_flood_is_counted(scene: &Scene<'_>) -> Result<()> {
    let (server, sent) = (&scene.server, u64::from(ROUNDS * EACH));
    let counts = says(
        &scene.host,
        &format!("drops --port {} --json", server.port().id),
        0,
        &[],
    )?;
    let counts: Vec<Value> = serde_json::from_str(&counts)?;
    let count = counts.iter().find(|it| it["reason"] == "ingress_rule");
    let count = count.and_then(|it| it["packets"].as_u64());
    ensure!(
        count.is_some_and(|it| (sent..2 * sent).contains(&it)),
        "{counts:?}"
    );
    Ok(())
}

/// Returns once there is no log again.
fn story(scene: &Scene<'_>) -> Result<()> {
    let host = &scene.host;
    let flows = all_flows(host)?;
    let logs = events_are_told_apart(scene)?;
    a_flood_is_counted_and_costs_no_packet_and_no_neighbours_line(scene)?;

    let (writes, log) = (Writes::from_now(host)?, Log::from_now(host));
    host.terminate_agent()?;
    host.start_agent()?;
    scene.ensure_logging(10)?;
    let mut changes = [writes.flow_changes(), writes.meter_changes()].concat();
    changes.retain(|it| it.contains("priority=15") || it.contains("METER"));
    same("what a restart wrote", changes, [""; 0])?;
    // A chain or a flow that was written anew would count from zero.
    ensure_flood_is_counted(scene)?;
    host.switch().restart_vswitchd()?;
    scene.ensure_logging(11)?;

    fs::rename(&scene.file, scene.file.with_extension("old"))?;
    fs::write(&scene.file, "")?;
    fs::set_permissions(&scene.file, fs::Permissions::from_mode(0o666))?;
    host.set("network_log", "output_format", "stock")?;
    host.signal_agent(Signal::SIGHUP)?;
    log.wait_for(&["Reloaded", "network_log.output_format"])?;
    let line = scene.provoke(REFUSED + 12, b"\n\x1b[2J")?;
    ensure!(
        line.contains(" action=DROP ") && line.ends_with(r"b'\n\x1b[2J'"),
        "{line}"
    );

    scene
        .neutron
        .put(&logs[0], json!({"log": {"enabled": false}}))?;
    scene.neutron.delete(&logs[1])?;
    wait_for_flows(host, &flows)?;
    wait_until("the meters and rules to go", || {
        let meters = host
            .switch()
            .ofctl(&["-OOpenFlow13", "dump-meters", "br-int"])?;
        Ok(!meters.contains("meter=") && scene.nflog_rules()? == 0)
    })
}

fn events_are_logged_or_counted_under_openvswitch(cloud: &Cloud) -> Result<()> {
    story(&Scene::new(cloud, Agent::Ferrule, "openvswitch", "json")?)
}

fn events_are_logged_or_counted_under_iptables_hybrid(cloud: &Cloud) -> Result<()> {
    let scene = Scene::new(cloud, Agent::Ferrule, "iptables_hybrid", "json")?;
    let host = &scene.host;
    story(&scene)?;

    scene.create_log(json!({"target_id": scene.server.port().id}))?;
    scene.ensure_logging(20)?;
    ensure!(scene.nflog_rules()? > 0, "no rule copies");
    // The stock agent does not run in that machine.
    let swaps = !lab::on_kernel_datapath();
    if swaps {
        replace_agent(host, Agent::Stock)?;
        // It leaves ip6tables alone on a host whose own interfaces have no IPv6, as here.
        wait_until("the stock agent to remove the copies", || {
            Ok(!host.run(&["iptables-save"])?.contains("NFLOG"))
        })?;
    }
    let allowed = datagram(&scene.client, &scene.server, LOGGED, b"")?;
    scene.server.nic().receives(&scene.client.nic(), &allowed)?;

    // The packets now come through a helper.
    host.kill_agent();
    let user = Unprivileged::new(host)?;
    user.allow_rootwrap(host)?;
    user.install_filters()?;
    user.launch_with(host, "")?;
    if swaps {
        replace_agent(host, Agent::Ferrule)?;
    } else {
        host.start_agent()?;
    }
    scene.ensure_logging(21)
}

fn lines_are_the_stock_agents_through_a_takeover_and_back(cloud: &Cloud) -> Result<()> {
    let scene = Scene::new(cloud, Agent::Stock, "openvswitch", "stock")?;
    let host = &scene.host;
    let anyone = json!({"security_group_id": scene.group, "direction": "ingress",
        "protocol": "udp", "port_range_min": LOGGED + 100, "port_range_max": LOGGED + 199});
    scene.neutron.create("security_group_rule", anyone)?;
    scene.create_log(json!({"resource_id": scene.group}))?;
    // Without the time and the process id.
    let lines = || {
        let line = |port| {
            let line = scene.provoke(port, b"it's\n\xff")?;
            let words = Vec::from_iter(line.splitn(4, ' '));
            ensure!(words[0].len() + words[1].len() == 22, "{line}");
            Ok(words[3].to_owned())
        };
        anyhow::Ok([line(LOGGED + 100)?, line(REFUSED)?])
    };
    let limits = || {
        let columns = "--bare --columns=controller_rate_limit,controller_burst_limit";
        let limits = vsctl(host, &format!("{columns} list Controller br-int"))?;
        anyhow::Ok(Vec::from_iter(limits.split_whitespace()).join(" "))
    };
    let stocks = lines()?;
    same("the stock agent's limits", limits()?, "100 25")?;

    let stream = Stream::start(&scene.client, &scene.server)?;
    replace_agent(host, Agent::Ferrule)?;
    same("the lines", lines()?, stocks.clone())?;
    same("the limits", limits()?, "")?;
    stream.finish()?.ensure_no_loss()?;

    replace_agent(host, Agent::Stock)?;
    let flows = host.flows("br-int")?;
    ensure!(!flows.contains("priority=151"), "{flows}");
    same("the lines after the hand-back", lines()?, stocks)
}
