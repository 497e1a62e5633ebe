//! The wanted OVSDB rows, and the one transaction at a time that brings the database to them.

use std::collections::{BTreeMap, BTreeSet};

use ovsdb::{Changes, Replica, Transaction, Uuid};
use plan::{Config, Owner, PortName, Row};

use super::lag::Lags;
use super::mark::Mark;
use super::observer::sole_interface;
use super::row_edits::Editor;
use crate::agent::backlog::{Backlog, Batch, Blame};
use crate::agent::{Effect, Generation, Turn, drift};

const ROWS_PER_TRANSACTION: usize = 1000;

struct Wanted {
    owner: Owner,
    row: Row,
    planned: Generation,
    /// The row in which it was last seen to be so. Any difference after that is drift.
    right_in: Option<Uuid>,
}

impl Wanted {
    /// The lowest claim to a name is carried out. A tunnel that was pointed elsewhere by hand is
    /// claimed by its own peer and by the other.
    fn rank(&self, name: &str) -> (bool, bool, Owner) {
        let is_namesake = self.owner.is_peer_named(name);
        (self.row == Row::Absent, !is_namesake, self.owner.clone())
    }
}

#[derive(Default)]
pub(super) struct Rows {
    /// Each owner's claim to a name, in order of rank.
    wanted: BTreeMap<PortName, Vec<Wanted>>,
    /// Rows that may differ from the database.
    unchecked: Backlog<PortName>,
    /// Rows with an edit that must wait until the switch holds their generation's flows.
    behind_flows: BTreeSet<(Generation, PortName)>,
    in_flight: Option<Batch<PortName>>,
    mark: Option<Mark>,
    paused: bool,
    /// Rows that drifted during the pause.
    drifted: BTreeSet<PortName>,
}

impl Rows {
    pub fn new(mark: Option<Mark>) -> Self {
        Self {
            mark,
            ..Self::default()
        }
    }

    pub fn mark(&self) -> Option<Mark> {
        self.mark
    }

    pub fn withdraw_mark(&mut self) {
        self.mark = None;
        for wanted in self.wanted.values_mut().flatten() {
            wanted
                .right_in
                .take_if(|_| matches!(wanted.row, Row::Bridge(_)));
        }
        self.check_all();
    }

    /// What `owner`'s rows should be has changed, though not its plan.
    pub fn check_again(&mut self, owner: &Owner) {
        for (name, claims) in &mut self.wanted {
            for wanted in claims.iter_mut().filter(|it| it.owner == *owner) {
                wanted.right_in = None;
                self.unchecked.add(name.clone());
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        if !paused {
            std::mem::take(&mut self.drifted)
                .into_iter()
                .for_each(|name| self.unchecked.add(name));
        }
    }

    pub fn replace(
        &mut self,
        owner: &Owner,
        old: &[(PortName, Row)],
        new: &[(PortName, Row)],
        planned: Generation,
    ) {
        let mut replaced = BTreeMap::new();
        for (name, _) in old {
            let Some(claims) = self.wanted.get_mut(name) else {
                continue;
            };
            for wanted in claims.extract_if(.., |wanted| wanted.owner == *owner) {
                self.behind_flows.remove(&(wanted.planned, name.clone()));
                replaced.insert(name, wanted);
            }
            if claims.is_empty() {
                self.wanted.remove(name);
            } else {
                self.unchecked.add(name.clone());
            }
        }
        for (name, row) in new {
            let unchanged = replaced.get(name).filter(|old| old.row == *row);
            let claims = self.wanted.entry(name.clone()).or_default();
            claims.push(Wanted {
                owner: owner.clone(),
                row: row.clone(),
                planned,
                right_in: unchanged.and_then(|old| old.right_in),
            });
            claims.sort_by_key(|wanted| wanted.rank(name));
            self.unchecked.add(name.clone());
        }
    }

    pub fn observed(&mut self, changes: &Changes) {
        if !changes.bridges.is_empty() {
            // Any port may have been waiting for its bridge.
            return self.check_all();
        }
        for name in &changes.ports {
            if let Some((name, _)) = self.wanted.get_key_value(name.as_str()) {
                self.unchecked.add(name.clone());
            }
        }
    }

    pub fn connection_lost(&mut self) {
        self.in_flight = None;
        self.unchecked.hurry();
        self.check_all();
    }

    fn check_all(&mut self) {
        self.wanted
            .keys()
            .for_each(|name| self.unchecked.add(name.clone()));
    }

    pub fn transacted(&mut self, result: Result<(), ovsdb::Error>, turn: &mut Turn) {
        let (Some(batch), Err(error)) = (self.in_flight.take(), result) else {
            return self.unchecked.succeeded();
        };
        let blame = if error.is_conflict() {
            Blame::Race
        } else {
            Blame::Content
        };
        if blame == Blame::Content {
            let names: Vec<_> = batch.items().take(10).collect();
            tracing::error!("Cannot change {names:?} in OVSDB: {error}");
        }
        self.unchecked.retry(turn, batch, blame);
    }

    pub fn step(
        &mut self,
        replica: &Replica,
        config: &Config,
        installed: Generation,
        lags: &Lags,
        turn: &mut Turn,
    ) {
        while self
            .behind_flows
            .first()
            .is_some_and(|(planned, _)| *planned <= installed)
        {
            self.behind_flows
                .pop_first()
                .into_iter()
                .for_each(|(_, name)| self.unchecked.add(name));
        }
        while self.in_flight.is_none() {
            let Some(mut batch) = self.unchecked.take(turn, ROWS_PER_TRANSACTION, |_| true) else {
                return;
            };
            let mut transaction = Transaction::default();
            batch.retain(|name| {
                let Some(wanted) = self.wanted.get_mut(name).and_then(|it| it.first_mut()) else {
                    return false;
                };
                let lagging = match wanted.owner {
                    Owner::Bridge(bridge) if lags.has(bridge) => Some(bridge),
                    _ => None,
                };
                let flows_are_in = wanted.planned <= installed && lagging.is_none();
                let (mark, fence) = (self.mark, lagging.and_then(|bridge| lags.fence(bridge)));
                let bring = |transaction: &mut Transaction| {
                    Editor {
                        replica,
                        config,
                        mark,
                        name,
                        flows_are_in,
                        fence,
                        transaction,
                    }
                    .bring_to(&wanted.row)
                };
                let uuid = row_named(replica, name, &wanted.row);
                // A guest's port that is added anew is not the one that was right.
                let is_guests = matches!(wanted.row, Row::Access { .. } | Row::Dead);
                if wanted.right_in.is_some() && (wanted.right_in == uuid || !is_guests) {
                    let needed = bring(&mut Transaction::default());
                    if !needed.edited && !needed.behind_flows {
                        return false;
                    }
                    // Without its controller a bridge confirms nothing, and no port on the host could open.
                    let paused = self.paused && !matches!(wanted.row, Row::Bridge(_));
                    if !paused || self.drifted.insert(name.clone()) {
                        drift::log(
                            format_args!("{name:?} in OVSDB"),
                            describe(replica, name, &wanted.row),
                            paused,
                        );
                    }
                    if paused {
                        return false;
                    }
                }
                let progress = bring(&mut transaction);
                wanted.right_in = uuid.filter(|_| progress.is_right);
                if progress.behind_flows && lagging.is_none() {
                    self.behind_flows.insert((wanted.planned, name.clone()));
                }
                progress.edited
            });
            if !batch.is_empty() {
                tracing::debug!("Changing {:?} in OVSDB", batch.items().collect::<Vec<_>>());
                transaction.comment("ferrule");
                transaction.request_reconfigure();
                turn.effects.push(Effect::Transact(transaction));
                self.in_flight = Some(batch);
            }
        }
    }
}

fn row_named(replica: &Replica, name: &str, row: &Row) -> Option<Uuid> {
    match row {
        Row::Bridge(_) => replica.bridge_named(name).map(|(uuid, _)| uuid),
        _ => replica.port_named(name).map(|(uuid, _)| uuid),
    }
}

/// What the database has in place of `row`.
fn describe(replica: &Replica, name: &str, row: &Row) -> String {
    let port = replica.port_named(name).map(|(_, port)| port);
    let found = match row {
        Row::Bridge(_) => replica.bridge_named(name).map(|(_, bridge)| {
            let controllers = bridge.controller.iter().filter_map(|&uuid| replica.controller(uuid));
            format!(
                "fail_mode={:?} datapath_type={:?} protocols={:?} other_config={:?} controller={:?}",
                bridge.fail_mode, bridge.datapath_type, bridge.protocols, bridge.other_config, Vec::from_iter(controllers)
            )
        }),
        Row::Trunk(_) => Some("other patch ports or keys than its trunk needs".into()),
        Row::Access { .. } | Row::Dead => port.map(|port| {
            format!("tag={:?} vlan_mode={:?} trunks={:?} other_config={:?}", port.tag, port.vlan_mode, port.trunks, port.other_config)
        }),
        _ => port.and_then(|port| sole_interface(replica, port)).map(|(_, interface)| {
            format!("type={:?} options={:?}", interface.kind, interface.options)
        }),
    };
    found.map_or_else(
        || "it was deleted".into(),
        |found| format!("it has {found:.600}"),
    )
}

#[cfg(test)]
mod tests {
    use neutron::{Peer, TunnelType};

    use super::*;

    fn peer(number: u8) -> Owner {
        Owner::Peer(Peer {
            kind: TunnelType::Vxlan,
            address: [192, 0, 2, number].into(),
        })
    }

    fn tunnel(number: u8) -> Row {
        let options = [("remote_ip".into(), format!("192.0.2.{number}"))].into();
        let kind = "vxlan";
        Row::Tunnel { kind, options }
    }

    fn in_force(rows: &Rows) -> Vec<(&str, &Row)> {
        let claims = rows.wanted.iter();
        claims.map(|(name, it)| (&**name, &it[0].row)).collect()
    }

    #[test]
    fn a_tunnel_that_was_pointed_elsewhere_stays_its_own_peers() {
        let name = "vxlan-c0000202";
        for (other, claim) in [(1, Row::Absent), (3, Row::Absent), (1, tunnel(1))] {
            let (mut rows, claim) = (Rows::default(), [(name.into(), claim)]);
            rows.replace(&peer(2), &[], &[(name.into(), tunnel(2))], Generation(1));
            rows.replace(&peer(other), &[], &claim, Generation(2));
            assert_eq!(in_force(&rows), [(name, &tunnel(2))]);
            rows.replace(&peer(other), &claim, &[], Generation(3));
            assert_eq!(in_force(&rows), [(name, &tunnel(2))]);
        }
    }

    #[test]
    fn the_rows_in_force_follow_from_the_plans_and_not_from_their_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut rows, mut plans) = (Rows::default(), BTreeMap::new());
        for _ in 0..500 {
            let number = rng.u8(1..=3);
            let mut new = Vec::new();
            for name in ["vxlan-c0000201", "vxlan-c0000202", "other"] {
                let claim = [None, Some(Row::Absent), Some(tunnel(number))][rng.usize(..3)].clone();
                new.extend(claim.map(|row| (name.into(), row)));
            }
            let old = plans.insert(peer(number), new.clone()).unwrap_or_default();
            rows.replace(&peer(number), &old, &new, Generation(1));
            let mut fresh = Rows::default();
            for (owner, plan) in &plans {
                fresh.replace(owner, &[], plan, Generation(1));
            }
            assert_eq!(in_force(&rows), in_force(&fresh));
        }
    }
}
