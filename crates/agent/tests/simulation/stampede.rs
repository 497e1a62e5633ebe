//! A thousand agents that return from one outage in the same instant.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::world::{Driver, Service, Setup, World};

const AGENTS: u64 = 1000;
const SECOND: Duration = Duration::from_secs(1);

/// Counts calls by their method and their second.
#[derive(Default)]
struct Load(BTreeMap<(&'static str, u64), u64>);

impl Load {
    fn add(&mut self, world: &mut World, from: Duration) {
        for (time, method) in world
            .record
            .calls
            .drain(..)
            .filter(|(time, _)| *time >= from)
        {
            for method in [method, "all"] {
                *self.0.entry((method, (time - from).as_secs())).or_default() += 1;
            }
        }
    }

    /// The calls in all, and in the busiest second.
    fn of(&self, method: &str) -> (u64, u64) {
        let counts = self
            .0
            .iter()
            .filter(|((other, _), _)| *other == method)
            .map(|(_, count)| *count);
        (counts.clone().sum(), counts.max().unwrap_or(0))
    }
}

#[test]
fn a_thousand_agents_spread_their_calls_after_an_outage() {
    let setup = Setup::new(Driver::Native, true);
    let (mut resyncs, mut retries) = (Load::default(), Load::default());
    // Every agent starts on a copy of one wired host, which spares it the wiring.
    let wired = World::with_one_guest(0, setup);
    for seed in 0..AGENTS {
        let mut world = wired.without_agent();
        world.rng.seed(seed);
        let delay = SECOND * world.rng.u32(..30);
        world.after(delay, World::start_agent);
        world.run(40 * SECOND);
        world.outage(Service::Broker, 40 * SECOND);
        world.run(40 * SECOND);
        let back = world.now;
        world.connect_broker();
        world.run(35 * SECOND);
        resyncs.add(&mut world, back);

        // Then all need the server at once, and it fails every call.
        world.weather.server_is_down = true;
        world.unplug(0);
        let settled = world.now + 15 * SECOND;
        world.run(35 * SECOND);
        retries.add(&mut world, settled);
    }
    for method in [
        "all",
        "bulk_pull",
        "update_device_list",
        "report_state",
        "tunnel_sync",
    ] {
        println!(
            "{method}: (calls, busiest second) {:?} on return, {:?} in retries",
            resyncs.of(method),
            retries.of(method)
        );
    }
    let (pulls, busiest) = resyncs.of("bulk_pull");
    assert!(
        pulls >= 4 * AGENTS,
        "each agent pulls its port, group, network and members again"
    );
    assert!(
        busiest < pulls / 4,
        "{busiest} of {pulls} pulls come in one second"
    );
    let (reports, busiest) = resyncs.of("report_state");
    assert!(reports >= AGENTS, "each agent reports its state");
    assert!(
        busiest < AGENTS / 3,
        "{busiest} state reports come in one second"
    );
    let (refreshes, busiest) = resyncs.of("update_device_list");
    assert!(refreshes >= AGENTS, "each agent asks for its table again");
    assert!(
        busiest < AGENTS / 10,
        "{busiest} requests for a table come in one second"
    );
    let (calls, busiest) = retries.of("all");
    assert!(calls >= AGENTS, "each agent goes on trying");
    assert!(busiest < AGENTS / 2, "{busiest} retries come in one second");
}
