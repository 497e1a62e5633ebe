//! The extensions that handle guests' packets, each from what the plan has published.
//!
//! They have a thread of their own, and each request a task on it. The log only borrows one to write.

mod dhcp;
mod dispatcher;
mod dns;
mod frame;
mod log;
mod metadata;
mod names;
mod outage;
mod pace;
mod resolvers;
mod stock_proxy;
mod table;
mod tcp;

use std::io;
use std::sync::Arc;

use openflow::{OfPort, Switch};
use plan::service::Asked;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Semaphore, watch};

use self::dispatcher::{Dispatcher, Packet};
use self::log::Log;
use self::names::Names;
pub(super) use self::table::Table;
use super::packets::FairQueue;
use crate::settings::{Settings, Upstreams};

const THREAD: &str = "guest-services";
const QUEUED_PACKETS: usize = 2048;
/// A jumbo frame. No request needs more.
const LONGEST_FRAME: usize = 9216;
const MOST_SOCKETS: u64 = 16_384;

#[derive(Clone)]
pub(super) struct Services {
    pub table: Table,
    pub log: Log,
    pub names: Names,
    queue: Arc<FairQueue<Packet>>,
    upstreams: watch::Sender<Upstreams>,
}

impl Services {
    pub fn start(settings: &Settings) -> io::Result<Self> {
        let table = Table::default();
        let services = Self {
            log: Log::new(table.clone(), settings.network_log.clone()),
            table,
            names: Names::default(),
            queue: FairQueue::new(QUEUED_PACKETS).into(),
            upstreams: watch::Sender::new(settings.upstreams.clone()),
        };
        let dispatcher =
            Dispatcher::new(services.table.clone(), services.names.clone(), sockets()?);
        let work = dispatcher.run(services.queue.clone(), services.upstreams.subscribe());
        tokio::spawn(stock_proxy::end(
            services.table.clone(),
            services.upstreams.subscribe(),
        ));
        let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
        let thread = std::thread::Builder::new().name(THREAD.into());
        thread.spawn(move || runtime.block_on(work))?;
        Ok(services)
    }

    /// Requests that are under way end as they began.
    pub fn reload(&self, settings: &Settings) {
        self.upstreams.send_replace(settings.upstreams.clone());
        self.log.reload(settings.network_log.clone());
    }

    /// It never waits.
    pub fn offer(&self, switch: &Switch, ofport: OfPort, asked: Asked, frame: &[u8]) {
        if frame.len() <= LONGEST_FRAME {
            let packet = Packet {
                switch: switch.clone(),
                ofport,
                asked,
                frame: frame.into(),
            };
            self.queue.push(ofport, packet);
        }
    }
}

/// Whether this is a task of the services. Their dispatcher is not one.
pub(super) fn is_serving_a_request() -> bool {
    std::thread::current().name() == Some(THREAD) && tokio::task::try_id().is_some()
}

/// Guests may have half of the files that the process can open, and so never the agent's own.
fn sockets() -> io::Result<Arc<Semaphore>> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(2 * MOST_SOCKETS);
    let current = current.map(|it| it.max(wanted));
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    Ok(Semaphore::new(wanted as usize / 2).into())
}
