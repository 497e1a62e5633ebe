//! `tunnel_sync`: registers this host's endpoint and lists the others'. The server tells every
//! agent of each call, so it is made seldom.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use model::{Peer, TunnelType};
use neutron::api::{Reply, Request};
use plan::{Config, Fact};

use super::endpoints::Endpoints;
use crate::support::answer::Answer;
use crate::support::context::StepContext;
use crate::support::job::Job;

struct Call {
    kind: TunnelType,
    /// What was cast since the call was made, which may be newer than its answer.
    heard: BTreeMap<Peer, bool>,
}

pub(super) struct TunnelSync {
    calls: Job<TunnelType, Call>,
    /// Of the types that the server has listed.
    peers: BTreeMap<TunnelType, BTreeSet<IpAddr>>,
}

impl TunnelSync {
    pub fn new() -> Self {
        let mut sync = Self {
            calls: Job::new(1),
            peers: BTreeMap::new(),
        };
        sync.register();
        sync
    }

    pub fn register(&mut self) {
        TunnelType::ALL
            .into_iter()
            .for_each(|kind| self.calls.add(kind));
    }

    pub fn reset_backoff(&mut self) {
        self.calls.reset_backoff();
    }

    pub fn heard(&mut self, peer: Peer, is_present: bool, cx: &mut StepContext) {
        for call in self.calls.notes_mut() {
            call.heard.insert(peer, is_present);
        }
        if let Some(addresses) = self.peers.get_mut(&peer.kind) {
            if is_present {
                addresses.insert(peer.address);
            } else {
                addresses.remove(&peer.address);
            }
        }
        cx.learn(Fact::MeshPeer(peer, is_present));
    }

    pub fn step(&mut self, config: &Config, cx: &mut StepContext) {
        if let Some(config) = &config.tunnels
            && let Some(batch) = self.calls.take(cx, 1, |kind| config.types.contains(kind))
            && let Some(kind) = batch.first()
        {
            let request = Request::TunnelSync {
                kind,
                address: config.local_ip,
            };
            let heard = BTreeMap::new();
            self.calls.call(batch, Call { kind, heard }, request, cx);
        }
    }

    pub fn answered(&mut self, answer: &Answer, endpoints: &mut Endpoints, cx: &mut StepContext) {
        let Some((batch, Call { kind, heard })) = self.calls.finish(answer.id) else {
            return;
        };
        match answer.read(Reply::try_as_tunnels_ref) {
            Ok(listed) => {
                self.calls.succeeded();
                endpoints.listed(listed);
                let addresses = listed.iter().map(|endpoint| endpoint.address);
                self.peers.insert(kind, addresses.clone().collect());
                cx.learn(Fact::Mesh(kind, addresses.collect()));
                for (peer, is_present) in heard {
                    self.heard(peer, is_present, cx);
                }
            }
            Err(error) => {
                tracing::error!("Cannot register the {kind} endpoint with the server: {error}");
                self.calls.retry(batch, error.blame(), cx);
            }
        }
    }

    pub fn replay(&self, cx: &mut StepContext) {
        for (&kind, addresses) in &self.peers {
            cx.learn(Fact::Mesh(kind, addresses.iter().copied().collect()));
        }
    }
}
