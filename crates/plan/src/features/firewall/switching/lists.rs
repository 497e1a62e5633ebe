//! Sending one frame to many ports.

use neutron::Family;
use openflow::{Action, Ct, Flow, Match, OfPort};

use super::super::{FAMILIES, fragment, ip, network_zone, track};
use super::{Stage, again, flow, on_vlan};
use crate::pipeline::integration::EGRESS_SWITCHING;
use crate::pipeline::{BATCH_REGISTER, PORT_REGISTER, priority};
use crate::{BridgeId, DatapathType, LocalVlan, OwnerPlan};

/// Linux takes 32 KiB of actions for a packet, of which a port's filter needs about 170 bytes. And
/// the switch allows 4,096 resubmits. A recirculation gives each batch both anew.
const PORTS_IN_A_BATCH: usize = 64;

/// Sends an untagged frame to the uplink and to `ports`, each through its own rules.
///
/// Each port's own flow delivers, so a list that is out of date leads to no port that has closed
/// or left the network. Filtered ports go last, since conntrack holds fragments back.
pub(crate) fn flood(
    vlan: LocalVlan,
    ports: impl IntoIterator<Item = OfPort>,
    uplink: Option<OfPort>,
    plan: &mut OwnerPlan,
) -> Vec<Action> {
    let mut actions = Vec::new();
    if let Some(patch) = uplink {
        let tag = Action::set_vlan(vlan.tag());
        actions.extend([Action::PushVlan, tag, Action::Output(patch)]);
    }
    let ports = Vec::from_iter(ports);
    let mut batches = ports.chunks(PORTS_IN_A_BATCH);
    if let Some(first) = batches.next() {
        actions.extend(uplink.map(|_| Action::PopVlan));
        actions.extend(deliveries(first));
    }
    for batch in batches {
        // Named by its ports, so that lists which have the same batch share its flow.
        let number = (batch.iter()).fold(0x811c_9dc5, |hash: u32, port| {
            (hash ^ port.0).wrapping_mul(0x0100_0193)
        });
        let matches = Stage::Batch.matching(on_vlan(vlan).reg(BATCH_REGISTER, number));
        plan.add(
            BridgeId::Integration,
            [flow(priority::BATCH, matches, deliveries(batch))],
        );
        actions.push(Action::set_reg(BATCH_REGISTER, number));
        actions.extend(Stage::Recirculate.enter());
    }
    actions
}

/// Untracked, the frame is recirculated for each stateful filter.
fn deliveries(ports: &[OfPort]) -> impl Iterator<Item = Action> {
    let each = |port: &OfPort| [Action::set_reg(PORT_REGISTER, port.0), again()];
    [Action::CtClear, Stage::Deliver.set()]
        .into_iter()
        .chain(ports.iter().flat_map(each))
        .chain(Stage::Delivered.enter())
}

/// Linux gives the packet itself to a last action, and copies to the others. The packet keeps the
/// connection that was looked up before a copy committed it, so its own commit would clash and drop
/// it. This look-up does nothing but come last.
fn last_action(family: Family) -> Flow {
    let look_up = Ct {
        zone: network_zone(),
        ..Ct::default()
    };
    let matches = Stage::Delivered.matching(fragment(ip(family), false));
    flow(priority::BATCH, matches, [look_up.into()])
}

/// Only conntrack recirculates, and only IP needs it.
pub(super) fn fixed_flows(datapath: DatapathType) -> impl Iterator<Item = Flow> {
    let packets = FAMILIES.map(|family| {
        let matches = Stage::Recirculate.matching(ip(family));
        flow(
            priority::BATCH,
            matches,
            [Stage::Batch.set(), track(EGRESS_SWITCHING)],
        )
    });
    let others = Stage::Recirculate.matching(Match::any());
    let ends = (datapath == DatapathType::System).then(|| FAMILIES.map(last_action));
    packets
        .into_iter()
        .chain(ends.into_iter().flatten())
        .chain([
            flow(
                priority::GONE_PORT,
                Stage::Delivered.matching(Match::any()),
                [],
            ),
            flow(priority::GONE_PORT, others, Stage::Batch.enter()),
            flow(priority::GONE_PORT, Stage::Batch.matching(Match::any()), []),
        ])
}
