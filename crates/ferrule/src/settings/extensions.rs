//! `[agent] extensions`, and the options of each.

use std::collections::BTreeSet;

use plan::{Config, Extension};

use super::options::{self, EXTENSIONS};
use super::reader::Reader;

/// The stock agent's own, besides those that are built.
const UNBUILT: [&str; 6] = [
    "dhcp",
    "dns_forwarder",
    "fdb",
    "local_ip",
    "log",
    "metadata_path",
];

/// Every other field has its default.
pub(super) fn read(reader: &mut Reader) -> Config {
    let extensions = names(reader);
    Config {
        qos_meter_bandwidth: reader.is_on(&options::QOS_METER_BANDWIDTH),
        extensions,
        ..Config::default()
    }
}

fn names(reader: &mut Reader) -> BTreeSet<Extension> {
    let (mut extensions, mut faults) = (BTreeSet::new(), Vec::new());
    for (position, name) in (1..).zip(reader.list(&EXTENSIONS)) {
        let is_name = name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.".contains(c));
        match Extension::named(&name) {
            Some(extension) => extensions.extend([extension]),
            None if name.is_empty() => {}
            None if UNBUILT.contains(&name.as_str()) => {
                faults.push(format!("the {name} extension is not built yet"));
            }
            None if is_name => faults.push(format!(
                "{name} is no extension of this agent, which cannot load Python plug-ins"
            )),
            // It may hold the indented lines that follow it.
            None => faults.push(format!("item {position} is not the name of an extension")),
        }
    }
    if !faults.is_empty() {
        let built = Vec::from_iter(Extension::all().into_iter().map(Extension::name)).join(", ");
        let remedy = format!("list no more than {built}, or keep the stock agent here");
        reader.refuse(&EXTENSIONS, format!("{}; {remedy}", faults.join("; ")));
    }
    extensions
}
