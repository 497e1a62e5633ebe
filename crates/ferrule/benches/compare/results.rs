//! What is measured, and the figures.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result};
use clap::ValueEnum;
use lab::Agent;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    #[value(name = "native-250")]
    #[serde(rename = "native-250")]
    Native250,
    #[value(name = "native-10")]
    #[serde(rename = "native-10")]
    Native10,
    #[value(name = "native-2500")]
    #[serde(rename = "native-2500")]
    Native2500,
    #[value(name = "hybrid-250")]
    #[serde(rename = "hybrid-250")]
    Hybrid250,
    LargeGroup,
    LargeCloud,
    #[value(name = "heavy-10")]
    #[serde(rename = "heavy-10")]
    Heavy10,
    #[value(name = "heavy-100")]
    #[serde(rename = "heavy-100")]
    Heavy100,
    HeavyRanges,
}

impl Work {
    pub const HEAVY: [Self; 3] = [Self::Heavy10, Self::Heavy100, Self::HeavyRanges];

    pub fn ports(self) -> usize {
        match self {
            Self::Heavy10 | Self::Heavy100 | Self::HeavyRanges => 2,
            Self::Native10 | Self::LargeGroup => 10,
            Self::Native250 | Self::Hybrid250 | Self::LargeCloud => 250,
            Self::Native2500 => 2500,
        }
    }

    pub fn is_a_host(self) -> bool {
        !matches!(self, Self::LargeGroup | Self::LargeCloud) && !Self::HEAVY.contains(&self)
    }

    /// Its work grows with the square of the ports, so it gets 2,500 only when asked.
    pub fn suits_stock(self) -> bool {
        self.is_a_host() && self != Self::Native2500
    }
}

impl fmt::Display for Work {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

macro_rules! measures {
    ($($name:ident: $label:literal, $unit:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Measure { $($name,)* }

        impl Measure {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn label(self) -> &'static str {
                match self { $(Self::$name => $label,)* }
            }

            pub fn unit(self) -> &'static str {
                match self { $(Self::$name => $unit,)* }
            }
        }
    };
}

measures! {
    Plug: "Plug to first packet", "ms";
    PlugAlone: "Plug with no agent", "ms";
    PlugOwn: "Ofport to bundle sent", "ms";
    BusyPlug: "Plug among new members", "ms";
    BusyPlugP99: "Plug among new members, p99", "ms";
    Join: "Joining the group, to first packet", "ms";
    JoinCall: "Joining, the API call alone", "ms";
    MemberOwn: "New member, push to bundle sent", "ms";
    MemberToBarrier: "New member, push to barrier", "ms";
    Rule: "New rule, to first packet", "ms";
    RuleCall: "New rule, the API call alone", "ms";
    RuleToBarrier: "New rule, push to barrier", "ms";
    Start: "Agent start to port served", "ms";
    SwitchRestart: "Switch restart to flows back", "ms";
    SwitchRestartAlone: "Switch restart, then `ovs-ofctl --bundle`", "ms";
    DialToFlows: "Bridge dialling in to flows back", "ms";
    LoadAlone: "`ovs-ofctl --bundle` alone", "ms";
    WiringCpu: "CPU to wire all ports", "ms";
    Memory: "Resident memory", "MiB";
    IdleCpu: "Idle CPU a minute", "ms";
    Flows: "Flows on br-int", "";
    PlugCalls: "RPC calls for a plug", "";
    PlugServerCpu: "Server CPU for a plug", "ms";
    StartCalls: "RPC calls for a restart", "";
    StartServerCpu: "Server CPU for a restart", "ms";
    Throughput: "TCP throughput", "Mbit/s";
    Connections: "New connections a second", "";
    DatapathFlows: "Datapath flows", "";
    MessageRate: "Messages a second", "";
    ReplayCpu: "Share of a core", "%";
    ReplayLag: "Last message to its flows", "ms";
    MemoryAfterGrowth: "Memory after the growth", "MiB";
    MemoryAfterChurn: "Memory after the churn", "MiB";
    PeakMemory: "Peak memory", "MiB";
    WideRuleCpu: "CPU for one more rule", "ms";
    OtherRevocation: "Another tenant's longest revocation", "ms";
    OtherPlug: "Another tenant's longest plug", "ms";
    HeavyInstall: "The heavy groups, API call to first packet", "ms";
    HeavyServerCpu: "Server CPU for the heavy groups", "ms";
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub value: f64,
    pub unit: String,
    /// In the order taken. The value is their median, unless it is a percentile or the worst.
    pub samples: Vec<f64>,
}

/// One agent's figures for one piece of work.
#[derive(Serialize, Deserialize)]
pub struct Series {
    pub work: Work,
    pub agent: String,
    pub began: String,
    pub quick: bool,
    pub figures: BTreeMap<Measure, Figure>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub series: Vec<Series>,
}

fn name(agent: Agent) -> &'static str {
    match agent {
        Agent::Ferrule => "ferrule",
        Agent::Stock => "stock",
    }
}

impl Results {
    pub fn read(file: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
        read().with_context(|| format!("cannot read the results in {}", file.display()))
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        Ok(fs::write(file, serde_json::to_string(self)? + "\n")?)
    }

    pub fn add(&mut self, new: Series) {
        (self.series).retain(|old| (old.work, &old.agent) != (new.work, &new.agent));
        self.series.push(new);
    }

    pub fn get(&self, work: Work, agent: Agent, measure: Measure) -> Option<f64> {
        let is_it = |series: &&Series| series.work == work && series.agent == name(agent);
        Some(self.series.iter().find(is_it)?.figures.get(&measure)?.value)
    }
}

pub struct Recorder {
    pub work: Work,
    pub agent: Agent,
    pub quick: bool,
    began: jiff::Timestamp,
    /// Of a core.
    pub idle_server_share: f64,
    figures: BTreeMap<Measure, Figure>,
}

impl Recorder {
    pub fn new(work: Work, agent: Agent, quick: bool) -> Self {
        Self {
            work,
            agent,
            quick,
            began: jiff::Timestamp::now(),
            idle_server_share: 0.0,
            figures: BTreeMap::new(),
        }
    }

    /// How often to repeat a measure. A round can cost the stock agent minutes.
    pub fn rounds(&self, ferrule: usize, stock: usize) -> usize {
        let full = match self.agent {
            Agent::Ferrule => ferrule,
            Agent::Stock => stock,
        };
        if self.quick { full.div_ceil(4) } else { full }
    }

    /// Adds a sample.
    pub fn add(&mut self, measure: Measure, sample: f64) {
        let figure = self.figures.entry(measure).or_insert_with(|| Figure {
            value: sample,
            unit: measure.unit().into(),
            samples: Vec::new(),
        });
        figure.samples.push((sample * 1000.0).round() / 1000.0);
        let mut sorted = figure.samples.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        figure.value = match measure {
            Measure::BusyPlugP99 => sorted[(count * 99).div_ceil(100) - 1],
            Measure::MessageRate => sorted[0],
            Measure::ReplayCpu
            | Measure::ReplayLag
            | Measure::OtherRevocation
            | Measure::OtherPlug => sorted[count - 1],
            _ => sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
        };
    }

    pub fn time(&mut self, measure: Measure, time: Duration) {
        self.add(measure, time.as_secs_f64() * 1000.0);
    }

    /// Prints the figures that a step has just completed.
    pub fn show(&self, measures: &[Measure]) {
        for measure in measures {
            if let Some(figure) = self.figures.get(measure) {
                let value = crate::table::quantity(figure.value, *measure);
                eprintln!("    {}: {value}", measure.label());
            }
        }
    }

    pub fn finish(self) -> Series {
        Series {
            work: self.work,
            agent: name(self.agent).into(),
            began: format!("{:.0}", self.began),
            quick: self.quick,
            figures: self.figures,
        }
    }
}
