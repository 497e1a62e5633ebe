//! The agent's options. What no test sets is as the daemon's defaults give it.

use std::rc::Rc;
use std::time::Duration;

use agent::{Mark, Options};
use model::TunnelType;
use plan::{Config, Extension, FirewallConfig, TunnelConfig};

use super::{INTEGRATION, PHYSICAL, TUNNELS};
use crate::models::cloud::{HERE, PHYSNET};

pub type Driver = plan::FirewallDriver;

/// What a seed turns on, in the agent and in the cloud.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    pub qos: bool,
    pub meter_bandwidth: bool,
    pub trunks: bool,
    pub distributed_routing: bool,
    pub ipv6: bool,
}

#[derive(Clone)]
pub struct Setup {
    pub driver: Driver,
    pub l2_population: bool,
    pub features: Features,
    pub options: Rc<Options>,
}

impl Setup {
    pub fn new(driver: Driver, l2_population: bool) -> Self {
        Self::with_features(driver, l2_population, Features::default())
    }

    pub fn with_features(driver: Driver, l2_population: bool, features: Features) -> Self {
        tracing::info!("{driver:?}, l2population: {l2_population}, {features:?}");
        let mut options = options(driver, l2_population);
        if features.qos {
            options.plan.extensions.insert(qos_extension());
        }
        options.plan.qos_meter_bandwidth = features.meter_bandwidth;
        options.plan.distributed_routing = features.distributed_routing;
        Self {
            driver,
            l2_population,
            features,
            options: options.into(),
        }
    }

    pub fn answers_arp(&self) -> bool {
        (self.options.plan.tunnels.as_ref()).is_some_and(|it| it.arp_responder)
    }

    pub fn with(mut self, edit: impl FnOnce(&mut Options)) -> Self {
        edit(Rc::make_mut(&mut self.options));
        self
    }
}

pub fn qos_extension() -> Extension {
    Extension::named("qos").unwrap()
}

fn options(driver: Driver, l2_population: bool) -> Options {
    let tunnels = TunnelConfig {
        bridge: TUNNELS.into(),
        integration_patch: "patch-tun".into(),
        tunnel_patch: "patch-int".into(),
        local_ip: HERE.address(),
        types: [TunnelType::Vxlan].into(),
        vxlan_udp_port: 4789,
        dont_fragment: true,
        checksum: false,
        dscp: None,
        l2_population,
        arp_responder: l2_population,
    };
    let firewall = FirewallConfig {
        driver,
        security_groups: true,
        native_stateless: true,
        ipset: true,
        prevent_arp_spoofing: true,
        ..FirewallConfig::default()
    };
    Options {
        host: HERE.name(),
        plan: Config {
            integration_bridge: INTEGRATION.into(),
            bridge_mappings: [(PHYSNET.into(), PHYSICAL.into())].into(),
            mac_table_size: 50_000,
            controller_target: "tcp:127.0.0.1:6633".into(),
            inactivity_probe: Duration::from_secs(10),
            local_ip: Some(HERE.address()),
            tunnels: Some(tunnels),
            firewall,
            trunks: true,
            ..Config::default()
        },
        drop_flows_on_start: false,
        report_interval: Some(Duration::from_secs(30)),
        log_agent_heartbeats: false,
        status_batch: 20,
        vhostuser_socket_dir: "/var/run/openvswitch".into(),
        // It only goes into state reports, which the server's model does not read.
        placement: neutron::Placement::default(),
        resync_window: Duration::from_secs(30),
        audit_interval: Duration::from_secs(1200),
        saved_facts_max_age: Duration::from_secs(3600),
        mark: Some(Mark::new(7)),
        just_booted: false,
    }
}
