//! MAC learning by flows, for the ports whose MACs the server cannot place.

use openflow::{Learn, LearnSource, LearnSpec, Subfield};

use super::super::of_port;
use super::{Stage, flow};
use crate::features::prelude::*;
use crate::pipeline::integration::{EGRESS_SWITCHING, SWITCHING};

/// As in NORMAL's table.
const LIFETIME_SECONDS: u16 = 300;
/// Frames for the MACs beyond these are flooded, so no tenant can fill the table.
const MOST_BEHIND_PORT: u32 = 1024;
const MOST_BEHIND_UPLINK: u32 = 4096;
/// The bit of a VLAN TCI that says that there is a tag.
const TAG_PRESENT: u16 = 0x1000;

pub(super) fn behind_port(ofport: OfPort, vlan: LocalVlan) -> Flow {
    let learn = way_back(ofport, vlan, MOST_BEHIND_PORT, None);
    flow(
        priority::LEARN_FROM_PORT,
        Stage::Switched.matching(of_port(ofport)).untagged(),
        [learn].into_iter().chain(Stage::Learned.enter()),
    )
}

/// Ahead of the filtered ports' deliveries, or their answers would always be flooded.
pub(super) fn behind_uplink(patch: OfPort, vlan: LocalVlan) -> Flow {
    let tag = LearnSpec::Load {
        src: LearnSource::Value((TAG_PRESENT | vlan.tag()).into()),
        dst: Subfield::whole(Field::VlanTci),
    };
    SWITCHING.flow(
        priority::LEARN_FROM_UPLINK,
        Stage::Arrived.matching(from_port(patch).vlan(vlan.tag())),
        [
            way_back(patch, vlan, MOST_BEHIND_UPLINK, Some(tag)),
            Stage::Learned.set(),
            SWITCHING.resubmit(),
        ],
    )
}

/// The switch counts the entries by their cookie, and deletes them with the flow that made them.
fn way_back(ofport: OfPort, vlan: LocalVlan, limit: u32, tag: Option<LearnSpec>) -> Action {
    let matches = [
        LearnSpec::Match {
            src: LearnSource::Value(vlan.tag().into()),
            dst: VLAN_REGISTER.whole(),
        },
        LearnSpec::Match {
            src: LearnSource::Field(Subfield::whole(Field::EthSrc)),
            dst: Subfield::whole(Field::EthDst),
        },
    ];
    let output = LearnSpec::Output(Subfield::whole(Field::InPort));
    Action::from(Learn {
        table: EGRESS_SWITCHING.number,
        priority: priority::LEARNED_MAC.0,
        idle_timeout: 0,
        hard_timeout: LIFETIME_SECONDS,
        cookie: COOKIE << 32 | u64::from(vlan.tag()) << 16 | u64::from(ofport.0),
        flags: Learn::DELETE_LEARNED,
        limit,
        specs: matches.into_iter().chain(tag).chain([output]).collect(),
    })
}
