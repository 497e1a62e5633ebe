//! The tap bridge, which passes copies between the integration bridge, the tunnels and the mirrors.

use openflow::Subfield;

use crate::features::prelude::*;
use crate::taps::{LINK as NEAR, STOCK_LINK};

const FAR: &str = "patch-copy-int";
/// The stock agent floods to every port of the tunnel bridge that it does not know by name.
const FROM_TUNNELS: &str = "patch-tap-tun";
const TO_TAPS: &str = "patch-tun-tap";

pub(super) struct Links {
    /// On the integration bridge.
    pub near: Option<OfPort>,
    /// On the tunnel bridge.
    pub to_taps: Option<OfPort>,
}

impl Links {
    pub fn plan(view: &View<'_>, plan: &mut OwnerPlan) -> Self {
        use BridgeId::{Integration, Tap, Tunnel};

        let find = |name: &str, on| view.switch_port(&name.into()).filter(|it| it.bridge == on);
        let ofport = |name, on| find(name, on)?.ofport.valid();
        let patch = |bridge, peer: &str| Row::Patch {
            bridge,
            peer: peer.into(),
        };
        let mut rows = vec![
            (NEAR, Row::DeadPatch { peer: FAR.into() }),
            (FAR, patch(Tap, NEAR)),
        ];
        if view.config().tunnels.is_some() {
            rows.push((FROM_TUNNELS, patch(Tap, TO_TAPS)));
            rows.push((TO_TAPS, patch(Tunnel, FROM_TUNNELS)));
        }
        for (name, bridge) in STOCK_LINK.into_iter().zip([Integration, Tap]) {
            rows.extend(find(name, bridge).map(|_| (name, Row::Absent)));
        }
        (plan.rows).extend(rows.into_iter().map(|(name, row)| (name.into(), row)));

        let near = ofport(NEAR, Integration);
        let stray = |it| integration::ENTRY.drop(priority::STRAY_COPY, from_port(it));
        plan.br_int(
            near.into_iter()
                .chain(ofport(STOCK_LINK[0], Integration))
                .map(stray),
        );

        let pass = |matches, action| tap::ENTRY.flow(priority::PLAIN, matches, [action]);
        let mut flows = vec![tap::ENTRY.default_drop()];
        if let Some(far) = ofport(FAR, Tap) {
            let mirror = Action::OutputFrom(Subfield::bits(Field::PktMark, 0, 16));
            flows.push(pass(from_port(far).untagged(), mirror));
            if let Some(tunnels) = ofport(FROM_TUNNELS, Tap) {
                flows.push(pass(from_port(far).tagged(), Action::Output(tunnels)));
                // The stock agent sweeps nothing here, and replaces this by its match and priority.
                flows.push(pass(from_port(tunnels), Action::Output(far)));
            }
        }
        plan.add(Tap, flows);
        Self {
            near,
            to_taps: ofport(TO_TAPS, Tunnel),
        }
    }
}
