//! The bodies of the `netfilter_dump` and `netfilter_helper` fuzz targets.

use crate::edit::Scripts;
use crate::kernel::protocol::Request;
use crate::names::PREFIX;
use crate::syntax::Protocols;
use crate::{Edit, Family, Snapshot, Table};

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
    !snapshot.is_empty()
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
