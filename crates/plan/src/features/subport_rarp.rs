//! QEMU announces a migrated guest by its parent port's MAC alone. The target repeats that for the
//! subports, or their traffic would follow only when the guest next spoke on each.

use model::{Port, Trunk};

use crate::features::prelude::*;
use crate::pipeline::integration::ENTRY;
use crate::pipeline::migration::{Flag, rarp};
use crate::trunk;

/// The switch allows a frame 4,096 resubmits, of which each copy takes up to 25.
const MOST_SUBPORTS: usize = 128;

#[derive(Default)]
pub(super) struct SubportRarp;

impl Feature for SubportRarp {
    fn is_on(config: &Config) -> bool {
        config.trunks
    }

    /// Each copy enters as if the subport had sent it, and so passes its checks.
    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let Some(AdmittedPort { bound, ofport, .. }) = port.open() else {
            return;
        };
        if trunk::outer_of(port.name).is_none()
            || (view.migration_of(bound)).is_none_or(|it| it.end != MigrationEnd::Target)
        {
            return;
        }
        let Some(trunk) = view.get::<Trunk>(bound.port.id).value() else {
            return;
        };
        let copies = trunk.subports.iter().filter_map(|subport| {
            let inner =
                view.switch_port(&trunk::inner_of(&trunk::outer_name(subport.port, false))?)?;
            let is_its_own = inner.vif()?.id == Some(subport.port);
            let mac = view.get::<Port>(subport.port).value()?.mac;
            is_its_own.then_some(Action::Clone(Box::new([
                Action::set(Field::InPort, inner.ofport.valid()?.0.into()),
                Action::set_mac(Field::EthSrc, mac),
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
