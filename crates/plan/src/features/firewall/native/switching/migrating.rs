//! Frames between a host's own ports and a guest that migrates from or to that host. Each goes to
//! the one end at which the guest runs.

use model::PortId;
use openflow::{LearnSource, LearnSpec, Subfield};

use super::{FROM_UPLINK, again, flood, flow, on_vlan, switched};
use crate::features::prelude::*;
use crate::pipeline::integration::{CANARY, SWITCHING};
use crate::pipeline::migration::{Flag, LEARNED_SECONDS, learn, rarp, wake_switch};

/// Whether the guest may run at the other end. A source's port keeps its flows while it closes.
pub(super) fn may_be_away(migration: &Migration) -> bool {
    migration.end == MigrationEnd::Source || !migration.is_activated
}

pub(super) fn plan_network(
    migrations: &[(PortId, Migration)],
    vlan: LocalVlan,
    patch: OfPort,
    plan: &mut OwnerPlan,
) {
    for (id, migration) in migrations.iter().filter(|it| may_be_away(&it.1)) {
        let sought = || Flag::Located.is(false, switched(on_vlan(vlan)).eth_dst(migration.mac));
        let is_target = migration.end == MigrationEnd::Target;
        let look_up = [Flag::Located.set()]
            .into_iter()
            .chain((is_target || migration.is_activated).then(|| Flag::Away.set()))
            .chain([CANARY.resubmit(), again()]);
        let away = Flag::Away.is(true, switched(on_vlan(vlan)));
        let to_uplink = flood(vlan, [], Some(patch), plan);
        plan.br_int([
            flow(priority::LOCATE_MIGRATING, sought(), look_up),
            flow(
                priority::MIGRATING_FROM_UPLINK,
                sought().register(PORT_REGISTER, FROM_UPLINK.0),
                [Flag::Located.set(), again()],
            ),
            flow(priority::AT_OTHER_END, away, to_uplink),
        ]);
        if !is_target {
            let from_uplink = Match::any().vlan(vlan.tag());
            plan.br_int(note_arrival(*id, migration, vlan, patch, from_uplink));
        }
    }
}

/// For the guest's frames from the target, which come by `ofport`.
pub(super) fn note_arrival(
    id: PortId,
    migration: &Migration,
    vlan: LocalVlan,
    ofport: OfPort,
    matches: Match,
) -> [Flow; 2] {
    let specs = [
        LearnSpec::Match {
            src: LearnSource::Value(vlan.tag().into()),
            dst: VLAN_REGISTER.whole(),
        },
        LearnSpec::matching(
            Subfield::whole(Field::EthDst),
            Subfield::whole(Field::EthSrc),
        ),
        LearnSpec::Load {
            src: LearnSource::Value((migration.end == MigrationEnd::Source).into()),
            dst: Flag::Away.bit(),
        },
    ];
    let note = [
        learn(CANARY, (id, ofport), LEARNED_SECONDS, specs),
        Flag::Noted.set(),
        SWITCHING.resubmit(),
    ];
    let sent = Flag::Noted.is(false, matches.in_port(ofport).eth_src(migration.mac));
    let at_once = note.clone().into_iter().chain([wake_switch()]);
    [
        SWITCHING.flow(priority::ARRIVAL_RARP, rarp(sent.clone()), at_once),
        SWITCHING.flow(priority::ARRIVAL, sent, note),
    ]
}
