//! The agent's one path: facts, plan, diff with the switch, bundle, barrier, report.
//!
//! There is no I/O here. [`Agent::handle`] takes in events, and [`Agent::step`] does whatever they
//! made possible, so start-up, a plugged port and a restarted switch all run the same code.

mod backlog;
mod drift;
mod history;
mod inspect;
mod messages;
mod netfilter;
mod server;
mod switch;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use history::History;
pub use messages::{
    BridgeEvent, BridgeIdentity, CallError, ConnectionId, DatabaseEvent, DiskEvent, Effect, Event,
    NetfilterEvent, NetfilterRequest, Refusal, SavedFacts, ServerEvent, Turn,
};
use plan::{Generation, Owner, OwnerPlan, Planner, Scope};
pub use server::Purpose;
use server::Server;
pub use switch::{Digest, Mark};
use switch::{Sighting, Switch, SwitchIdentity};

use self::netfilter::Netfilter;

#[derive(Clone, Debug)]
pub struct Options {
    pub host: String,
    pub plan: plan::Config,
    pub drop_flows_on_start: bool,
    pub report_interval: Option<Duration>,
    pub log_agent_heartbeats: bool,
    pub status_batch: usize,
    pub vhostuser_socket_dir: String,
    pub placement: neutron::Placement,
    pub resync_window: Duration,
    pub audit_interval: Duration,
    pub saved_facts_max_age: Duration,
    /// `None` if no facts are saved.
    pub mark: Option<Mark>,
    pub just_booted: bool,
}

pub struct Agent {
    planner: Planner,
    plans: BTreeMap<Owner, OwnerPlan>,
    generation: Generation,
    switch: Switch,
    netfilter: Netfilter,
    server: Server,
    history: History,
    paused_until: Option<Instant>,
}

impl Agent {
    pub fn new(options: &Options) -> Self {
        Self {
            planner: Planner::new(options.plan.clone(), options.host.clone()),
            plans: BTreeMap::new(),
            generation: Generation::default(),
            switch: Switch::new(options),
            netfilter: Netfilter::new(&options.plan),
            server: Server::new(options),
            history: History::default(),
            paused_until: None,
        }
    }

    /// The object topics to subscribe to before anything else is done.
    pub fn first_topics(&self) -> std::collections::BTreeSet<String> {
        self.server.topics()
    }

    pub fn handle(&mut self, event: Event, turn: &mut Turn) {
        match event {
            Event::Database(event) => self.switch.on_database(event, &mut self.planner, turn),
            Event::Bridge(id, event) => self.switch.on_bridge(id, event, &mut self.planner, turn),
            Event::Netfilter(event) => {
                self.netfilter
                    .handle(event, &self.plans, &mut self.planner, turn)
            }
            Event::Server(event) => {
                if let ServerEvent::Answered(Purpose::Status(report), result) = &event {
                    for (id, up, accepted) in report.outcomes(result) {
                        self.history.reported(id, up, accepted, turn.now);
                    }
                }
                self.server.handle(event, &mut self.planner, turn)
            }
            Event::Disk(DiskEvent::Found(facts)) => self.server.memory.found(*facts, turn),
            Event::Disk(DiskEvent::Stuck) => {
                self.server.memory.give_up();
                self.switch.withdraw_mark();
            }
            Event::Snooped(digest) => self.switch.on_digest(digest, turn),
            Event::Pause(duration) => self.pause(duration, turn),
        }
        for sighting in self.switch.take_sightings() {
            match sighting {
                Sighting::Identified(switch) => self.server.memory.switch_seen(switch, turn),
                Sighting::Blank => self.server.memory.switch_is_blank(),
                Sighting::Restarted => self.server.switch_restarted(),
            }
        }
    }

    fn pause(&mut self, duration: Duration, turn: &Turn) {
        let was_paused = self.paused_until.is_some();
        self.paused_until = turn
            .now
            .checked_add(duration)
            .filter(|_| !duration.is_zero());
        let paused = self.paused_until.is_some();
        if paused {
            tracing::warn!("Repairs are paused for {} s", duration.as_secs());
        } else if was_paused {
            tracing::warn!("The pause is over; repairs are on again");
        }
        self.switch.set_paused(paused);
        self.netfilter.set_paused(paused, turn);
    }

    /// How many of the plugged ports the server wants filtered.
    pub fn ports_with_security_groups(&self) -> usize {
        let ids = (self.plans.values()).filter_map(|plan| plan.status.as_ref()?.id);
        ids.filter_map(|id| self.planner.port(id))
            .filter(|port| port.is_filtered() && !port.security_groups.is_empty())
            .count()
    }

    /// The last step before the process ends.
    pub fn stop(&mut self, turn: &mut Turn) {
        self.server.save_facts(&self.planner, turn);
        self.netfilter.stop(turn);
    }

    /// Call after any number of events, and at the turn's wake time.
    pub fn step(&mut self, turn: &mut Turn) {
        if self.paused_until.is_some_and(|end| turn.is_due(end)) {
            self.pause(Duration::ZERO, turn);
        }
        self.switch.retry_rejected(&mut self.planner, turn);
        self.switch.give_up_vacant_bridges(&mut self.planner, turn);
        self.switch.share_interests(&mut self.planner, turn);
        self.netfilter.retry_rejected(&mut self.planner, turn);
        self.planner.limit_rule_flows(self.switch.room_for_rules());
        let installed = loop {
            // A plan can release cached resources, or prove impossible to filter: those are facts again.
            while {
                self.server.share_facts(&mut self.planner, turn);
                self.replan(turn.now) || self.enforce_filters(turn)
            } {}
            let filtered = self.netfilter.installed(self.generation);
            let installed = (self.switch).step(self.generation, filtered, &mut self.planner, turn);
            if !self.replan(turn.now) {
                break installed;
            }
        };
        // The switch may have had the last slice already. Other events still go before the next.
        if self.planner.has_waiting_rules() && self.switch.room_for_rules() > 0 {
            turn.is_due(turn.now + Duration::from_micros(1));
        }
        self.switch
            .flush_zones(self.generation, installed, &self.planner, turn);
        self.history.flows_installed(installed, turn.now);
        self.netfilter
            .clear(&self.plans, installed, &mut self.planner, turn);
        self.server.step(
            installed,
            self.switch.capabilities(),
            &mut self.planner,
            turn,
        );
    }

    /// Until the switch's ports are known, every rule in iptables would look abandoned.
    fn enforce_filters(&mut self, turn: &mut Turn) -> bool {
        self.switch.knows_ports()
            && self
                .netfilter
                .enforce(&self.plans, self.generation, &mut self.planner, turn)
    }

    /// Returns whether any owner was planned again.
    fn replan(&mut self, now: Instant) -> bool {
        let revision = self.planner.replan();
        if revision.plans.is_empty() {
            return false;
        }
        self.generation = revision.generation;
        self.switch.recycle(&revision.recycled);
        for (owner, new) in revision.plans {
            let old = self.plans.remove(&owner).unwrap_or_default();
            if old != new {
                inspect::log_warnings(&owner, &old, &new);
                self.switch.replace(&owner, &old, &new, self.generation);
                self.netfilter.replace(&owner, &old, &new, self.generation);
                if let (Owner::Trunk(name), true) = (&owner, old.trunk != new.trunk) {
                    let (old, new) = (old.trunk.as_deref(), new.trunk.as_deref());
                    (self.server.trunks).standing_changed(name, old, new, self.generation);
                }
                if let (Owner::Port(name), true) = (&owner, old.status != new.status) {
                    let is_held = new.holds.contains(&Scope::Shared);
                    let (old, new) = (old.status.as_ref(), new.status.as_ref());
                    self.server
                        .port_changed(name, old, new, is_held, self.generation);
                    self.history
                        .port_changed(name, old, new, self.generation, now);
                }
            }
            if !new.is_empty() {
                self.plans.insert(owner, new);
            }
        }
        true
    }
}
