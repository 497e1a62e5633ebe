//! The extensions that handle guests' packets, under Ferrule and under the stock agent.
//! docs/performance.md has the method.

mod leases;
mod log;
mod requests;

use anyhow::Result;
use lab::{Agent, Cloud};

/// The measures whose names hold any of the arguments, or else all.
fn main() -> Result<()> {
    type Measure = fn(&Cloud, Agent) -> Result<String>;
    let measures: [(&str, Measure); 4] = [
        ("log", |cloud, agent| {
            Ok(format!(
                "{:.0} events a second",
                log::events_a_second(cloud, agent)?
            ))
        }),
        ("dns", requests::dns),
        ("metadata", requests::metadata),
        ("leases", leases::measure),
    ];
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    let cloud = Cloud::start("bench", env!("CARGO_BIN_EXE_ferrule").as_ref())?;
    for (name, measure) in measures {
        for agent in [Agent::Ferrule, Agent::Stock] {
            let run = format!("{name}, {agent:?}");
            if wanted.is_empty() || wanted.iter().any(|it| run.contains(it)) {
                println!("{run}: {}", measure(&cloud, agent)?);
            }
        }
    }
    Ok(())
}
