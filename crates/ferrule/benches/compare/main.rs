//! `./dev bench`: Ferrule and the stock agent in turn, on one lab and the same work.
//! docs/performance.md has the method.

mod bill;
mod bus;
mod busy;
mod chart;
mod data_path;
mod heavy_groups;
mod heavy_tenant;
mod host;
mod large_cloud;
mod meter;
mod probe;
mod replay;
mod restarts;
mod results;
mod scene;
mod table;
mod tap;
mod targets;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use lab::{Agent, Cloud};
use results::{Recorder, Results, Work};
use scene::Scene;

#[derive(Parser)]
#[command(name = "./dev bench", bin_name = "./dev bench")]
/// Measures Ferrule beside the stock agent, and writes a table, JSON and a chart
struct Arguments {
    /// Fewer rounds, and only native-250 unless --work says otherwise
    #[arg(long)]
    quick: bool,
    /// Measure this agent alone
    #[arg(long, value_name = "AGENT")]
    only: Option<Agent>,
    /// Measure only this; may be repeated
    #[arg(long)]
    work: Vec<Work>,
    /// Take what is not measured now from an earlier results.json
    #[arg(long, value_name = "FILE")]
    beside: Option<PathBuf>,
    /// The program to measure, in place of this tree's own
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_ferrule"), hide_default_value = true)]
    ferrule: PathBuf,
    /// Where to write
    #[arg(long, value_name = "FOLDER", default_value = "target/bench")]
    out: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // Cargo starts a benchmark in its crate's folder.
    let out = lab::workspace().join(&arguments.out);
    let mut results = match &arguments.beside {
        Some(file) => Results::read(&lab::workspace().join(file))?,
        None => Results::default(),
    };
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let cloud = Cloud::start("bench", &lab::workspace().join(&arguments.ferrule))?;

    let (runs, start) = (runs(&arguments), Instant::now());
    for (number, &(work, agent)) in (1..).zip(&runs) {
        let (total, seconds) = (runs.len(), start.elapsed().as_secs());
        eprintln!("[{number}/{total}, {seconds} s] {work} under {agent:?}");
        let mut recorder = Recorder::new(work, agent, arguments.quick);
        let outcome = measure(&cloud, &mut recorder);
        // What was measured before a failure is kept.
        results.add(recorder.finish());
        results.write(&out.join("results.json"))?;
        fs::write(out.join("results.md"), table::render(&results))?;
        chart::draw(&results, &out.join("results.svg"))?;
        outcome.with_context(|| format!("{work} under {agent:?}; see {:?}", cloud.logs()))?;
    }
    println!(
        "\n{}\nWritten to {}",
        table::render(&results),
        out.display()
    );
    Ok(())
}

fn runs(arguments: &Arguments) -> Vec<(Work, Agent)> {
    let works = match (&arguments.work[..], arguments.quick) {
        ([], true) => &[Work::Native250],
        ([], false) => <Work as clap::ValueEnum>::value_variants(),
        (chosen, _) => chosen,
    };
    let is_wanted = |&(work, agent): &(Work, Agent)| match arguments.only {
        Some(only) if only != agent => false,
        Some(Agent::Stock) if arguments.work.contains(&work) => work.is_a_host(),
        _ => agent == Agent::Ferrule || work.suits_stock(),
    };
    let both = |&work| [(work, Agent::Ferrule), (work, Agent::Stock)];
    works.iter().flat_map(both).filter(is_wanted).collect()
}

fn measure(cloud: &Cloud, recorder: &mut Recorder) -> Result<()> {
    let scene = Scene::build(cloud, recorder)?;
    match recorder.work {
        Work::LargeGroup => large_cloud::large_group(&scene, recorder)?,
        Work::LargeCloud => large_cloud::replay(&scene, recorder)?,
        work if Work::HEAVY.contains(&work) => heavy_tenant::measure(&scene, recorder)?,
        _ => {
            host::at_rest(&scene, recorder)?;
            data_path::measure(&scene, recorder)?;
            host::changes(&scene, recorder)?;
            restarts::of_the_switch(&scene, recorder)?;
            busy::measure(&scene, recorder)?;
            restarts::of_the_agent(&scene, recorder)?;
            restarts::without_an_agent(&scene, recorder)?;
        }
    }
    scene.remove()
}
