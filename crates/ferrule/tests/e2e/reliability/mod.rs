//! The promises of docs/dev/reliability.md, each under continuous traffic.

mod bad_data;
mod drift;
mod full_host;
mod guard;
mod isolation;
mod kills;
mod migration;
mod outages;
mod reboots;
mod scene;
mod starts;
mod support;
mod takeover;
mod traffic;

pub use self::scene::wait_for_entry;

pub fn tests() -> Vec<lab::Test> {
    [
        takeover::tests(),
        kills::tests(),
        guard::tests(),
        starts::tests(),
        isolation::tests(),
        migration::tests(),
        bad_data::tests(),
        drift::tests(),
        outages::tests(),
        reboots::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
