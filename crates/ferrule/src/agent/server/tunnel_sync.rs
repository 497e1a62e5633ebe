//! `tunnel_sync`: registers this host's endpoint and lists the others'. The server tells every
//! agent of each call, so it is made seldom.

use neutron::TunnelType;
use neutron::api::{Reply, Request};
use plan::{Config, Fact, Planner, TunnelConfig};

use super::endpoints::Endpoints;
use super::{Purpose, expect};
use crate::agent::backlog::{Backlog, Batch};
use crate::agent::{CallError, Effect, Turn};

pub(super) struct TunnelSync {
    config: Option<TunnelConfig>,
    due: Backlog<TunnelType>,
    in_flight: bool,
}

impl TunnelSync {
    pub fn new(config: &Config) -> Self {
        let mut sync = Self {
            config: config.tunnels.clone(),
            due: Backlog::default(),
            in_flight: false,
        };
        sync.register();
        sync
    }

    pub fn register(&mut self) {
        self.config
            .iter()
            .flat_map(|config| &config.types)
            .for_each(|&kind| self.due.add(kind));
    }

    /// Only the full mesh depends on the announcements that a gap may have lost.
    pub fn after_gap(&mut self) {
        if self
            .config
            .as_ref()
            .is_some_and(|config| !config.l2_population)
        {
            self.register();
        }
    }

    pub fn hurry(&mut self) {
        self.due.hurry();
    }

    pub fn step(&mut self, planner: &mut Planner, turn: &mut Turn) {
        if let Some(config) = self.config.as_ref().filter(|_| !self.in_flight)
            && let Some(batch) = self.due.take(turn, 1, |_| true)
            && let Some(kind) = batch.first()
        {
            self.in_flight = true;
            planner.learn(Fact::MeshRequested(kind));
            let request = Request::TunnelSync {
                kind,
                address: config.local_ip,
            };
            turn.effects
                .push(Effect::Call(Purpose::TunnelSync(batch), request));
        }
    }

    pub fn answered(
        &mut self,
        batch: Batch<TunnelType>,
        result: Result<Reply, CallError>,
        endpoints: &mut Endpoints,
        planner: &mut Planner,
        turn: &mut Turn,
    ) {
        self.in_flight = false;
        let Some(kind) = batch.first() else { return };
        match expect(result, |reply| {
            if let Reply::Tunnels(listed) = reply {
                Some(listed)
            } else {
                None
            }
        }) {
            Ok(listed) => {
                self.due.succeeded();
                endpoints.listed(&listed);
                let addresses = listed.iter().map(|endpoint| endpoint.address).collect();
                planner.learn(Fact::Mesh(kind, addresses));
            }
            Err(error) => {
                tracing::error!("Cannot register the {kind} endpoint with the server: {error}");
                self.due.retry(turn, batch, error.blame());
            }
        }
    }
}
