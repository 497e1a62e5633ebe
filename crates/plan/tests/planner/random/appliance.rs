//! Random facts about local IPs, a smart NIC and hardware offload.

use std::ops::Range;

use model::{Known, LocalIps, Port, VifType};
use plan::{Fact, OwnerPlan};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::facts::PORTS;
use crate::build::*;

const BARE_METAL: Range<u16> = 30..33;

pub fn fact() -> impl Strategy<Value = Fact> {
    let devices = || select(&["rep0", "rep1", "foreign0", "a b"][..]);
    let hosts = select(&[HERE, HERE, "there"][..]);
    let types = select(&[VifType::Ovs, VifType::Ovs, VifType::Other][..]);
    let none = select(vec![Known::Unknown, Known::Absent]);
    prop_oneof![
        3 => (0..PORTS, 90..92u8).prop_map(|(port, address)| crate::local_ip::serves(port, address)),
        1 => (0..PORTS, none).prop_map(|(port, none)| resource::<LocalIps>(port_id(port), none)),
        3 => (BARE_METAL, hosts, types, option::weighted(0.9, devices()))
            .prop_map(|(port, host, kind, device)| crate::smart_nic::bound(port, host, kind, device)),
        1 => BARE_METAL.prop_map(|port| resource::<Port>(port_id(port), Known::Absent)),
        3 => (devices(), any::<bool>()).prop_map(|(name, is_spare)| Fact::SpareDevice(name.into(), is_spare)),
        1 => any::<bool>().prop_map(Fact::HardwareOffload),
    ]
}

pub fn outcome(plan: &OwnerPlan) -> Option<&'static str> {
    let serves =
        |(_, flow): &(_, openflow::Flow)| flow.key.table == plan::pipeline::integration::LOCAL_IP;
    (plan.status.is_some() && plan.flows.iter().any(serves)).then_some("local IP")
}

pub fn all_gone() -> impl Iterator<Item = Fact> {
    let ports = BARE_METAL.map(|port| resource::<Port>(port_id(port), Known::Unknown));
    ports.chain([Fact::HardwareOffload(false)])
}
