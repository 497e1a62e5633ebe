//! The agent's configuration, read from text as the daemon reads it.

use std::rc::Rc;

use agent::{Mark, Options};
use ferrule::settings::ConfigArgs;
use ferrule::settings::Settings;
use oslo::config::{Argument, Environment};

use super::PHYSICAL;
use crate::models::cloud::{HERE, PHYSNET};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Native,
    Hybrid,
    Noop,
}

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
    /// `more` is further configuration, with its sections.
    pub fn new(driver: Driver, l2_population: bool, more: &str) -> Self {
        let firewall_driver = match driver {
            Driver::Native => "openvswitch",
            Driver::Hybrid => "iptables_hybrid",
            Driver::Noop => "noop",
        };
        let lines = format!("firewall_driver = {firewall_driver}\n{more}");
        Self::with_firewall(driver, l2_population, &lines)
    }

    pub fn with_features(
        driver: Driver,
        l2_population: bool,
        features: Features,
        more: &str,
    ) -> Self {
        tracing::info!("{features:?}");
        let mut lines = more.to_owned();
        if features.qos {
            lines += "[agent]\nextensions = qos\n";
        }
        if features.meter_bandwidth {
            lines += "[ovs]\nqos_meter_bandwidth = true\n";
        }
        if features.distributed_routing {
            lines += "[agent]\nenable_distributed_routing = true\n";
        }
        Self {
            features,
            ..Self::new(driver, l2_population, &lines)
        }
    }

    /// `lines` follow `[securitygroup]`, and come to `driver`.
    pub fn with_firewall(driver: Driver, l2_population: bool, lines: &str) -> Self {
        let text = format!(
            "[DEFAULT]\nhost = {}\n\
             [ovs]\nlocal_ip = {}\nbridge_mappings = {PHYSNET}:{PHYSICAL}\n\
             [agent]\ntunnel_types = vxlan\nl2_population = {l2_population}\narp_responder = {l2_population}\n\
             [securitygroup]\n{lines}\n",
            HERE.name(),
            HERE.address(),
        );
        tracing::info!("the configuration is {text:?}");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let arguments = vec![Argument::File(file.path().into())];
        let settings = Settings::load_in(&ConfigArgs { arguments }, &Environment::default());
        let settings = settings.unwrap_or_else(|error| panic!("{error}"));
        let options = Options {
            mark: Some(Mark::new(7)),
            ..settings.agent
        };
        Self {
            driver,
            l2_population,
            features: Features::default(),
            options: options.into(),
        }
    }
}
