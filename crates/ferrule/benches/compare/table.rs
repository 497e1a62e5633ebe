//! The results as Markdown.

use lab::Agent;

use crate::results::{Measure, Results, Work};
use crate::targets::{Goal, TARGETS, Target};

const HOSTS: [Work; 4] = [
    Work::Native10,
    Work::Native250,
    Work::Native2500,
    Work::Hybrid250,
];

/// Three significant digits.
pub fn number(value: f64) -> String {
    if value.abs() < 100.0 {
        let decimals = if value.abs() < 10.0 { 2 } else { 1 };
        let text = format!("{value:.decimals$}");
        return text.trim_end_matches('0').trim_end_matches('.').into();
    }
    let step = 10_f64.powf(value.log10().floor() - 2.0);
    match ((value / step).round() * step) as u64 {
        small @ ..1000 => small.to_string(),
        large => format!("{},{:03}", large / 1000, large % 1000),
    }
}

pub fn quantity(value: f64, measure: Measure) -> String {
    match measure.unit() {
        "" => number(value),
        "ms" if value >= 1000.0 => format!("{} s", number(value / 1000.0)),
        unit => format!("{} {unit}", number(value)),
    }
}

fn table(head: &[String], rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let body: String = rows.map(|row| line(&row)).collect();
    let rule = "|---".repeat(head.len());
    (!body.is_empty()).then(|| format!("{}{rule}|\n{body}", line(head)))
}

pub fn render(results: &Results) -> String {
    let tables = [
        targets(results),
        hosts(results),
        large(results),
        fleet(results),
    ];
    Vec::from_iter(tables.into_iter().flatten()).join("\n")
}

fn targets(results: &Results) -> Option<String> {
    let row = |target: &Target| {
        let (&Target(work, measure, goal), verdict) = (target, target.judge(results)?);
        let wanted = match goal {
            Goal::BeatsStock(1.0) => "No worse than stock".into(),
            Goal::BeatsStock(times) => format!("{times}× better than stock"),
            Goal::Within(times, other, same) if same == measure => {
                format!("Within {times}× of {other}")
            }
            Goal::Within(times, _, other) => format!("Within {times}× of \"{}\"", other.label()),
            Goal::AtMost(most) => format!("At most {}", quantity(most, measure)),
            Goal::AtLeast(least) => format!("At least {}", quantity(least, measure)),
        };
        let reached = match goal {
            Goal::BeatsStock(_) | Goal::Within(..) => format!("{}×", number(verdict.reached)),
            Goal::AtMost(_) | Goal::AtLeast(_) => quantity(verdict.reached, measure),
        };
        let met = if verdict.is_met { "Met" } else { "**Missed**" };
        Some(vec![
            work.to_string(),
            measure.label().into(),
            wanted,
            reached,
            met.into(),
        ])
    };
    let head = ["Work", "Measure", "Target", "Reached", "Verdict"].map(String::from);
    table(&head, TARGETS.iter().filter_map(row))
}

fn hosts(results: &Results) -> Option<String> {
    let columns = HOSTS.map(|work| [(work, Agent::Ferrule), (work, Agent::Stock)]);
    let mut columns = columns.concat();
    columns.retain(|&(work, agent)| results.get(work, agent, Measure::WiringCpu).is_some());
    let titles = columns
        .iter()
        .map(|(work, agent)| format!("{work}, {agent:?}"));
    let row = |&measure: &Measure| {
        let values = Vec::from_iter(
            columns
                .iter()
                .map(|&(work, agent)| results.get(work, agent, measure)),
        );
        let cells = values.iter().map(|value| {
            value
                .map(|value| quantity(value, measure))
                .unwrap_or_default()
        });
        let is_measured = values.iter().any(Option::is_some);
        is_measured.then(|| [measure.label().into()].into_iter().chain(cells).collect())
    };
    let head = Vec::from_iter(["Measure".into()].into_iter().chain(titles));
    table(&head, Measure::ALL.iter().filter_map(row))
}

fn large(results: &Results) -> Option<String> {
    let rows = [Work::LargeGroup, Work::LargeCloud]
        .into_iter()
        .chain(Work::HEAVY)
        .flat_map(|work| {
            Measure::ALL.iter().filter_map(move |&measure| {
                let value = results.get(work, Agent::Ferrule, measure)?;
                Some(vec![
                    work.to_string(),
                    measure.label().into(),
                    quantity(value, measure),
                ])
            })
        });
    table(&["Work", "Measure", "Ferrule"].map(String::from), rows)
}

fn fleet(results: &Results) -> Option<String> {
    let row = |agent| {
        let [calls, cpu] = [Measure::StartCalls, Measure::StartServerCpu]
            .map(|measure| results.get(Work::Native250, agent, measure));
        // A millisecond on each of 1,000 hosts is a second.
        let hours = cpu? / 3600.0;
        Some(vec![
            format!("{agent:?}"),
            number(calls? * 1000.0),
            format!("{} hours", number(hours)),
        ])
    };
    let head = [
        "Restarting 1,000 hosts of 250 ports",
        "RPC calls",
        "Server CPU",
    ]
    .map(String::from);
    table(
        &head,
        [Agent::Ferrule, Agent::Stock].into_iter().filter_map(row),
    )
}
