//! Every spelling that the server accepts is read as the server means it. `spellings.py` makes the
//! table with the server's own code.

use std::collections::BTreeMap;

use ipnet::IpNet;
use model::{Family, FdbEntry, Known, MacAddr, Port, Remote, RuleSpec, Service};
use neutron::{AddressGroup, Body, HostMac, Notification, Objects, ResourceType};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const ID: &str = "00000000-0000-0000-0000-00000000000a";

/// What the server sends, and what it means.
fn table<T: DeserializeOwned>(name: &str) -> Vec<(Value, T)> {
    let mut tables: BTreeMap<String, Vec<(Value, Value, Value)>> =
        serde_json::from_str(include_str!("spellings.json")).unwrap();
    let rows = tables.remove(name).unwrap();
    assert!(rows.len() > 3, "the table {name} has only {rows:?}");
    let row = |(_typed, sent, meant)| (sent, serde_json::from_value(meant).unwrap());
    rows.into_iter().map(row).collect()
}

fn children(items: &[Value]) -> Value {
    let child = |data| json!({"versioned_object.data": data});
    items.iter().map(child).collect()
}

fn port(mac: &Value, pairs: &[Value]) -> Port {
    let wire = json!({
        "id": ID, "network_id": ID, "mac_address": mac, "admin_state_up": true, "status": "DOWN",
        "device_owner": "compute:nova", "allowed_address_pairs": children(pairs),
    });
    neutron::WirePort::deserialize(wire).unwrap()
}

fn rule(field: &str, value: &Value, ethertype: &str) -> RuleSpec {
    let mut wire =
        json!({"id": ID, "security_group_id": ID, "direction": "ingress", "ethertype": ethertype});
    wire[field] = value.clone();
    let list = json!([{"versioned_object.version": "1.3", "versioned_object.data": wire}]);
    let list = serde_json::value::to_raw_value(&list).unwrap();
    match &Objects::read(ResourceType::SecurityGroupRule, &list)
        .unwrap()
        .0[0]
        .body
    {
        Body::Rule(Known::Is(rule)) => rule.allows.clone().unwrap(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn macs() {
    for (sent, meant) in table::<String>("mac") {
        let meant: MacAddr = meant.parse().unwrap();
        let pair = json!({"mac_address": sent, "ip_address": "192.0.2.9"});
        let port = port(&sent, &[pair]);
        assert_eq!(port.mac, meant, "{sent}");
        assert_eq!(port.pairs().next().unwrap().mac, meant, "{sent}");

        let host: HostMac =
            serde_json::from_value(json!({"host": "a", "mac_address": sent})).unwrap();
        assert_eq!(host.mac, meant, "{sent}");

        let ports = json!({"192.0.2.1": [[sent, "2001:DB8::9"]]});
        let args = json!({"fdb_entries": {ID: {"segment_id": 1, "network_type": "vxlan", "ports": ports}}});
        let args = serde_json::value::to_raw_value(&args).unwrap();
        let Ok(Notification::FdbAdd(added)) =
            Notification::read("", false, "add_fdb_entries", &args)
        else {
            panic!("{args}");
        };
        let station = FdbEntry::Unicast(meant, "2001:db8::9".parse().unwrap());
        assert_eq!(added[0].entries, [([192, 0, 2, 1].into(), station)]);
    }
}

#[test]
fn an_address_pairs_prefixes() {
    let mac = json!("fa:16:3e:00:00:01");
    for (sent, meant) in table::<IpNet>("pair_prefix") {
        let port = port(&mac, &[json!({"mac_address": mac, "ip_address": sent})]);
        assert_eq!(port.pairs().next().unwrap().prefix, meant, "{sent}");
    }
}

#[test]
fn a_rules_prefixes() {
    for (sent, meant) in table::<IpNet>("rule_prefix") {
        let ethertype = match Family::of(meant) {
            Family::V4 => "IPv4",
            Family::V6 => "IPv6",
        };
        let remote = match meant.prefix_len() {
            0 => Remote::Anywhere,
            _ => Remote::Prefix(meant),
        };
        assert_eq!(rule("remote_ip_prefix", &sent, ethertype).remote, remote);
    }
}

#[test]
fn an_address_groups_prefixes_and_one_that_is_none() {
    let (sent, meant): (Vec<_>, Vec<IpNet>) = table::<IpNet>("group_address").into_iter().unzip();
    let sent = sent.into_iter().chain(["junk".into()]);
    let addresses = Vec::from_iter(sent.map(|address| json!({"address": address})));
    let group: AddressGroup =
        serde_json::from_value(json!({"id": ID, "addresses": children(&addresses)})).unwrap();
    assert_eq!(group.addresses, meant);
}

#[test]
fn protocols() {
    for (sent, meant) in table::<Option<u8>>("protocol") {
        // The drivers take 0 for any protocol, unless it is given by its name.
        let meant = meant.filter(|&number| number != 0 || sent == "hopopt");
        let service = meant.map_or(Service::Any, Service::Protocol);
        assert_eq!(rule("protocol", &sent, "IPv4").service, service, "{sent}");
    }
}

#[test]
fn ethertypes() {
    for (sent, meant) in table::<String>("ethertype") {
        let family = rule("ethertype", &sent, "").family;
        assert_eq!(family == Family::V4, meant == "IPv4", "{sent}");
    }
}

/// MySQL compares a foreign key without regard to case, so a rule can keep such an id.
#[test]
fn an_id_in_capitals() {
    let remote = |id: &str| rule("remote_group_id", &id.into(), "IPv4").remote;
    assert_eq!(remote(&ID.to_uppercase()), remote(ID));
}
