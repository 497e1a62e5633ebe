//! From OVSDB's rows, the bridges' flows and guests' IGMP and MLD to facts.

pub mod notice;
mod ports;
mod side_bridges;
pub mod snooping;
pub mod taps;

use neutron::api::Capabilities;

use ovsdb::{Changes, Replica, Update};
use plan::pipeline::integration::CANARY;
use plan::{BridgeId, Config, Fact};

use self::notice::{SwitchIdentity, SwitchNotice};
use self::ports::SwitchPorts;
use self::snooping::Snooper;
use self::snooping::digest::Digest;
use self::taps::FoundTaps;
use crate::mark::Mark;
use crate::messages::{Effect, Refusal};
use crate::options::Options;
use crate::report::{Link, LinkKind};
use crate::support::context::StepContext;
use crate::targets::flows::Flows;
use crate::targets::flows::bridge::{Dump, DumpReason};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Database {
    #[default]
    NeverSeen,
    Connected,
    Lost,
    /// The switch is not one to run on, and must not be written to.
    Refused,
}

#[derive(Default)]
pub(crate) struct Switch {
    pub database: Database,
    pub notices: Vec<SwitchNotice>,
    ports: SwitchPorts,
    snooper: Snooper,
    has_read_integration_bridge: bool,
    is_offloaded: bool,
}

impl Switch {
    pub fn replica(&self) -> &Replica {
        self.ports.replica()
    }

    pub fn knows_ports(&self) -> bool {
        matches!(self.database, Database::Connected | Database::Lost)
    }

    /// Whether no bridge may be written to until the integration bridge's flows are read. With no
    /// driver named, a firewall's flows there stop the agent. They also tell which ports are routers.
    pub fn awaits_integration_bridge(&self, config: &Config) -> bool {
        (config.firewall.noop_by_default || config.distributed_routing)
            && !self.has_read_integration_bridge
    }

    /// What the switch can do, while OVSDB is there.
    pub fn capabilities(&self) -> Option<impl Fn() -> Capabilities> {
        let root = self.replica().root()?;
        (self.database == Database::Connected).then_some(|| Capabilities {
            datapath_types: root.datapath_types.clone(),
            iface_types: root.iface_types.clone(),
        })
    }

    pub fn link(&self) -> Link {
        let version = self
            .replica()
            .root()
            .and_then(|root| root.ovs_version.as_ref());
        let detail = match (self.database, version) {
            (Database::Connected, Some(version)) => format!("Open vSwitch {version}"),
            (Database::Connected, None) => "connected".into(),
            (Database::Lost, _) => "the connection was lost".into(),
            (Database::NeverSeen | Database::Refused, _) => "not reached yet".into(),
        };
        Link {
            kind: LinkKind::Ovsdb,
            name: "ovsdb".into(),
            up: self.database == Database::Connected,
            detail,
            flows: None,
        }
    }

    /// `None` if the agent will not run on this switch.
    pub fn updated(
        &mut self,
        update: Update,
        options: &Options,
        cx: &mut StepContext,
    ) -> Option<Changes> {
        let config = &options.plan;
        let changes = self.ports.apply(update, config);
        if self.database == Database::NeverSeen {
            if let Some(refusal) = self.refusal(config) {
                self.refuse(refusal, cx);
                return None;
            }
            self.ports.inherit_ports();
            self.notices.push(SwitchNotice::Identified(
                self.identity(config, options.mark),
            ));
            let record = config.has_taas().then(|| taps::record(self.replica()));
            self.notices.extend(record.map(SwitchNotice::Taps));
        }
        if std::mem::replace(&mut self.database, Database::Connected) == Database::Lost {
            let back = FoundTaps::Database { is_lost: false };
            self.notices.push(SwitchNotice::Taps(back));
        }
        self.log_bridges(&changes, config);
        self.follow_offload(cx);
        if config.snoops() && !changes.is_empty() {
            self.snooper.observe(self.ports.replica(), config);
        }
        self.ports
            .publish_changed(changes.ports.clone(), config, cx);
        Some(changes)
    }

    pub fn database_lost(&mut self) {
        if std::mem::replace(&mut self.database, Database::Lost) != Database::Lost {
            let lost = FoundTaps::Database { is_lost: true };
            self.notices.push(SwitchNotice::Taps(lost));
        }
    }

    fn follow_offload(&mut self, cx: &mut StepContext) {
        let root = self.replica().root();
        let setting = root.and_then(|root| root.other_config.get("hw-offload"));
        let is_on = setting.is_some_and(|value| value.eq_ignore_ascii_case("true"));
        if std::mem::replace(&mut self.is_offloaded, is_on) != is_on {
            tracing::info!("Hardware offload is {}", if is_on { "on" } else { "off" });
            cx.learn(Fact::HardwareOffload(is_on));
        }
    }

    fn refuse(&mut self, refusal: Refusal, cx: &mut StepContext) {
        self.database = Database::Refused;
        cx.effects.push(Effect::Stop(refusal));
    }

    pub fn refusal(&self, config: &Config) -> Option<Refusal> {
        let replica = self.replica();
        let mut names = replica.ports().map(|(_, port)| port.name.as_str());
        if config.firewall.noop_by_default && names.any(plan::is_hybrid_plug) {
            return Some(Refusal::FirewallUnset("iptables_hybrid"));
        }
        // That bridge would go on translating local VLANs for their last networks.
        if let Some(tunnels) = &config.tunnels
            && let Some((port, _)) = replica.port_named(&tunnels.tunnel_patch)
            && let Some(bridge) = replica.bridge_of(port).and_then(|it| replica.bridge(it))
            && bridge.name != tunnels.bridge
        {
            return Some(Refusal::OldTunnelBridge {
                port: tunnels.tunnel_patch.clone(),
                bridge: bridge.name.clone(),
            });
        }
        let mut mappings = config.bridge_mappings.iter();
        let (physnet, bridge) =
            mappings.find(|(_, bridge)| replica.bridge_named(bridge).is_none())?;
        Some(Refusal::MissingBridge {
            physnet: physnet.clone(),
            bridge: bridge.clone(),
        })
    }

    fn identity(&self, config: &Config, mark: Option<Mark>) -> SwitchIdentity {
        let replica = self.replica();
        let bridge = replica.bridge_named(&config.integration_bridge);
        let controllers = bridge.iter().flat_map(|(_, bridge)| &bridge.controller);
        let probe = controllers
            .filter_map(|&uuid| replica.controller(uuid))
            .find(|controller| controller.target == config.controller_target)
            .and_then(|controller| controller.inactivity_probe);
        SwitchIdentity {
            system_id: replica
                .root()
                .and_then(|root| root.external_ids.get("system-id").cloned()),
            is_marked: mark
                .zip(probe)
                .is_some_and(|(mark, probe)| mark.is_on(probe)),
        }
    }

    fn log_bridges(&self, changes: &Changes, config: &Config) {
        for name in &changes.bridges {
            match (config.bridge_named(name), self.replica().bridge_named(name)) {
                (Some(BridgeId::Physical(_)), None) => {
                    tracing::error!(
                        "Physical bridge {name} is gone; its networks are cut off until it is created again"
                    );
                }
                (None, Some(_)) if plan::trunk::is_bridge(name) && !config.trunks => {
                    tracing::warn!(
                        "Bridge {name} belongs to a trunk, and [ovs] trunk_enabled is false: it is left as it is"
                    );
                }
                _ => {}
            }
        }
    }

    pub fn dumped(&mut self, dump: Dump, flows: &Flows, options: &Options, cx: &mut StepContext) {
        let config = &options.plan;
        let installed = || flows.installed_flows(dump.bridge);
        if dump.reason == DumpReason::Start {
            inherit_flows(dump.bridge, flows, config, cx);
            let found = taps::in_flows(dump.bridge, installed(), self.replica(), config);
            self.notices
                .extend(found.into_iter().map(SwitchNotice::Taps));
        }
        if dump.bridge != BridgeId::Integration {
            return;
        }
        let was_native = dump.reason == DumpReason::Start && dump.firewall == Some("openvswitch");
        self.ports
            .check_inherited_filters(installed(), was_native, config, cx);
        match dump.reason {
            DumpReason::Start => self.take_over(&dump, options, cx),
            DumpReason::Reconnection if !installed().any(|flow| flow.key.table == CANARY) => {
                tracing::warn!("Open vSwitch has lost its flows; restoring them");
                self.notices.push(SwitchNotice::Restarted);
            }
            DumpReason::Reconnection | DumpReason::Inspection => {}
        }
        if dump.is_empty {
            self.notices.push(SwitchNotice::Blank);
        }
    }

    /// Acts on what the integration bridge held before this agent wrote to it.
    fn take_over(&mut self, dump: &Dump, options: &Options, cx: &mut StepContext) {
        if options.plan.firewall.noop_by_default && !self.has_read_integration_bridge {
            if let Some(driver) = dump.firewall {
                return self.refuse(Refusal::FirewallUnset(driver), cx);
            }
            tracing::warn!(
                "No security group is enforced, since [securitygroup] firewall_driver is not set"
            );
        }
        self.has_read_integration_bridge = true;
        if options.drop_flows_on_start {
            self.notices.push(SwitchNotice::Blank);
        }
        if options.just_booted && dump.is_empty {
            cx.learn(Fact::ZonesUnused);
        }
    }

    pub fn snooped(&mut self, digest: Digest, config: &Config, cx: &StepContext) {
        if config.snoops() {
            self.snooper.hear(digest, cx.now);
        }
    }

    pub fn step(&mut self, flows: &Flows, config: &Config, cx: &mut StepContext) {
        self.ports.side_bridges.step(cx);
        if config.snoops() {
            let facts = self
                .snooper
                .step(flows.is_programmed(BridgeId::Integration), cx);
            cx.facts.extend(facts);
        }
    }

    /// Not while ovs-vswitchd may have a link that is no longer in the database.
    pub fn can_replay(&self) -> bool {
        !self.ports.has_vanishing_link()
    }

    /// Gives a new planner the switch as a restart would find it.
    pub fn replay(&mut self, flows: &Flows, config: &Config, cx: &mut StepContext) {
        cx.learn(Fact::HardwareOffload(self.is_offloaded));
        self.ports.replay(config, cx);
        for bridge in flows.dumped_bridges() {
            inherit_flows(bridge, flows, config, cx);
            if bridge == BridgeId::Integration {
                self.ports.check_inherited_filters(
                    flows.installed_flows(bridge),
                    false,
                    config,
                    cx,
                );
            }
        }
        if config.snoops() {
            self.snooper.observe(self.ports.replica(), config);
            self.snooper.replay();
        } else {
            self.snooper = Snooper::default();
        }
    }
}

/// Tells the planner what an earlier agent's flows say, where it must know before the server has.
fn inherit_flows(bridge: BridgeId, flows: &Flows, config: &Config, cx: &mut StepContext) {
    let installed = flows.installed_flows(bridge);
    match bridge {
        BridgeId::Integration if config.distributed_routing => {
            cx.learn(plan::inherited_routing(installed))
        }
        BridgeId::Tunnel => cx.learn(Fact::InheritedTunnelFlows(installed.collect())),
        _ => {}
    }
}
