//! `[agent] accept_on_takeover`.

use std::collections::BTreeSet;

use strum::VariantNames;

use super::options::ACCEPT_ON_TAKEOVER;
use super::reader::Reader;

/// What a takeover can do to ports that work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[derive(strum::EnumString, strum::IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Harm {
    ClosedPorts,
    UnfilteredPorts,
    StoppedTraffic,
}

pub(super) fn accepted(reader: &mut Reader) -> BTreeSet<Harm> {
    let mut accepted = BTreeSet::new();
    for (position, name) in (1..).zip(reader.list(&ACCEPT_ON_TAKEOVER)) {
        match name.parse::<Harm>() {
            Ok(harm) => accepted.extend([harm]),
            Err(_) if name.is_empty() => {}
            // By position, since it may hold the indented lines that follow it.
            Err(_) => reader.refuse(
                &ACCEPT_ON_TAKEOVER,
                format!("item {position} is none of {}", Harm::VARIANTS.join(", ")),
            ),
        }
    }
    accepted
}
