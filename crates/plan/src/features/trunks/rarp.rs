//! QEMU announces a migrated guest by its parent port's MAC alone. The target repeats that for the
//! subports, or their traffic would follow only when the guest next spoke on each.

use super::Trunks;
use crate::features::prelude::*;
use crate::pipeline::integration::ENTRY;
use crate::pipeline::migration::{Flag, rarp};
use crate::trunk;

/// The switch allows a frame 4,096 resubmits, of which each copy takes up to 25.
const MOST_SUBPORTS: usize = 128;

impl Trunks {
    /// Each copy enters as if the subport had sent it, and so passes its checks.
    pub(super) fn repeat_rarp(
        &self,
        view: &View<'_>,
        port: &PluggedPort<'_>,
        plan: &mut OwnerPlan,
    ) {
        let Some(AdmittedPort { bound, ofport, .. }) = port.open() else {
            return;
        };
        if (view.migration_of(bound)).is_none_or(|it| it.end != MigrationEnd::Target) {
            return;
        }
        let Some(bridge) = self.bridge_of(view, port.name, port.vif, true) else {
            return;
        };
        let subports = (bridge.ends.iter()).filter(|(_, end)| end.port != Some(bound.port.id));
        let copies = subports.filter_map(|(outer, end)| {
            let inner = view.switch_port(&trunk::inner_of(outer)?)?;
            // OpenFlow allows no `set_field` for the port that a frame came by.
            Some(Action::Clone(Box::new([
                PORT_REGISTER.set(inner.ofport.valid()?.0),
                Action::copy(PORT_REGISTER.field(), Field::InPort),
                PORT_REGISTER.set(0),
                Action::set_mac(Field::EthSrc, end.mac?),
                ENTRY.resubmit(),
            ])))
        });
        let actions = [Flag::Copied.set()]
            .into_iter()
            .chain(copies.take(MOST_SUBPORTS))
            .chain([ENTRY.resubmit()]);
        let sent = Flag::Copied.is(false, rarp(from_port(*ofport).eth_src(bound.port.mac)));
        plan.br_int([ENTRY.flow(priority::ANNOUNCE_SUBPORTS, sent, actions)]);
    }
}
