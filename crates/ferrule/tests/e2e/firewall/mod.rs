//! What security groups mean, under both drivers.

mod changes;
mod connection;
mod delivery;
mod differential;
mod findings;
mod floods;
mod forwarding;
mod guard_cases;
mod guards;
mod link;
mod members;
mod messages;
mod migrated;
mod packet;
mod prefix;
mod random;
mod reference;
mod renumbering;
mod subnets;
pub mod support;
mod traffic;
mod wire;
mod world;

use anyhow::Result;
use lab::{Agent, Cloud, HostBuilder, Hypervisor, Test};

pub fn tests() -> Vec<Test> {
    let tests = [
        under_both(traffic::guests_talk_as_their_rules_allow),
        under_both(differential::verdicts_are_those_of_the_reference),
        under_both(changes::a_change_affects_only_what_it_names),
        under_both(guards::guests_cannot_lie_and_can_always_find_their_network),
        under_both(traffic::guests_without_rules_configure_themselves),
        under_both(members::only_present_members_are_admitted),
        under_both(members::thousands_of_members_come_and_go),
        under_both(renumbering::policy_follows_the_port),
        under_both(migrated::connections_survive_and_nothing_else_passes),
    ];
    let native_only = [
        Test::shared(traffic::stateless_groups_are_honoured_unless_turned_off),
        Test::shared(floods::a_broadcast_meets_the_rules_of_every_batch),
        Test::shared(forwarding::replies_reach_the_client_of_a_forwarded_connection),
    ];
    tests.into_iter().flatten().chain(native_only).collect()
}

fn under_both<F: Fn(&Cloud, Driver) -> Result<()> + Copy + Send + 'static>(body: F) -> [Test; 2] {
    let path = std::any::type_name::<F>();
    let name = path.split_once("::").map_or(path, |(_, name)| name);
    [(Driver::Native, "native"), (Driver::Hybrid, "hybrid")].map(|(driver, suffix)| {
        Test::shared(move |cloud| body(cloud, driver)).named(format!("{name}::{suffix}"))
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Driver {
    Native,
    Hybrid,
}

impl Driver {
    fn host(self, cloud: &Cloud, agent: Agent) -> HostBuilder<'_> {
        let name = match self {
            Self::Native => "openvswitch",
            Self::Hybrid => "iptables_hybrid",
        };
        cloud
            .host(agent)
            .set("securitygroup", "firewall_driver", name)
    }

    fn forget_connections(self, host: &Hypervisor) -> Result<()> {
        // A hybrid host has ports that flows filter too.
        if self == Self::Hybrid {
            host.run(&["conntrack", "--flush"])?;
        }
        host.switch().appctl(&["dpctl/flush-conntrack"]).map(drop)
    }

    /// The text of what the driver has installed for IPv4.
    fn filters(self, host: &Hypervisor) -> Result<String> {
        match self {
            Self::Native => host.flows("br-int"),
            Self::Hybrid => Ok(host.run(&["iptables-save"])? + &host.run(&["ipset", "save"])?),
        }
    }
}
