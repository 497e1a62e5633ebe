//! Handing the agent its inputs, and carrying out its effects.

use std::time::Instant;

use agent::changes::{Change, Kind};
use agent::{BridgeEvent, DiskEvent, Effect, Event, Refusal};
use futures_util::future::OptionFuture;

use super::handle::Running;
use super::host::Host;
use super::input::Input;
use super::netfilter::Netfilter;
use super::openflow::Connections;
use super::saved_facts::{FactsFile, report_stuck};
use super::services::Services;
use crate::journal::Journal;

pub(super) struct Daemon {
    pub running: Running,
    pub connections: Connections,
    /// On a connection that has ended a transaction is lost, and the agent hears of that end.
    pub database: Option<ovsdb::Client>,
    pub netfilter: Netfilter,
    pub host: Host,
    pub services: Services,
    pub facts_file: Option<FactsFile>,
    pub journal: Option<Journal>,
    pub refusal: Option<Refusal>,
}

impl Daemon {
    pub fn take(&mut self, input: Input) {
        match input {
            Input::Event(event) => {
                if let Event::Bridge(id, BridgeEvent::Closed { .. }) = event {
                    self.connections.disconnect(id);
                }
                self.running.handle(event);
            }
            Input::DatabaseConnected(client) => self.database = Some(client),
            Input::BridgeConnected(id, switch) => {
                self.running.handle(self.connections.connected(id, switch))
            }
            Input::Refused(refusal) => self.refusal = Some(refusal),
        }
    }

    pub fn take_message(&mut self, message: oslo::messaging::Event) {
        if let Some(event) = self.running.broker.as_ref().and_then(|it| it.read(message)) {
            self.services.names.hear(&event);
            self.running.handle(Event::Server(event));
        }
    }

    /// Lets the agent act, and returns when it wants to act again.
    pub async fn step(&mut self) -> Result<Option<Instant>, Refusal> {
        while self.refusal.is_none() {
            self.running.cx.now = Instant::now();
            self.running.agent.step(&mut self.running.cx);
            if !self.carry_out().await {
                break;
            }
        }
        self.refusal
            .take()
            .map_or(Ok(self.running.cx.next_wake_time()), Err)
    }

    pub async fn stop(mut self) {
        self.running.cx.now = Instant::now();
        self.running.agent.stop(&mut self.running.cx);
        self.running
            .cx
            .record(Change::new(Kind::Stop, "Ferrule stopped"));
        self.carry_out().await;
        let recording = OptionFuture::from(self.journal.map(Journal::finish));
        let saving = OptionFuture::from(self.facts_file.map(FactsFile::finish));
        let leaving = OptionFuture::from(self.running.broker.as_ref().map(|it| it.bus.shutdown()));
        tokio::join!(saving, recording, leaving, self.netfilter.finish());
    }

    /// Returns whether an effect gave the agent more to act on.
    async fn carry_out(&mut self) -> bool {
        let mut has_news = false;
        for effect in std::mem::take(&mut self.running.cx.effects) {
            match effect {
                Effect::Transact(transaction) => {
                    if let Some(client) = &self.database {
                        client.submit(transaction);
                    }
                }
                Effect::Dump(id) => self.connections.dump(id),
                Effect::Commit(id, changes) => self.connections.commit(id, changes),
                Effect::FlushZone(id, zone) => self.connections.flush_zone(id, zone),
                Effect::ChangeMeters(id, changes) => self.connections.change_meters(id, changes),
                Effect::Disconnect(id) => self.connections.disconnect(id),
                Effect::Call(id, request) => {
                    if let Some(broker) = &self.running.broker {
                        broker.call(id, request);
                    }
                }
                Effect::Subscribe(topics) => {
                    if let Some(broker) = &self.running.broker {
                        broker.subscribe(topics);
                    }
                }
                Effect::Netfilter(request) => self.netfilter.submit(request),
                Effect::Host(request) => self.host.submit(request),
                Effect::Serve(changes) => self.services.table.apply(changes),
                Effect::SaveFacts(facts) => {
                    if let Some(file) = &self.facts_file {
                        file.save(*facts);
                    }
                }
                Effect::ForgetFacts => {
                    if let Some(file) = &self.facts_file
                        && let Err(error) = file.forget().await
                    {
                        report_stuck(&error);
                        self.running.handle(Event::Disk(DiskEvent::Stuck));
                        has_news = true;
                    }
                }
                Effect::Record(change) => {
                    if let Some(journal) = &mut self.journal {
                        journal.record(*change);
                    }
                }
                Effect::Stop(refusal) => {
                    self.refusal = Some(refusal);
                    break;
                }
            }
        }
        has_news
    }
}
