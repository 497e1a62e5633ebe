//! One host's side of the agent: its start, bridges, ports and restarts.

mod agent_restarts;
pub mod bridges;
mod database;
mod fdb;
mod libvirt;
mod local_vlans;
mod options;
mod pair;
mod ports;
mod reload;
mod server_away;
mod services;
mod signals;
mod spoofing;
mod startup;
mod switch_restarts;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        agent_restarts::tests(),
        bridges::tests(),
        libvirt::tests(),
        database::tests(),
        fdb::tests(),
        local_vlans::tests(),
        options::tests(),
        ports::tests(),
        reload::tests(),
        server_away::tests(),
        services::tests(),
        signals::tests(),
        spoofing::tests(),
        startup::tests(),
        switch_restarts::tests(),
    ];
    topics.into_iter().flatten().collect()
}
