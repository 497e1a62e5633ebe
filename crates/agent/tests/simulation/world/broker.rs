//! Between the agent and the server: casts and calls, and all that can befall them.

use std::time::Duration;

use agent::{CallError, CallId, Event, ServerEvent};
use neutron::api::{Filter, Reply, Request};
use neutron::{Notification, Objects, topics};

use super::{Link, Service, World};
use crate::models::server::Cast;
use crate::models::trunks;

const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Fault {
    Failed,
    Lost,
    /// Perhaps when the agent has given up.
    HandledLate,
    /// With what was true at once.
    AnsweredLate,
}

impl World {
    pub fn connect_broker(&mut self) {
        if self.process().broker.is_none() && !self.is_out(Service::Broker) {
            tracing::debug!("the broker is connected");
            self.process().broker = Some(self.open());
            self.tell(Event::Server(ServerEvent::Connected));
        }
    }

    pub(super) fn lose_broker(&mut self) {
        let Some(link) = self
            .process
            .as_mut()
            .and_then(|process| process.broker.take())
        else {
            return;
        };
        self.hang_up(link, Event::Server(ServerEvent::Disconnected));
        for call in Vec::from_iter(self.process().calls.keys().copied()) {
            self.give_up(call, Duration::ZERO);
        }
    }

    pub(super) fn send_casts(&mut self) {
        for cast in std::mem::take(&mut self.server.outbox) {
            let Some(process) = &self.process else { return };
            let is_push = cast.method == "push";
            let is_subscribed = !is_push
                || process.topics.contains(&cast.topic)
                || trunks::TOPICS.contains(&cast.topic.as_str());
            let (Some(link), true) = (process.broker, is_subscribed) else {
                continue;
            };
            // The mesh's announcements have no revisions and no audit, so they fail only with the broker.
            if [topics::TUNNEL_UPDATE, topics::TUNNEL_DELETE].contains(&cast.topic.as_str()) {
                self.enqueue(link, "mesh".into(), cast);
                continue;
            }
            let weather = self.weather;
            let (lost, reordered, repeated) = (
                self.chance(weather.lost),
                self.chance(weather.reordered),
                self.chance(weather.repeated),
            );
            self.record.needs_audit |= lost || (!is_push && (reordered || repeated));
            if repeated || (reordered && !lost) {
                let delay = self.up_to(10_000);
                self.deliver(link, delay, cast.clone());
            }
            if lost {
                tracing::debug!("lost: {}", cast.summary());
            } else if !reordered {
                self.enqueue(link, format!("{} {}", cast.topic, cast.to_host), cast);
            }
        }
    }

    fn enqueue(&mut self, link: Link, queue: String, cast: Cast) {
        let (now, earliest) = (self.now, self.now + self.latency());
        let last = self.process().queues.entry(queue).or_default();
        *last = earliest.max(*last);
        let delay = *last - now;
        self.deliver(link, delay, cast);
    }

    fn deliver(&mut self, link: Link, delay: Duration, cast: Cast) {
        self.after(delay, move |world| {
            if world.is_open(link) {
                tracing::debug!("the agent hears {}", cast.summary());
                let notification = cast.read();
                if let Notification::Push(objects) = &notification {
                    world.note_heard(objects);
                }
                world.tell(Event::Server(ServerEvent::Notified(notification, None)));
            }
        });
    }

    fn note_heard(&mut self, objects: &Objects) {
        self.process()
            .heard_of
            .extend(objects.0.iter().map(|object| object.id));
    }

    pub(super) fn call(&mut self, purpose: CallId, request: Request) {
        let call = self.serial();
        self.process().calls.insert(call, purpose);
        if !matches!(request, Request::ReportState(_)) {
            tracing::debug!("the agent makes call {call}: {request:?}");
        }
        if let Request::UpdateDevices { up, down, .. } = &request {
            let ports = up
                .iter()
                .map(|id| (id, true))
                .chain(down.iter().map(|id| (id, false)));
            self.record
                .reported
                .extend(ports.map(|(id, up)| (id.0.as_u64_pair().1, up)));
        }
        let Some(link) = self.process().broker else {
            return self.give_up(call, Duration::ZERO);
        };
        self.record.calls.push((self.now, request.method()));

        let faults = [
            Fault::Failed,
            Fault::Lost,
            Fault::HandledLate,
            Fault::AnsweredLate,
        ];
        let fault = self
            .chance(self.weather.failed_calls)
            .then(|| faults[self.rng.usize(..faults.len())]);
        let is_unpullable = matches!(&request, Request::Pull { filter: Filter::Ids(ids), .. }
            if self.defects.unpullable.is_some_and(|id| ids.contains(&id)));
        let fault = (self.weather.server_is_down || is_unpullable)
            .then_some(Fault::Failed)
            .or(self.weather.server_is_silent.then_some(Fault::Lost))
            .or(fault);
        let mut delay = self.latency();
        match fault {
            Some(Fault::Failed) => {
                return self.after(delay, move |world| {
                    world.answer(call, Err(CallError::Failed("a deadlock".into())))
                });
            }
            Some(Fault::Lost) => return self.give_up(call, CALL_TIMEOUT),
            Some(Fault::HandledLate) => {
                delay = CALL_TIMEOUT.mul_f32(1.2 * self.rng.f32());
                self.give_up(call, CALL_TIMEOUT);
            }
            _ => {}
        }
        self.after(delay, move |world| {
            // Nothing tells of a trunk's status, so nobody learns of a write that nobody waits for.
            let is_awaited =
                (world.process.as_ref()).is_some_and(|it| it.calls.contains_key(&call));
            world.record.needs_audit |= !is_awaited && matches!(request, Request::Trunk(_));
            let reply = world.server.answer(&request);
            let objects = reply.as_array().map_or(0, Vec::len);
            if (world.defects.largest_answer).is_some_and(|largest| objects > largest) {
                return world.give_up(call, CALL_TIMEOUT);
            }
            let reply = serde_json::value::to_raw_value(&reply).unwrap();
            let reply = request
                .read_reply(&reply)
                .expect("the agent reads every answer");
            let delay = match fault {
                Some(Fault::AnsweredLate) => world.up_to(50_000),
                _ => world.latency(),
            };
            world.after(delay, move |world| {
                if world.is_open(link) {
                    world.answer(call, Ok(reply));
                }
            });
        });
    }

    fn give_up(&mut self, call: u64, delay: Duration) {
        self.after(delay, move |world| {
            let error = match delay {
                Duration::ZERO => CallError::Unanswered("there is no connection".into()),
                _ => CallError::TimedOut,
            };
            world.answer(call, Err(error))
        });
    }

    fn answer(&mut self, call: u64, result: Result<Reply, CallError>) {
        let Some(purpose) = self
            .process
            .as_mut()
            .and_then(|process| process.calls.remove(&call))
        else {
            return;
        };
        match &result {
            Ok(Reply::State(_)) => {}
            Ok(Reply::Objects(objects)) => {
                self.note_heard(objects);
                let revisions = objects.0.iter().map(|object| {
                    format!("{:.8} revision {}", object.id.to_string(), object.revision)
                });
                tracing::debug!("call {call} is answered: {:?}", Vec::from_iter(revisions));
            }
            other => tracing::debug!("call {call} is answered: {other:?}"),
        }
        self.tell(Event::Server(ServerEvent::Answered(purpose, result)));
    }
}
