//! The agent against models of all that surrounds it, in virtual time: see docs/dev/simulation.md.

mod converged;
mod deadlines;
mod economy;
mod faults;
mod holds;
mod isolation;
mod migration;
mod models;
mod policy;
mod probe;
mod qos;
mod races;
mod regressions;
mod reloads;
mod routing;
mod stampede;
mod statuses;
mod steady;
mod story;
mod trunks;
mod users;
mod watch;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use tracing::Level;
use tracing_subscriber::fmt::format::Writer;

const FIXED_SEEDS: Range<u64> = 0..40;

fn number_from(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")),
    )
}

/// Runs a seed with its trace printed: the world's doings among the agent's own log.
fn replay(seed: u64) {
    world::CLOCK.take();
    let clock: fn(&mut Writer<'_>) -> std::fmt::Result =
        |writer| write!(writer, "{:9.4}", world::CLOCK.get().as_secs_f64());
    let level = if number_from("SIMULATION_DETAIL") > Some(0) {
        Level::TRACE
    } else {
        Level::DEBUG
    };
    let printer = tracing_subscriber::fmt()
        .with_test_writer()
        .with_timer(clock)
        .with_max_level(level);
    tracing::subscriber::with_default(printer.finish(), || story::run(seed));
}

#[test]
fn the_invariants_hold_through_random_use_and_faults() {
    if let Some(seed) = number_from("SIMULATION_SEED") {
        return replay(seed);
    }
    let seeds: Box<dyn Iterator<Item = u64>> = match number_from("SIMULATION_SECONDS") {
        Some(seconds) => {
            let end = Instant::now() + Duration::from_secs(seconds);
            Box::new((u64::from(fastrand::u32(..))..).take_while(move |_| Instant::now() < end))
        }
        None => Box::new(FIXED_SEEDS),
    };
    let (mut runs, mut passed, mut stopped, mut failed) = (0, 0, 0, Vec::new());
    let mut unexercised = BTreeSet::from_iter(
        [
            qos::EXERCISES,
            trunks::EXERCISES,
            routing::EXERCISES,
            reloads::EXERCISES,
            converged::IPV6_EXERCISES,
        ]
        .concat(),
    );
    for seed in seeds {
        runs += 1;
        match catch_unwind(|| story::run(seed)) {
            Ok(outcome) => {
                passed += outcome.passed;
                stopped += outcome.stopped;
                unexercised.retain(|what| !outcome.exercised.contains(what));
            }
            Err(_) => {
                println!("That was SIMULATION_SEED={seed}");
                failed.push(seed);
            }
        }
    }
    println!("{runs} seeds, in which {passed} probes passed and {stopped} were stopped");
    if let Some(&seed) = failed.first() {
        println!("The trace of seed {seed}:");
        let replayed = catch_unwind(|| replay(seed));
        assert!(
            replayed.is_err(),
            "seed {seed} failed only once, so something is not deterministic"
        );
        panic!("these seeds fail, and SIMULATION_SEED=N replays one: {failed:?}");
    }
    assert!(passed > 0 && stopped > 0, "the probes tell nothing");
    if number_from("SIMULATION_SECONDS").is_none() {
        assert!(
            unexercised.is_empty(),
            "no fixed seed tries {unexercised:?}"
        );
    }
}
