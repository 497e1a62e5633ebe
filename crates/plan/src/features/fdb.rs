//! The `fdb` extension. The switch inside an SR-IOV NIC sends a frame for an unknown MAC to the
//! wire, so a virtual function reaches a port behind the same NIC only if the NIC lists its MAC.

use model::SegmentType;

use crate::HostItem;
use crate::features::prelude::*;

#[derive(Default)]
pub(super) struct Fdb;

impl Feature for Fdb {
    fn name() -> Option<&'static str> {
        Some("fdb")
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if !port.phase.is_closed()
            && let Some(AdmittedPort { bound, .. }) = &port.admitted
            && let SegmentType::Provider { physnet, .. } = bound.segment_type
            && let Some(devices) = view.config().fdb_devices.get(physnet)
            && is_live_on(bound.port, view.host())
        {
            for mac in bound.own_macs() {
                plan.host
                    .extend(devices.iter().map(|device| HostItem::FdbEntry {
                        device: device.clone(),
                        mac: mac.into_array(),
                    }));
            }
        }
    }
}

/// A migration's target and a standby router are wired too, and an entry there would keep frames
/// from the host that has the MAC.
fn is_live_on(port: &model::Port, host: &str) -> bool {
    port.device_owner.is_distributed_router_interface()
        || port.active_binding().is_some_and(|it| it.host == host)
}
