//! The bodies of the `netfilter_dump` and `netfilter_helper` fuzz targets.

use std::collections::BTreeMap;

use model::Direction;

use crate::edit::Scripts;
use crate::inspect::listing::Listing;
use crate::inspect::sets::Sets;
use crate::inspect::walk::Walker;
use crate::inspect::{copies, guests};
use crate::kernel::protocol::Request;
use crate::names::PREFIX;
use crate::syntax::Protocols;
use crate::{BridgedPacket, Device, Edit, Family, Header, Snapshot, Table};

/// Takes `input` for the output of `iptables-save` and of `ipset save`, and makes the scripts that
/// would write and delete each chain. True if anything of ours was in it.
pub fn dump(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (mut snapshot, protocols) = (Snapshot::default(), Protocols::new(""));
    for family in Family::ALL {
        (text.split('\n')).for_each(snapshot.table_reader(family, Table::Filter, &protocols));
    }
    text.split('\n').for_each(snapshot.set_reader());
    let sent = serde_json::to_string(&snapshot).expect("a snapshot can be sent");
    assert_eq!(serde_json::from_str(&sent).ok().as_ref(), Some(&snapshot));
    for (&chain, found) in &snapshot.chains {
        check_scripts(&[Edit::Write(chain, found.rules.clone()), Edit::Delete(chain)]);
    }
    inspect(&text, &protocols) | !snapshot.is_empty()
}

/// Takes `text` for the output of `iptables-save -c` too. True if it has a guest.
fn inspect(text: &str, protocols: &Protocols) -> bool {
    let packet = BridgedPacket {
        guest: Device::new("tap00000001-00").expect("the name is valid"),
        direction: Direction::Egress,
        source_mac: [0xfa, 0x16, 0x3e, 0, 0, 5].into(),
        destination_mac: [0xfa, 0x16, 0x3e, 0, 0, 6].into(),
        source: [10, 0, 0, 5].into(),
        destination: [10, 0, 0, 6].into(),
        protocol: 6,
        header: Header::Ports {
            source: 40_000,
            destination: 22,
        },
        is_reply: false,
    };
    let mut listing = Listing::new(Family::V4, None);
    let mut sets = Sets::about([packet.source, packet.destination]);
    for line in text.split('\n') {
        listing.read_line(line);
        sets.read_line(line);
    }
    for is_followed in [false, true] {
        for line in copies::changes(&listing, is_followed, protocols)
            .commands
            .lines()
        {
            let (command, rest) = line.split_at(3);
            let is_ours = matches!(command, "-I " | "-D ") && rest.starts_with(PREFIX);
            assert!(is_ours && copies::is_copy(line), "{line:?}");
        }
    }
    let mut found = BTreeMap::new();
    guests::add(&mut found, &listing, protocols);
    let walker = Walker {
        listings: &[listing],
        sets: &sets,
        protocols,
    };
    for (direction, is_reply) in [(Direction::Egress, false), (Direction::Ingress, true)] {
        walker.trace(&BridgedPacket {
            direction,
            is_reply,
            ..packet
        });
    }
    !found.is_empty()
}

/// Takes `input` for a request to the privileged helper. True if it gave scripts.
pub fn helper(input: &[u8]) -> bool {
    matches!(serde_json::from_slice(input), Ok(Request::Apply(edits)) if check_scripts(&edits))
}

/// No name may add a word or a line, so each line must be a command on something of ours.
fn check_scripts(edits: &[Edit]) -> bool {
    let Ok(scripts) = Scripts::new(edits) else {
        return false;
    };
    let tables = scripts.tables.iter().flat_map(|(_, text)| text.lines());
    for line in tables.chain(scripts.fill.lines()) {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || " -:./[]*!&=>@,\"".contains(c);
        let is_ours = match *Vec::from_iter(line.split(' ')) {
            ["*raw" | "*nat" | "*filter" | "COMMIT"] => true,
            [chain, "-", "[0:0]"] => chain.starts_with(&format!(":{PREFIX}")),
            ["-I", _, _, "-j", chain] | ["-X", chain] => chain.starts_with(PREFIX),
            ["-A" | "-D", chain, ..] if chain.starts_with(PREFIX) => true,
            ["-D", _, "-j", chain] => chain.starts_with(PREFIX),
            ["create", set, "hash:net", "family", _]
            | ["create", set, "hash:net", "family", _, "maxelem", _]
            | ["add" | "del", set, _] => set.starts_with("NIPv"),
            _ => false,
        };
        assert!(is_ours && line.chars().all(is_plain), "{line:?}");
    }
    true
}
