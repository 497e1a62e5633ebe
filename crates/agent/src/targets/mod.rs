//! Targets: bringing flows, OVSDB, iptables and the host's devices to the plan.

pub mod flows;
mod host;
pub mod iptables;
pub mod ovsdb;
pub mod services;
pub mod target;

use std::time::Duration;

use plan::{Fact, Generation, Planner};

use self::flows::Flows;
use self::host::Host;
use self::iptables::Iptables;
use self::ovsdb::Ovsdb;
use self::services::Services;
use self::target::{Inputs, Target};
use crate::options::Options;
use crate::sources::switch::{Database, Switch};
use crate::support::context::StepContext;

pub(crate) struct Targets {
    pub flows: Flows,
    pub iptables: Iptables,
    pub ovsdb: Ovsdb,
    pub host: Host,
    services: Services,
    /// The newest generation that iptables and every bridge that does not lag have.
    pub installed: Generation,
}

impl Targets {
    pub fn new(options: &Options) -> Self {
        Self {
            flows: Flows::new(&options.plan, options.drop_flows_on_start),
            iptables: Iptables::new(&options.plan),
            ovsdb: Ovsdb::new(&options.plan, options.mark),
            host: Host::new(),
            services: Services::default(),
            installed: Generation::default(),
        }
    }

    pub fn all(&mut self) -> [&mut dyn Target; 5] {
        [
            &mut self.flows,
            &mut self.iptables,
            &mut self.ovsdb,
            &mut self.host,
            &mut self.services,
        ]
    }

    /// Sends what differs: filters first, then what waits for them.
    pub fn step(
        &mut self,
        switch: &Switch,
        planned: Generation,
        planner: &Planner,
        cx: &mut StepContext,
    ) {
        if switch.database == Database::Refused {
            self.installed = Generation::default();
            return;
        }
        // Until the switch's ports are known, every rule in iptables would look abandoned.
        if switch.knows_ports() && self.iptables.enforce(planned, cx) {
            // It has closed ports, which are planned again before any flow is sent.
            return;
        }
        let replica = switch.replica();
        let mut inputs = Inputs {
            planner,
            replica: (switch.database == Database::Connected).then_some(replica),
            planned,
            installed: self.installed,
        };
        // A service knows a port before any flow sends it that port's packets.
        self.services.step(inputs, cx);
        if !switch.awaits_integration_bridge(planner.config()) {
            self.flows.step(inputs, cx);
        }
        let lags = self.flows.check_lags(replica, planner.config(), cx);
        if !lags.is_empty() {
            for (bridge, lag) in lags {
                self.ovsdb.set_lag(bridge, lag);
            }
            // Ports that need such a bridge are planned again before any tag is sent without it.
            cx.timer(Duration::ZERO);
            return;
        }
        let filtered = self.iptables.installed(planned);
        let (everywhere, but_for_lags) = self.flows.installed(replica);
        cx.learn(Fact::Installed(everywhere.min(filtered)));
        self.installed = but_for_lags.min(filtered);
        if self.installed > Generation::default() {
            self.flows.publish_fences(replica, planner.config(), cx);
        }
        inputs.installed = self.installed;
        self.ovsdb.step(inputs, cx);
        self.iptables.step(inputs, cx);
        self.host.step(inputs, cx);
    }
}
