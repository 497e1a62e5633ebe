//! Temporary flows that copy packets to the agent for an operator's command, behind meters.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use model::DropReason;
use openflow::{Flow, FlowMod, Match, Meter, MeterMod, MeterUnit, OfPort, PacketIn, Switch};
use plan::pipeline::watch::{self, Slot};

use super::fair_queue::FairQueue;

/// For each port.
const METER: Meter = Meter {
    unit: MeterUnit::Packets,
    rate: NonZeroU32::new(20).unwrap(),
    burst: NonZeroU32::new(20),
};
const QUEUED_PACKETS: usize = 256;
/// The switch removes the flows of an agent that was killed.
const FLOW_SECONDS: u16 = 20;

pub(crate) struct Caught {
    pub port: OfPort,
    pub reason: Option<DropReason>,
    /// As much as the watch needs.
    pub frame: Vec<u8>,
    /// Of all of it.
    pub length: usize,
}

type Filter = Box<dyn Fn(&PacketIn<'_>) -> Option<Caught> + Send>;
type Open = BTreeMap<Slot, (Filter, Arc<FairQueue<Caught>>)>;

/// The watches that are open, or still being closed.
#[derive(Clone, Default)]
pub(crate) struct Watches(Arc<Mutex<Open>>);

/// Its flows and meters go when it is closed or dropped.
pub(crate) struct Watch {
    pub slot: Slot,
    pub switch: Switch,
    caught: Arc<FairQueue<Caught>>,
    /// The ports that have a meter. `None` once it is closed.
    metered: Arc<tokio::sync::Mutex<Option<BTreeSet<OfPort>>>>,
    watches: Watches,
}

impl Watches {
    fn lock(&self) -> MutexGuard<'_, Open> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every watch sees it, since of two flows for one packet the switch takes only one.
    pub(super) fn offer(&self, packet: &PacketIn<'_>) {
        for (filter, queue) in self.lock().values() {
            if let Some(caught) = filter(packet) {
                queue.push(caught.port, caught);
            }
        }
    }

    /// `filter` runs in the connection's task, so it must be quick.
    pub fn open(
        &self,
        switch: Switch,
        filter: impl Fn(&PacketIn<'_>) -> Option<Caught> + Send + 'static,
    ) -> Result<Watch, String> {
        let mut open = self.lock();
        let slot = Slot::all().find(|slot| !open.contains_key(slot));
        let slot = slot.ok_or("too many commands are watching packets on this host")?;
        let caught = Arc::new(FairQueue::new(QUEUED_PACKETS));
        open.insert(slot, (Box::new(filter), caught.clone()));
        Ok(Watch {
            slot,
            switch,
            caught,
            metered: Arc::new(Some(BTreeSet::new()).into()),
            watches: self.clone(),
        })
    }

    /// Deletes the meters of an agent that was killed, or of a connection that was lost. Returns
    /// whether it could.
    pub async fn sweep(&self, switch: &Switch) -> bool {
        let Ok(meters) = switch.dump_meters().await else {
            return false;
        };
        let stale = meters.into_iter().filter(|it| watch::has_meter(it.id));
        let deletions = Vec::from_iter(stale.map(|it| MeterMod::Delete(it.id)));
        deletions.is_empty()
            || (self.lock().is_empty() && switch.change_meters(&deletions).await.is_ok())
    }
}

impl Watch {
    /// How often to install again the flows of a watch that lasts.
    pub const RENEWAL: Duration = Duration::from_secs(FLOW_SECONDS as u64 / 4);

    /// Each flow comes with the port whose meter it uses.
    pub async fn install(&self, flows: Vec<(OfPort, Flow)>) -> Result<(), String> {
        let mut metered = self.metered.lock().await;
        let metered = metered.as_mut().ok_or("the watch has ended")?;
        let new = flows.iter().filter(|(port, _)| metered.insert(*port));
        let meters = new.map(|&(port, _)| self.slot.meter(port));
        let changes = meters.flat_map(|id| [MeterMod::Delete(id), MeterMod::Add(id, METER)]);
        let changes = Vec::from_iter(changes);
        let flows = Vec::from_iter(flows.into_iter().map(|(_, flow)| flow));
        let installing = async {
            self.switch.change_meters(&changes).await?;
            (self
                .switch
                .add_temporary_flows(&flows, self.slot.cookie(), FLOW_SECONDS))
            .await
        };
        (installing.await).map_err(|error| format!("cannot have the switch copy packets: {error}"))
    }

    pub fn try_next(&self) -> Option<Caught> {
        self.caught.try_pop()
    }

    /// Cancel safe.
    pub async fn next(&self) -> Caught {
        self.caught.pop().await
    }

    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let (slot, switch) = (self.slot, self.switch.clone());
        let (metered, watches) = (self.metered.clone(), self.watches.clone());
        // A task, so that a caller who gives up leaves nothing half done.
        let closing = tokio::spawn(async move {
            let mut metered = metered.lock().await;
            let Some(ports) = metered.take() else {
                return;
            };
            let flows = FlowMod::Delete {
                table: None,
                matches: Match::any(),
                cookie: Some(slot.cookie()),
            };
            let meters = Vec::from_iter(ports.iter().map(|&it| MeterMod::Delete(slot.meter(it))));
            if switch.commit(&[flows]).await.is_ok() {
                switch.change_meters(&meters).await.ok();
            }
            watches.lock().remove(&slot);
        });
        async move { drop(closing.await) }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        drop(self.close());
    }
}
