//! Every exchange and queue, named and flagged as oslo.messaging does it. The broker refuses a
//! declaration that differs from an earlier one, so these must equal the server's.

use std::time::Duration;

use super::{Options, Queues, QuorumLimits, Route, envelope};

/// Outlasts a repair of the host, and bounds what one that is gone for good leaves on the broker.
const LASTING: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Topology {
    control_exchange: String,
    host: String,
    /// Outlives a connection, so that what is sent during a short gap waits in our queues.
    instance: String,
    transient_ttl: Option<Duration>,
    queues: Queues,
}

#[derive(Clone)]
pub(super) struct Exchange {
    pub name: String,
    pub role: Role,
    pub durable: bool,
    pub auto_delete: bool,
}

#[derive(Clone)]
pub(super) struct Queue {
    pub name: String,
    pub kind: QueueKind,
    pub role: Role,
    pub durable: bool,
    pub auto_delete: bool,
    /// How long the queue outlives its last consumer, or a stream keeps a message.
    pub lifetime: Option<Duration>,
    /// With its routing key. Every queue is also reached by name through the default exchange.
    pub binding: Option<(Exchange, String)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum QueueKind {
    Classic {
        mirrored: bool,
    },
    Quorum(QuorumLimits),
    /// One for all who listen, each at an offset of their own.
    Stream,
}

/// Which set of options shapes a queue or an exchange.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Topic,
    /// For replies and fanouts.
    Transient,
}

impl Queue {
    pub fn is_classic(&self) -> bool {
        matches!(self.kind, QueueKind::Classic { .. })
    }

    /// Whether nobody else reads it, so that we may empty and delete it.
    pub fn is_ours_alone(&self) -> bool {
        self.role == Role::Transient && self.kind != QueueKind::Stream
    }
}

impl Topology {
    pub fn new(options: &Options) -> Self {
        Self {
            control_exchange: options.control_exchange.clone(),
            host: options.host.clone(),
            instance: (options.queues.stable_name.clone()).unwrap_or_else(envelope::new_id),
            transient_ttl: Some(options.transient_queues_ttl).filter(|ttl| !ttl.is_zero()),
            queues: options.queues.clone(),
        }
    }

    pub fn control_exchange(&self) -> Exchange {
        Exchange {
            name: self.control_exchange.clone(),
            role: Role::Topic,
            durable: self.queues.durable || self.queues.quorum,
            auto_delete: self.queues.auto_delete,
        }
    }

    pub fn reply_queue(&self) -> Queue {
        self.transient(format!("reply_{}", self.instance), None)
    }

    pub fn request_queue(&self, topic: &str, route: Route) -> Queue {
        match route {
            Route::Topic => self.shared(topic.into()),
            Route::Host => self.shared(format!("{topic}.{}", self.host)),
            Route::Process => {
                let key = format!("{topic}.{}", self.host);
                let name = format!("{topic}_{}", self.instance);
                self.transient(name, Some((self.control_exchange(), key)))
            }
            Route::Fanout => self.fanout(topic),
            // No more durable than its exchange: a queue that is still there has kept its binding.
            Route::LastingFanout => {
                let exchange = self.fanout_exchange(topic);
                let name = format!("{}_ferrule:{}", exchange.name, self.host);
                Queue {
                    lifetime: Some(LASTING),
                    ..self.transient(name, Some((exchange, topic.into())))
                }
            }
        }
    }

    fn fanout_exchange(&self, topic: &str) -> Exchange {
        Exchange {
            name: format!("{topic}_fanout"),
            role: Role::Transient,
            durable: self.queues.transient_quorum,
            auto_delete: true,
        }
    }

    fn fanout(&self, topic: &str) -> Queue {
        let exchange = self.fanout_exchange(topic);
        let name = exchange.name.clone();
        let binding = Some((exchange, topic.into()));
        if self.queues.stream_fanout {
            Queue {
                kind: QueueKind::Stream,
                durable: true,
                ..self.transient(name, binding)
            }
        } else {
            self.transient(format!("{name}_{}", self.instance), binding)
        }
    }

    fn shared(&self, name: String) -> Queue {
        let exchange = self.control_exchange();
        Queue {
            kind: self.kind(self.queues.quorum),
            role: Role::Topic,
            durable: exchange.durable,
            auto_delete: exchange.auto_delete,
            lifetime: None,
            binding: Some((exchange, name.clone())),
            name,
        }
    }

    fn transient(&self, name: String, binding: Option<(Exchange, String)>) -> Queue {
        Queue {
            name,
            kind: self.kind(self.queues.transient_quorum),
            role: Role::Transient,
            durable: self.queues.transient_quorum,
            auto_delete: false,
            lifetime: self.transient_ttl,
            binding,
        }
    }

    fn kind(&self, quorum: bool) -> QueueKind {
        if quorum {
            QueueKind::Quorum(self.queues.quorum_limits)
        } else {
            QueueKind::Classic {
                mirrored: self.queues.mirrored,
            }
        }
    }
}
