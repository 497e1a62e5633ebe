//! The agent among other hosts: the server, the broker, network types and tunnels.

mod broker;
mod cleanup;
mod failover;
mod l2population;
mod mesh;
mod registration;
mod segmentation;
pub mod support;
mod tunnel_options;
mod types;
mod underlay;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        broker::tests(),
        mesh::tests(),
        types::tests(),
        cleanup::tests(),
        failover::tests(),
        l2population::tests(),
        registration::tests(),
        segmentation::tests(),
        tunnel_options::tests(),
    ];
    topics.into_iter().flatten().collect()
}
