//! The server's side of the agent: it hands each cast and answer to the sources and reports.

use std::collections::BTreeSet;
use std::time::Duration;

use neutron::api::Capabilities;
use neutron::{Change, Notification};
use plan::{Fact, Generation, Owner, Planner};

use crate::messages::{Effect, SavedFacts, ServerEvent};
use crate::metrics;
use crate::options::Options;
use crate::report::{Link, LinkKind};
use crate::reports::heartbeat::Heartbeat;
use crate::reports::journal::{Journal, Origin};
use crate::reports::port_status::{PortStatuses, ServerPortState};
use crate::sources::objects::Objects;
use crate::sources::resync::{Resync, ResyncTimers};
use crate::sources::saved_facts::SavedFactsState;
use crate::sources::source::{Shared, Source};
use crate::sources::switch::notice::SwitchNotice;
use crate::support::answer::Answer;
use crate::support::context::{StepContext, Timer};
use crate::targets::target::PlanChange;

/// How long after the first answer an earlier run's facts are kept to be compared with the server's.
const COMPARISON: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
enum Broker {
    NeverReached,
    Connected,
    Lost,
}

pub(crate) struct Server {
    pub options: Options,
    pub saved_facts: SavedFactsState,
    pub statuses: PortStatuses,
    pub journal: Journal,
    objects: Objects,
    heartbeat: Heartbeat,
    sources: Vec<Box<dyn Source>>,
    broker: Broker,
    resync: ResyncTimers,
    /// Present while the cache holds an earlier run's facts, for the journal.
    comparison: Option<Timer>,
    /// The server had given this agent up, and must be told everything again.
    forgotten: bool,
    installed: Generation,
    switch_is_alive: bool,
}

impl Server {
    pub fn new(options: Options) -> Self {
        let max_age = options.mark.map(|_| options.saved_facts_max_age);
        Self {
            saved_facts: SavedFactsState::new(options.host.clone(), max_age.unwrap_or_default()),
            statuses: PortStatuses::new(),
            journal: Journal::new(options.host.clone()),
            objects: Objects::new(options.host.clone(), &options.plan),
            heartbeat: Heartbeat::default(),
            sources: crate::sources::all(),
            broker: Broker::NeverReached,
            resync: ResyncTimers::default(),
            comparison: None,
            forgotten: false,
            installed: Generation::default(),
            switch_is_alive: false,
            options,
        }
    }

    fn each_source(
        &mut self,
        planner: &Planner,
        mut visit: impl FnMut(&mut dyn Source, &mut Shared<'_>),
    ) {
        let mut shared = Shared {
            host: &self.options.host,
            planner,
            objects: &mut self.objects,
            statuses: &mut self.statuses,
            is_registered: self.heartbeat.is_registered(&self.options),
            installed: self.installed,
            switch_is_alive: self.switch_is_alive,
        };
        for source in &mut self.sources {
            visit(&mut **source, &mut shared);
        }
    }

    pub fn topics(&self) -> BTreeSet<String> {
        let others = self
            .sources
            .iter()
            .flat_map(|it| it.topics(&self.options.plan));
        others.chain(self.objects.topics()).collect()
    }

    pub fn links(&self, broker: Option<String>) -> [Link; 2] {
        let link = |kind, name: &str, (up, detail)| Link {
            kind,
            name: name.into(),
            up,
            detail,
            flows: None,
        };
        let is_connected = self.broker == Broker::Connected;
        let broker = broker.unwrap_or_else(|| "not reached yet".into());
        let server = if is_connected {
            self.heartbeat.condition(&self.options)
        } else {
            (false, "cannot be reached without the broker".into())
        };
        [
            link(LinkKind::Broker, "broker", (is_connected, broker)),
            link(LinkKind::Server, "server", server),
        ]
    }

    pub fn handle(&mut self, event: ServerEvent, planner: &Planner, cx: &mut StepContext) {
        match event {
            ServerEvent::Connected => {
                self.heartbeat.reset_backoff();
                self.objects.reset_backoff(cx);
                self.statuses.reset_backoff();
                self.sources.iter_mut().for_each(|it| it.reset_backoff());
                if std::mem::replace(&mut self.broker, Broker::Connected) != Broker::NeverReached {
                    self.resync.gap(self.options.resync_window, cx);
                }
            }
            ServerEvent::Disconnected if self.broker == Broker::NeverReached => {}
            ServerEvent::Disconnected => self.broker = Broker::Lost,
            ServerEvent::Notified(cast, request) => {
                self.each_source(planner, |source, shared| source.notified(&cast, shared, cx));
                if let Notification::Push(objects) = cast {
                    self.saved_facts.server_heard(cx);
                    self.objects.pushed(objects);
                    self.record_news(Origin::Push(request.as_deref()), planner, cx);
                }
            }
            ServerEvent::Answered(id, result) => self.answered(&Answer { id, result }, planner, cx),
        }
    }

    pub fn found(&mut self, facts: SavedFacts, cx: &mut StepContext) {
        if facts.host == self.options.host {
            self.objects.cache.compare_with(&facts.snapshot);
            self.comparison = Some(Timer::default());
        }
        self.saved_facts.found(facts, cx);
    }

    fn record_news(&mut self, origin: Origin<'_>, planner: &Planner, cx: &mut StepContext) {
        let news = self.objects.cache.take_news();
        self.journal.heard(news, origin, planner, cx);
    }

    /// The ports that are bound here, and not on the switch.
    pub fn unplugged_ports(&self) -> impl Iterator<Item = &model::Port> {
        let ports = self.objects.cache.ports();
        ports.filter(|port| port.concerns(&self.options.host) && !self.statuses.is_plugged(port.id))
    }

    fn answered(&mut self, answer: &Answer, planner: &Planner, cx: &mut StepContext) {
        if let Some(outcome) = self.heartbeat.answered(answer, &self.options, cx) {
            if outcome.versions_stored {
                self.objects.versions_reported(cx);
            }
            if outcome.forgotten {
                tracing::warn!("The server took this agent for dead; syncing everything again");
                self.resync.gap(self.options.resync_window, cx);
                self.forgotten = true;
            }
        }
        if let Some((query, ids)) = self.objects.answered(answer, self.is_answering(), cx) {
            self.saved_facts.confirmed(query, &ids, cx);
            self.record_news(Origin::Pull, planner, cx);
            if let Some(timer) = &mut self.comparison {
                timer.expire_by(cx.now + COMPARISON, cx);
            }
        }
        if std::mem::take(&mut self.objects.has_new_topics) {
            cx.effects.push(Effect::Subscribe(self.topics()));
        }
        self.statuses.answered(answer, cx);
        self.each_source(planner, |source, shared| {
            source.answered(answer, shared, cx)
        });
    }

    fn is_answering(&self) -> bool {
        self.heartbeat.condition(&self.options).0
    }

    pub fn switch_notice(&mut self, notice: SwitchNotice, planner: &Planner, cx: &mut StepContext) {
        match notice {
            SwitchNotice::Identified(switch) => self.saved_facts.switch_seen(switch, cx),
            SwitchNotice::Taps(found) => {
                let before = self.topics();
                self.each_source(planner, |source, shared| source.taps_found(&found, shared));
                let topics = Some(self.topics()).filter(|it| *it != before);
                cx.effects.extend(topics.map(Effect::Subscribe));
            }
            SwitchNotice::Blank => self.saved_facts.switch_is_blank(),
            SwitchNotice::Restarted => self.resync(Resync::Registration, planner, cx),
        }
    }

    /// Turns what the cache has learned, from the server or else from saved facts, into facts.
    pub fn publish(&mut self, planner: &Planner, cx: &mut StepContext) {
        loop {
            for change in self.objects.take_changes() {
                if let Change::Resource(update) = &change
                    && let Some((id, port)) = update.get::<model::Port>()
                {
                    let shown = port
                        .value()
                        .map(|port| ServerPortState::of(port, &self.options.host));
                    self.statuses.server_shows(id, shown);
                    self.each_source(planner, |source, shared| {
                        source.port_changed(id, port, shared, cx)
                    });
                }
                self.tell_planner(change, cx);
            }
            // A saved port needs its network and its groups in turn, so this ends with them.
            if !self
                .saved_facts
                .restore(&mut self.objects.cache, planner, cx)
            {
                break;
            }
        }
        self.saved_facts.publish_saved_ports(planner, cx);
        // What saved facts have filled in is no news.
        self.objects.cache.take_news();
        self.each_source(planner, |source, shared| source.derive_facts(shared, cx));
        self.saved_facts
            .publish_dependent_ports(&self.objects.cache, cx);
    }

    fn tell_planner(&mut self, change: Change, cx: &mut StepContext) {
        self.saved_facts.changed(&change, cx);
        match change {
            Change::Resource(update) => cx.learn(Fact::Resource(update)),
            Change::Policy(change) => cx.learn(Fact::Policy(change)),
            Change::Missing(..) => {}
        }
    }

    pub fn plan_changed(
        &mut self,
        change: &PlanChange<'_>,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        self.each_source(planner, |source, shared| {
            source.plan_changed(change, shared, cx)
        });
        let (old, new) = (change.old.status.as_ref(), change.new.status.as_ref());
        let Owner::Port(name) = change.owner else {
            return;
        };
        if old == new {
            return;
        }
        self.journal.port_changed(name, old, new, planner, cx);
        let [old_id, new_id] = [old, new].map(|status| status?.id);
        if old_id != new_id {
            if let Some(id) = old_id {
                self.objects.release_port(id);
            }
            if let Some(id) = new_id {
                self.objects.keep_port(id);
                if new.is_some_and(|status| status.is_held) {
                    self.objects.note_held(id);
                }
            }
        }
        let port = new_id.and_then(|id| self.objects.cache.port(id));
        let shown = port.map(|port| ServerPortState::of(port, &self.options.host));
        self.statuses
            .port_changed(name, old, new, shown, change.generation, cx.now);
    }

    /// `capabilities` is `None` while the switch is dead.
    pub fn step(
        &mut self,
        installed: Generation,
        capabilities: Option<impl Fn() -> Capabilities>,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        if self
            .comparison
            .take_if(|timer| timer.has_expired(cx))
            .is_some()
        {
            self.objects
                .cache
                .compare_with(&neutron::Snapshot::default());
            self.saved_facts.withdraw_saved_ports(cx);
        }
        self.installed = installed;
        self.switch_is_alive = capabilities.is_some();
        self.statuses.flows_installed(installed, cx.now);
        self.saved_facts
            .step(self.overdue(cx), &self.objects.cache, planner, cx);
        if self.broker != Broker::Connected {
            return;
        }
        while let Some(resync) = self.resync.take_due(self.options.audit_interval, cx) {
            self.resync(resync, planner, cx);
        }
        self.objects.step(cx);
        if let Some(capabilities) = capabilities {
            let (versions, devices) = (&self.objects.versions, self.statuses.plugged_count());
            self.heartbeat
                .step(&self.options, versions, devices, capabilities, cx);
        }
        self.each_source(planner, |source, shared| source.step(shared, cx));
        if self.heartbeat.is_registered(&self.options) {
            self.statuses.step(self.options.status_batch, cx);
        }
    }

    /// The objects that the server has long failed to answer for. `None` if anything else may be stale.
    fn overdue(&self, cx: &StepContext) -> Option<BTreeSet<(neutron::Query, model::Uuid)>> {
        if self.broker != Broker::Connected || self.resync.is_pending() {
            return None;
        }
        let overdue = self.objects.overdue(self.saved_facts.patience(), cx.now)?;
        // A server that fails every call is no reason to give up on any one object.
        (overdue.is_empty() || self.is_answering()).then_some(overdue)
    }

    fn resync(&mut self, resync: Resync, planner: &Planner, cx: &mut StepContext) {
        match resync {
            Resync::Audit => metrics::audited(),
            Resync::Rest => metrics::resynced_after_gap(),
            Resync::OwnPolicy | Resync::Registration => {}
        }
        self.objects.resync(resync, cx);
        self.each_source(planner, |source, shared| source.resync(resync, shared, cx));
        if resync == Resync::Rest && std::mem::take(&mut self.forgotten) {
            self.statuses.report_all();
            self.resync(Resync::Registration, planner, cx);
        }
    }

    pub fn stop(&mut self, planner: &Planner, cx: &mut StepContext) {
        self.saved_facts
            .save_at_exit(&self.objects.cache, planner, cx);
    }

    /// Gives `planner`, which is new, what the server has told `old`.
    pub fn reload(
        &mut self,
        options: Options,
        old: &Planner,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        // l2population announces a port at its host's tunnel address when it is reported up.
        if !options.plan.has_endpoint_of(&self.options.plan) {
            self.statuses.report_all();
        }
        self.heartbeat.reload(&options);
        self.options = options;
        self.objects.reload(&self.options.plan);
        // These are no news to the sources, which would ask the server about them.
        for change in self.objects.take_changes() {
            self.tell_planner(change, cx);
        }
        self.saved_facts.replay(cx);
        self.each_source(planner, |source, shared| source.replay(old, shared, cx));
        cx.effects.push(Effect::Subscribe(self.topics()));
    }

    pub fn replay_by_vlan(&mut self, old: &Planner, planner: &Planner, cx: &mut StepContext) {
        self.each_source(planner, |source, shared| {
            source.replay_by_vlan(old, shared, cx)
        });
    }
}
