//! Prometheus metrics. Like the log, they are written from anywhere and read by no decision.

use std::sync::LazyLock;
use std::time::Duration;

use model::DropReason;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use strum::VariantArray;

use crate::health::Health;
use crate::report::Status;

const SECONDS: [f64; 14] = [
    0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
];

static EVENTS: LazyLock<Events> = LazyLock::new(Events::new);

struct Events {
    registry: Registry,
    wiring: Histogram,
    calls: HistogramVec,
    call_errors: IntCounterVec,
    resyncs: IntCounterVec,
    repairs: IntCounter,
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let added =
        metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric));
    added.expect("the names of metrics are constants, valid and distinct")
}

impl Events {
    fn new() -> Self {
        let registry = Registry::new();
        let timing = |name, help| HistogramOpts::new(name, help).buckets(SECONDS.into());
        let counters = |name, help, label| IntCounterVec::new(Opts::new(name, help), &[label]);
        let wiring = timing(
            "ferrule_port_wiring_seconds",
            "From a port having an ofport to its being up.",
        );
        let calls = timing(
            "ferrule_rpc_duration_seconds",
            "Calls to the Neutron server.",
        );
        let call_errors = counters("ferrule_rpc_errors_total", "Calls that failed.", "method");
        let resyncs = counters(
            "ferrule_resyncs_total",
            "Times that everything was pulled again.",
            "cause",
        );
        let repairs = IntCounter::new(
            "ferrule_repairs_total",
            "Findings of drift that were repaired.",
        );
        let events = Self {
            wiring: add(&registry, Histogram::with_opts(wiring)),
            calls: add(&registry, HistogramVec::new(calls, &["method"])),
            call_errors: add(&registry, call_errors),
            resyncs: add(&registry, resyncs),
            repairs: add(&registry, repairs),
            registry,
        };
        // `increase` misses a series's first step unless it has seen the zero.
        for cause in [GAP, AUDIT] {
            events.resyncs.with_label_values(&[cause]).reset();
        }
        events
    }
}

const GAP: &str = "gap";
const AUDIT: &str = "audit";

pub fn port_wired(took: Duration) {
    EVENTS.wiring.observe(took.as_secs_f64());
}

pub fn call_ended(method: &str, took: Duration, failed: bool) {
    (EVENTS.calls.with_label_values(&[method])).observe(took.as_secs_f64());
    (EVENTS.call_errors.with_label_values(&[method])).inc_by(failed.into());
}

pub fn resynced_after_gap() {
    EVENTS.resyncs.with_label_values(&[GAP]).inc();
}

pub fn audited() {
    EVENTS.resyncs.with_label_values(&[AUDIT]).inc();
}

pub fn repaired() {
    EVENTS.repairs.inc();
}

/// All metrics, with those that `now` has, in Prometheus's text format.
pub fn render(status: &Status, now: Registry) -> prometheus::Result<String> {
    let gauge = |name, help, value: usize| add(&now, IntGauge::new(name, help)).set(value as i64);
    gauge(
        "ferrule_ready",
        "Whether nothing is awaited.",
        status.ready.into(),
    );
    gauge(
        "ferrule_repairs_paused",
        "Whether repairs are paused.",
        status.paused_seconds.is_some().into(),
    );
    gauge(
        "ferrule_networks",
        "Segments with a local VLAN.",
        status.networks,
    );
    gauge("ferrule_tunnels", "Tunnel ports.", status.tunnels);
    let gauges = |name, help, label| labelled_gauge(&now, name, help, label);
    gauges("ferrule_build_info", "The agent's version.", "version")(&status.version, 1);
    let ports = gauges("ferrule_ports", "Neutron ports on the switch.", "state");
    ports("up", status.ports.up);
    ports("waiting", status.ports.waiting);
    ports("down", status.ports.down);
    let links = gauges(
        "ferrule_link_up",
        "Whether OVSDB, a bridge, the broker or the server answers.",
        "link",
    );
    let flows = gauges("ferrule_flows", "Flows that the agent manages.", "bridge");
    for link in &status.links {
        links(&link.name, link.up.into());
        link.flows.inspect(|&count| flows(&link.name, count));
    }
    gauges("ferrule_firewall_info", "The firewall driver.", "driver")(&status.firewall, 1);
    add_health(&now, &status.health);
    TextEncoder::new().encode_to_string(&[now.gather(), EVENTS.registry.gather()].concat())
}

/// Returns what sets it for one value of the label.
fn labelled_gauge(
    registry: &Registry,
    name: &str,
    help: &str,
    label: &str,
) -> impl Fn(&str, usize) + use<> {
    let gauges = add(registry, IntGaugeVec::new(Opts::new(name, help), &[label]));
    move |label, value| gauges.with_label_values(&[label]).set(value as i64)
}

fn add_health(now: &Registry, health: &Health) {
    let gauges = |name, help, label| labelled_gauge(now, name, help, label);
    let up = gauges(
        "ferrule_uplink_up",
        "Whether an uplink has a link.",
        "uplink",
    );
    let networks = gauges(
        "ferrule_uplink_networks",
        "The networks that use it.",
        "uplink",
    );
    let mtu = gauges("ferrule_uplink_mtu_bytes", "Its MTU.", "uplink");
    let needed = gauges(
        "ferrule_uplink_needed_mtu_bytes",
        "What its largest network needs.",
        "uplink",
    );
    for uplink in &health.uplinks {
        up(&uplink.name, uplink.up.into());
        networks(&uplink.name, uplink.networks);
        uplink.mtu.inspect(|&it| mtu(&uplink.name, it as usize));
        uplink
            .needed_mtu
            .inspect(|&it| needed(&uplink.name, it as usize));
    }
    let silent = IntGauge::new(
        "ferrule_silent_tunnels",
        "Tunnels that are sent to, and from which nothing comes.",
    );
    add(now, silent).set(health.silent_tunnels.len() as i64);
    let entries = gauges("ferrule_conntrack_entries", "Tracked connections.", "table");
    let limit = gauges(
        "ferrule_conntrack_limit",
        "The most that the table holds.",
        "table",
    );
    for table in &health.conntrack {
        entries(&table.table.to_string(), table.entries as usize);
        limit(&table.table.to_string(), table.limit as usize);
    }
    let closed = gauges("ferrule_closed_ports", "Ports that are down.", "reason");
    (health.closed_ports.iter()).for_each(|(reason, &count)| closed(reason, count));
    let foreign = gauges(
        "ferrule_foreign_flows",
        "Flows that someone else added.",
        "bridge",
    );
    (health.foreign_flows.iter()).for_each(|(bridge, &count)| foreign(bridge, count));
    let drops = Opts::new(
        "ferrule_dropped_packets_total",
        "Packets that ports' filters dropped.",
    );
    let drops = add(now, IntCounterVec::new(drops, &["reason"]));
    for reason in DropReason::VARIANTS {
        let count = health.drops.get(reason).copied().unwrap_or_default();
        drops.with_label_values(&[reason.to_string()]).inc_by(count);
    }
}
