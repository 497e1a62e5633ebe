//! The ways in which an operator can name a port.

use std::net::IpAddr;

use model::{MacAddr, PortId};
use serde::{Deserialize, Serialize};

use crate::inspect::matching::is_prefix;
use crate::report;

/// An id's start of this length is meant as one, whatever a tenant has called another port.
const SURE_START: usize = 8;

/// The keys are those of [`report::Port`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortNames {
    pub id: Option<PortId>,
    /// On the switch.
    pub name: Option<String>,
    pub port_name: Option<String>,
    pub device_id: Option<String>,
    pub mac: Option<String>,
    pub addresses: Vec<IpAddr>,
}

/// How well a text fits a port. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    LongStartOfId,
    Label,
    StartOfId,
    StartOfInstance,
}

impl PortNames {
    pub(crate) fn of(port: &model::Port) -> Self {
        Self {
            id: Some(port.id),
            name: None,
            port_name: label(&port.labels.name),
            device_id: label(&port.labels.device_id),
            mac: Some(mac_text(port.mac)),
            addresses: port.fixed_ips.to_vec(),
        }
    }

    fn fit(&self, text: &str) -> Option<Fit> {
        let is = |name: &Option<String>| name.as_deref() == Some(text);
        if is(&self.name) {
            return Some(Fit::Exact);
        }
        // A port that is called like an address does not have it.
        if let Ok(address) = text.parse() {
            return self.addresses.contains(&address).then_some(Fit::Exact);
        }
        if let Ok(mac) = text.parse() {
            if self.mac == Some(mac_text(mac)) {
                return Some(Fit::Exact);
            } else if text.contains(':') {
                return None;
            }
        }
        // Nova names every device of a port with three letters and the start of its id.
        let leads = ["tap", "qvo", "qvb", "qbr", "vhu"].iter();
        let start = leads
            .filter_map(|lead| text.strip_prefix(lead))
            .next()
            .unwrap_or(text);
        let starts_id = self.id.is_some_and(|id| is_prefix(start, id));
        let starts_instance = self
            .device_id
            .as_ref()
            .is_some_and(|id| is_prefix(text, id));
        let fits = [
            (starts_id && start.len() >= SURE_START, Fit::LongStartOfId),
            (
                is(&self.port_name)
                    || is(&self.device_id)
                    || (starts_instance && text.len() >= SURE_START),
                Fit::Label,
            ),
            (starts_id, Fit::StartOfId),
            (starts_instance, Fit::StartOfInstance),
        ];
        fits.into_iter().find_map(|(does, fit)| does.then_some(fit))
    }
}

impl From<&report::Port> for PortNames {
    fn from(port: &report::Port) -> Self {
        Self {
            id: port.id,
            name: label(&port.name),
            port_name: port.port_name.clone(),
            device_id: port.device_id.clone(),
            mac: port.mac.clone(),
            addresses: port.addresses.clone(),
        }
    }
}

/// Those of `ports` that `text` fits best.
pub fn fitting<T>(text: &str, ports: Vec<T>, names: impl Fn(&T) -> PortNames) -> Vec<T> {
    let fits = ports
        .into_iter()
        .filter_map(|port| Some((names(&port).fit(text)?, port)));
    let fits = Vec::from_iter(fits);
    let best = fits.iter().map(|(fit, _)| *fit).min();
    let fits = fits.into_iter().filter(|(fit, _)| Some(*fit) == best);
    fits.map(|(_, port)| port).collect()
}

pub(crate) fn label(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

pub(crate) fn mac_text(mac: MacAddr) -> String {
    mac.to_string().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_name_for_a_port_hides_no_other_port() {
        let port = |id: &str, name: &str, instance: &str| PortNames {
            id: format!("{id}-0000-0000-0000-000000000000").parse().ok(),
            port_name: label(name),
            device_id: label(instance),
            ..PortNames::default()
        };
        let ports = [
            port("db000000", "web", "77aa0000-1"),
            port("10000000", "db", "db110000-1"),
            port("20000000", "db000000", ""),
            port("30000000", "192.0.2.1", ""),
            port("40000000", "77aa0000-1", ""),
        ];
        for (text, wanted) in [
            ("web", &[0][..]),
            ("db", &[1]),
            ("db0", &[0]),
            ("db000000", &[0]),
            ("tapdb000000-00", &[0]),
            ("DB11", &[1]),
            ("77aa", &[0]),
            ("77aa0000-1", &[0, 4]),
            ("192.0.2.1", &[]),
            ("", &[]),
        ] {
            let found = fitting(text, Vec::from_iter(0..ports.len()), |&at| {
                ports[at].clone()
            });
            assert_eq!(found, wanted, "{text}");
        }
    }
}
