//! The one transaction at a time that brings OVSDB to the plan.

mod editor;
mod link_edits;
mod qos;
mod qos_edits;
mod qos_layout;
mod representor_edits;
mod row_edits;
mod rows;
mod tap_edits;
mod trunk_edits;

use std::collections::BTreeMap;
use std::fmt;

use ovsdb::{Changes, Replica, Transaction, Uuid};
use plan::{BridgeId, Config, Fact, Owner, Planner, PortName, Row, Tagging};

use self::editor::{RowEditor, RowState};
use self::qos::{Qos, QosItem};
use self::rows::Rows;
use super::flows::lag::Lag;
use super::target::{Inputs, PlanChange, Target};
use crate::mark::Mark;
use crate::messages::Effect;
use crate::support::context::StepContext;
use crate::support::drift::{self, Drift};
use crate::support::gate::Gate;
use crate::support::job::{Blame, Job};

const ITEMS_PER_TRANSACTION: usize = 1000;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Qos(QosItem),
    Row(PortName),
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qos(item) => item.fmt(f),
            Self::Row(name) => write!(f, "{name:?}"),
        }
    }
}

pub(crate) struct Ovsdb {
    rows: Rows,
    /// Once the `qos` extension has been on. Until then, policing and queues are other people's.
    qos: Option<Qos>,
    /// What may differ from the database.
    unchecked: Job<Item, (), ()>,
    /// What was last seen to be as planned, and in which row. Any difference after that is drift.
    verified: BTreeMap<Item, Option<Uuid>>,
    drift: Drift<Item>,
    behind_flows: Gate<PortName>,
    /// The ports whose tags the last transaction may change, while its outcome is unknown.
    sent_tags: Vec<PortName>,
    lags: BTreeMap<BridgeId, Lag>,
    mark: Option<Mark>,
}

impl Ovsdb {
    pub fn new(config: &Config, mark: Option<Mark>) -> Self {
        Self {
            rows: Rows::default(),
            qos: config.has_qos().then(Qos::default),
            unchecked: Job::new(1),
            verified: BTreeMap::new(),
            drift: Drift::default(),
            behind_flows: Gate::default(),
            sent_tags: Vec::new(),
            lags: BTreeMap::new(),
            mark,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.unchecked.is_busy()
    }

    /// Why minimum bandwidths have no effect on a physical bridge, if they have none.
    pub fn uplink_warning(&self, bridge: BridgeId) -> Option<&String> {
        self.qos.as_ref()?.uplink_warnings.get(&bridge)
    }

    pub fn withdraw_mark(&mut self) {
        self.mark = None;
        self.rewrite_rows_of(|owner| matches!(owner, Owner::Bridge(_)));
    }

    pub fn set_lag(&mut self, bridge: BridgeId, lag: Option<Lag>) {
        self.lags.remove(&bridge);
        self.lags.extend(lag.map(|lag| (bridge, lag)));
        self.rewrite_rows_of(|owner| *owner == Owner::Bridge(bridge));
    }

    /// For rows that should now be otherwise, though their plans are the same.
    fn rewrite_rows_of(&mut self, is_concerned: impl Fn(&Owner) -> bool) {
        let names = self.rows.0.keys().filter(|name| {
            self.rows
                .0
                .get(name)
                .iter()
                .any(|(owner, _)| is_concerned(owner))
        });
        for name in Vec::from_iter(names.cloned()) {
            self.rewrite(Item::Row(name));
        }
    }

    fn rewrite(&mut self, item: Item) {
        self.verified.remove(&item);
        self.unchecked.add(item);
    }

    fn check_rows(&mut self) {
        self.rows
            .0
            .keys()
            .for_each(|name| self.unchecked.add(Item::Row(name.clone())));
    }

    fn check_qos(&mut self) {
        self.qos
            .iter()
            .flat_map(Qos::items)
            .for_each(|item| self.unchecked.add(Item::Qos(item)));
    }

    pub fn observed(&mut self, changes: &Changes) {
        // Any port may have been waiting for its bridge.
        if !changes.bridges.is_empty() {
            self.check_rows();
        }
        if !changes.bridges.is_empty() || changes.qos {
            self.check_qos();
        }
        for name in changes.ports.iter().map(|it| PortName::from(it.as_str())) {
            if let Some(qos) = &self.qos {
                if qos.wanted.contains_key(&name) {
                    self.unchecked.add(Item::Qos(QosItem::Port(name.clone())));
                }
                self.unchecked.add(Item::Qos(QosItem::Uplinks));
                self.unchecked.add(Item::Qos(QosItem::Orphans));
            }
            self.unchecked.add(Item::Row(name));
        }
    }

    pub fn connection_lost(&mut self, cx: &mut StepContext) {
        if let Some((batch, ())) = self.unchecked.finish(()) {
            self.unchecked.retry(batch, Blame::Peer, cx);
        }
        self.unchecked.reset_backoff();
        self.check_rows();
    }

    pub fn transacted(&mut self, result: Result<(), ovsdb::Error>, cx: &mut StepContext) {
        let (Some((batch, ())), Err(error)) = (self.unchecked.finish(()), result) else {
            return self.unchecked.succeeded();
        };
        if error.is_conflict() {
            return self.unchecked.retry(batch, Blame::Race, cx);
        }
        let items = drift::samples(&Vec::from_iter(batch.items()));
        tracing::error!("Cannot change {items} in OVSDB: {error}");
        self.unchecked.retry(batch, Blame::Content, cx);
    }

    fn send(&mut self, is_qos: bool, replica: &Replica, inputs: Inputs<'_>, cx: &mut StepContext) {
        let is_of_kind = |item: &Item| matches!(item, Item::Qos(_)) == is_qos;
        while let Some(mut batch) = self.unchecked.take(cx, ITEMS_PER_TRANSACTION, is_of_kind) {
            let mut transaction = Transaction::default();
            batch.retain(|item| self.check(item, replica, inputs, &mut transaction, cx));
            if batch.is_empty() {
                continue;
            }
            tracing::debug!(
                "Changing {} in OVSDB",
                drift::samples(&Vec::from_iter(batch.items()))
            );
            batch.items().for_each(|item| self.note_sent_tag(item, cx));
            transaction.comment("ferrule");
            if !is_qos {
                transaction.request_reconfigure();
            }
            cx.effects.push(Effect::Transact(transaction));
            self.unchecked.start((), batch, ());
        }
    }

    fn note_sent_tag(&mut self, item: &Item, cx: &mut StepContext) {
        let Item::Row(name) = item else {
            return;
        };
        let tagging = match self.rows.in_force(name) {
            Some((_, Row::Access { record, .. }, _)) => Tagging::Access(record.vlan),
            Some((_, Row::Dead, _)) => Tagging::Dead,
            _ => return,
        };
        cx.learn(Fact::TagSent(name.clone(), Some(tagging)));
        self.sent_tags.push(name.clone());
    }

    /// Returns whether it added to `transaction`.
    fn check(
        &mut self,
        item: &Item,
        replica: &Replica,
        inputs: Inputs<'_>,
        transaction: &mut Transaction,
        cx: &StepContext,
    ) -> bool {
        let (row, uuid) = match item {
            Item::Row(name) => {
                let Some((_, row, _)) = self.rows.in_force(name) else {
                    return false;
                };
                (Some(row), rows::row_named(replica, name, row))
            }
            Item::Qos(QosItem::Port(name)) => {
                (None, replica.port_named(name).map(|(uuid, _)| uuid))
            }
            Item::Qos(_) => (None, None),
        };
        // A guest's port that is added anew is not the one that was right.
        let is_guests = matches!(row, None | Some(Row::Access { .. } | Row::Dead));
        let was_right = self
            .verified
            .get(item)
            .is_some_and(|&seen| seen == uuid || !is_guests);
        // Without its controller a bridge confirms nothing, and no port on the host could open.
        let is_paused = cx.repairs_are_paused() && !matches!(row, Some(Row::Bridge(_)));
        if was_right {
            let needed = self.edit(item, replica, inputs, &mut Transaction::default());
            if !needed.edited && !needed.behind_flows {
                return false;
            }
            if !is_paused || self.drift.note(item.clone()) {
                match (item, row) {
                    (Item::Row(name), Some(row)) => drift::log(
                        format_args!("{item} in OVSDB"),
                        rows::describe(replica, name, row),
                        is_paused,
                    ),
                    _ => drift::log(item, "policing or queues differ from the policy", is_paused),
                }
            }
        }
        if is_paused && (was_right || *item == Item::Qos(QosItem::Orphans)) {
            self.drift.note(item.clone());
            return false;
        }
        let state = self.edit(item, replica, inputs, transaction);
        if state.is_right && (uuid.is_some() || row.is_none()) {
            self.verified.insert(item.clone(), uuid);
        } else {
            self.verified.remove(item);
        }
        if let Item::Row(name) = item
            && state.behind_flows
            && let Some((owner, _, planned)) = self.rows.in_force(name)
            && self.lag_of(owner).is_none()
        {
            self.behind_flows.hold(planned, name.clone());
        }
        state.edited
    }

    fn lag_of(&self, owner: &Owner) -> Option<&Lag> {
        let Owner::Bridge(bridge) = owner else {
            return None;
        };
        self.lags.get(bridge)
    }

    fn edit(
        &self,
        item: &Item,
        replica: &Replica,
        inputs: Inputs<'_>,
        transaction: &mut Transaction,
    ) -> RowState {
        let config = inputs.planner.config();
        match item {
            Item::Qos(item) if let Some(qos) = &self.qos => {
                let edited = qos.edit(item, replica, config, transaction);
                RowState {
                    edited,
                    behind_flows: false,
                    is_right: !edited && qos.can_drift(item),
                }
            }
            Item::Row(name) if let Some((owner, row, planned)) = self.rows.in_force(name) => {
                let lag = self.lag_of(owner);
                let editor = RowEditor {
                    replica,
                    config,
                    mark: self.mark,
                    name,
                    flows_are_in: planned <= inputs.installed && lag.is_none(),
                    fence: lag.and_then(|lag| lag.fence.as_deref()),
                    transaction,
                };
                editor.bring_to(row)
            }
            _ => RowState::default(),
        }
    }
}

impl Target for Ovsdb {
    fn replace(
        &mut self,
        &PlanChange {
            owner,
            old,
            new,
            generation,
        }: &PlanChange<'_>,
    ) {
        for (name, _) in &old.rows {
            if let Some((_, _, planned)) = self.rows.in_force(name) {
                self.behind_flows.cancel(planned, name.clone());
            }
        }
        for name in self.rows.replace(owner, &old.rows, &new.rows, generation) {
            self.verified.remove(&Item::Row(name));
        }
        for (name, _) in old.rows.iter().chain(&new.rows) {
            self.unchecked.add(Item::Row(name.clone()));
        }
        if let (Some(qos), Owner::Port(name)) = (&mut self.qos, owner)
            && old.shaping != new.shaping
        {
            for item in qos.replace(name, new.shaping.as_ref()) {
                self.rewrite(Item::Qos(item));
            }
        }
    }

    fn step(&mut self, inputs: Inputs<'_>, cx: &mut StepContext) {
        let Some(replica) = inputs.replica else {
            return;
        };
        // OVSDB sends a transaction's changes ahead of its reply, and all rows on a new connection.
        if !self.is_busy() {
            let landed = self.sent_tags.drain(..);
            cx.facts
                .extend(landed.map(|name| Fact::TagSent(name, None)));
        }
        while let Some(name) = self.behind_flows.release(inputs.installed) {
            self.unchecked.add(Item::Row(name));
        }
        for item in self.drift.take_repairs(cx) {
            self.unchecked.add(item);
        }
        if let Some(qos) = &mut self.qos
            && self.unchecked.is_waiting(&Item::Qos(QosItem::Uplinks))
        {
            qos.warn_of_missing_uplinks(replica, inputs.planner.config());
        }
        // A port's limits go before its tag, and apart, so that one that fails delays no tag.
        for is_qos in [true, false] {
            self.send(is_qos, replica, inputs, cx);
        }
    }

    fn reload(&mut self, planner: &Planner, _: &mut StepContext) {
        if planner.config().has_qos() {
            self.qos.get_or_insert_default();
        }
        self.lags.clear();
        self.verified.clear();
        self.check_rows();
        self.check_qos();
    }
}
