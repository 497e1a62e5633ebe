//! Changes to the kernel, and the scripts that make them.

use std::collections::BTreeMap;
use std::fmt;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Chain, Family, Rule, SetName, Table, syntax};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    /// Creates the set if it is missing.
    Fill {
        set: SetName,
        add: Vec<IpNet>,
        remove: Vec<IpNet>,
    },
    Destroy(SetName),
    /// Creates the chain, or replaces its rules.
    Write(Chain, Vec<Rule>),
    Amend {
        chain: Chain,
        add: Vec<Rule>,
        remove: Vec<Rule>,
    },
    /// Makes the jump to an entry chain the rule with this number in the built-in chain of that name.
    Hook(Chain, usize),
    /// Moves that jump forward, to this number.
    Rehook(Chain, usize),
    Unhook(Chain),
    Delete(Chain),
}

impl Edit {
    /// Whether it adds to the rules that send ports' packets to their chains.
    pub fn admits_a_port(&self) -> bool {
        match self {
            Self::Write(chain, add) | Self::Amend { chain, add, .. } => {
                *chain == Chain::forward(chain.family) && !add.is_empty()
            }
            _ => false,
        }
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fill { set, .. } => write!(f, "fill IP set {}", set.as_str()),
            Self::Destroy(set) => write!(f, "destroy IP set {}", set.as_str()),
            Self::Write(chain, _) | Self::Amend { chain, .. } => write!(f, "write {chain}"),
            Self::Hook(chain, _) => write!(f, "add the jump to {chain}"),
            Self::Rehook(chain, _) => write!(f, "move the jump to {chain}"),
            Self::Unhook(chain) => write!(f, "remove the jump to {chain}"),
            Self::Delete(chain) => write!(f, "delete {chain}"),
        }
    }
}

/// What the tools are fed, in this order. Each table changes atomically.
#[derive(Debug, Default, PartialEq)]
pub struct Scripts {
    pub fill: String,
    pub tables: Vec<(Family, String)>,
    pub destroy: Vec<SetName>,
}

#[derive(Default)]
struct Section {
    /// Each creates its chain, or empties it.
    declarations: String,
    rules: String,
    deletions: String,
}

impl Scripts {
    pub fn new(edits: &[Edit]) -> Result<Self, String> {
        let mut scripts = Self::default();
        let mut sections = BTreeMap::<_, Section>::new();
        for edit in edits {
            match edit {
                Edit::Fill { set, add, remove } => scripts.fill += &fill(*set, add, remove),
                Edit::Destroy(set) => scripts.destroy.push(*set),
                Edit::Write(chain, _)
                | Edit::Amend { chain, .. }
                | Edit::Hook(chain, _)
                | Edit::Rehook(chain, _)
                | Edit::Unhook(chain)
                | Edit::Delete(chain) => {
                    let section = sections.entry((chain.family, chain.table)).or_default();
                    section
                        .add(chain, edit)
                        .map_err(|flaw| format!("will not {edit}: the request has {flaw}"))?;
                }
            }
        }
        for family in [Family::V6, Family::V4] {
            let text = Table::ALL.iter().filter_map(|&table| {
                let Section {
                    declarations,
                    rules,
                    deletions,
                } = sections.get(&(family, table))?;
                Some(format!(
                    "*{table}\n{declarations}{rules}{deletions}COMMIT\n"
                ))
            });
            let text: String = text.collect();
            if !text.is_empty() {
                scripts.tables.push((family, text));
            }
        }
        Ok(scripts)
    }
}

impl Section {
    fn add(&mut self, chain: &Chain, edit: &Edit) -> Result<(), &'static str> {
        let name = chain.name;
        let hook = || chain.hook().ok_or("a chain that is no entry chain");
        match edit {
            Edit::Write(_, rules) => {
                self.declarations += &format!(":{name} - [0:0]\n");
                self.add_rules('A', chain, rules)?;
            }
            Edit::Amend { add, remove, .. } => {
                self.add_rules('D', chain, remove)?;
                self.add_rules('A', chain, add)?;
            }
            Edit::Hook(_, place) => self.rules += &format!("-I {} {place} -j {name}\n", hook()?),
            Edit::Rehook(_, place) => {
                self.rules += &format!("-D {0} -j {name}\n-I {0} {place} -j {name}\n", hook()?)
            }
            Edit::Unhook(_) => self.rules += &format!("-D {} -j {name}\n", hook()?),
            Edit::Delete(_) => {
                self.declarations += &format!(":{name} - [0:0]\n");
                self.deletions += &format!("-X {name}\n");
            }
            Edit::Fill { .. } | Edit::Destroy(_) => {}
        }
        Ok(())
    }

    fn add_rules(
        &mut self,
        command: char,
        chain: &Chain,
        rules: &[Rule],
    ) -> Result<(), &'static str> {
        for rule in rules {
            // All of the host's traffic passes the entry chains, and only the guests' is ours to judge.
            if chain.hook().is_some()
                && !rule
                    .device()
                    .is_some_and(|device| is_guests(device.as_str()))
            {
                return Err("a rule that is not confined to a guest's device");
            }
            self.rules += &format!(
                "-{command} {} {}\n",
                chain.name,
                syntax::write(rule, chain.family)?
            );
        }
        Ok(())
    }
}

fn is_guests(device: &str) -> bool {
    device.starts_with("tap") || device.starts_with("qvb")
}

/// The stock agent fails on a set that was created with other parameters than these. It never
/// looks at an overflow.
fn fill(set: SetName, add: &[IpNet], remove: &[IpNet]) -> String {
    let name = set.as_str();
    let family = match set.family() {
        Family::V4 => "inet",
        Family::V6 => "inet6",
    };
    let size = if set.is_overflow() {
        " maxelem 16777216"
    } else {
        ""
    };
    let create = format!("create {name} hash:net family {family}{size}\n");
    // Additions come first, so that an address that moves between two members is never left out.
    let add = add.iter().map(|member| format!("add {name} {member}\n"));
    let remove = remove.iter().map(|member| format!("del {name} {member}\n"));
    [create].into_iter().chain(add).chain(remove).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ChainName, Device, Match, Target};

    #[test]
    fn no_edit_can_judge_the_hosts_own_traffic() {
        let write = |matches: &[Match]| {
            Scripts::new(&[Edit::Write(
                Chain::input(Family::V4),
                vec![Rule::new(matches.to_vec(), Target::Accept)],
            )])
        };
        assert!(write(&[]).is_err());
        assert!(write(&[Match::Interface(Device::new("eth0").unwrap())]).is_err());
        assert!(write(&[Match::From(Device::new("tap1").unwrap())]).is_ok());
        let inner = Chain::input(Family::V4).sibling(ChainName::new("i1").unwrap());
        assert!(Scripts::new(&[Edit::Hook(inner, 1)]).is_err());
    }
}
