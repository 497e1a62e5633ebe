//! State reports, which keep the agent listed alive so that the server binds ports to it.

use std::collections::BTreeMap;
use std::time::Duration;

use neutron::api::{AgentStatus, Capabilities, Configurations, Reply, Request, StateReport};
use neutron::{ResourceType, Version, Versions};

use crate::messages::{CallError, CallId};
use crate::options::Options;
use crate::support::answer::Answer;
use crate::support::backoff::{Backoff, RetryPolicy};
use crate::support::context::{StepContext, Timer};

const RETRY: RetryPolicy = RetryPolicy::seconds(1.0, 10);
const RETURN_WINDOW: Duration = Duration::from_secs(5);
/// A short interval must not make a busy server look dead.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(10);

type VersionMap = BTreeMap<ResourceType, Version>;

/// What an answer to a report means for the rest of the agent.
pub(crate) struct HeartbeatOutcome {
    /// The server had given this agent up, or deleted it.
    pub forgotten: bool,
    pub versions_stored: bool,
}

#[derive(Default)]
pub(crate) struct Heartbeat {
    /// What the server last took with `start_flag`.
    registered: Option<Configurations>,
    stored_versions: VersionMap,
    in_flight: Option<(CallId, StateReport)>,
    next: Timer,
    /// The broker has come back since the last step.
    has_returned: bool,
    is_late: bool,
    /// The configuration has changed. Only `start_flag` has the server map segments and sync Placement.
    must_register: bool,
    backoff: Backoff,
    last_failure: Option<String>,
}

impl Heartbeat {
    /// Whether the server has this configuration's report, or none is to be sent.
    pub fn is_registered(&self, options: &Options) -> bool {
        (self.registered.is_some() && !self.must_register) || options.report_interval.is_none()
    }

    /// Whether the server answers, and what shows it.
    pub fn condition(&self, options: &Options) -> (bool, String) {
        match (&self.last_failure, options.report_interval) {
            (_, None) => (true, "state reports are off".into()),
            (Some(failure), _) => (false, format!("the state report failed: {failure}")),
            (None, _) if self.registered.is_some() => (true, "takes the state reports".into()),
            (None, _) => (false, "has not had a state report yet".into()),
        }
    }

    pub fn reset_backoff(&mut self) {
        self.has_returned = true;
    }

    /// The next report goes at once. The answer to one that is under way no longer counts.
    pub fn reload(&mut self, options: &Options) {
        self.must_register = self.registered != Some(configurations(options));
        self.in_flight = None;
        self.next.stop();
    }

    pub fn step(
        &mut self,
        options: &Options,
        versions: &Versions,
        devices: usize,
        capabilities: impl Fn() -> Capabilities,
        cx: &mut StepContext,
    ) {
        let (Some(interval), None) = (options.report_interval, &self.in_flight) else {
            return;
        };
        // After an outage every host's report is overdue, so they are spread.
        let is_failing = self.backoff.failures > 0;
        if std::mem::take(&mut self.has_returned) && (is_failing || self.next.has_expired(cx)) {
            self.is_late = true;
            self.next.stop();
            if self.registered.is_some() {
                self.next = cx.random_timer(Duration::ZERO, RETURN_WINDOW.min(interval));
            }
        }
        // The server tells all its workers of every map that it is sent, so only news is sent.
        let news = Some(versions.to_report()).filter(|versions| *versions != self.stored_versions);
        if self.next.is_running(cx) && (news.is_none() || is_failing) {
            return;
        }
        let report = StateReport {
            configurations: Configurations {
                devices,
                ovs_capabilities: capabilities(),
                ..configurations(options)
            },
            starting: !self.is_registered(options),
            versions: news.unwrap_or_default(),
            timeout: interval.max(SHORTEST_TIMEOUT),
        };
        // Hosts that were late together would otherwise stay in step for good.
        self.next = if std::mem::take(&mut self.is_late) || is_failing {
            cx.random_timer(Duration::ZERO, interval)
        } else {
            cx.timer(interval)
        };
        self.in_flight = Some((cx.call(Request::ReportState(report.clone().into())), report));
    }

    /// `None` unless this is the answer to a report, and the server took it.
    pub fn answered(
        &mut self,
        answer: &Answer,
        options: &Options,
        cx: &mut StepContext,
    ) -> Option<HeartbeatOutcome> {
        let (_, report) = self.in_flight.take_if(|(id, _)| *id == answer.id)?;
        let discarded = "the server discarded it as older than its own start; if this lasts, compare the clocks";
        let status = answer.read(Reply::try_as_state_ref);
        let status =
            match status.and_then(|status| status.ok_or(CallError::Failed(discarded.into()))) {
                Ok(status) => status,
                Err(error) => {
                    tracing::warn!("The state report failed: {error}");
                    self.last_failure = Some(error.to_string());
                    self.backoff.failed(RETRY, cx);
                    self.next = self.backoff.pause;
                    return None;
                }
            };
        self.backoff.reset();
        if self.last_failure.take().is_some() {
            tracing::info!("The Neutron server takes the state reports again");
        }
        let is_first = self.registered.is_none();
        if report.starting {
            tracing::info!("Registered with the Neutron server");
            self.registered = Some(configurations(options));
            self.must_register = false;
        }
        if status == AgentStatus::New {
            self.stored_versions.clear();
        }
        let versions_stored = !report.versions.is_empty();
        if versions_stored {
            self.stored_versions = report.versions;
        }
        Some(HeartbeatOutcome {
            forgotten: !is_first && status != AgentStatus::Alive,
            versions_stored,
        })
    }
}

fn configurations(options: &Options) -> Configurations {
    let (config, tunnels) = (&options.plan, options.plan.tunnels.as_ref());
    Configurations {
        bridge_mappings: config.bridge_mappings.clone(),
        integration_bridge: config.integration_bridge.clone(),
        tunnel_types: tunnels
            .iter()
            .flat_map(|tunnels| &tunnels.types)
            .copied()
            .collect(),
        tunneling_ip: config.local_ip,
        l2_population: config.l2_population(),
        arp_responder_enabled: tunnels.is_some_and(|tunnels| tunnels.arp_responder),
        enable_distributed_routing: config.distributed_routing,
        in_distributed_mode: config.distributed_routing,
        log_agent_heartbeats: options.log_agent_heartbeats,
        datapath_type: config.datapath_type.as_str().into(),
        vhostuser_socket_dir: options.vhostuser_socket_dir.clone(),
        ovs_hybrid_plug: config.firewall.driver == plan::FirewallDriver::Hybrid,
        extensions: config
            .extensions
            .iter()
            .map(|it| it.name().into())
            .collect(),
        baremetal_smartnic: config.smart_nic,
        implementation: "ferrule",
        implementation_version: env!("CARGO_PKG_VERSION"),
        placement: options.placement.clone(),
        ..Configurations::default()
    }
}
