//! `ferrule drops`, `top` and `bundle`, held against real packets.

use std::fs::{self, File};
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Cloud, Frame, Hypervisor, NetworkType, json, wait_until};
use serde_json::Value;

use super::diagnose::{Background, End, HYBRID, NATIVE, host, open_group};
use super::{json_of, list_of, says};
use crate::support::same;

const FALSE_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 77);
const LONGEST_FLOOD: Duration = Duration::from_secs(60);

pub fn drops_and_loads_are_counted_by_port_under_openvswitch(cloud: &Cloud) -> Result<()> {
    answer(cloud, NATIVE)
}

pub fn drops_and_loads_are_counted_by_port_under_iptables_hybrid(cloud: &Cloud) -> Result<()> {
    answer(cloud, HYBRID)
}

fn answer(cloud: &Cloud, driver: &str) -> Result<()> {
    let host = host(cloud, driver).start()?;
    let (network, group) = (
        cloud.neutron().network(NetworkType::Vlan)?,
        open_group(cloud)?,
    );
    let boot = || End::boot(&host, &network, &group);
    let (loud, quiet, receiver) = (boot()?, boot()?, boot()?);
    loud.guest.ping(&receiver.guest)?;
    count_drops(&loud, &receiver)?;
    let is_flooding = AtomicBool::new(true);
    let (sender, spoofed) = (
        loud.guest.nic().capture()?,
        datagram(&loud, FALSE_ADDRESS, &receiver, 9)?,
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = Instant::now();
            while is_flooding.load(Ordering::Relaxed) && start.elapsed() < LONGEST_FLOOD {
                (0..20).for_each(|_| drop(sender.send(&spoofed)));
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let outcome = follow(cloud, [&loud, &quiet, &receiver], boot)
            .and_then(|()| top(&loud, &quiet, &receiver));
        is_flooding.store(false, Ordering::Relaxed);
        outcome
    })?;
    if driver == HYBRID {
        says(
            &host,
            &format!("explain {}", loud.id()),
            0,
            &["conntrack zone", "-j DROP"],
        )?;
    }
    bundle(cloud, &host)
}

fn datagram(from: &End, source: Ipv4Addr, to: &End, port: u16) -> Result<Frame> {
    let target = (to.guest.mac(), to.guest.port().ipv4()?);
    Ok(Frame::udp(
        (from.guest.mac(), source),
        target,
        port,
        b"secret",
    ))
}

fn dropped(end: &End, reason: &str) -> Result<u64> {
    let counts = list_of(end.host, &format!("drops --port {}", end.id()))?;
    ensure!(counts.iter().all(|it| it["port"] == end.id()), "{counts:?}");
    let count = counts.iter().find(|it| it["reason"] == reason);
    Ok(count
        .and_then(|it| it["packets"].as_u64())
        .unwrap_or_default())
}

fn count_drops(sender: &End, receiver: &End) -> Result<()> {
    let (own, nic) = (sender.guest.port().ipv4()?, sender.guest.nic().capture()?);
    let cases = [
        (
            sender,
            "spoofed_source",
            datagram(sender, FALSE_ADDRESS, receiver, 9)?,
            3,
        ),
        (
            sender,
            "forbidden_packet",
            datagram(sender, own, receiver, 68)?,
            4,
        ),
        (
            receiver,
            "ingress_rule",
            datagram(sender, own, receiver, 9)?,
            5,
        ),
    ];
    for (_, _, frame, count) in &cases {
        (0..*count).try_for_each(|_| nic.send(frame))?;
    }
    // A flood is not dropped at the port that sent it.
    nic.send(&Frame::udp(
        (sender.guest.mac(), own),
        (lab::Mac::broadcast(), Ipv4Addr::BROADCAST),
        9,
        b"",
    ))?;
    for (end, reason, _, count) in cases {
        let count = count + u64::from(reason == "ingress_rule");
        wait_until(reason, || {
            same(reason, dropped(end, reason)?, count).map(|()| true)
        })?;
    }
    same(
        "the sender's own flood",
        dropped(sender, "ingress_rule")?,
        0,
    )
}

/// One port's flood hides no other's packet, is metered, and holds up no plug.
fn follow<'a>(
    cloud: &Cloud,
    [loud, quiet, receiver]: [&End; 3],
    boot: impl Fn() -> Result<End<'a>>,
) -> Result<()> {
    let (host, file) = (loud.host, cloud.logs().join("followed.jsonl"));
    let mut command = host.command(env!("CARGO_BIN_EXE_ferrule"));
    command
        .args(["drops", "--follow", "--json", "--config-file"])
        .arg(host.config_file());
    let (mut following, start) = (
        Background::start(command.stdout(File::create(&file)?))?,
        Instant::now(),
    );
    let packets = || {
        let text = fs::read_to_string(&file)?;
        Ok::<Vec<Value>, anyhow::Error>(
            text.lines()
                .filter_map(|it| serde_json::from_str(it).ok())
                .collect(),
        )
    };
    let own = quiet.guest.port().ipv4()?;
    let refused = datagram(quiet, own, receiver, 7)?;
    wait_until("both ports' packets", || {
        quiet.guest.nic().send(&refused)?;
        let packets = packets()?;
        let has = |port, reason, source: Ipv4Addr| {
            (packets.iter()).any(|it| {
                it["port"] == port && it["reason"] == reason && it["source"] == json!(source)
            })
        };
        Ok(has(loud.id(), "spoofed_source", FALSE_ADDRESS)
            && has(receiver.id(), "ingress_rule", own))
    })?;
    boot()?.guest.ping(&receiver.guest)?;
    let of_flood = packets()?
        .iter()
        .filter(|it| it["port"] == loud.id())
        .count() as u64;
    ensure!(
        of_flood <= 50 * (start.elapsed().as_secs() + 2),
        "{of_flood} packets of the flood were copied"
    );
    host.run(&["kill", "-INT", &following.0.id().to_string()])?;
    ensure!(following.0.wait()?.success(), "following ended badly");
    ensure!(
        !fs::read_to_string(&file)?.contains("secret"),
        "a packet's data is shown"
    );
    let meters = host
        .switch()
        .ofctl(&["-OOpenFlow13", "dump-meters", "br-int"])?;
    let left = [host.flows("br-int")?, meters, host.run(&["iptables-save"])?].concat();
    ensure!(
        !["meter_id", "meter=", "NFLOG"]
            .iter()
            .any(|it| left.contains(it)),
        "something is left: {left}"
    );
    ensure!(
        !host.agent_log().contains("Drift"),
        "following is taken for drift"
    );
    Ok(())
}

fn top(loud: &End, busy: &End, receiver: &End) -> Result<()> {
    let [a, b, c, _] = busy.guest.port().ipv4()?.octets();
    let nobody = Ipv4Addr::new(a, b, c, 250);
    busy.guest.set_neighbour(nobody, "02:00:00:00:00:99")?;
    let socket = busy.guest.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    (5000..5040).try_for_each(|port| socket.send_to(b"x", (nobody, port)).map(drop))?;
    let first = |by: &str| json_of(loud.host, &format!("top --by {by}"), 0);
    let top = first("connections")?;
    let connections = top["ports"][0]["connections"].as_u64();
    ensure!(
        top["ports"][0]["port"] == busy.id()
            && connections.is_some_and(|it| (40..45).contains(&it)),
        "{top:#}"
    );
    same(
        "the project",
        &top["projects"][0]["project_id"],
        &busy.guest.port().json["project_id"],
    )?;
    let _pinging = Background::ping(&busy.guest, &["-s1400", &receiver.guest.ip()?.to_string()])?;
    let top = first("received")?;
    let rate = top["ports"][0]["received_bytes_per_second"].as_u64();
    ensure!(
        [busy.id(), receiver.id()].contains(&top["ports"][0]["port"].as_str().unwrap_or_default())
            && rate > Some(1400),
        "{top:#}"
    );
    let top = first("packets")?;
    ensure!(top["ports"][0]["port"] == loud.id(), "{top:#}");
    Ok(())
}

fn bundle(cloud: &Cloud, host: &Hypervisor) -> Result<()> {
    let config = fs::read_to_string(host.config_file())?;
    let (_, login) = config.split_once("rabbit://").context("no URL")?;
    let login = login.split_once('@').context("no password")?.0;
    let log = cloud.logs().join("stock.log");
    fs::write(&log, format!("cannot reach rabbit://{login}@192.0.2.1/\n"))?;
    host.set("DEFAULT", "log_file", &log.to_string_lossy())?;
    let file = cloud
        .logs()
        .join("bundle.tar.gz")
        .to_string_lossy()
        .into_owned();
    same(
        "what is missing",
        &json_of(host, &format!("bundle --output {file}"), 0)?["missing"],
        &json!([]),
    )?;
    says(
        host,
        &format!("bundle --output {file}"),
        1,
        &["File exists"],
    )?;
    let names = host.run(&["tar", "-tzf", &file])?;
    for name in [
        "status.json",
        "config.json",
        "changes.json",
        "switch.txt",
        "agent.log",
        "host/iptables.txt",
    ] {
        ensure!(names.contains(name), "{name} is not among {names}");
    }
    let text = host.run(&["tar", "-xzOf", &file])?;
    ensure!(
        text.contains("n_packets=") && text.contains("cannot reach rabbit://****@"),
        "{names}"
    );
    ensure!(
        !text.contains(login) && !text.contains("digest"),
        "the bundle has a secret"
    );
    Ok(())
}
