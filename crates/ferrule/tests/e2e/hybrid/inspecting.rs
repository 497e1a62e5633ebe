//! What the agent can tell of iptables, against real packets.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, UdpSocket};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Frame, Guest, Hypervisor, json, wait_until};
use model::{Direction, DropReason};
use netfilter::{BridgedPacket, Device, Fate, GuestRules, Header, Inspector, RuleTrace};
use tokio::runtime::{Builder, Runtime};

use super::scene::{
    CLOSED_PORT, MEMBERS_PORT, PUBLIC_PORT, Scene, bind, choose_default, hybrid_host, rules, shell,
};
use crate::support::phrases::DRIFT;
use crate::support::{Log, same};

const COPIES: &str = "--nflog-group 65059";

pub fn tells_what_nft_does(cloud: &Cloud) -> Result<()> {
    tells_what_iptables_does(cloud, "nft", "legacy")
}

pub fn tells_what_legacy_does(cloud: &Cloud) -> Result<()> {
    tells_what_iptables_does(cloud, "legacy", "nft")
}

fn tells_what_iptables_does(cloud: &Cloud, backend: &'static str, rival: &str) -> Result<()> {
    let host = hybrid_host(cloud, Agent::Ferrule).build()?;
    choose_default(&host, backend)?;
    host.start_agent()?;
    let inspected = Inspected {
        scene: Scene::new(cloud, &host)?,
        inspector: host.enter(|| Ok(Inspector::start(Vec::new())?))?,
        runtime: Builder::new_current_thread().build()?,
        host: &host,
        backend,
    };
    inspected.scene.ensure_enforced()?;
    inspected.traces(rival)?;
    inspected.counts_connections()?;
    inspected.counts_and_follows_drops()?;
    inspected.leaves_nothing_behind()
}

struct Inspected<'a> {
    host: &'a Hypervisor,
    backend: &'static str,
    scene: Scene,
    inspector: Inspector,
    runtime: Runtime,
}

fn tap(guest: &Guest) -> Result<Device> {
    Ok(Device::new(&format!("tap{:.11}", guest.port().id))?)
}

impl Inspected<'_> {
    /// A datagram for the server, on the sender's bridge or on the server's.
    fn trace(&self, from: &Guest, port: u16, direction: Direction) -> Result<RuleTrace> {
        let server = &self.scene.server;
        let is_sent = direction == Direction::Egress;
        let packet = BridgedPacket {
            guest: tap(if is_sent { from } else { server })?,
            direction,
            source_mac: from.mac().to_string().parse()?,
            destination_mac: server.mac().to_string().parse()?,
            source: from.port().ipv4()?.into(),
            destination: server.port().ipv4()?.into(),
            protocol: 17,
            header: Header::Ports {
                source: 40_000,
                destination: port,
            },
            is_reply: false,
        };
        let mut traces = self.runtime.block_on(self.inspector.trace(vec![packet]))?;
        traces.pop().context("no trace")
    }

    fn rules_of(&self, guest: &Guest) -> Result<GuestRules> {
        let mut guests = self.runtime.block_on(self.inspector.guests())?;
        guests.remove(&tap(guest)?).context("the guest is missing")
    }

    fn drops(&self, guest: &Guest, reason: DropReason) -> Result<u64> {
        let count = self.rules_of(guest)?.drops.get(&reason).copied();
        count.with_context(|| format!("no counter for {reason}"))
    }

    fn is_copying(&self) -> Result<bool> {
        Ok(rules(self.host, self.backend)?.contains(COPIES))
    }

    fn traces(&self, rival: &str) -> Result<()> {
        let (host, scene) = (self.host, &self.scene);
        let (member, outsider) = (&scene.member, &scene.outsider);
        let received = |from, port| self.trace(from, port, Direction::Ingress);
        let denied = Fate::Dropped(DropReason::IngressRule);
        same(
            "a member",
            received(member, MEMBERS_PORT)?.fate,
            Fate::Accepted,
        )?;
        same(
            "an outsider",
            &received(outsider, MEMBERS_PORT)?.fate,
            &denied,
        )?;
        let sent = self.trace(outsider, PUBLIC_PORT, Direction::Egress)?;
        ensure!(
            sent.fate == Fate::Accepted && sent.admitted_from_source > Some(0),
            "{sent:?}"
        );

        let allowed = scene.datagram(member, MEMBERS_PORT)?;
        let blocked = scene.datagram(outsider, PUBLIC_PORT)?;
        let block = format!("-s {}/32 -j DROP", outsider.port().ipv4()?);
        for (tool, table, chain) in [
            (self.backend, "filter", "FORWARD"),
            (self.backend, "mangle", "POSTROUTING"),
            (rival, "raw", "PREROUTING"),
        ] {
            let iptables = format!("iptables-{tool} -t {table}");
            shell(host, &format!("{iptables} -I {chain} 1 {block}"))?;
            (scene.server.nic())
                .never_receives((&outsider.nic(), &blocked), (&member.nic(), &allowed))?;
            let trace = self.trace(outsider, PUBLIC_PORT, Direction::Egress)?;
            let last = trace.steps.last().context("no steps")?;
            ensure!(
                trace.fate == Fate::DroppedByOther
                    && (last.chain == chain && last.rule == block && last.packets > 0),
                "{trace:?}"
            );
            shell(host, &format!("{iptables} -D {chain} {block}"))?;
        }

        shell(host, "sysctl net.bridge.bridge-nf-call-iptables=0")?;
        let unseen = received(outsider, MEMBERS_PORT)?;
        shell(host, "sysctl net.bridge.bridge-nf-call-iptables=1")?;
        ensure!(
            unseen.fate == Fate::Accepted && unseen.steps[0].rule.contains("is off"),
            "{unseen:?}"
        );
        scene.ensure_enforced()
    }

    fn counts_connections(&self) -> Result<()> {
        let (server, member) = (&self.scene.server, &self.scene.member);
        let zone = self.rules_of(server)?.zone.context("no zone")?;
        let asked = vec![(zone, member.ip()?), (zone, Ipv4Addr::LOCALHOST.into())];
        let count = || (self.runtime).block_on(self.inspector.connections(asked.clone()));
        let before = count()?.by_address[0].2;
        let listener = bind(server, MEMBERS_PORT + 1)?;
        let senders: Result<Vec<UdpSocket>> = (0..5).map(|_| bind(member, 0)).collect();
        let senders = senders?;
        wait_until("five more connections", || {
            for sender in &senders {
                sender.send_to(b"open", listener.local_addr()?)?;
            }
            Ok(count()?.by_address[0].2 == before + 5)
        })?;
        let counts = count()?;
        ensure!(
            counts.by_address[1].2 == 0 && counts.by_zone[&zone] > before + 5,
            "{counts:?}"
        );
        Ok(())
    }

    fn counts_and_follows_drops(&self) -> Result<()> {
        let (scene, inspector, runtime) = (&self.scene, &self.inspector, &self.runtime);
        let (server, member) = (&scene.server, &scene.member);
        let to = (server.mac(), server.port().ipv4()?);
        let spoofed = Frame::udp(
            (member.mac(), Ipv4Addr::new(10, 99, 0, 1)),
            to,
            1,
            &[7; 500],
        );
        let cases = [
            (
                server,
                DropReason::IngressRule,
                scene.datagram(member, CLOSED_PORT)?,
            ),
            (
                member,
                DropReason::ForbiddenPacket,
                scene.datagram(member, 68)?,
            ),
            (member, DropReason::SpoofedSource, spoofed),
        ];
        let (unfollowed, log) = (rules(self.host, self.backend)?, Log::from_now(self.host));
        let counted = self.drops(server, DropReason::IngressRule)?;
        runtime.block_on(inspector.follow(true))?;
        ensure!(counted > 0 && self.drops(server, DropReason::IngressRule)? >= counted);
        for (guest, reason, frame) in cases {
            let (before, tap) = (self.drops(guest, reason)?, tap(guest)?);
            member.nic().send(&frame)?;
            let wanted = (tap, reason, &frame.0[..frame.0.len().min(14 + 128)]);
            wait_until(&format!("a copy for {reason}"), || {
                let copies = runtime.block_on(inspector.dropped_packets())?;
                Ok(copies
                    .iter()
                    .any(|it| (it.guest, it.reason, &*it.frame) == wanted))
            })?;
            ensure!(
                self.drops(guest, reason)? > before,
                "{reason} is not counted"
            );
        }
        runtime.block_on(inspector.follow(false))?;
        same("the rules", rules(self.host, self.backend)?, unfollowed)?;

        // A new port has the agent read the rules, and is followed too.
        runtime.block_on(inspector.follow(true))?;
        let newcomer = self.host.boot(&scene.network)?;
        let label = format!("{}_", tap(&newcomer)?.as_str());
        runtime.block_on(inspector.follow(true))?;
        scene.ensure_enforced()?;
        ensure!(rules(self.host, self.backend)?.contains(&label));
        same("the repairs", log.lines(&[DRIFT]), [""; 0])?;
        ensure!(self.drops(member, DropReason::ForbiddenPacket)? > 0);
        wait_until("following to lapse", || Ok(!self.is_copying()?))?;
        ensure!(runtime.block_on(inspector.dropped_packets()).is_err());
        Ok(())
    }

    fn following_helper(&self) -> Result<Child> {
        let mut command = self.host.command(env!("CARGO_BIN_EXE_ferrule"));
        let command = command.arg("netfilter-helper").stdin(Stdio::piped());
        let mut helper = command.stdout(Stdio::piped()).spawn()?;
        let open = json!({"OpenForQuestions": {"version": env!("CARGO_PKG_VERSION")}});
        let input = helper.stdin.as_mut().context("no input")?;
        writeln!(input, "{open}\n{}", json!({"Ask": {"Follow": true}}))?;
        let output = BufReader::new(helper.stdout.as_mut().context("no output")?);
        let replies: Result<Vec<_>, _> = output.lines().take(2).collect();
        same("the replies", replies?, [r#"{"Ok":"Done"}"#; 2])?;
        Ok(helper)
    }

    fn leaves_nothing_behind(&self) -> Result<()> {
        let mut helper = self.following_helper()?;
        let saved = rules(self.host, self.backend)?;
        let leftover = saved.lines().find(|line| line.contains(COPIES));
        let leftover = leftover.context("no copies")?.replacen("-A", "-I", 1);
        // This closes its input, as the end of its agent would.
        helper.wait()?;
        ensure!(!self.is_copying()?, "the helper left copies");

        self.host.kill_agent();
        shell(self.host, &format!("iptables {leftover}"))?;
        ensure!(self.is_copying()?);
        self.host.start_agent()?;
        wait_until("the leftover to go", || Ok(!self.is_copying()?))
    }
}
