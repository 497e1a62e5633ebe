//! The kernel's iptables and IP sets, as far as the agent's edits can name them.

use std::collections::{BTreeMap, BTreeSet};

use model::Member;
use netfilter::{
    Chain, CtMatch, Edit, End, Error, Family, Match, Rule, SetName, Snapshot, Table, Target,
};
use openflow::{Field, eth_type};

use super::packet::Packet;

#[derive(Clone, Default)]
pub struct Iptables {
    chains: BTreeMap<Chain, Vec<Rule>>,
    hooked: BTreeSet<Chain>,
    sets: BTreeMap<SetName, BTreeSet<Member>>,
}

/// A batch as the tools make it: sets are filled, each table changes at once, and sets are destroyed.
pub fn stages(edits: &[Edit]) -> Vec<Vec<Edit>> {
    let mut stages = BTreeMap::<_, Vec<_>>::new();
    for (index, edit) in edits.iter().enumerate() {
        let stage = match edit {
            Edit::Fill { .. } => (0, index, Table::Raw),
            Edit::Destroy(_) => (2, index, Table::Raw),
            Edit::Write(chain, _)
            | Edit::Amend { chain, .. }
            | Edit::Hook(chain, _)
            | Edit::Rehook(chain, _)
            | Edit::Unhook(chain)
            | Edit::Delete(chain) => (1, usize::from(chain.family == Family::V4), chain.table),
        };
        stages.entry(stage).or_default().push(edit.clone());
    }
    stages.into_values().collect()
}

impl Iptables {
    pub fn snapshot(&self) -> Snapshot {
        let chains = self
            .chains
            .iter()
            .map(|(chain, rules)| Edit::Write(*chain, rules.clone()));
        let sets = self.sets.iter().map(|(set, members)| Edit::Fill {
            set: *set,
            add: members.iter().map(|member| member.prefix).collect(),
            remove: Vec::new(),
        });
        let mut snapshot = Snapshot::default();
        for edit in chains
            .chain(self.hooked.iter().map(|&chain| Edit::Hook(chain, 1)))
            .chain(sets)
        {
            snapshot.record(edit);
        }
        snapshot
    }

    /// Makes all the edits of a stage, or none. Returns whether a probe could tell.
    pub fn apply(&mut self, stage: Vec<Edit>, probes_ipv6: bool) -> Result<bool, Error> {
        let mut draft = self.clone();
        for edit in stage {
            let what = edit.to_string();
            draft
                .edit(edit)
                .ok_or_else(|| Error::Refused(format!("the kernel will not {what}")))?;
        }
        if !draft.is_sound() {
            return Err(Error::Refused(
                "a rule names a chain or a set that is not there".into(),
            ));
        }
        let is_probed = |(chain, _): &(&Chain, _)| {
            (probes_ipv6 || chain.family == Family::V4) && chain.table == Table::Filter
        };
        let same = (self.sets == draft.sets && self.hooked == draft.hooked)
            && self
                .chains
                .iter()
                .filter(is_probed)
                .eq(draft.chains.iter().filter(is_probed));
        *self = draft;
        Ok(!same)
    }

    /// Empties one chain or set.
    pub fn flush_one(&mut self, rng: &mut fastrand::Rng) {
        if rng.bool() {
            rng.choice(self.chains.values_mut())
                .into_iter()
                .for_each(Vec::clear);
        } else {
            rng.choice(self.sets.values_mut())
                .into_iter()
                .for_each(BTreeSet::clear);
        }
    }

    /// Whether a packet crosses a guest's Linux bridge. The built-in chain accepts what is left.
    pub fn forwards(&self, from: &str, to: &str, packet: &Packet) -> bool {
        let entry = match packet.get(Field::EthType) as u16 {
            eth_type::IPV4 => Chain::forward(Family::V4),
            eth_type::IPV6 => Chain::forward(Family::V6),
            _ => return true,
        };
        !self.hooked.contains(&entry) || self.verdict(entry, from, to, packet).unwrap_or(true)
    }

    fn edit(&mut self, edit: Edit) -> Option<()> {
        let member = |prefix| Member { prefix, mac: None };
        match edit {
            Edit::Fill { set, add, remove } => {
                let members = self.sets.entry(set).or_default();
                members.extend(add.into_iter().map(member));
                members.retain(|member| !remove.contains(&member.prefix));
            }
            Edit::Destroy(set) => drop(self.sets.remove(&set)),
            Edit::Write(chain, rules) => drop(self.chains.insert(chain, rules)),
            Edit::Amend { chain, add, remove } => {
                let rules = self.chains.get_mut(&chain)?;
                for doomed in remove {
                    rules.remove(rules.iter().position(|rule| *rule == doomed)?);
                }
                rules.extend(add);
            }
            Edit::Hook(chain, _) => drop(self.hooked.insert(chain)),
            Edit::Rehook(chain, _) => drop(self.hooked.get(&chain)?),
            Edit::Unhook(chain) => drop(self.hooked.take(&chain)?),
            Edit::Delete(chain) => drop(self.chains.remove(&chain)),
        }
        Some(())
    }

    fn is_sound(&self) -> bool {
        let finds_all = |chain: &Chain, rule: &Rule| {
            let lacks_set =
                |test: &Match| matches!(test, Match::InSet(_, set) if !self.sets.contains_key(set));
            !rule.matches().iter().any(lacks_set)
                && !matches!(rule.target(), Target::Jump(name) if !self.chains.contains_key(&Chain { name, ..*chain }))
        };
        self.hooked
            .iter()
            .all(|chain| self.chains.contains_key(chain))
            && self
                .chains
                .iter()
                .all(|(chain, rules)| rules.iter().all(|rule| finds_all(chain, rule)))
    }

    fn verdict(&self, chain: Chain, from: &str, to: &str, packet: &Packet) -> Option<bool> {
        for rule in &self.chains[&chain] {
            if rule
                .matches()
                .iter()
                .all(|test| self.holds(test, from, to, packet))
            {
                match rule.target() {
                    Target::Accept => return Some(true),
                    Target::Drop => return Some(false),
                    Target::Return => return None,
                    Target::OpenedBy(_) => {}
                    Target::Jump(name) => {
                        match self.verdict(Chain { name, ..chain }, from, to, packet) {
                            None => {}
                            decided => return decided,
                        }
                    }
                    other => panic!("{other:?} does not belong in the filter table"),
                }
            }
        }
        None
    }

    fn holds(&self, test: &Match, from: &str, to: &str, packet: &Packet) -> bool {
        let at = |end: &End, source, destination| {
            packet.get(if *end == End::Source {
                source
            } else {
                destination
            })
        };
        let address = |end: &End| {
            packet.address(match (end, packet.get(Field::EthType) as u16) {
                (End::Source, eth_type::IPV6) => Field::Ipv6Src,
                (End::Destination, eth_type::IPV6) => Field::Ipv6Dst,
                (End::Source, _) => Field::Ipv4Src,
                (End::Destination, _) => Field::Ipv4Dst,
            })
        };
        match test {
            Match::Address(end, prefix) => prefix.contains(&address(end)),
            Match::InSet(end, set) => self.sets[set]
                .iter()
                .any(|member| member.prefix.contains(&address(end))),
            Match::Protocol(protocol) => packet.get(Field::IpProto) == u64::from(*protocol),
            Match::Ports(end, low, high) => {
                (*low..=*high).contains(&(at(end, Field::TcpSrc, Field::TcpDst) as u16))
            }
            Match::From(device) => device.as_str() == from,
            Match::To(device) => device.as_str() == to,
            Match::Bridged(bridged) => *bridged,
            Match::SourceMac(mac) => {
                mac.as_bytes() == &packet.get(Field::EthSrc).to_be_bytes()[2..]
            }
            Match::DestinationMac(mac) => {
                mac.as_bytes() == &packet.get(Field::EthDst).to_be_bytes()[2..]
            }
            Match::Tracked(state) => *state == CtMatch::Reply && packet.is_reply,
            Match::Icmp(kind, code) => {
                packet.get(Field::Icmpv6Type) == u64::from(*kind) && code.unwrap_or(0) == 0
            }
            Match::Interface(_) => false,
        }
    }
}
