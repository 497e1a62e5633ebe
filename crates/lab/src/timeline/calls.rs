//! The calls that changed a port, as `api_server.py` noted them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::Step;
use crate::neutron::Port;

/// `roles` pairs the names of hosts with the words that stand for them.
pub fn steps(file: &Path, port: &Port, roles: &[(&str, &str)]) -> Result<Vec<Step>> {
    let role = |word: &str| {
        let found = roles.iter().find(|(name, _)| *name == word);
        found.map(|(_, role)| role.to_uppercase())
    };
    let mut steps = Vec::new();
    for line in fs::read_to_string(file)?.lines() {
        // The call that makes the port knows only its network.
        if !line.contains(&port.id) && !line.contains(&port.network_id) {
            continue;
        }
        let (time, method, path, body): (f64, String, String, String) = serde_json::from_str(line)?;
        let parts = path.split('/').skip(2).map(|part| match part == port.id {
            true => "PORT".to_owned(),
            false => role(part).unwrap_or(part.to_owned()),
        });
        let mut words = format!("call: {method} {}", Vec::from_iter(parts).join("/"));
        let body: Value = serde_json::from_str(&body).unwrap_or_default();
        for resource in body.as_object().into_iter().flat_map(|it| it.values()) {
            words += &format!(" {}", shape(resource, &role));
        }
        steps.push((Duration::from_secs_f64(time), words));
    }
    Ok(steps)
}

/// The names of the fields, with a value only where that is a host, empty, or more fields.
fn shape(resource: &Value, role: &impl Fn(&str) -> Option<String>) -> String {
    let fields = resource.as_object().into_iter().flatten();
    // Nova passes this on in a profile only if the port has migrated before.
    let fields = fields.filter(|(name, _)| *name != "os_vif_delegation");
    let mut fields = Vec::from_iter(fields.map(|(name, value)| {
        let shown = match value {
            Value::Object(_) => Some(shape(value, role)),
            Value::String(text) if !text.is_empty() => role(text),
            Value::String(_) | Value::Null => Some(value.to_string()),
            _ => None,
        };
        shown.map_or(name.clone(), |shown| format!("{name}={shown}"))
    }));
    fields.sort();
    format!("{{{}}}", fields.join(" "))
}
