//! The agent's changes to meters, which no bundle holds.

use agent::BridgeEvent;
use openflow::{Action, FlowMod, InstalledMeter, MeterMod};

use super::{Link, World};
use crate::models::switch::Bridge;

impl World {
    /// Each change is made or refused by itself, and then all meters are read.
    pub(super) fn change_meters(&mut self, link: Link, changes: Vec<MeterMod>) {
        let Some((name, serial)) = self.bridge_behind(link) else {
            return;
        };
        if !changes.is_empty() {
            self.note_write(|| format!("to the meters of {name}: {changes:?}"));
        }
        self.write(link, move |world| {
            if (world.switch.bridges.get(&name)).is_none_or(|bridge| bridge.serial != serial) {
                return;
            }
            let mut refusal = None;
            for change in changes {
                if let Err(reason) = world.change_meter(&name, change) {
                    tracing::debug!("{name} refuses {change:?}: {reason}");
                    world.record.writes_failed = true;
                    refusal = Some(reason.to_owned());
                }
            }
            let bridge = &world.switch.bridges[&name];
            let meters = bridge.meters.iter().map(|(&id, &meter)| InstalledMeter {
                id,
                meter: Some(meter),
                in_use: bridge.flows.using(id).next().is_some(),
            });
            world.reply(link, BridgeEvent::Meters(meters.collect(), refusal));
        });
    }

    fn change_meter(&mut self, bridge: &str, change: MeterMod) -> Result<(), &'static str> {
        if !matches!(change, MeterMod::Delete(_)) && self.chance(self.weather.refused_meters) {
            self.exercise("a refused meter");
            return Err("the datapath has no room");
        }
        let bridge = self.switch.bridges.get_mut(bridge).unwrap();
        match (change, bridge.meters.contains_key(&change.id())) {
            (MeterMod::Add(..), true) => return Err("the meter exists"),
            (MeterMod::Modify(..), false) => return Err("there is no such meter"),
            (MeterMod::Add(id, meter) | MeterMod::Modify(id, meter), _) => {
                if bridge.meters.insert(id, meter).is_some() {
                    self.exercise("a changed meter");
                }
            }
            (MeterMod::Delete(id), _) => {
                let users = bridge.delete_meter(id);
                assert!(users.is_empty(), "the agent deleted the meter of {users:?}");
                self.exercise("a deleted meter");
            }
        }
        Ok(())
    }
}

/// Open vSwitch refuses a flow whose meter it does not have.
pub(super) fn lacks_meter(bridge: &Bridge, change: &FlowMod) -> bool {
    let FlowMod::Add { flow, .. } = change else {
        return false;
    };
    matches!(flow.actions.first(), Some(Action::Meter(id)) if !bridge.meters.contains_key(id))
}
