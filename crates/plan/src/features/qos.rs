//! The `qos` extension: a port's policy as meters, marks, policing and queues.
//!
//! A flow can name one meter, so a local port's frame looks at each of the two tables twice: for
//! its sender, which notes that in a register, and for its addressee.

use std::num::NonZeroU32;

use model::{Direction, Known, Limit, QosPolicy, SegmentType};
use openflow::{Meter, MeterUnit, eth_type};

use crate::features::prelude::*;
use crate::pipeline::integration::*;
use crate::shaping::MeterSlot;
use crate::{Extension, Guarantee, PortLimits, Shaping};

const QOS: Extension = Extension("qos");
const KILO: NonZeroU32 = NonZeroU32::new(1000).unwrap();

impl Config {
    pub fn has_qos(&self) -> bool {
        Qos::is_on(self)
    }
}

#[derive(Default)]
pub(super) struct Qos;

impl Feature for Qos {
    fn name() -> Option<&'static str> {
        Some(QOS.name())
    }

    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        let sender = found.matches.get_in_port();
        let sets_dscp = |action: &_| {
            matches!(
                action,
                Action::SetField {
                    field: Field::IpDscp,
                    ..
                }
            )
        };
        let ofport = match found.table {
            PACKET_RATE | BANDWIDTH if sender.is_none() => {
                let vlan = found.matched_vlan().or(found.labelled_vlan())?;
                return Some(HoldScope::ExtensionVlan(QOS, vlan));
            }
            PACKET_RATE | BANDWIDTH => sender?,
            // Where the stock agent marks.
            ENTRY if found.actions.iter().any(sets_dscp) => sender?,
            // The mark of a minimum bandwidth is its port's number, and so is its queue.
            table if table.bridge == BridgeKind::Physical => {
                match (found.matches.get_exact(Field::PktMark), found.actions) {
                    (Some(mark), _) => OfPort(mark.try_into().ok()?),
                    (None, &[Action::SetQueue(queue), ..]) => OfPort(queue),
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(HoldScope::ExtensionPort(QOS, ofport))
    }

    fn check_binding(&self, view: &View<'_>, bound: &BoundPort<'_>) -> Result<(), Unbound> {
        match view.get::<QosPolicy>(bound.port.id) {
            Known::Invalid(reason) => Err(Unbound::Refused(DownReason::Invalid(reason.clone()))),
            _ => Ok(()),
        }
    }

    /// No port opens without its limits. But one that is open must go on following its other facts.
    fn gate(&self, view: &View<'_>, bound: &BoundPort<'_>) -> Gate {
        match view.get::<QosPolicy>(bound.port.id) {
            Known::Unknown if bound.is_open() => Gate::NotUp(Awaited::QosPolicy),
            Known::Unknown => Gate::Wait(Awaited::QosPolicy),
            _ => Gate::Open,
        }
    }

    /// A port's ingress limit is its queue 0, whatever priority the frame came with. No NIC can set a
    /// queue, so under offload that is left to the port's default class.
    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration
            && !view.config().qos_meter_bandwidth
            && !view.is_offloaded()
        {
            let flow = enqueue(ENTRY, Match::any(), DEFAULT_QUEUE_REGISTER, 0);
            plan.add(bridge, [flow]);
        }
    }

    fn plan_port(&self, view: &View<'_>, plugged: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        let shaping = match plugged.open() {
            None if matches!(plugged.phase, PortPhase::Closed | PortPhase::Removed) => {
                Shaping::Limits(Box::default())
            }
            Some(port) => match view.get::<QosPolicy>(port.bound.port.id) {
                Known::Unknown => Shaping::AsFound(plugged.vif.id),
                Known::Is(policy) => PortQos::plan(view, port, policy, plan),
                _ => PortQos::plan(view, port, &QosPolicy::default(), plan),
            },
            None => Shaping::AsFound(plugged.vif.id),
        };
        // A meter stays for as long as a flow uses it.
        let is_as_found = matches!(shaping, Shaping::AsFound(_)) && !plugged.phase.is_closed();
        if is_as_found && let Some(vlan) = plugged.switch.tagging.vlan() {
            plan.holds.push(HoldScope::ExtensionVlan(QOS, vlan));
        }
        if (is_as_found || plugged.keeps_flows)
            && let Some(ofport) = plugged.switch.ofport.valid()
        {
            plan.holds.push(HoldScope::ExtensionPort(QOS, ofport));
        }
        plan.shaping = Some(shaping);
    }
}

fn enqueue(table: Table, matches: Match, register: Register, queue: u32) -> Flow {
    let actions = [
        Action::SetQueue(queue),
        // One bit, as the stock agent writes it: other tools look for that text.
        Action::Load {
            value: 1,
            dst: register.bits(0, 1),
        },
        table.resubmit(),
    ];
    table.flow(priority::ENQUEUE, matches.register(register, 0), actions)
}

/// One open port's part of the plan.
struct PortQos<'a> {
    port: &'a AdmittedPort<'a>,
    plan: &'a mut OwnerPlan,
    limits: PortLimits,
}

impl PortQos<'_> {
    fn plan(
        view: &View<'_>,
        port: &AdmittedPort<'_>,
        policy: &QosPolicy,
        plan: &mut OwnerPlan,
    ) -> Shaping {
        let limits = PortLimits::default();
        Shaping::Limits(PortQos { port, plan, limits }.enforce(view, policy).into())
    }

    fn enforce(mut self, view: &View<'_>, policy: &QosPolicy) -> PortLimits {
        use Direction::{Egress, Ingress};
        use MeterUnit::{Kilobits, Packets};

        let meter = self.meter(Packets, Egress, policy.egress_packets);
        self.label_sender(meter);
        let meter = self.meter(Packets, Ingress, policy.ingress_packets);
        self.meter_addressee(PACKET_RATE, meter, BANDWIDTH);

        let mut egress_meter = None;
        if view.config().qos_meter_bandwidth {
            egress_meter = self.meter(Kilobits, Egress, policy.egress_bandwidth);
            let meter = self.meter(Kilobits, Ingress, policy.ingress_bandwidth);
            self.meter_addressee(BANDWIDTH, meter, SWITCHING);
        } else {
            self.limits.egress = policy.egress_bandwidth;
            self.limits.ingress = policy.ingress_bandwidth;
        }
        let mark = (policy.minimum_bandwidth).and_then(|kbps| self.guarantee(view, kbps));
        self.treat_sender(egress_meter.into_iter().chain(mark).collect(), policy.dscp);
        self.limits
    }

    /// Plans a meter, and returns the action that uses it.
    fn meter(
        &mut self,
        unit: MeterUnit,
        direction: Direction,
        limit: Option<Limit>,
    ) -> Option<Action> {
        let Limit { rate, burst } = limit?;
        let scale = |count: NonZeroU32| match unit {
            MeterUnit::Kilobits => count,
            MeterUnit::Packets => count.saturating_mul(KILO),
        };
        let meter = Meter {
            unit,
            rate: scale(rate),
            burst: burst.map(scale),
        };
        let slot = MeterSlot { unit, direction };
        let id = self.port.bound.vif.meter_ids.id_for(slot, self.port.ofport);
        self.plan.meters.push((id, meter));
        let key = slot.key(self.port.bound.port.id);
        self.limits.meter_keys.insert(key, id.to_string());
        Some(Action::Meter(id))
    }

    /// Every port's frames get their VLAN noted, policy or none. So they count against the meters of
    /// their own network's ports, and no tag of the guest's making drains another's.
    fn label_sender(&mut self, meter: Option<Action>) {
        let label = [
            VLAN_REGISTER.set(self.port.record.vlan.tag().into()),
            PACKET_RATE.resubmit(),
        ];
        let flow = PACKET_RATE.flow(
            priority::QOS_SENDER,
            from_port(self.port.ofport).register(VLAN_REGISTER, 0),
            meter.into_iter().chain(label),
        );
        self.plan.br_int([flow]);
    }

    fn treat_sender(&mut self, treatment: Vec<Action>, dscp: Option<u8>) {
        let ofport = self.port.ofport;
        let sent = || from_port(ofport).register(PORT_REGISTER, 0);
        let flow = |priority, matches, marking: Option<Action>| {
            let again = [PORT_REGISTER.set(ofport.0), BANDWIDTH.resubmit()];
            let actions = treatment.iter().cloned().chain(marking).chain(again);
            BANDWIDTH.flow(priority, matches, actions)
        };
        let marked = dscp.into_iter().flat_map(|dscp| {
            [eth_type::IPV4, eth_type::IPV6].map(|family| {
                let marking = Action::set(Field::IpDscp, dscp.into());
                flow(priority::QOS_MARKED, sent().eth_type(family), Some(marking))
            })
        });
        let rest = (!treatment.is_empty()).then(|| flow(priority::QOS_SENDER, sent(), None));
        self.plan.br_int(marked.chain(rest));
    }

    /// An address pair's MAC is not metered: it may be another port's.
    fn meter_addressee(&mut self, table: Table, meter: Option<Action>, next: Table) {
        let Some(meter) = meter else {
            return;
        };
        let tag = self.port.record.vlan.tag();
        for mac in self.port.bound.own_macs() {
            let from_uplink = Match::any().register(VLAN_REGISTER, 0).vlan(tag);
            let from_local = Match::any().register(VLAN_REGISTER, tag.into());
            let flows = [from_uplink, from_local].map(|matches| {
                let actions = [meter.clone(), next.jump()];
                table.flow(priority::QOS_ADDRESSEE, matches.eth_dst(mac), actions)
            });
            self.plan.br_int(flows);
        }
    }

    /// Gives the port a queue on its physical bridge's uplinks, and returns the action that marks
    /// frames for it. A queue set on the integration bridge would count on local ports too.
    fn guarantee(&mut self, view: &View<'_>, kbps: NonZeroU32) -> Option<Action> {
        let SegmentType::Provider { physnet, .. } = self.port.bound.segment_type else {
            let warning =
                "its minimum bandwidth is not enforced: that needs a flat or VLAN network";
            self.plan.warnings.push(warning.into());
            return None;
        };
        if view.is_forwarded_by_nic(self.port.bound.port) {
            let warning =
                "its minimum bandwidth is not enforced: a queue would take its traffic off the NIC";
            self.plan.warnings.push(warning.into());
            return None;
        }
        let bridge = view.config().bridge_of_physnet(physnet)?;
        let OfPort(queue) = self.port.ofport;
        self.limits.guarantee = Some(Guarantee {
            port: self.port.bound.port.id,
            bridge,
            queue,
            kbps,
        });
        // One match on the mark would keep all that leaves by the bridge off the NIC.
        let (sent, mark) = if view.is_offloaded() {
            let on_vlan = || Match::any().vlan(self.port.record.vlan.tag());
            let macs = self.port.bound.own_macs().into_iter();
            (macs.map(|mac| on_vlan().eth_src(mac)).collect(), None)
        } else {
            let marked = Match::any().exact(Field::PktMark, queue.into());
            (
                vec![marked],
                Some(Action::set(Field::PktMark, queue.into())),
            )
        };
        if let Some(patch) = view.link_ofports(bridge).1 {
            let flow = |it: Match| {
                enqueue(
                    physical::ENTRY,
                    it.in_port(patch),
                    UPLINK_QUEUE_REGISTER,
                    queue,
                )
            };
            self.plan.add(bridge, sent.into_iter().map(flow));
        }
        mark
    }
}
