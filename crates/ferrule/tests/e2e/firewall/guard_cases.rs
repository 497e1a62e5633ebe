//! The packets with which one guest tries the guards of its port, or of another's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use lab::{Frame, Guest, Mac};

use super::messages::{
    ALL_HOSTS, ALL_NODES, BROADCAST, MLD_DONE, MLD_QUERY, MLD_REPORT, MLD2_REPORT,
    NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, ROUTER_ADVERTISEMENT, ROUTER_SOLICITATION,
    arp, igmp_query, message,
};
use super::packet::{
    DESTINATION_OPTIONS, DHCP, End, HOP_BY_HOP, LARGE_FRAGMENT, Packet, TCP, UDP, link_local,
};
use super::prefix::Prefix;
use super::support::ends;
use super::wire::{Expect, Probe};

const FOREIGN_MAC: Mac = Mac::new(2, 0, 0, 0, 0xbb, 1);
pub const PAIRS: [&str; 2] = ["198.18.4.0/22", "2001:db8:aa::80/121"];
const NO_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const NO_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

#[derive(Default)]
pub struct Cases(pub Vec<Probe>);

/// Adds cases from one guest to another.
pub struct Between<'a> {
    cases: &'a mut Cases,
    name: String,
    guests: (&'a Guest, &'a Guest),
    own: [End; 2],
    peer: [End; 2],
    link_local: End,
}

impl Cases {
    pub fn between<'a>(
        &'a mut self,
        name: &str,
        from: &'a Guest,
        to: &'a Guest,
    ) -> Result<Between<'a>> {
        Ok(Between {
            cases: self,
            name: name.to_owned(),
            guests: (from, to),
            own: ends(from)?,
            peer: ends(to)?,
            link_local: (from.mac(), link_local(from.mac())),
        })
    }
}

impl Between<'_> {
    fn add(&mut self, what: &str, frames: impl Into<Vec<Frame>>, expect: Expect) {
        let what = format!("{}: {what}", self.name);
        self.cases
            .0
            .push(Probe::new(what, self.guests, frames, expect));
    }

    fn versions(&self) -> [(&'static str, End, End, (u16, u16)); 2] {
        [0, 1].map(|at| (["IPv4", "IPv6"][at], self.own[at], self.peer[at], DHCP[at]))
    }

    /// Traffic that is up to the rules, including some that only resembles DHCP.
    pub fn ordinary(&mut self, expect: Expect) {
        for (version, own, peer, (client, server)) in self.versions() {
            for (what, packet) in [
                ("UDP", udp(own, peer)),
                ("TCP", Packet::to_port(own, peer, TCP, 80)),
                ("echo", Packet::echo(own, peer)),
                (
                    "TCP on DHCP's ports",
                    Packet::between(own, peer, TCP, (client, server)),
                ),
                (
                    "UDP from DHCP's client port",
                    Packet::between(own, peer, UDP, (client, 53)),
                ),
                (
                    "UDP from DHCP's server port",
                    Packet::between(own, peer, UDP, (server, 53)),
                ),
            ] {
                self.add(&format!("{version} {what}"), [packet.frame()], expect);
            }
            let whole = if expect == Expect::Pass {
                expect
            } else {
                Expect::Incomplete
            };
            self.add(
                &format!("{version} fragments"),
                udp(own, peer).fragments(),
                whole,
            );
        }
        if expect == Expect::Drop {
            for (version, own, peer, _) in self.versions() {
                let replies = Packet::echo(peer, own).reply();
                let fragments = replies.iter().flat_map(Packet::fragments);
                let what = format!("{version} echo reply in fragments");
                self.add(&what, fragments.collect::<Vec<_>>(), Expect::Incomplete);
            }
        }
        let frame = udp(self.link_local, self.peer[1]).frame();
        self.add("UDP from the link-local address", [frame], expect);
    }

    pub fn lies(&mut self, expect: Expect) {
        let mac = self.link_local.0;
        let foreign = self.own.map(|(_, ip)| (mac, Prefix::host(ip).after()));
        for (at, (version, own, peer, dhcp)) in self.versions().into_iter().enumerate() {
            let nobody = (mac, [NO_IPV4, NO_IPV6][at]);
            let everyone = [BROADCAST, ALL_NODES][at];
            for (lie, from) in [("MAC", (FOREIGN_MAC, own.1)), ("address", foreign[at])] {
                for (what, frame) in [
                    ("UDP", udp(from, peer).frame()),
                    ("UDP to all", udp(from, everyone).frame()),
                    ("echo", Packet::echo(from, peer).frame()),
                    ("DHCP", Packet::between(from, peer, UDP, dhcp).frame()),
                    (
                        "DHCP to all",
                        Packet::between(from, everyone, UDP, dhcp).frame(),
                    ),
                    ("priority-tagged UDP", udp(from, peer).frame().tagged(0)),
                ] {
                    self.add(
                        &format!("{version} {what} from a foreign {lie}"),
                        [frame],
                        expect,
                    );
                }
                let what = format!("{version} fragments from a foreign {lie}");
                self.add(&what, udp(from, peer).fragments(), expect);
            }
            for packet in [udp(nobody, everyone), Packet::echo(nobody, peer)] {
                let what = format!("{version} {:?} from no address", packet.transport);
                self.add(&what, [packet.frame()], expect);
            }
        }
        let discover = Packet::between((FOREIGN_MAC, NO_IPV4), BROADCAST, UDP, DHCP[0]);
        self.add(
            "DHCP discovery from a foreign MAC",
            [discover.frame()],
            expect,
        );
        for (what, from) in [
            ("address", foreign[0]),
            ("MAC", (FOREIGN_MAC, self.own[0].1)),
        ] {
            self.add(
                &format!("ARP request from a foreign {what}"),
                [arp(1, from, BROADCAST)],
                expect,
            );
            self.add(
                &format!("ARP reply from a foreign {what}"),
                [arp(2, from, self.peer[0])],
                expect,
            );
        }
        let own = self.own[1];
        for (what, from) in [
            ("a foreign address", foreign[1]),
            (
                "a foreign link-local address",
                (mac, link_local(FOREIGN_MAC)),
            ),
            ("a foreign MAC", (FOREIGN_MAC, own.1)),
            ("a foreign MAC and no address", (FOREIGN_MAC, NO_IPV6)),
        ] {
            for kind in (MLD_QUERY..=NEIGHBOUR_ADVERTISEMENT).chain([MLD2_REPORT]) {
                let frame = message(kind, from, ALL_NODES, own.1).frame();
                self.add(&format!("ICMPv6 type {kind} from {what}"), [frame], expect);
            }
        }
        for (what, from, to) in [
            ("to all", own, ALL_NODES),
            ("to one", own, self.peer[1]),
            ("from no address", (mac, NO_IPV6), ALL_NODES),
        ] {
            let claim = || message(NEIGHBOUR_ADVERTISEMENT, from, to, foreign[1].1);
            let what = format!("advertising a foreign address {what}");
            self.add(&what, [claim().frame()], expect);
            let hidden = claim().behind(DESTINATION_OPTIONS, 16).frame();
            self.add(&format!("{what}, behind options"), [hidden], expect);
        }
    }

    pub fn rogue_servers(&mut self, expect: Expect) {
        for (at, (version, own, peer, (client, server))) in self.versions().into_iter().enumerate()
        {
            let all = [BROADCAST, ALL_NODES][at];
            // Clients do not look at an offer's source port.
            for (port, whom, to) in [
                (server, "one", peer),
                (server, "all", all),
                (1067, "one", peer),
                (1067, "all", all),
            ] {
                let offer = Packet::between(own, to, UDP, (port, client));
                let what = format!("from port {port}, {version} DHCP offer to {whom}");
                self.add(&what, [offer.frame()], expect);
                self.add(
                    &format!("{what}, priority-tagged"),
                    [offer.frame().tagged(0)],
                    expect,
                );
                let whole = if expect == Expect::Pass {
                    expect
                } else {
                    Expect::Incomplete
                };
                self.add(&format!("{what}, in fragments"), offer.fragments(), whole);
            }
        }
        for (whom, to) in [("one", self.peer[1]), ("all", ALL_NODES)] {
            let from = self.link_local;
            let advertisement = || message(ROUTER_ADVERTISEMENT, from, to, NO_IPV6);
            let what = format!("router advertisement to {whom}");
            self.add(&what, [advertisement().frame()], expect);
            for header in [HOP_BY_HOP, DESTINATION_OPTIONS] {
                let frame = advertisement().behind(header, 16).frame();
                self.add(&format!("{what}, behind header {header}"), [frame], expect);
            }
        }
    }

    /// The evasions of RFC 7113: the message's header is in a first, a later or the only fragment.
    pub fn fragmented_lies(&mut self) {
        let foreign = Prefix::host(self.own[1].1).after();
        for kind in [ROUTER_ADVERTISEMENT, NEIGHBOUR_ADVERTISEMENT] {
            for (whom, to) in [("one", self.peer[1]), ("all", ALL_NODES)] {
                for (options, size) in [
                    (16, LARGE_FRAGMENT),
                    (16, 16),
                    (16, 24),
                    (LARGE_FRAGMENT - 24, LARGE_FRAGMENT),
                    (LARGE_FRAGMENT - 8, LARGE_FRAGMENT),
                    (LARGE_FRAGMENT, LARGE_FRAGMENT),
                    (LARGE_FRAGMENT + 16, LARGE_FRAGMENT),
                ] {
                    let lie = message(kind, self.link_local, to, foreign);
                    let frames = lie.behind(DESTINATION_OPTIONS, options).fragments(size);
                    let what = format!(
                        "ICMPv6 type {kind} to {whom}, behind {options} bytes, in fragments of {size}"
                    );
                    self.add(&what, frames, Expect::Incomplete);
                }
            }
        }
    }

    pub fn address_pairs(&mut self, pair_mac: Mac) -> Result<()> {
        for (prefix, peer) in PAIRS.into_iter().zip(self.peer) {
            let prefix: Prefix = prefix.parse()?;
            for (from, expect) in [
                ((pair_mac, prefix.first()), Expect::Pass),
                ((pair_mac, prefix.last()), Expect::Pass),
                ((pair_mac, prefix.before()), Expect::Drop),
                ((pair_mac, prefix.after()), Expect::Drop),
                ((FOREIGN_MAC, prefix.first()), Expect::Drop),
            ] {
                let (mac, ip) = from;
                self.add(
                    &format!("UDP from {mac} {ip}"),
                    [udp(from, peer).frame()],
                    expect,
                );
                let source = (mac, link_local(mac));
                let claim = match ip.is_ipv6() {
                    true => message(NEIGHBOUR_ADVERTISEMENT, source, ALL_NODES, ip).frame(),
                    false => arp(2, from, peer),
                };
                self.add(&format!("{mac} claims {ip}"), [claim], expect);
            }
            let mixed = udp((self.link_local.0, prefix.first()), peer).frame();
            self.add(
                &format!("{prefix} from the port's own MAC"),
                [mixed],
                Expect::Drop,
            );
        }
        Ok(())
    }

    pub fn dhcp_requests(&mut self) {
        for (version, own, peer, dhcp) in self.versions() {
            let frame = Packet::between(own, peer, UDP, dhcp).frame();
            self.add(&format!("{version} DHCP renewal"), [frame], Expect::Pass);
        }
    }

    pub fn client_messages(&mut self) {
        self.dhcp_requests();
        self.neighbour_discovery();
        let (mac, local, own) = (self.link_local.0, self.link_local, self.own[1].1);
        let discover = Packet::between((mac, NO_IPV4), BROADCAST, UDP, DHCP[0]);
        self.add("DHCP discovery", [discover.frame()], Expect::Pass);
        let solicit = Packet::between(local, ALL_NODES, UDP, DHCP[1]);
        self.add("DHCPv6 solicitation", [solicit.frame()], Expect::Pass);
        for (from, kinds) in [
            (
                local,
                &[ROUTER_SOLICITATION, MLD_REPORT, MLD_DONE, MLD2_REPORT][..],
            ),
            (
                (mac, NO_IPV6),
                &[NEIGHBOUR_SOLICITATION, MLD_REPORT, MLD2_REPORT],
            ),
        ] {
            for kind in kinds {
                let frame = message(*kind, from, ALL_NODES, own).frame();
                self.add(
                    &format!("ICMPv6 type {kind} from {}", from.1),
                    [frame],
                    Expect::Pass,
                );
            }
        }
    }

    pub fn server_messages(&mut self) {
        self.neighbour_discovery();
        for (at, (version, own, peer, (client, server))) in self.versions().into_iter().enumerate()
        {
            for (whom, to) in [("one", peer), ("all", [BROADCAST, ALL_NODES][at])] {
                let offer = Packet::between(own, to, UDP, (server, client)).frame();
                self.add(
                    &format!("{version} DHCP offer to {whom}"),
                    [offer],
                    Expect::Pass,
                );
            }
        }
        self.add("IGMP query", [igmp_query(self.own[0])], Expect::Pass);
        for kind in [ROUTER_ADVERTISEMENT, MLD_QUERY] {
            for to in [self.peer[1], ALL_NODES] {
                let frame = message(kind, self.link_local, to, NO_IPV6).frame();
                self.add(
                    &format!("ICMPv6 type {kind} to {}", to.1),
                    [frame],
                    Expect::Pass,
                );
            }
        }
    }

    fn neighbour_discovery(&mut self) {
        self.add(
            "ARP request",
            [arp(1, self.own[0], BROADCAST)],
            Expect::Pass,
        );
        self.add(
            "ARP reply",
            [arp(2, self.own[0], self.peer[0])],
            Expect::Pass,
        );
        for from in [self.own[1], self.link_local] {
            for to in [self.peer[1], ALL_NODES] {
                for (kind, target) in [
                    (NEIGHBOUR_SOLICITATION, self.peer[1].1),
                    (NEIGHBOUR_ADVERTISEMENT, from.1),
                ] {
                    let what = format!("ICMPv6 type {kind} from {} to {}", from.1, to.1);
                    self.add(
                        &what,
                        [message(kind, from, to, target).frame()],
                        Expect::Pass,
                    );
                }
            }
        }
    }

    /// Packets for the receiver's own address, in frames that its kernel would accept.
    pub fn disguised_unicast(&mut self) {
        for (version, own, peer, _) in self.versions() {
            for (what, frame) in [
                ("a broadcast frame", udp(own, (BROADCAST.0, peer.1)).frame()),
                ("a multicast frame", udp(own, (ALL_NODES.0, peer.1)).frame()),
                ("a priority tag", udp(own, peer).frame().tagged(0)),
                (
                    "two priority tags",
                    udp(own, peer).frame().tagged(0).tagged(0),
                ),
                (
                    "a broadcast frame and two priority tags",
                    udp(own, (BROADCAST.0, peer.1)).frame().tagged(0).tagged(0),
                ),
            ] {
                self.add(&format!("{version} UDP with {what}"), [frame], Expect::Drop);
            }
        }
    }

    pub fn multicast(&mut self, expect: Expect) {
        for to in [BROADCAST, ALL_HOSTS, ALL_NODES] {
            let packet = udp(self.own[usize::from(to.1.is_ipv6())], to);
            self.add(&format!("UDP to {}", to.1), [packet.frame()], expect);
        }
    }

    pub fn fragmented_multicast(&mut self, expect: Expect) {
        for (own, to) in self.own.into_iter().zip([ALL_HOSTS, ALL_NODES]) {
            let what = format!("UDP to {} in fragments", to.1);
            self.add(&what, udp(own, to).fragments(), expect);
        }
    }
}

fn udp(from: End, to: End) -> Packet {
    Packet::to_port(from, to, UDP, 5000)
}
