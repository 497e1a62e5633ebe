//! What the server has changed of a port, in words.

use std::collections::BTreeSet;

use model::{Known, Port, PortId, VifType};
use plan::Planner;

use super::{Origin, some_of};
use crate::changes::{Change, Kind, Subject};
use crate::naming::{PortNames, mac_text};

pub(super) fn changes(
    id: PortId,
    before: &Known<Port>,
    after: &Known<Port>,
    origin: Origin<'_>,
    host: &str,
    planner: &Planner,
) -> Vec<Change> {
    let mut found = Vec::new();
    match (before, after) {
        (Known::Is(before), Known::Is(after)) => {
            found.extend(differences(before, after).map(|words| (Kind::Port, words)));
            let (was, is) = (binding(before), binding(after));
            if was != is {
                found.push((Kind::Binding, format!("is {is}; it was {was}")));
            }
        }
        (Known::Is(_), Known::Absent) => {
            found.push((Kind::Port, "was deleted on the server".into()))
        }
        (Known::Is(_), Known::Invalid(reason)) => {
            found.push((Kind::Port, format!("now makes no sense: {reason}")))
        }
        (Known::Invalid(_), Known::Is(_)) => found.push((Kind::Port, "makes sense again".into())),
        // A pull only fetches what was so already, and so may the push of a port that is up here.
        (_, Known::Is(port)) if matches!(origin, Origin::Push(_)) && !port.is_active_on(host) => {
            found.push((Kind::Binding, format!("is {}", binding(port))));
        }
        _ => {}
    }
    let Some(port) = after.value().or(before.value()) else {
        return Vec::new();
    };
    let change = |(kind, words)| {
        let both = before.value().into_iter().chain(after.value());
        let groups = both.flat_map(|port| port.security_groups.iter().copied());
        Change {
            port: Some(Subject::new(PortNames::of(port), groups, planner)),
            ..Change::new(kind, format!("Port {id} {words}"))
        }
    };
    found.into_iter().map(change).collect()
}

/// `None` if only such things differ as its status and its name.
fn differences(before: &Port, after: &Port) -> Option<String> {
    let mut words = Vec::new();
    let mut compare = |noun: &str, list: fn(&Port) -> BTreeSet<String>| {
        let (before, after) = (list(before), list(after));
        for (verb, one, other) in [("gained", &after, &before), ("lost", &before, &after)] {
            let (items, count) = (
                one.difference(other).cloned(),
                one.difference(other).count(),
            );
            if count > 0 {
                words.push(format!("{verb} {noun} {}", some_of(items, count)));
            }
        }
    };
    compare("security group", |port| {
        port.security_groups
            .iter()
            .map(ToString::to_string)
            .collect()
    });
    compare("address", |port| {
        port.fixed_ips.iter().map(ToString::to_string).collect()
    });
    compare("address pair", |port| {
        let pairs = port.pairs();
        pairs
            .map(|it| format!("{} at {}", it.prefix, mac_text(it.mac)))
            .collect()
    });
    compare("MAC", |port| [mac_text(port.mac)].into());
    compare("QoS policy", |port| {
        port.qos_policy.iter().map(ToString::to_string).collect()
    });
    if before.admin_state_up != after.admin_state_up {
        let state = if after.admin_state_up { "up" } else { "down" };
        words.push(format!("was set administratively {state}"));
    }
    if before.port_security != after.port_security {
        let state = if after.port_security { "on" } else { "off" };
        words.push(format!("had port security turned {state}"));
    }
    // Security groups do not apply to Neutron's own ports.
    if before.device_owner.is_trusted() != after.device_owner.is_trusted() {
        words.push(format!(
            "now has the device owner {:?}",
            after.device_owner.as_str()
        ));
    }
    (!words.is_empty()).then(|| words.join("; "))
}

/// The server unbinds a port and binds it anew at every change of its profile, which is passed over.
fn binding(port: &Port) -> String {
    let Some(active) = port.active_binding().filter(|it| !it.host.is_empty()) else {
        return "bound to no host".into();
    };
    let mut words = format!("bound to host {}", active.host);
    if active.vif_type == VifType::Other {
        words += ", but not to its Open vSwitch";
    }
    let others = port
        .bindings
        .iter()
        .filter(|it| !it.active && it.vif_type != VifType::Unbound);
    let target = others
        .map(|it| &it.host)
        .chain(&active.migrating_to)
        .find(|host| **host != active.host);
    if let Some(target) = target {
        words += &format!(", and migrating to {target}");
    }
    words
}
