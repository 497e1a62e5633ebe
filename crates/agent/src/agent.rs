//! The loop: sources give facts, the planner gives plans, and targets and reports take those.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use plan::{BridgeId, Generation, Owner, OwnerPlan, Planner};

use crate::changes::{Change, Kind};
use crate::messages::{DatabaseEvent, DiskEvent, Event, Refusal};
use crate::options::Options;
use crate::server::Server;
use crate::sources::switch::{Database, Switch};
use crate::support::context::StepContext;
use crate::support::rejections::Rejections;
use crate::targets::Targets;
use crate::targets::target::PlanChange;

pub struct Agent {
    pub(crate) planner: Planner,
    pub(crate) plans: BTreeMap<Owner, OwnerPlan>,
    generation: Generation,
    pub(crate) switch: Switch,
    pub(crate) server: Server,
    pub(crate) targets: Targets,
    rejections: Rejections,
    /// Those of a reload that has not begun.
    pub(crate) next_options: Option<Options>,
}

impl Agent {
    pub fn new(options: &Options) -> Self {
        Self {
            planner: Planner::new(options.plan.clone(), options.host.clone()),
            plans: BTreeMap::new(),
            generation: Generation::default(),
            switch: Switch::default(),
            server: Server::new(options.clone()),
            targets: Targets::new(options),
            rejections: Rejections::default(),
            next_options: None,
        }
    }

    /// The topics to subscribe to before anything else is done.
    pub fn first_topics(&self) -> BTreeSet<String> {
        self.server.topics()
    }

    pub fn handle(&mut self, event: Event, cx: &mut StepContext) {
        let Self {
            planner,
            switch,
            server,
            targets,
            ..
        } = self;
        match event {
            Event::Database(_) if switch.database == Database::Refused => {}
            Event::Database(DatabaseEvent::Update(update)) => {
                if let Some(changes) = switch.updated(update, &server.options, cx) {
                    targets.ovsdb.observed(&changes);
                    if !changes.bridges.is_empty() {
                        targets.flows.identify(switch.replica(), cx);
                    }
                }
            }
            Event::Database(DatabaseEvent::Transacted(result)) => {
                targets.ovsdb.transacted(result, cx)
            }
            Event::Database(DatabaseEvent::Lost) if !switch.knows_ports() => {}
            Event::Database(DatabaseEvent::Lost) => {
                switch.database_lost();
                targets.ovsdb.connection_lost(cx);
            }
            Event::Bridge(id, event) => {
                if let Some(dump) = targets.flows.handle(id, event, switch.replica(), cx) {
                    switch.dumped(dump, &targets.flows, &server.options, cx);
                }
            }
            Event::Netfilter(event) => targets.iptables.handle(event, cx),
            Event::Host(event) => targets.host.handle(event, cx),
            Event::Server(event) => server.handle(event, planner, cx),
            Event::Disk(DiskEvent::Found(facts)) => server.found(*facts, cx),
            Event::Disk(DiskEvent::Stuck) => {
                server.saved_facts.give_up();
                targets.ovsdb.withdraw_mark();
            }
            Event::Snooped(digest) => switch.snooped(digest, planner.config(), cx),
            Event::Pause(duration) if duration.is_zero() && !cx.pause.is_set() => {}
            Event::Pause(duration) => {
                cx.pause = cx.timer(duration);
                if !duration.is_zero() {
                    let text = format!("Repairs are paused for {} s", duration.as_secs());
                    tracing::warn!("{text}");
                    cx.record(Change::new(Kind::Pause, text));
                }
            }
        }
        for notice in std::mem::take(&mut switch.notices) {
            server.switch_notice(notice, planner, cx);
        }
        self.learn(cx);
    }

    /// Call after any number of events, and at the context's next wake time.
    pub fn step(&mut self, cx: &mut StepContext) {
        if cx.pause.has_expired(cx) {
            cx.pause.stop();
            let text = "The pause is over; repairs are on again";
            tracing::warn!("{text}");
            cx.record(Change::new(Kind::Pause, text));
        }
        // A tag on its way to OVSDB would be a VLAN that the new planner does not know to be taken.
        let is_ready = |_: &mut _| {
            !self.targets.ovsdb.is_busy()
                && self.switch.can_replay()
                && !self.planner.is_sending_on()
        };
        if let Some(options) = self.next_options.take_if(is_ready) {
            self.rebuild(options, cx);
        }
        self.rejections.step(cx);
        self.switch
            .step(&self.targets.flows, self.planner.config(), cx);
        self.planner
            .limit_rule_flows(self.targets.flows.room_for_rules());
        self.settle(cx);
        // A target tells what is installed or refused, and those are facts again. This ends when
        // each has sent what it can, since it then waits for the answer.
        loop {
            self.targets
                .step(&self.switch, self.generation, &self.planner, cx);
            if !self.settle(cx) {
                break;
            }
        }
        let Targets {
            flows,
            ovsdb,
            installed,
            ..
        } = &mut self.targets;
        // The switch may have had the last slice already. Other events still go before the next.
        if self.planner.has_waiting_rules() && flows.room_for_rules() > 0 {
            cx.timer(Duration::ZERO);
        }
        let is_idle = *installed >= self.generation && !ovsdb.is_busy();
        flows.flush_zones(is_idle, self.generation, &self.planner, cx);
        let capabilities = if flows.is_programmed(BridgeId::Integration) {
            self.switch.capabilities()
        } else {
            None
        };
        self.server
            .step(*installed, capabilities, &self.planner, cx);
        self.server.journal.step(self.switch.knows_ports(), cx);
    }

    /// The last step before the process ends.
    pub fn stop(&mut self, cx: &mut StepContext) {
        self.server.stop(&self.planner, cx);
        self.server.journal.stop(cx);
        self.targets.iptables.stop(cx);
    }

    /// Has the agent go on under `options` from its next step. They must have the same host,
    /// integration bridge, datapath, firewall driver and saved facts.
    pub fn reload(&mut self, options: Options) -> Result<(), Refusal> {
        if self.switch.knows_ports()
            && let Some(refusal) = self.switch.refusal(&options.plan)
        {
            return Err(refusal);
        }
        let Options {
            mark, just_booted, ..
        } = self.server.options;
        self.next_options = Some(Options {
            mark,
            just_booted,
            ..options
        });
        Ok(())
    }

    /// A new planner is given the old one's facts, and its plans replace the old ones like any others.
    fn rebuild(&mut self, options: Options, cx: &mut StepContext) {
        self.settle(cx);
        let new = self.planner.successor(options.plan.clone());
        let old = std::mem::replace(&mut self.planner, new);
        for (owner, plan) in &mut self.plans {
            // The bridges' ids may change, so their flows are all claimed anew.
            plan.flows.clear();
            self.planner.mark_stale(owner.clone());
        }
        self.rejections = Rejections::default();
        for target in self.targets.all() {
            target.reload(&self.planner, cx);
        }
        self.targets.flows.identify(self.switch.replica(), cx);
        self.switch.replay(&self.targets.flows, &options.plan, cx);
        self.server.reload(options, &old, &self.planner, cx);
        self.settle(cx);
        self.server.replay_by_vlan(&old, &self.planner, cx);
    }

    fn learn(&mut self, cx: &mut StepContext) {
        for fact in std::mem::take(&mut cx.facts) {
            self.rejections.observe(&fact, cx);
            self.server.saved_facts.observe(&fact, &self.planner, cx);
            self.planner.learn(fact);
        }
    }

    /// Plans until no fact is new, and returns whether any owner was planned. A plan can release
    /// cached objects, which plans fewer owners each time round.
    fn settle(&mut self, cx: &mut StepContext) -> bool {
        let before = self.generation;
        loop {
            self.server.publish(&self.planner, cx);
            self.targets.iptables.publish(cx);
            self.learn(cx);
            let revision = self.planner.replan();
            if revision.plans.is_empty() {
                return self.generation != before;
            }
            self.generation = revision.generation;
            for vlan in revision.recycled {
                self.targets.flows.recycle(vlan, cx);
            }
            for (owner, plan) in revision.plans {
                self.replace(owner, plan, cx);
            }
        }
    }

    fn replace(&mut self, owner: Owner, new: OwnerPlan, cx: &mut StepContext) {
        let old = self.plans.remove(&owner).unwrap_or_default();
        if old != new {
            let change = PlanChange {
                owner: &owner,
                old: &old,
                new: &new,
                generation: self.generation,
            };
            log_warnings(&change);
            for target in self.targets.all() {
                target.replace(&change);
            }
            self.server.plan_changed(&change, &self.planner, cx);
        }
        if !new.is_empty() {
            self.plans.insert(owner, new);
        }
    }
}

/// Each is logged once, when it appears.
fn log_warnings(
    &PlanChange {
        owner, old, new, ..
    }: &PlanChange<'_>,
) {
    let logged = BTreeSet::from_iter(&old.warnings);
    for warning in new.warnings.iter().filter(|it| !logged.contains(it)) {
        match new.status.as_ref().and_then(|status| status.id) {
            Some(id) => tracing::warn!("On port {id}, {warning}"),
            None => tracing::warn!("In {owner}, {warning}"),
        }
    }
}
