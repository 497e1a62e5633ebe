//! The file of saved facts, which is written late and removed at once.

use std::time::Duration;

use agent::{DiskEvent, Event, SavedFacts};

use super::World;

#[derive(Clone, Default)]
pub struct Disk {
    /// Each with the time at which it was saved.
    file: Option<(Duration, SavedFacts)>,
    unwritten: Option<(Duration, SavedFacts)>,
}

impl Disk {
    pub fn finish_save(&mut self) {
        self.file = self.unwritten.take().or(self.file.take());
    }

    pub fn cancel_saves(&mut self) {
        self.unwritten = None;
    }
}

impl World {
    pub(super) fn save_facts(&mut self, facts: SavedFacts) {
        tracing::debug!("the agent saves its facts");
        self.record.saves += 1;
        self.disk.unwritten = Some((self.now, facts));
        let delay = self.up_to(2000);
        self.after(delay, |world| world.disk.finish_save());
    }

    pub(super) fn forget_facts(&mut self) {
        tracing::debug!("the agent removes its saved facts");
        self.disk = Disk::default();
    }

    pub(super) fn load_facts(&mut self) {
        if let Some((saved_at, mut facts)) = self.disk.file.clone() {
            facts.age += self.now - saved_at;
            facts.snapshot =
                serde_json::from_str(&serde_json::to_string(&facts.snapshot).unwrap()).unwrap();
            self.tell(Event::Disk(DiskEvent::Found(facts.into())));
        }
    }
}
