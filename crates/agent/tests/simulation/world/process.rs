//! One run of the agent, driven as the daemon drives it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent::{Agent, CallId, Effect, Event, NetfilterEvent, Options, StepContext};

use super::{Driver, Link, Setup, World};
use crate::models::database::Database;

pub struct Process {
    agent: Agent,
    cx: StepContext,
    /// When the agent steps next, and the serial of that appointment.
    step_at: Option<(Duration, u64)>,
    /// Tells of connections that have ended.
    pub(super) own: Link,
    pub(super) netfilter: Link,
    /// With what the monitor has been sent.
    pub(super) database: Option<(Link, Database)>,
    /// With the name and the serial of each bridge.
    pub(super) bridges: BTreeMap<Link, (String, u64)>,
    pub(super) broker: Option<Link>,
    /// When the last message in each of the broker's queues arrives.
    pub(super) queues: BTreeMap<String, Duration>,
    pub(super) topics: BTreeSet<String>,
    pub(super) calls: BTreeMap<u64, CallId>,
    /// The serials of the switch's ports, as the agent last heard.
    pub(super) ports_seen: Vec<u64>,
    /// The objects that it has heard of from the server.
    pub heard_of: BTreeSet<model::Uuid>,
}

impl World {
    pub fn start_agent(&mut self) {
        if self.process.is_some() {
            return;
        }
        if self.now < self.drained_at {
            return self.after(self.drained_at - self.now, Self::start_agent);
        }
        tracing::info!("the agent starts");
        let agent = Agent::new(&Options {
            just_booted: std::mem::take(&mut self.just_booted),
            ..Options::clone(&self.setup.options)
        });
        self.process = Some(Process {
            topics: agent.first_topics(),
            agent,
            cx: StepContext::new(self.origin + self.now, self.rng.u64(..)),
            step_at: None,
            own: self.open(),
            netfilter: self.open(),
            database: None,
            bridges: BTreeMap::new(),
            broker: None,
            queues: BTreeMap::new(),
            calls: BTreeMap::new(),
            ports_seen: Vec::new(),
            heard_of: BTreeSet::new(),
        });
        self.load_facts();
        if self.setup.driver == Driver::Hybrid {
            self.tell(Event::Netfilter(NetfilterEvent::Read(Ok(self
                .iptables
                .snapshot()))));
            self.tell(Event::Netfilter(NetfilterEvent::Bridging(Ok(()))));
        }
        self.step_by(self.now);
        self.connect_soon();
    }

    /// Returns whether an agent runs and takes the options. If so, later agents start with them.
    pub fn reload(&mut self, setup: Setup) -> bool {
        let Some(process) = &mut self.process else {
            return false;
        };
        let outcome = process.agent.reload(Options::clone(&setup.options));
        tracing::info!("the agent reloads: {outcome:?}");
        if outcome.is_ok() {
            self.setup = setup;
            self.step_by(self.now);
        }
        outcome.is_ok()
    }

    /// Gives the agent its last step, as SIGTERM does.
    pub fn stop_agent(&mut self) {
        let Some(process) = &mut self.process else {
            return;
        };
        process.cx.now = self.origin + self.now;
        process.agent.stop(&mut process.cx);
        for effect in std::mem::take(&mut process.cx.effects) {
            self.carry_out(effect);
        }
        self.disk.finish_save();
    }

    pub fn kill_agent(&mut self) {
        if self.process.take().is_none() {
            return;
        }
        tracing::info!("the agent is killed");
        self.disk.cancel_saves();
        for link in self.links.clone().into_keys() {
            self.cut(link);
        }
    }

    /// Events that come close together share a step.
    pub fn tell(&mut self, event: Event) {
        let now = self.origin + self.now;
        let process = self.process();
        process.cx.now = now;
        process.agent.handle(event, &mut process.cx);
        let delay = Duration::from_micros(if self.rng.bool() {
            0
        } else {
            self.rng.u64(..2000)
        });
        self.step_by(self.now + delay);
    }

    pub(super) fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("links end with the agent")
    }

    /// Cuts a link, and tells the agent before any other is opened.
    pub(super) fn hang_up(&mut self, link: Link, notice: Event) {
        let own = self.process().own;
        self.send(own, |world| world.tell(notice));
        self.drained_at = self.drained_at.max(self.links[&own]);
        self.cut(link);
    }

    fn step_by(&mut self, time: Duration) {
        let serial = self.serial();
        let step_at = &mut self.process().step_at;
        if step_at.is_some_and(|(earlier, _)| earlier <= time) {
            return;
        }
        if let Some(later) = step_at.replace((time, serial)) {
            self.queue.remove(&later);
        }
        let step = move |world: &mut Self| {
            if world
                .process
                .as_ref()
                .is_some_and(|process| process.step_at == Some((time, serial)))
            {
                world.step();
            }
        };
        self.queue.insert((time, serial), Box::new(step));
    }

    fn step(&mut self) {
        let now = self.origin + self.now;
        let process = self.process();
        (process.step_at, process.cx.now) = (None, now);
        process.agent.step(&mut process.cx);
        let (effects, wake_at) = (
            std::mem::take(&mut process.cx.effects),
            process.cx.next_wake_time(),
        );
        effects
            .into_iter()
            .for_each(|effect| self.carry_out(effect));
        if let Some(time) = wake_at {
            self.step_by(self.now.max(time - self.origin));
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Transact(transaction) => self.transact(transaction),
            Effect::Dump(id) => self.dump(Link(id.0)),
            Effect::Commit(id, changes) => self.commit(Link(id.0), changes),
            Effect::FlushZone(id, zone) => self.flush_zone(Link(id.0), zone),
            Effect::ChangeMeters(id, changes) => self.change_meters(Link(id.0), changes),
            Effect::Disconnect(id) => self.lose_bridges(|_, link| link == Link(id.0)),
            Effect::Call(purpose, request) => self.call(purpose, request),
            Effect::Subscribe(topics) => self.process().topics = topics,
            Effect::Netfilter(request) => self.run_iptables(request),
            Effect::SaveFacts(facts) => self.save_facts(*facts),
            Effect::ForgetFacts => self.forget_facts(),
            Effect::Record(_) => {}
            Effect::Stop(refusal) => {
                self.record.refusal = Some(refusal.to_string());
                self.after(Duration::ZERO, Self::kill_agent);
            }
            other => panic!("the simulation does not expect {other:?}"),
        }
    }
}
