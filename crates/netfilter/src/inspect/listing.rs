//! The output of `iptables-save -c`: everyone's rules as text, with their counters.

use std::collections::BTreeMap;

use super::CountedRule;
use crate::syntax::{self, Protocols};
use crate::{Family, Rule};

const MOST_BYTES: usize = 64 << 20;
const MOST_LINES: usize = 500_000;
/// The most characters of a rule that are reported.
const LONGEST_TEXT: usize = 1000;

/// One family's tables in one backend.
pub(crate) struct Listing {
    pub family: Family,
    /// The backend's name, if it is not the agent's.
    pub rival: Option<&'static str>,
    pub tables: BTreeMap<String, ListedTable>,
    /// Why rules may be missing.
    pub flaw: Option<String>,
    current: String,
    bytes: usize,
    lines: usize,
}

pub(crate) type ListedTable = BTreeMap<String, ListedChain>;

#[derive(Default)]
pub(crate) struct ListedChain {
    /// Only a built-in chain has one.
    pub policy: Option<ListedRule>,
    pub rules: Vec<ListedRule>,
}

pub(crate) struct ListedRule {
    pub text: String,
    pub packets: u64,
}

impl Listing {
    pub fn new(family: Family, rival: Option<&'static str>) -> Self {
        Self {
            family,
            rival,
            tables: BTreeMap::new(),
            flaw: None,
            current: String::new(),
            bytes: 0,
            lines: 0,
        }
    }

    pub fn read_line(&mut self, line: &str) {
        self.bytes = self.bytes.saturating_add(line.len());
        self.lines = self.lines.saturating_add(1);
        if self.bytes > MOST_BYTES || self.lines > MOST_LINES {
            let flaw = || format!("iptables-save prints over 64 MiB or {MOST_LINES} lines");
            self.flaw.get_or_insert_with(flaw);
        } else if line.starts_with('#') && line.contains("incompatible") {
            self.flaw = Some(format!("iptables-save says: {line:.200}"));
        } else if let Some(table) = line.strip_prefix('*') {
            self.current = format!("{table:.32}");
        } else if let Some(declaration) = line.strip_prefix(':') {
            self.declare(declaration);
        } else {
            self.append(line);
        }
    }

    fn declare(&mut self, declaration: &str) -> Option<()> {
        let mut words = declaration.split(' ');
        let (name, policy, packets) = (words.next()?, words.next()?, packets(words.next()?)?);
        let text = format!("policy {policy}");
        self.chain_mut(name).policy = (policy != "-").then_some(ListedRule { text, packets });
        Some(())
    }

    fn append(&mut self, line: &str) -> Option<()> {
        let (counters, rule) = line.split_once(" -A ")?;
        let (name, text) = rule.split_once(' ').unwrap_or((rule, ""));
        let (text, packets) = (text.trim_end().to_owned(), packets(counters)?);
        (self.chain_mut(name).rules).push(ListedRule { text, packets });
        Some(())
    }

    fn chain_mut(&mut self, name: &str) -> &mut ListedChain {
        let table = self.tables.entry(self.current.clone()).or_default();
        table.entry(name.into()).or_default()
    }

    pub fn chain(&self, table: &str, name: &str) -> Option<&ListedChain> {
        self.tables.get(table)?.get(name)
    }

    pub fn counted(&self, table: &str, chain: &str, rule: &ListedRule) -> CountedRule {
        let family = (self.family == Family::V6).then_some("ip6");
        let words = self.rival.into_iter().chain(family).chain([table]);
        CountedRule {
            table: Vec::from_iter(words).join(" "),
            chain: format!("{chain:.LONGEST_TEXT$}"),
            rule: format!("{:.LONGEST_TEXT$}", rule.text),
            packets: rule.packets,
        }
    }
}

impl ListedRule {
    /// `None` if the agent cannot have written it. It writes no comments.
    pub fn typed(&self, protocols: &Protocols) -> Option<Rule> {
        let words = shlex::split(&self.text).filter(|_| !self.text.contains("--comment"))?;
        syntax::read(&words, protocols)
    }
}

/// From `[packets:bytes]`.
fn packets(counters: &str) -> Option<u64> {
    counters.strip_prefix('[')?.split_once(':')?.0.parse().ok()
}
