//! The wanted policing, QoS and Queue rows, and the transactions that bring the database to them.
//!
//! They are apart from the ports' own, so a limit that cannot be written delays no tag.

mod edits;
mod layout;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use edits::Editor;
use ovsdb::{Changes, Replica, Transaction, Uuid};
use plan::{BridgeId, Config, PortLimits, PortName, Shaping};

use crate::agent::backlog::{Backlog, Batch, Blame};
use crate::agent::{Effect, Turn, drift};

const ITEMS_PER_TRANSACTION: usize = 1000;
const DRIFT: &str = "policing or queues differ from the policy";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Port(PortName),
    /// The queues of the minimum bandwidths.
    Uplinks,
    /// Rows that nothing refers to any more.
    Orphans,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(name) => write!(f, "the QoS of {name:?}"),
            Self::Uplinks => f.write_str("the QoS of the uplinks"),
            Self::Orphans => f.write_str("unused QoS rows"),
        }
    }
}

#[derive(Default)]
pub(super) struct Shaper {
    wanted: BTreeMap<PortName, Shaping>,
    /// What may differ from the database.
    unchecked: Backlog<Item>,
    in_flight: Option<Batch<Item>>,
    /// What was last seen to be as planned, with a port's row. Any difference after that is drift.
    right: BTreeMap<Item, Option<Uuid>>,
    paused: bool,
    /// The drift that has been logged during the pause.
    drifted: BTreeSet<Item>,
    /// For each bridge that has minimum bandwidths and no uplink.
    uplink_warnings: BTreeMap<BridgeId, String>,
}

impl Shaper {
    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn uplink_warning(&self, bridge: BridgeId) -> Option<&String> {
        self.uplink_warnings.get(&bridge)
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        if !paused {
            self.drifted.clear();
            self.check_all();
        }
    }

    pub fn replace(&mut self, name: &PortName, shaping: Option<&Shaping>) {
        if self.wanted.get(name) == shaping {
            return;
        }
        let old = match shaping {
            Some(shaping) => self.wanted.insert(name.clone(), shaping.clone()),
            None => self.wanted.remove(name),
        };
        let uplinks = old
            .iter()
            .chain(shaping)
            .any(bears_on_uplinks)
            .then_some(Item::Uplinks);
        for item in uplinks.into_iter().chain([Item::Port(name.clone())]) {
            self.right.remove(&item);
            self.unchecked.add(item);
        }
    }

    pub fn observed(&mut self, changes: &Changes) {
        if changes.qos || !changes.bridges.is_empty() {
            return self.check_all();
        }
        for name in &changes.ports {
            if let Some((name, _)) = self.wanted.get_key_value(name.as_str()) {
                self.unchecked.add(Item::Port(name.clone()));
            }
            self.unchecked.add(Item::Uplinks);
            self.unchecked.add(Item::Orphans);
        }
    }

    pub fn connection_lost(&mut self) {
        if let Some(batch) = self.in_flight.take() {
            (batch.items()).for_each(|item| self.unchecked.add(item.clone()));
        }
        self.unchecked.hurry();
    }

    fn check_all(&mut self) {
        let ports = self.wanted.keys().cloned().map(Item::Port);
        for item in ports.chain([Item::Uplinks, Item::Orphans]) {
            self.unchecked.add(item);
        }
    }

    pub fn transacted(&mut self, result: Result<(), ovsdb::Error>, turn: &mut Turn) {
        let (Some(batch), Err(error)) = (self.in_flight.take(), result) else {
            return self.unchecked.succeeded();
        };
        let items = drift::samples(&Vec::from_iter(batch.items()));
        tracing::error!("Cannot change {items} in OVSDB: {error}");
        self.unchecked.retry(turn, batch, Blame::Content);
    }

    pub fn step(&mut self, replica: &Replica, config: &Config, turn: &mut Turn) {
        while self.in_flight.is_none() {
            let Some(mut batch) = self.unchecked.take(turn, ITEMS_PER_TRANSACTION, |_| true) else {
                return;
            };
            let mut transaction = Transaction::default();
            batch.retain(|item| self.check(item, replica, config, &mut transaction));
            if !batch.is_empty() {
                tracing::debug!(
                    "Changing {} in OVSDB",
                    drift::samples(&Vec::from_iter(batch.items()))
                );
                transaction.comment("ferrule");
                turn.effects.push(Effect::Transact(transaction));
                self.in_flight = Some(batch);
            }
        }
    }

    /// Returns whether it added to `transaction`.
    fn check(
        &mut self,
        item: &Item,
        replica: &Replica,
        config: &Config,
        transaction: &mut Transaction,
    ) -> bool {
        if *item == Item::Uplinks {
            self.warn_of_missing_uplinks(replica, config);
        }
        // A port that is added anew is not the one that was right.
        let row = match item {
            Item::Port(name) => replica.port_named(name).map(|(uuid, _)| uuid),
            _ => None,
        };
        let was_right = self.right.get(item) == Some(&row);
        if self.paused && (was_right || *item == Item::Orphans) {
            let differs = self.edit(item, replica, config, &mut Transaction::default());
            if differs && was_right && self.drifted.insert(item.clone()) {
                drift::log(item, DRIFT, true);
            }
            return false;
        }
        let edited = self.edit(item, replica, config, transaction);
        if edited && was_right {
            drift::log(item, DRIFT, false);
        }
        let can_drift = match item {
            Item::Port(name) => self.wanted.contains_key(name),
            Item::Uplinks => true,
            Item::Orphans => false,
        };
        match can_drift && !edited {
            true => self.right.insert(item.clone(), row),
            false => self.right.remove(item),
        };
        edited
    }

    fn warn_of_missing_uplinks(&mut self, replica: &Replica, config: &Config) {
        let told = std::mem::take(&mut self.uplink_warnings);
        let bridges = self.wanted.values().filter_map(|shaping| match shaping {
            Shaping::Limits(limits) => Some(limits.guarantee?.bridge),
            Shaping::AsFound(_) => None,
        });
        for bridge in BTreeSet::from_iter(bridges) {
            if !edits::uplinks_of(replica, config, bridge).is_empty() {
                continue;
            }
            let name = config.bridge_name(bridge).unwrap_or_default();
            let cause = format!(
                "bridge {name} has no uplink that is a kernel network device or a bond of them"
            );
            if !told.contains_key(&bridge) {
                tracing::warn!("Minimum bandwidths are not enforced: {cause}");
            }
            let warning = format!("its minimum bandwidth is not enforced: {cause}");
            self.uplink_warnings.insert(bridge, warning);
        }
    }

    fn edit(
        &self,
        item: &Item,
        replica: &Replica,
        config: &Config,
        transaction: &mut Transaction,
    ) -> bool {
        let mut editor = Editor::new(replica, transaction);
        match item {
            Item::Port(name) => match self.wanted.get(name) {
                Some(Shaping::AsFound(_)) => {}
                Some(Shaping::Limits(limits)) => editor.port(name, limits),
                // If it is still there, it is no Neutron port any more.
                None => editor.port(name, &PortLimits::default()),
            },
            Item::Uplinks => editor.uplinks(config, self.wanted.values()),
            Item::Orphans => editor.delete_orphans(),
        }
        editor.has_edited()
    }
}

fn bears_on_uplinks(shaping: &Shaping) -> bool {
    !matches!(shaping, Shaping::Limits(limits) if limits.guarantee.is_none())
}
