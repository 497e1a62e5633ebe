//! The wanted policing, QoS and Queue rows.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ovsdb::{Replica, Transaction};
use plan::{BridgeId, Config, PortLimits, PortName, Shaping};

use super::qos_edits::{QosEditor, uplinks_of};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum QosItem {
    Port(PortName),
    /// The queues of the minimum bandwidths.
    Uplinks,
    /// Rows that nothing refers to any more.
    Orphans,
}

impl fmt::Display for QosItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(name) => write!(f, "the QoS of {name:?}"),
            Self::Uplinks => f.write_str("the QoS of the uplinks"),
            Self::Orphans => f.write_str("unused QoS rows"),
        }
    }
}

#[derive(Default)]
pub(super) struct Qos {
    pub wanted: BTreeMap<PortName, Shaping>,
    /// For each bridge that has minimum bandwidths and no uplink.
    pub uplink_warnings: BTreeMap<BridgeId, String>,
}

impl Qos {
    /// Returns what that changes.
    pub fn replace(&mut self, name: &PortName, shaping: Option<&Shaping>) -> Vec<QosItem> {
        let old = match shaping {
            Some(shaping) => self.wanted.insert(name.clone(), shaping.clone()),
            None => self.wanted.remove(name),
        };
        let mut items = vec![QosItem::Port(name.clone())];
        if old.iter().chain(shaping).any(bears_on_uplinks) {
            items.push(QosItem::Uplinks);
        }
        items
    }

    pub fn items(&self) -> impl Iterator<Item = QosItem> {
        let ports = self.wanted.keys().cloned().map(QosItem::Port);
        ports.chain([QosItem::Uplinks, QosItem::Orphans])
    }

    /// Whether a difference, once it was right, is someone else's doing.
    pub fn can_drift(&self, item: &QosItem) -> bool {
        match item {
            QosItem::Port(name) => self.wanted.contains_key(name),
            QosItem::Uplinks => true,
            QosItem::Orphans => false,
        }
    }

    pub fn warn_of_missing_uplinks(&mut self, replica: &Replica, config: &Config) {
        let told = std::mem::take(&mut self.uplink_warnings);
        let bridges = self.wanted.values().filter_map(|shaping| match shaping {
            Shaping::Limits(limits) => Some(limits.guarantee?.bridge),
            Shaping::AsFound(_) => None,
        });
        for bridge in BTreeSet::from_iter(bridges) {
            if !uplinks_of(replica, config, bridge).is_empty() {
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

    /// Returns whether it added to `transaction`.
    pub fn edit(
        &self,
        item: &QosItem,
        replica: &Replica,
        config: &Config,
        transaction: &mut Transaction,
    ) -> bool {
        let mut editor = QosEditor::new(replica, transaction);
        match item {
            QosItem::Port(name) => match self.wanted.get(name) {
                Some(Shaping::AsFound(_)) => {}
                Some(Shaping::Limits(limits)) => editor.port(name, limits),
                // If it is still there, it is no Neutron port any more.
                None => editor.port(name, &PortLimits::default()),
            },
            QosItem::Uplinks => editor.uplinks(config, self.wanted.values()),
            QosItem::Orphans => editor.delete_orphans(),
        }
        editor.has_edited()
    }
}

fn bears_on_uplinks(shaping: &Shaping) -> bool {
    !matches!(shaping, Shaping::Limits(limits) if limits.guarantee.is_none())
}
