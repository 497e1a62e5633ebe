//! Sending one frame to many ports.

use model::Family;

use super::super::{ct, fragment, network_zone, track};
use super::{Stage, again, flow, on_vlan};
use crate::features::prelude::*;
use crate::pipeline::integration::EGRESS_SWITCHING;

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
        if uplink.is_some() {
            actions.push(Action::PopVlan);
        }
        actions.extend(deliveries(first));
    }
    for batch in batches {
        // Named by its ports, so that lists which have the same batch share its flow.
        let number = (batch.iter()).fold(0x811c_9dc5, |hash: u32, port| {
            (hash ^ port.0).wrapping_mul(0x0100_0193)
        });
        let matches = Stage::Batch.matching(on_vlan(vlan).register(BATCH_REGISTER, number));
        plan.br_int([flow(priority::BATCH, matches, deliveries(batch))]);
        actions.push(BATCH_REGISTER.set(number));
        actions.extend(Stage::Recirculate.enter());
    }
    actions
}

/// Untracked, the frame is recirculated for each stateful filter.
fn deliveries(ports: &[OfPort]) -> impl Iterator<Item = Action> {
    let each = |port: &OfPort| [PORT_REGISTER.set(port.0), again()];
    [Action::CtClear, Stage::Deliver.set()]
        .into_iter()
        .chain(ports.iter().flat_map(each))
        .chain(Stage::Delivered.enter())
}

/// Linux gives the packet itself to a last action, and copies to the others. The packet keeps the
/// connection that was looked up before a copy committed it, so its own commit would clash and drop
/// it. This look-up does nothing but come last.
fn last_action(family: Family) -> Flow {
    let matches = Stage::Delivered.matching(fragment(ip(family), false));
    flow(priority::BATCH, matches, [ct(network_zone(), None)])
}

/// Only conntrack recirculates, and only IP needs it.
pub(super) fn fixed_flows(datapath: DatapathType) -> Vec<Flow> {
    let last_resort =
        |stage: Stage, actions| flow(priority::GONE_PORT, stage.matching(Match::any()), actions);
    let mut flows = vec![
        last_resort(Stage::Delivered, vec![]),
        last_resort(Stage::Recirculate, Stage::Batch.enter().into()),
        last_resort(Stage::Batch, vec![]),
    ];
    for family in FAMILIES {
        let matches = Stage::Recirculate.matching(ip(family));
        let actions = [Stage::Batch.set(), track(EGRESS_SWITCHING)];
        flows.push(flow(priority::BATCH, matches, actions));
    }
    if datapath == DatapathType::System {
        flows.extend(FAMILIES.map(last_action));
    }
    flows
}
