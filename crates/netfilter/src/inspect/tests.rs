use model::DropReason::*;

use super::listing::Listing;
use super::queue::{FairQueue, MOST_QUEUED};
use super::sets::Sets;
use super::walk::Walker;
use super::*;
use crate::names::PREFIX;
use crate::syntax::Protocols;
use crate::{Snapshot, Table};

/// `iptables-save -c` and `ipset save` with one guest's rules, and some as Docker and kube-proxy
/// have them. The guest is 10.0.0.5. It may open TCP, and take SSH from 10.0.0.0/24.
const RECORDED: &str = include_str!("recorded.txt");

fn tap() -> Device {
    Device::new("tap00000001-00").unwrap()
}

fn sent(protocol: u8, port: u16) -> BridgedPacket {
    BridgedPacket {
        guest: tap(),
        direction: Direction::Egress,
        source_mac: [0xfa, 0x16, 0x3e, 0, 0, 5].into(),
        destination_mac: [0xfa, 0x16, 0x3e, 0, 0, 6].into(),
        source: [10, 0, 0, 5].into(),
        destination: [10, 0, 0, 6].into(),
        protocol,
        header: Header::Ports {
            source: 40_000,
            destination: port,
        },
        is_reply: false,
    }
}

fn received(source: [u8; 4], port: u16) -> BridgedPacket {
    BridgedPacket {
        direction: Direction::Ingress,
        source: source.into(),
        destination: [10, 0, 0, 5].into(),
        ..sent(6, port)
    }
}

/// Each line of `first` is a table and a rule, which comes ahead of its chain's recorded ones.
fn listing(first: &str) -> Listing {
    let mut listing = Listing::new(Family::V4, None);
    for (table, rule) in first.lines().filter_map(|line| line.trim().split_once(' ')) {
        listing.read_line(&format!("*{table}"));
        listing.read_line(&format!("[2:0] -A {}", rule.replace('@', PREFIX)));
    }
    RECORDED.lines().for_each(|line| listing.read_line(line));
    listing
}

fn walk(listing: Listing, packet: BridgedPacket) -> RuleTrace {
    let mut sets = Sets::about([packet.source, packet.destination]);
    let more = "create odd hash:net\nadd odd 10.0.0.0/8\nadd odd 10.0.0.5 nomatch\n\
        create services hash:ip,port\nadd services 10.0.0.6,tcp:80";
    (RECORDED.lines().chain(more.lines())).for_each(|line| sets.read_line(line));
    let walker = Walker {
        listings: &[listing],
        sets: &sets,
        protocols: &Protocols::new(""),
    };
    walker.trace(&packet)
}

fn fate(first: &str, packet: BridgedPacket) -> Fate {
    walk(listing(first), packet).fate
}

#[test]
fn the_agents_drops_have_their_reasons() {
    let reply = |source| BridgedPacket {
        header: Header::Ports {
            source,
            destination: 40_000,
        },
        is_reply: true,
        ..sent(6, 0)
    };
    let spoofed = BridgedPacket {
        source: [10, 0, 0, 9].into(),
        ..sent(6, 22)
    };
    for (packet, wanted) in [
        (sent(6, 22), Fate::Accepted),
        (sent(17, 53), Fate::Dropped(EgressRule)),
        (sent(17, 68), Fate::Dropped(ForbiddenPacket)),
        (spoofed, Fate::Dropped(SpoofedSource)),
        (received([10, 0, 0, 6], 22), Fate::Accepted),
        (received([10, 0, 1, 6], 22), Fate::Dropped(IngressRule)),
        (reply(22), Fate::Accepted),
        (reply(23), Fate::Dropped(IngressRule)),
    ] {
        assert_eq!(fate("", packet), wanted, "{packet:?}");
    }
    assert_eq!(
        walk(listing(""), sent(6, 22)).admitted_from_source,
        Some(40)
    );
    assert_eq!(walk(listing(""), spoofed).admitted_from_source, None);
}

#[test]
fn someone_elses_drop_is_the_last_step() {
    for rule in [
        "filter FORWARD -j DROP",
        "filter DOCKER-USER -i qbr+ -o qbr00000001-00 -j REJECT --reject-with icmp-port-unreachable",
        "filter @o00000001-0 -j DROP",
        "filter FORWARD -p tcp -m multiport --dports 1,20:30 -m comment --comment -j -j DROP",
        "filter FORWARD -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -m state --state NEW -j DROP",
        "filter FORWARD -m set --match-set odd dst -m set ! --match-set odd src -j DROP",
        "raw PREROUTING ! -s 10.0.1.0/24 -m iprange --dst-range 10.0.0.1-10.0.0.6 -j DROP",
    ] {
        let trace = walk(listing(rule), sent(6, 22));
        let last = trace.steps.last().unwrap();
        let step = format!("{} {} {}", last.table, last.chain, last.rule);
        assert_eq!(
            (trace.fate, step),
            (Fate::DroppedByOther, rule.replace('@', PREFIX))
        );
    }
}

#[test]
fn a_packet_that_misses_the_agents_chains_meets_the_policy() {
    let stranger = BridgedPacket {
        guest: Device::new("tap2").unwrap(),
        ..sent(6, 22)
    };
    for (first, packet) in [
        ("", stranger),
        ("filter FORWARD -g DOCKER-USER", sent(6, 22)),
    ] {
        let trace = walk(listing(first), packet);
        assert_eq!(trace.fate, Fate::DroppedByOther);
        assert_eq!(trace.steps.last().unwrap().rule, "policy DROP");
    }
}

#[test]
fn a_doubt_counts_only_if_it_could_change_the_outcome() {
    let (passing, denied) = (sent(6, 22), sent(17, 53));
    for (rule, packet, is_unknown) in [
        ("-m limit --limit 1/sec -j DROP", passing, true),
        ("-m limit --limit 1/sec -j DROP", denied, false),
        ("-m limit --limit 1/sec -j ACCEPT", passing, false),
        ("-m limit --limit 1/sec -j ACCEPT", denied, true),
        ("-m limit --limit 1/sec -j LOG", passing, false),
        ("-m limit --limit 1/sec -j DOCKER-USER", passing, false),
        (
            "-m limit --limit 1/sec -j MARK --set-xmark 0x1/0x1",
            denied,
            false,
        ),
        (
            "-m limit --limit 1/sec -j MARK --set-xmark 0x4000/0x4000",
            denied,
            true,
        ),
        (
            "-m limit --limit 1/sec -m mac --mac-source 02:00:00:00:00:01 -j DROP",
            passing,
            false,
        ),
        ("-m set --match-set services dst,dst -j DROP", passing, true),
        (
            "-m set --match-set services src,src -j DROP",
            passing,
            false,
        ),
        ("-m pkttype --pkt-type multicast -j DROP", passing, false),
        ("-p tcp -j NFQUEUE --queue-num 1", passing, true),
        ("-p tcp -j NFQUEUE --queue-num 1", denied, false),
        ("-m comment --comment \"broken", passing, true),
    ] {
        match fate(&format!("filter FORWARD {rule}"), packet) {
            Fate::Unknown(why) => assert!(is_unknown && why.contains(rule), "{rule}: {why}"),
            known => assert!(
                !is_unknown && known == fate("", packet),
                "{rule}: {known:?}"
            ),
        }
    }
    let published = fate("", sent(6, 8080));
    assert!(matches!(published, Fate::Unknown(why) if why.contains("addrtype")));
}

#[test]
fn conntrack_sees_what_the_raw_table_leaves_it() {
    let header = Header::Icmp { kind: 0, code: 0 };
    let stray = BridgedPacket {
        header,
        ..sent(1, 0)
    };
    let notrack = "raw PREROUTING -j CT --notrack";
    assert_eq!(fate("", stray), Fate::DroppedByOther);
    assert_eq!(fate(notrack, stray), Fate::Dropped(EgressRule));
    assert_eq!(fate(notrack, sent(6, 8080)), Fate::Accepted);
}

#[test]
fn a_listing_and_a_walk_are_bounded() {
    let mut long = listing("");
    (0..500_000).for_each(|_| long.read_line("#"));
    assert!(matches!(walk(long, sent(6, 22)).fate, Fate::Unknown(_)));
    let looping = fate("filter DOCKER-USER -j DOCKER-USER", sent(6, 22));
    assert!(matches!(looping, Fate::Unknown(why) if why.contains("too involved")));
}

#[test]
fn a_guest_has_its_zone_its_rules_and_its_drops() {
    let mut found = BTreeMap::new();
    let listing = listing("filter FORWARD -i qbr00000001-00 -j DROP");
    guests::add(&mut found, &listing, &Protocols::new(""));
    let guest = &found[&tap()];
    assert_eq!(
        (found.len(), guest.zone, guest.rules.len()),
        (1, Some(5000), 17)
    );
    let drops = [
        (SpoofedSource, 3),
        (ForbiddenPacket, 5),
        (EgressRule, 7),
        (IngressRule, 19),
    ];
    assert_eq!(guest.drops, drops.into());
}

#[test]
fn copies_go_in_front_of_drops_and_are_no_part_of_a_snapshot() {
    let (chain, protocols) = (format!("{PREFIX}i00000001-0"), Protocols::new(""));
    let changes = |listing, is_followed| copies::changes(listing, is_followed, &protocols).commands;
    let copy = "-m limit --limit 10/sec --limit-burst 20 -j NFLOG \
        --nflog-prefix tap00000001-00_5 --nflog-group 65059";
    let (insertion, deletion) = (
        format!("-I {chain} 2 {copy}\n"),
        format!("-D {chain} {copy}\n"),
    );
    let (plain, misplaced) = (listing(""), listing(&format!("filter {chain} {copy}")));
    assert_eq!(changes(&plain, false), "");
    assert_eq!(changes(&plain, true).lines().count(), 6);
    assert!(changes(&plain, true).starts_with(&insertion));
    assert!(changes(&misplaced, true).starts_with(&format!("{deletion}{insertion}")));
    assert_eq!(changes(&misplaced, false), deletion);

    let mut snapshot = Snapshot::default();
    snapshot.table_reader(Family::V4, Table::Filter, &protocols)(&format!("-A {chain} {copy}"));
    assert!(snapshot.has_copies && snapshot.is_empty());
}

#[test]
fn a_flood_does_not_crowd_out_another_ports_packet() {
    let packet = |guest| DroppedPacket {
        guest: Device::new(guest).unwrap(),
        reason: EgressRule,
        frame: Vec::new(),
    };
    let mut queue = FairQueue::default();
    queue.push(packet("tap2"));
    (0..10 * MOST_QUEUED).for_each(|_| queue.push(packet("tap1")));
    let taken = queue.take();
    assert_eq!((taken.len(), &taken[0]), (MOST_QUEUED, &packet("tap2")));
    assert_eq!(queue.take(), []);
}
