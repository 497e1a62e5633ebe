//! The wanted bridges and ports of OVSDB.

use ovsdb::{Replica, Uuid};
use plan::{Generation, Owner, PortName, Row};

use crate::support::claims::Claims;
use crate::support::ovsdb_rows::sole_interface;

#[derive(Default)]
pub(super) struct Rows(pub Claims<PortName, (Row, Generation)>);

impl Rows {
    /// Returns the names whose row in force has changed.
    pub fn replace(
        &mut self,
        owner: &Owner,
        old: &[(PortName, Row)],
        new: &[(PortName, Row)],
        planned: Generation,
    ) -> Vec<PortName> {
        let names = old.iter().chain(new).map(|(name, _)| name);
        let row_of = |rows: &Self, name| rows.in_force(name).map(|(_, row, _)| row.clone());
        let before = Vec::from_iter(names.map(|name| (name, row_of(self, name))));
        for (name, _) in old {
            self.0.withdraw(owner, name);
        }
        for (name, row) in new {
            self.0.claim(owner, name.clone(), (row.clone(), planned));
        }
        let changed = before
            .into_iter()
            .filter(|(name, row)| *row != row_of(self, name));
        changed.map(|(name, _)| name.clone()).collect()
    }

    /// A tunnel that was pointed elsewhere by hand is claimed by its own peer and by the other.
    pub fn in_force(&self, name: &PortName) -> Option<(&Owner, &Row, Generation)> {
        let claims = self.0.get(name).iter();
        let claims = claims.map(|(owner, (row, planned))| (owner, row, *planned));
        claims.min_by_key(|&(owner, row, _)| (*row == Row::Absent, !owner.is_peer_named(name)))
    }
}

pub(super) fn row_named(replica: &Replica, name: &str, row: &Row) -> Option<Uuid> {
    match row {
        Row::Bridge(_) => replica.bridge_named(name).map(|(uuid, _)| uuid),
        _ => replica.port_named(name).map(|(uuid, _)| uuid),
    }
}

/// What the database has in place of `row`.
pub(super) fn describe(replica: &Replica, name: &str, row: &Row) -> String {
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
    use std::collections::BTreeMap;

    use model::{Peer, TunnelType};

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
        let names = rows.0.keys();
        names
            .map(|name| (&**name, rows.in_force(name).unwrap().1))
            .collect()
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
