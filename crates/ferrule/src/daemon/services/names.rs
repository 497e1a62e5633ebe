//! The DNS names of a network's ports, wherever they are bound.
//!
//! A network's ports are pulled when one of its guests first asks for a name in the cloud's domain.
//! The server's pushes keep them right, so that no guest can make the agent pull them often.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use agent::ServerEvent;
use model::{NetworkId, Port, PortId};
use neutron::{Body, Notification};
use oslo::messaging::Bus;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::diagnosis::directory::Directory;

/// The server swallows pushes that fail, and pushes none for the ports of a deleted subnet.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);
const PULL_PATIENCE: Duration = Duration::from_secs(60);
/// Pulls of one network are at least this far apart.
const PULL_GAP: Duration = Duration::from_secs(90);
/// Guests wait for a pull only in its first seconds.
const GUEST_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub(crate) struct Names {
    networks: Arc<Mutex<BTreeMap<NetworkId, Network>>>,
    directory: Arc<OnceLock<Directory>>,
}

struct Network {
    ports: BTreeMap<PortId, Entry>,
    /// When the last pull was sent, and when another is due.
    pulled: Instant,
    due: Instant,
    is_pulling: bool,
    is_known: watch::Sender<bool>,
}

struct Entry {
    /// Empty if it has none, or is deleted.
    name: String,
    addresses: Vec<IpAddr>,
    /// Of the last push, and when that came.
    pushed: Option<(u64, Instant)>,
}

impl Entry {
    fn of(port: Option<&Port>, pushed: Option<(u64, Instant)>) -> Self {
        Self {
            name: port
                .map(|it| it.dhcp.dns_name.to_lowercase())
                .unwrap_or_default(),
            addresses: port.map(|it| it.fixed_ips.to_vec()).unwrap_or_default(),
            pushed,
        }
    }
}

impl Names {
    fn networks(&self) -> MutexGuard<'_, BTreeMap<NetworkId, Network>> {
        self.networks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn connect(&self, bus: &Bus) {
        let (bus, patience) = (bus.clone(), PULL_PATIENCE);
        self.directory.get_or_init(|| Directory { bus, patience });
    }

    pub fn hear(&self, event: &ServerEvent) {
        let (mut networks, now) = (self.networks(), Instant::now());
        match event {
            // Every host reconnects at once, and their pulls must not come so.
            ServerEvent::Connected => networks.values_mut().for_each(|it| {
                it.due = it
                    .due
                    .min(now + PULL_GAP.mul_f64(1.0 + 9.0 * fastrand::f64()));
            }),
            ServerEvent::Notified(Notification::Push(objects), _) => {
                networks.retain(|_, it| now < it.due + TRUSTED_FOR);
                for object in &objects.0 {
                    let Body::Port(port) = &object.body else {
                        continue;
                    };
                    let (id, port) = (PortId(object.id), port.value().map(Arc::as_ref));
                    // A deletion is final, and names no network.
                    let revision = port.map_or(u64::MAX, |_| object.revision);
                    let concerned = networks.iter_mut().filter(|(network, it)| match port {
                        Some(port) => port.network == **network,
                        None => it.is_pulling || it.ports.contains_key(&id),
                    });
                    for (_, Network { ports, .. }) in concerned {
                        let last = ports.get(&id).and_then(|it| it.pushed);
                        if last.is_none_or(|it| it.0 <= revision) {
                            ports.insert(id, Entry::of(port, Some((revision, now))));
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// The addresses of the ports that have this name, alone or with `domain`. `None` while the
    /// network's ports are not known.
    pub async fn find(&self, id: NetworkId, host: &str, domain: &str) -> Option<Vec<IpAddr>> {
        let (mut is_known, pulled) = self.pull_if_due(id);
        timeout_at(pulled + GUEST_PATIENCE, is_known.wait_for(|it| *it))
            .await
            .ok()?
            .ok()?;
        let whole = format!("{host}.{domain}");
        let networks = self.networks();
        let ports = networks.get(&id)?.ports.values();
        let named = ports.filter(|it| it.name == host || it.name.trim_end_matches('.') == whole);
        Some(named.flat_map(|it| it.addresses.clone()).collect())
    }

    fn pull_if_due(&self, id: NetworkId) -> (watch::Receiver<bool>, Instant) {
        let (mut networks, now) = (self.networks(), Instant::now());
        let network = networks.entry(id).or_insert_with(|| Network {
            ports: BTreeMap::new(),
            pulled: now,
            due: now,
            is_pulling: false,
            is_known: watch::Sender::new(false),
        });
        if network.due <= now
            && let Some(directory) = self.directory.get()
        {
            (network.pulled, network.due) = (now, now + PULL_GAP);
            network.is_pulling = true;
            tokio::spawn(self.clone().pull(directory.clone(), id));
        }
        (network.is_known.subscribe(), network.pulled)
    }

    async fn pull(self, directory: Directory, id: NetworkId) -> Option<()> {
        let report = |error: &_| tracing::warn!("The names on network {id} are not known: {error}");
        let pulled = directory.ports_on(id).await.inspect_err(report);
        let mut networks = self.networks();
        let network = networks.get_mut(&id)?;
        network.is_pulling = false;
        let pulled = pulled.ok()?;
        // A push that overtook the answer is the newer.
        (network.ports).retain(|_, it| it.pushed.is_some_and(|(_, at)| at >= network.pulled));
        for port in pulled {
            (network.ports.entry(port.id)).or_insert_with(|| Entry::of(Some(&port), None));
        }
        network.due = Instant::now() + TRUSTED_FOR.mul_f64(1.0 + fastrand::f64());
        network.is_known.send_replace(true);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use model::{Known, Uuid};
    use neutron::{Object, Objects, Version};

    use super::*;

    #[test]
    fn a_deletion_is_noted_where_the_answer_to_a_pull_may_still_name_the_port() {
        let names = Names::default();
        let [pulling, settled] = [1, 2].map(|it| NetworkId(Uuid::from_u128(it)));
        for id in [pulling, settled] {
            names.pull_if_due(id);
            names.networks().get_mut(&id).unwrap().is_pulling = id == pulling;
        }
        let deletion = Object {
            id: Uuid::from_u128(3),
            version: Version(1, 0),
            revision: 0,
            body: Body::Port(Known::Absent),
        };
        let push = Notification::Push(Objects(vec![deletion]));
        names.hear(&ServerEvent::Notified(push, None));
        let noted = [pulling, settled].map(|id| names.networks()[&id].ports.len());
        assert_eq!(noted, [1, 0]);
    }
}
