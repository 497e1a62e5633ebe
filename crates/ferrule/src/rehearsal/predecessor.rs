//! The agent that filters the ports now, and how strictly.

use std::path::Path;

use model::PortId;
use ovsdb::{Controller, Replica};
use plan::pipeline::integration::EGRESS_BASE;
use plan::{Enforcer, FirewallDriver};

use crate::admin::client;
use crate::admin::protocol::Request;
use crate::daemon::netfilter;
use crate::settings::Settings;
use agent::Mark;
use agent::report::{FirewallOptions, Flow, FlowFilter, Status};

pub(crate) struct Predecessor<'a> {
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

/// Whether a Ferrule that saves facts was the last agent on this switch.
pub(crate) fn was_ferrules(settings: &Settings, replica: &Replica) -> bool {
    let mut probes = controllers(settings, replica).filter_map(|it| it.inactivity_probe);
    probes.any(Mark::is_any_on)
}

/// Those of the integration bridge.
pub(crate) fn controllers<'a>(
    settings: &Settings,
    replica: &'a Replica,
) -> impl Iterator<Item = &'a Controller> + use<'a> {
    let bridge = replica.bridge_named(&settings.agent.plan.integration_bridge);
    let rows = bridge.into_iter().flat_map(|(_, it)| &it.controller);
    rows.filter_map(|&uuid| replica.controller(uuid))
}

/// A host without security groups need not have iptables, or give the right to read it.
async fn iptables_filters(settings: &Settings) -> bool {
    let read = async { netfilter::client(settings).ok()?.read().await.ok() }.await;
    read.is_some_and(|rules| rules.guarded().into_values().any(|is_filtered| is_filtered))
}

impl<'a> Predecessor<'a> {
    /// `None` if it is a Ferrule that does not answer.
    pub async fn find(settings: &'a Settings, replica: &Replica) -> Option<Self> {
        let state_path = &settings.state_path;
        match client::exchange::<Status>(state_path, &Request::Status) {
            Ok(Ok(status)) if !status.takeover_pending => Some(Self {
                kind: status.firewall_options.map_or(Kind::Lenient, Kind::Strict),
                driver: match status.firewall.as_str() {
                    "openvswitch" => FirewallDriver::Native,
                    "iptables_hybrid" => FirewallDriver::Hybrid,
                    _ => FirewallDriver::Noop,
                },
                state_path,
            }),
            _ if was_ferrules(settings, replica) => None,
            _ => Some(Self::stock(settings, replica, None).await),
        }
    }

    /// Where its flows cannot be read, the stock agent is taken to have read the same files.
    pub async fn stock(
        settings: &'a Settings,
        replica: &Replica,
        flows_filter: Option<bool>,
    ) -> Self {
        let own = settings.agent.plan.firewall.enforcer();
        let has_hybrid_plugs = (replica.ports()).any(|(_, it)| plan::is_hybrid_plug(&it.name));
        let driver = match (flows_filter, own) {
            (Some(true), _) => FirewallDriver::Native,
            (None, FirewallDriver::Native | FirewallDriver::Hybrid) => own,
            _ if !has_hybrid_plugs => FirewallDriver::Noop,
            // A site without security groups can have such plugs too.
            (_, FirewallDriver::Noop) if !iptables_filters(settings).await => FirewallDriver::Noop,
            _ => FirewallDriver::Hybrid,
        };
        Self {
            kind: Kind::Stock,
            driver,
            state_path: &settings.state_path,
        }
    }

    pub fn is_stock(&self) -> bool {
        matches!(self.kind, Kind::Stock)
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
