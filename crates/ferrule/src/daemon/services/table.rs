//! What the plan has published for the services, by ofport.

use std::collections::BTreeMap;

use agent::ServiceChanges;
use openflow::OfPort;
use plan::Service;
use tokio::sync::watch;

/// The agent's task writes it, and the services' tasks read it.
#[derive(Clone, Default)]
pub(crate) struct Table(watch::Sender<BTreeMap<OfPort, Vec<Service>>>);

impl Table {
    pub fn apply(&self, changes: ServiceChanges) {
        self.0.send_modify(|ports| {
            for (ofport, service) in changes.withdrawn {
                let services = ports.entry(ofport).or_default();
                services.retain(|it| *it != service);
                if services.is_empty() {
                    ports.remove(&ofport);
                }
            }
            for (ofport, service) in changes.published {
                ports.entry(ofport).or_default().push(service);
            }
        });
    }

    /// What `pick` takes from the first of a port's entries that it wants.
    pub fn find<T>(&self, ofport: OfPort, pick: impl Fn(&Service) -> Option<T>) -> Option<T> {
        self.0.borrow().get(&ofport)?.iter().find_map(pick)
    }

    /// The same for every port.
    pub fn all<T>(&self, pick: impl Fn(&Service) -> Option<T>) -> Vec<(OfPort, T)> {
        let ports = self.0.borrow();
        let picked =
            (ports.iter()).filter_map(|(&it, own)| Some((it, own.iter().find_map(&pick)?)));
        picked.collect()
    }

    /// Returns once some port has an entry that `pick` wants.
    pub async fn wait_for<T>(&self, pick: impl Fn(&Service) -> Option<T>) {
        let mut ports = self.0.subscribe();
        let found = ports.wait_for(|ports| ports.values().flatten().any(|it| pick(it).is_some()));
        found.await.ok();
    }
}
