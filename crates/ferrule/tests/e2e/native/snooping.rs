//! With snooping, a group reaches a filtered port only if it has joined and its rules allow it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use lab::{Agent, Cloud, Frame, Guest, Mac, NetworkType, Nic, Physnet, Test, json, wait_until};

use crate::support::{Log, STRANGER};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        a_group_reaches_its_members_through_their_rules,
    )]
}

fn groups(number: u8) -> (Ipv4Addr, Ipv6Addr) {
    let v6 = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, number.into());
    (Ipv4Addr::new(239, 0, 0, number), v6)
}

/// The guest's kernel reports by IGMPv3 and MLDv2, and leaves when the sockets close.
fn join(guest: &Guest, number: u8) -> Result<[UdpSocket; 2]> {
    guest.enter(|| {
        let sockets = [UdpSocket::bind("0.0.0.0:0")?, UdpSocket::bind("[::]:0")?];
        let (v4, v6) = groups(number);
        sockets[0].join_multicast_v4(&v4, &guest.port().ipv4()?)?;
        sockets[1].join_multicast_v6(&v6, 0)?;
        Ok(sockets)
    })
}

struct Sender {
    nic: Nic,
    mac: Mac,
    addresses: (Ipv4Addr, Ipv6Addr),
}

impl Sender {
    fn datagram(&self, group: impl Into<IpAddr>) -> Result<Frame> {
        let (from, (v4, v6)) = (self.mac.into_array(), self.addresses);
        let packet = match group.into() {
            IpAddr::V4(to) => PacketBuilder::ethernet2(from, [1, 0, 0x5e, 0, 0, to.octets()[3]])
                .ipv4(v4.octets(), to.octets(), 1),
            IpAddr::V6(to) => PacketBuilder::ethernet2(
                from,
                [0x33, 0x33, 0, 0, 0, to.octets()[15]],
            )
            .ipv6(v6.octets(), to.octets(), 1),
        };
        let mut frame = Vec::new();
        (packet.udp(5000, 5000)).write(&mut frame, b"to all who have joined the group")?;
        Ok(Frame(frame))
    }

    fn datagrams(&self, number: u8) -> Result<[Frame; 2]> {
        let (v4, v6) = groups(number);
        Ok([self.datagram(v4)?, self.datagram(v6)?])
    }

    fn reaches(&self, receiver: &Nic, number: u8) -> Result<()> {
        (self.datagrams(number)?.iter())
            .try_for_each(|frame| receiver.receives(&self.nic, frame).map(drop))
    }

    fn spares(&self, receiver: &Nic, number: u8) -> Result<()> {
        let control = Frame::arp_request(self.mac, (self.mac, self.addresses.0), [1; 4].into());
        (self.datagrams(number)?.iter()).try_for_each(|frame| {
            receiver.never_receives((&self.nic, frame), (&self.nic, &control))
        })
    }
}

fn a_group_reaches_its_members_through_their_rules(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let host = super::host(cloud, Agent::Ferrule).set("ovs", "igmp_snooping_enable", "true");
    let host = host.start()?;
    let network = neutron.dual_stack_network(NetworkType::Flat)?;
    let udp = ["IPv4", "IPv6"].map(|family| json!({"protocol": "udp", "ethertype": family}));
    let open = json!({"security_groups": [neutron.security_group(&udp)?]});
    let closed = json!({"security_groups": [neutron.security_group(&[])?]});
    let boot = |fields: &serde_json::Value| host.boot_with(&network, fields.clone());
    let (source, member, other, ruleless) =
        (boot(&open)?, boot(&open)?, boot(&open)?, boot(&closed)?);
    let local = Sender {
        nic: source.nic(),
        mac: source.mac(),
        addresses: (source.port().ipv4()?, source.port().ipv6()?),
    };
    let remote = Sender {
        nic: host.provider_wire(Physnet::First),
        mac: STRANGER,
        addresses: ([192, 0, 2, 9].into(), "2001:db8::9".parse()?),
    };

    local.spares(&member.nic(), 1).context("before any join")?;
    let link_local = local.datagram([224, 0, 0, 251])?;
    member.nic().receives(&local.nic, &link_local)?;
    let (_ruleless, membership) = (join(&ruleless, 1)?, join(&member, 1)?);
    for sender in [&local, &remote] {
        sender.reaches(&member.nic(), 1).context("a member")?;
        sender.spares(&ruleless.nic(), 1).context("with no rule")?;
        sender.spares(&other.nic(), 1).context("a non-member")?;
    }
    let _other = join(&other, 2)?;
    local.reaches(&other.nic(), 2)?;
    local.spares(&other.nic(), 1).context("in another group")?;

    local.spares(&remote.nic, 1).context("the uplink")?;
    let mut reports = remote.nic.capture()?;
    let _source = join(&source, 3)?;
    for group in [&groups(3).0.octets()[..], &groups(3).1.octets()] {
        let names_group = |frame: &Frame| frame.0.windows(group.len()).any(|it| it == group);
        let mut report = reports.wait_for("a report to leave the host", names_group)?;
        // The same report from afar.
        report.0[6..12].copy_from_slice(STRANGER.as_bytes());
        remote.nic.send(&report)?;
    }
    local.reaches(&remote.nic, 3).context("a remote member")?;

    neutron.update_port(ruleless.port(), open)?;
    local.reaches(&ruleless.nic(), 1).context("given a rule")?;
    drop(membership);
    wait_until("the leave to stop the group", || {
        Ok(local.spares(&member.nic(), 1).is_ok())
    })?;
    local.reaches(&ruleless.nic(), 1).context("who stayed")?;

    host.kill_agent();
    let (_unheard, log) = (join(&member, 4)?, Log::from_now(&host));
    host.start_agent()?;
    log.wait_for(&[&member.port().id, "is up"])?;
    local.reaches(&member.nic(), 4).context("joined unheard")?;
    local.reaches(&ruleless.nic(), 1).context("after a restart")
}
