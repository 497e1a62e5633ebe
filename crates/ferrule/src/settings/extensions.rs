//! `[agent] extensions`, and the options of each.

use std::collections::{BTreeMap, BTreeSet};

use plan::{Config, Extension};

use super::options::{self, EXTENSIONS};
use super::reader::Reader;

/// Every other field has its default.
pub(super) fn read(reader: &mut Reader) -> Config {
    let extensions = names(reader);
    let is_on = |name| extensions.iter().any(|it| it.name() == name);
    Config {
        fdb_devices: if is_on("fdb") {
            fdb_devices(reader)
        } else {
            BTreeMap::new()
        },
        log: super::network_log::plan(reader),
        qos_meter_bandwidth: reader.is_on(&options::QOS_METER_BANDWIDTH),
        services: super::services::plan(reader, is_on),
        static_nat: reader.is_on(&options::STATIC_NAT),
        extensions,
        ..Config::default()
    }
}

/// A faulty item is named by position: it may hold the indented lines that follow it.
fn fdb_devices(reader: &mut Reader) -> BTreeMap<String, BTreeSet<String>> {
    let option = &options::FDB_MAPPINGS;
    let is_foreign = |c: char| c.is_control() || ":\"'".contains(c);
    let is_device = |name: &str| {
        (1..nix::libc::IFNAMSIZ).contains(&name.len())
            && !name.contains(|c| is_foreign(c) || c.is_whitespace() || c == '/')
    };
    let mut devices = BTreeMap::<_, BTreeSet<_>>::new();
    for (position, item) in (1..).zip(reader.list(option)) {
        match item
            .split_once(':')
            .map(|(one, other)| (one.trim(), other.trim()))
        {
            Some((physnet, device))
                if !physnet.is_empty() && !physnet.contains(is_foreign) && is_device(device) =>
            {
                devices
                    .entry(physnet.into())
                    .or_default()
                    .insert(device.into());
            }
            None if item.is_empty() => {}
            _ => {
                let form = "write such pairs, unquoted, with commas between them";
                reader.refuse(
                    option,
                    format!("item {position} is not physnet:device; {form}"),
                );
            }
        }
    }
    if devices.is_empty() {
        reader.refuse(
            option,
            "the fdb extension needs it; name each NIC that SR-IOV guests share, as physnet:device",
        );
    }
    devices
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
