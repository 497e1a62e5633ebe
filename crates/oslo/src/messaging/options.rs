//! Settings of the bus.

use std::time::Duration;

use super::TransportUrl;

/// How to reach the broker. The defaults are oslo.messaging's and Neutron's.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// `transport_url`. The bus ignores its query: the caller folds that into the other fields.
    pub url: TransportUrl,
    /// `control_exchange`.
    pub control_exchange: String,
    /// `host`: the name under which messages for this process alone arrive.
    pub host: String,
    /// `rpc_response_timeout`: where a method's adaptive timeout starts.
    pub response_timeout: Duration,
    /// `rpc_response_max_timeout`: where it stops growing.
    pub response_max_timeout: Duration,
    /// `heartbeat_timeout_threshold`; the broker's own is used if that is shorter, or this is zero.
    pub heartbeat_timeout: Duration,
    /// `rabbit_login_method`.
    pub login_method: LoginMethod,
    /// `rabbit_retry_interval`: the pause after every host has failed once.
    pub retry_interval: Duration,
    /// `rabbit_retry_backoff`: what each further round adds to that pause.
    pub retry_backoff: Duration,
    /// `rabbit_interval_max`: the longest pause.
    pub retry_interval_max: Duration,
    /// `kombu_reconnect_delay`: the pause after losing a connection.
    pub reconnect_delay: Duration,
    /// `kombu_reconnect_splay`: the most that chance adds to that pause.
    pub reconnect_splay: Duration,
    /// `kombu_failover_strategy`.
    pub failover: Failover,
    /// `rabbit_qos_prefetch_count`. Zero, unlimited in oslo, picks a built-in bound.
    pub prefetch_count: u16,
    /// `rabbit_transient_queues_ttl`: how long an abandoned fanout or reply queue lives; zero is
    /// for ever.
    pub transient_queues_ttl: Duration,
    pub queues: Queues,
    /// `ssl`, and the options that go with it.
    pub tls: Option<tls::Client>,
    /// How long one host may take to accept a connection, or to answer a request on it.
    pub connect_timeout: Duration,
    /// The longest time after which queues are bound again. The broker tells nobody that an exchange
    /// or a binding was deleted.
    pub rebind_interval: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let host = nix::unistd::gethostname().unwrap_or_else(|_| "localhost".into());
        Self {
            url: TransportUrl::default(),
            control_exchange: "neutron".into(),
            host: host.to_string_lossy().into_owned(),
            response_timeout: Duration::from_secs(60),
            response_max_timeout: Duration::from_secs(600),
            heartbeat_timeout: Duration::from_secs(60),
            login_method: LoginMethod::default(),
            retry_interval: Duration::from_secs(1),
            retry_backoff: Duration::from_secs(2),
            retry_interval_max: Duration::from_secs(30),
            reconnect_delay: Duration::from_secs(1),
            reconnect_splay: Duration::ZERO,
            failover: Failover::default(),
            prefetch_count: 0,
            transient_queues_ttl: Duration::from_secs(1800),
            queues: Queues::default(),
            tls: None,
            connect_timeout: Duration::from_secs(10),
            rebind_interval: Duration::from_secs(600),
        }
    }
}

/// The kinds of queue that the cloud uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Queues {
    /// `amqp_durable_queues`.
    pub durable: bool,
    /// `amqp_auto_delete`.
    pub auto_delete: bool,
    /// `rabbit_ha_queues`.
    pub mirrored: bool,
    /// `enable_cancel_on_failover`.
    pub cancel_on_failover: bool,
    /// `rabbit_quorum_queue`: for the queues of topics.
    pub quorum: bool,
    /// `rabbit_transient_quorum_queue`: for those of replies and fanouts.
    pub transient_quorum: bool,
    pub quorum_limits: QuorumLimits,
    /// `rabbit_stream_fanout`.
    pub stream_fanout: bool,
    /// With `use_queue_manager`, what ends the names of our own queues, in place of a random id.
    pub stable_name: Option<String>,
}

/// The `rabbit_quorum_*` options. Zero sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuorumLimits {
    pub deliveries: i64,
    pub messages_in_memory: i64,
    pub bytes_in_memory: i64,
}

/// The SASL mechanism that carries the user name and password.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoginMethod {
    #[default]
    AmqPlain,
    Plain,
    External,
    RabbitCrDemo,
}

/// The order in which hosts are tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Failover {
    /// Shuffled once, then always the next one.
    #[default]
    RoundRobin,
    /// Shuffled again for each round.
    Shuffle,
}
