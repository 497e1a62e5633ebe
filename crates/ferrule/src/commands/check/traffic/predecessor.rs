//! The agent that filters the ports now, and how strictly.

use std::path::Path;

use model::PortId;
use plan::pipeline::integration::EGRESS_BASE;
use plan::{Enforcer, FirewallDriver};

use crate::admin::client;
use crate::admin::protocol::Request;
use crate::commands::check::takeover::was_ferrules;
use crate::settings::Settings;
use agent::report::{FirewallOptions, Flow, FlowFilter, Status};

pub(super) struct Predecessor<'a> {
    kind: Kind,
    driver: FirewallDriver,
    state_path: &'a Path,
}

enum Kind {
    Stock,
    /// A Ferrule that lets through what the stock agent does.
    Lenient,
    Strict(FirewallOptions),
}

impl<'a> Predecessor<'a> {
    /// `None` if it is a Ferrule that does not answer.
    pub fn find(settings: &'a Settings, replica: &ovsdb::Replica) -> Option<Self> {
        let state_path = &settings.state_path;
        let (kind, driver) = match client::exchange::<Status>(state_path, &Request::Status) {
            Ok(Ok(status)) => (
                status.firewall_options.map_or(Kind::Lenient, Kind::Strict),
                match status.firewall.as_str() {
                    "openvswitch" => FirewallDriver::Native,
                    "iptables_hybrid" => FirewallDriver::Hybrid,
                    _ => FirewallDriver::Noop,
                },
            ),
            _ if was_ferrules(settings, replica) => return None,
            // It has read the same files.
            _ => (Kind::Stock, settings.agent.plan.firewall.enforcer()),
        };
        Some(Self {
            kind,
            driver,
            state_path,
        })
    }

    /// Whether it filters an open port that `enforcer` is to filter.
    pub fn filters(&self, enforcer: Enforcer) -> bool {
        match (self.driver, &self.kind) {
            (FirewallDriver::Noop, _) => false,
            (FirewallDriver::Hybrid, Kind::Stock) => enforcer == Enforcer::Iptables,
            _ => true,
        }
    }

    /// Whether a port without a fixed address may send from any.
    pub fn frees_unaddressed(&self, enforcer: Enforcer) -> bool {
        !self.filters(enforcer)
            || matches!(
                (self.driver, &self.kind),
                (FirewallDriver::Hybrid, Kind::Stock)
            )
    }

    /// Whether it lets replies pass to and from a port whose groups are stateless.
    pub fn tracks(&self, port: PortId) -> bool {
        match (self.driver, &self.kind) {
            (FirewallDriver::Hybrid | FirewallDriver::Noop, _) => false,
            (_, Kind::Stock) => true,
            (_, Kind::Strict(options)) => !options.honor_stateless_groups,
            // It has the option too, and only its flows tell how that is set.
            (_, Kind::Lenient) => {
                let filter = FlowFilter::Port(port.to_string());
                let flows =
                    client::exchange::<Vec<Flow>>(self.state_path, &Request::Flows { filter });
                let tracks = |it: &Flow| it.table == EGRESS_BASE && it.flow.contains("zone=NXM");
                !matches!(flows, Ok(Ok(flows)) if !flows.iter().any(tracks))
            }
        }
    }

    /// Whether a member's /0 address pair stands for every sender.
    pub fn opens_groups(&self) -> bool {
        self.driver == FirewallDriver::Hybrid && !matches!(self.kind, Kind::Strict(_))
    }

    /// Whether multicast for a port that flows are to filter already meets its rules.
    pub fn filters_multicast(&self) -> bool {
        match &self.kind {
            Kind::Strict(options) => options.filter_multicast,
            Kind::Stock | Kind::Lenient => self.driver == FirewallDriver::Hybrid,
        }
    }
}
