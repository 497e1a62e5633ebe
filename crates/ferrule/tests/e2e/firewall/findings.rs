//! How many verdicts of each kind the differential test has checked, and which were wrong.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, ensure};

use super::delivery::Case;
use super::reference::Verdict;

const EXAMPLES: usize = 4;

/// What a verdict is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    LocalRequest,
    InboundRequest,
    OutboundRequest,
    Reply,
    StatelessReply,
    /// A request that a member's /0 address pair would admit under another MAC.
    PairOfAllAddresses,
    /// Plain unicast, at a station that it is not for.
    Bystander,
    BackToSender,
    Broadcast,
    Multicast,
    UnicastUnderGroupMac,
    UnknownMac,
    SharedMac,
    HiddenMac,
    OneTag,
    TwoTags,
    ToDhcpClient,
    KeptConnection,
    RevokedTcp,
    RevokedOther,
    /// The accepting end of a revoked connection sends, and its rules let it open one.
    LocalReopening,
    InboundReopening,
    OutboundReopening,
    AnswerToReopening,
}

/// How often each kind must be expected to pass and to be dropped, or the test proves too little.
const LEAST: [(Kind, usize, usize); 24] = [
    (Kind::LocalRequest, 100, 100),
    (Kind::InboundRequest, 100, 100),
    (Kind::OutboundRequest, 100, 100),
    (Kind::Reply, 100, 0),
    (Kind::StatelessReply, 20, 50),
    (Kind::PairOfAllAddresses, 0, 10),
    (Kind::Bystander, 0, 1000),
    (Kind::BackToSender, 0, 1000),
    (Kind::Broadcast, 50, 200),
    (Kind::Multicast, 50, 200),
    (Kind::UnicastUnderGroupMac, 50, 200),
    (Kind::UnknownMac, 20, 200),
    (Kind::SharedMac, 100, 200),
    (Kind::HiddenMac, 20, 200),
    (Kind::OneTag, 0, 200),
    (Kind::TwoTags, 0, 200),
    (Kind::ToDhcpClient, 0, 200),
    (Kind::KeptConnection, 100, 0),
    (Kind::RevokedTcp, 0, 50),
    (Kind::RevokedOther, 0, 50),
    (Kind::LocalReopening, 4, 0),
    (Kind::InboundReopening, 4, 0),
    (Kind::OutboundReopening, 4, 0),
    (Kind::AnswerToReopening, 20, 0),
];

pub struct Fault {
    pub kind: Kind,
    pub expected: Verdict,
    pub what: String,
}

#[derive(Default)]
pub struct Findings {
    checked: BTreeMap<(Kind, Verdict), usize>,
    wrong: BTreeMap<(Kind, Verdict), Vec<String>>,
}

impl Findings {
    pub fn add(&mut self, when: &str, stages: &[Vec<Case>], faults: Vec<Fault>) {
        for (_, kind, verdict) in stages.iter().flatten().flat_map(|case| &case.verdicts) {
            *self.checked.entry((*kind, *verdict)).or_default() += 1;
        }
        for fault in faults {
            let examples = self.wrong.entry((fault.kind, fault.expected)).or_default();
            examples.push(format!("{when}: {}", fault.what));
        }
    }

    pub fn has_one_like(&self, fault: &Fault) -> bool {
        self.wrong.contains_key(&(fault.kind, fault.expected))
    }

    /// The counts, and every fault.
    pub fn in_full(&self) -> String {
        let counts = (self.checked.iter()).map(|(what, count)| format!("{what:?}: {count}\n"));
        let faults = self.wrong.iter().flat_map(|(what, faults)| {
            faults
                .iter()
                .map(move |fault| format!("{what:?} {fault}\n"))
        });
        counts.chain(faults).collect()
    }

    pub fn ensure_none_is_wrong(&self) -> Result<()> {
        let mut text = String::new();
        for (&(kind, expected), faults) in &self.wrong {
            let (wrong, all) = (faults.len(), self.checked[&(kind, expected)]);
            writeln!(text, "{kind:?}, expected {expected:?}: {wrong} of {all}")?;
            for example in faults.iter().step_by(wrong.div_ceil(EXAMPLES)) {
                writeln!(text, "    {example}")?;
            }
        }
        ensure!(text.is_empty(), "these verdicts are wrong:\n{text}");
        Ok(())
    }

    pub fn ensure_enough_were_checked(&self) -> Result<()> {
        for (kind, passes, drops) in LEAST {
            for (verdict, least) in [(Verdict::Pass, passes), (Verdict::Drop, drops)] {
                let count = self.checked.get(&(kind, verdict)).copied().unwrap_or(0);
                ensure!(count >= least, "only {count} of {kind:?} are {verdict:?}");
            }
        }
        Ok(())
    }
}
