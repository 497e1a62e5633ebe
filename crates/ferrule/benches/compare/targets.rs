//! What Ferrule aims for.

use lab::Agent;

use crate::results::Measure::{self, *};
use crate::results::Results;
use crate::results::Work::{self, *};

#[derive(Clone, Copy)]
pub enum Goal {
    /// So many times better than the stock agent.
    BeatsStock(f64),
    /// At most so many times another figure of Ferrule's run.
    Within(f64, Work, Measure),
    AtMost(f64),
    AtLeast(f64),
}

pub struct Target(pub Work, pub Measure, pub Goal);

use Goal::*;

pub const TARGETS: &[Target] = &[
    Target(Native250, Plug, BeatsStock(8.0)),
    Target(Native250, Join, BeatsStock(20.0)),
    Target(Native250, Rule, BeatsStock(3.0)),
    Target(Native250, Start, BeatsStock(15.0)),
    Target(Native250, SwitchRestart, BeatsStock(20.0)),
    Target(Native250, WiringCpu, BeatsStock(50.0)),
    Target(Native250, Memory, BeatsStock(10.0)),
    Target(Native250, IdleCpu, BeatsStock(20.0)),
    Target(Native250, Flows, BeatsStock(3.0)),
    Target(Native250, PlugCalls, BeatsStock(1.0)),
    Target(Native250, PlugServerCpu, BeatsStock(1.0)),
    Target(Native250, StartCalls, BeatsStock(1.0)),
    Target(Native250, StartServerCpu, BeatsStock(1.0)),
    Target(Native250, Throughput, BeatsStock(1.0)),
    Target(Native250, Connections, BeatsStock(1.0)),
    Target(Native250, DatapathFlows, BeatsStock(1.0)),
    Target(Native250, Plug, Within(2.0, Native250, PlugAlone)),
    Target(Native250, BusyPlugP99, Within(2.0, Native250, Plug)),
    Target(Native250, Flows, AtMost(6500.0)),
    Target(Native250, RuleToBarrier, AtMost(10.0)),
    Target(
        Native250,
        SwitchRestart,
        Within(2.0, Native250, SwitchRestartAlone),
    ),
    Target(Native250, SwitchRestart, Within(2.0, Native250, LoadAlone)),
    Target(Native250, DialToFlows, Within(2.0, Native250, LoadAlone)),
    Target(Native2500, PlugOwn, Within(2.0, Native10, PlugOwn)),
    Target(Native2500, MemberOwn, Within(2.0, Native10, MemberOwn)),
    Target(Native2500, Start, Within(10.0, Native250, Start)),
    Target(Native2500, Memory, Within(10.0, Native250, Memory)),
    Target(LargeGroup, MemberToBarrier, AtMost(5.0)),
    Target(LargeCloud, MessageRate, AtLeast(2000.0)),
    Target(LargeCloud, ReplayLag, AtMost(1000.0)),
    Target(LargeCloud, ReplayCpu, AtMost(25.0)),
    // The host's own networks gain 500 ports, each behind a tunnel.
    Target(
        LargeCloud,
        MemoryAfterGrowth,
        Within(1.25, LargeCloud, Memory),
    ),
    Target(
        LargeCloud,
        MemoryAfterChurn,
        Within(1.1, LargeCloud, MemoryAfterGrowth),
    ),
    Target(Heavy10, Flows, AtMost(25_000.0)),
    Target(Heavy100, Flows, AtMost(25_000.0)),
    Target(Heavy10, PeakMemory, AtMost(80.0)),
    Target(Heavy100, PeakMemory, AtMost(80.0)),
    Target(HeavyRanges, WideRuleCpu, AtMost(20.0)),
    Target(Heavy10, OtherRevocation, AtMost(250.0)),
    Target(Heavy100, OtherRevocation, AtMost(250.0)),
    Target(HeavyRanges, OtherRevocation, AtMost(250.0)),
    Target(Heavy10, OtherPlug, AtMost(250.0)),
    Target(Heavy100, OtherPlug, AtMost(250.0)),
    Target(HeavyRanges, OtherPlug, AtMost(250.0)),
];

pub struct Verdict {
    /// A ratio, or the figure itself if the goal is one.
    pub reached: f64,
    pub is_met: bool,
}

impl Target {
    /// `None` unless all that it needs was measured.
    pub fn judge(&self, results: &Results) -> Option<Verdict> {
        let &Self(work, measure, goal) = self;
        let ours = results.get(work, Agent::Ferrule, measure)?;
        let reached = match goal {
            BeatsStock(_) => {
                let stock = results.get(work, Agent::Stock, measure)?;
                match measure {
                    Throughput | Connections => ours / stock,
                    _ => stock / ours,
                }
            }
            Within(_, work, other) => ours / results.get(work, Agent::Ferrule, other)?,
            AtMost(_) | AtLeast(_) => ours,
        };
        let is_met = match goal {
            BeatsStock(least) | AtLeast(least) => reached >= least,
            Within(most, ..) | AtMost(most) => reached <= most,
        };
        Some(Verdict { reached, is_met })
    }
}
