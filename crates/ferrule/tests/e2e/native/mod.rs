//! What is special to the native firewall. The policy itself is tested under both drivers in `firewall`.

mod restarts;
mod snooping;
mod switching;

use lab::{Agent, Cloud, HostBuilder};

pub fn tests() -> Vec<lab::Test> {
    [restarts::tests(), snooping::tests(), switching::tests()]
        .into_iter()
        .flatten()
        .collect()
}

fn host(cloud: &Cloud, agent: Agent) -> HostBuilder<'_> {
    cloud
        .host(agent)
        .set("securitygroup", "firewall_driver", "openvswitch")
}
