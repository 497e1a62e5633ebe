//! The `qos` extension: a port's policy as meters, marks, policing and queues.
//!
//! A flow can name one meter, so a local port's frame looks at each of the two tables twice: for
//! its sender, which notes that in a register, and for its addressee.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use neutron::{Carrier, Direction, Known, Limit, Port, QosPolicy};
use openflow::{Action, Field, Flow, Match, Meter, MeterUnit, OfPort, Subfield, eth_type};

use super::{Member, OpenPort, Standing};
use crate::binding::Verdict;
use crate::pipeline::integration::{BANDWIDTH, ENTRY, PACKET_RATE, SWITCHING};
use crate::pipeline::{PORT_REGISTER, VLAN_REGISTER, from_port, physical, priority};
use crate::shaping::MeterSlot;
use crate::view::View;
use crate::{Awaited, BridgeId, Closure, Guarantee, OwnerPlan, PortLimits, Shaping, Vif};

/// Each says that a frame has its queue, and is read only in the table that sets it.
const DEFAULT_QUEUE_REGISTER: u8 = 3;
const UPLINK_QUEUE_REGISTER: u8 = 4;
const KILO: NonZeroU32 = NonZeroU32::new(1000).unwrap();

pub(super) struct Qos;

impl Member for Qos {
    fn judge<'a>(&self, view: &View<'a>, port: &Port) -> Result<(), Verdict<'a>> {
        match view.qos_of(port.id) {
            Known::Unknown => Err(Verdict::Unknown(Awaited::QosPolicy)),
            Known::Invalid(reason) => Err(Verdict::Refused(Closure::Invalid(reason.clone()))),
            Known::Absent | Known::Is(_) => Ok(()),
        }
    }

    /// A port's ingress limit is its queue 0, whatever priority the frame came with.
    fn plan_bridge(&self, view: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration && !view.config().qos_meter_bandwidth {
            let flow = enqueue(ENTRY, Match::any(), DEFAULT_QUEUE_REGISTER, 0);
            plan.add(bridge, [flow]);
        }
    }

    fn plan_port(&self, view: &View<'_>, vif: &Vif, standing: &Standing<'_>, plan: &mut OwnerPlan) {
        plan.shaping = Some(match standing {
            Standing::Awaiting => Shaping::AsFound(vif.id),
            Standing::Closed => Shaping::Limits(Box::default()),
            Standing::Open(port) => {
                let policy = view.qos_of(port.bound.port.id).value();
                let draft = Draft {
                    vif,
                    port,
                    plan,
                    limits: PortLimits::default(),
                };
                let none = QosPolicy::default();
                let policy = policy.map_or(&none, |policy| policy);
                Shaping::Limits(draft.enforce(view, policy).into())
            }
        });
    }
}

fn enqueue(table: u8, matches: Match, register: u8, queue: u32) -> Flow {
    let actions = [
        Action::SetQueue(queue),
        // One bit, as the stock agent writes it: other tools look for that text.
        Action::Load {
            value: 1,
            dst: Subfield::bits(Field::Reg(register), 0, 1),
        },
        Action::Resubmit(table),
    ];
    Flow::new(table, priority::ENQUEUE, matches.reg(register, 0), actions)
}

/// One open port's part of the plan.
struct Draft<'a> {
    vif: &'a Vif,
    port: &'a OpenPort<'a>,
    plan: &'a mut OwnerPlan,
    limits: PortLimits,
}

impl Draft<'_> {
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
        let id = self.vif.meter_ids.id_for(slot, self.port.ofport);
        self.plan.meters.push((id, meter));
        let key = slot.key(self.port.bound.port.id);
        self.limits.meter_keys.insert(key, id.to_string());
        Some(Action::Meter(id))
    }

    /// Every port's frames get their VLAN noted, policy or none. So they count against the meters of
    /// their own network's ports, and no tag of the guest's making drains another's.
    fn label_sender(&mut self, meter: Option<Action>) {
        let label = [
            Action::set_reg(VLAN_REGISTER, self.port.vlan.tag().into()),
            Action::Resubmit(PACKET_RATE),
        ];
        let flow = Flow::new(
            PACKET_RATE,
            priority::QOS_SENDER,
            from_port(self.port.ofport).reg(VLAN_REGISTER, 0),
            meter.into_iter().chain(label),
        );
        self.plan.add(BridgeId::Integration, [flow]);
    }

    fn treat_sender(&mut self, treatment: Vec<Action>, dscp: Option<u8>) {
        let ofport = self.port.ofport;
        let sent = || from_port(ofport).reg(PORT_REGISTER, 0);
        let flow = |priority, matches, marking: Option<Action>| {
            let again = [
                Action::set_reg(PORT_REGISTER, ofport.0),
                Action::Resubmit(BANDWIDTH),
            ];
            let actions = treatment.iter().cloned().chain(marking).chain(again);
            Flow::new(BANDWIDTH, priority, matches, actions)
        };
        let marked = dscp.into_iter().flat_map(|dscp| {
            [eth_type::IPV4, eth_type::IPV6].map(|family| {
                let marking = Action::set(Field::IpDscp, dscp.into());
                flow(priority::QOS_MARKED, sent().eth_type(family), Some(marking))
            })
        });
        let rest = (!treatment.is_empty()).then(|| flow(priority::QOS_SENDER, sent(), None));
        self.plan.add(BridgeId::Integration, marked.chain(rest));
    }

    /// An address pair's MAC is not metered: it may be another port's.
    fn meter_addressee(&mut self, table: u8, meter: Option<Action>, next: u8) {
        let Some(meter) = meter else {
            return;
        };
        let tag = self.port.vlan.tag();
        let macs = std::iter::once(self.port.bound.port.mac).chain(self.vif.attached_mac);
        for mac in BTreeSet::from_iter(macs) {
            let from_uplink = Match::any().reg(VLAN_REGISTER, 0).vlan(tag);
            let from_local = Match::any().reg(VLAN_REGISTER, tag.into());
            let flows = [from_uplink, from_local].map(|matches| {
                let actions = [meter.clone(), Action::GotoTable(next)];
                Flow::new(
                    table,
                    priority::QOS_ADDRESSEE,
                    matches.eth_dst(mac),
                    actions,
                )
            });
            self.plan.add(BridgeId::Integration, flows);
        }
    }

    /// Gives the port a queue on its physical bridge's uplinks, and returns the action that marks
    /// frames for it. A queue set on the integration bridge would count on local ports too.
    fn guarantee(&mut self, view: &View<'_>, kbps: NonZeroU32) -> Option<Action> {
        let Carrier::Provider { physnet, .. } = self.port.bound.carrier else {
            let warning =
                "its minimum bandwidth is not enforced: that needs a flat or VLAN network";
            self.plan.warnings.push(warning.into());
            return None;
        };
        let bridge = view.config().bridge_of_physnet(physnet)?;
        let OfPort(queue) = self.port.ofport;
        self.limits.guarantee = Some(Guarantee {
            port: self.port.bound.port.id,
            bridge,
            queue,
            kbps,
        });
        let flow = view.link_ofports(bridge).1.map(|patch| {
            let marked = from_port(patch).exact(Field::PktMark, queue.into());
            enqueue(physical::ENTRY, marked, UPLINK_QUEUE_REGISTER, queue)
        });
        self.plan.add(bridge, flow);
        Some(Action::set(Field::PktMark, queue.into()))
    }
}
