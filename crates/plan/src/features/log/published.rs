//! What the task that writes the log knows of a port.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use model::{
    Direction, Group, MacAddr, Member, Packet, PortId, PortLogs, Remote, Rule, RuleSpec, SetId,
};
use netfilter::Device;

#[derive(Debug, PartialEq)]
pub struct LoggedPort {
    pub id: PortId,
    /// The guest's device, if iptables filters the port.
    pub tap: Option<Device>,
    pub logs: Arc<PortLogs>,
    /// See [`netfilter::LogLimit::safe_rate`].
    pub safe_rate: u32,
    /// Those whose connections are logged. Empty unless the lines name rules.
    pub groups: Vec<Arc<Group>>,
    /// Of the sets that it takes to tell those groups' rules apart.
    pub members: BTreeMap<SetId, Arc<BTreeSet<Member>>>,
}

impl LoggedPort {
    fn rules(&self) -> impl Iterator<Item = (&Rule, &RuleSpec)> {
        let rules = self.groups.iter().flat_map(|group| &group.rules);
        rules.filter_map(|rule| Some((&**rule, rule.allows.as_ref().ok()?)))
    }

    /// A rule that is alone in its direction and family needs no members: no other can have accepted.
    pub(super) fn deciding_sets(&self) -> BTreeSet<SetId> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (_, spec) in self.rules() {
            let remotes = alike.entry((spec.direction, spec.family)).or_default();
            remotes.push(spec.remote);
        }
        let rivals = alike.into_values().filter(|it| it.len() > 1).flatten();
        let set = |remote| match remote {
            Remote::Set(set) => Some(set),
            Remote::Anywhere | Remote::Prefix(_) => None,
        };
        rivals.filter_map(set).collect()
    }

    /// The logged rules that allow a packet which was logged as accepted.
    pub fn allowing(
        &self,
        direction: Direction,
        packet: &Packet,
        remote_mac: MacAddr,
    ) -> Vec<&Rule> {
        let address = packet.remote(direction);
        let has_remote = |members: &Arc<BTreeSet<Member>>| {
            std::iter::successors(Some(address.into()), IpNet::supernet).any(|prefix| {
                let has = |mac| members.contains(&Member { prefix, mac });
                has(None) || has(Some(remote_mac))
            })
        };
        let allows = |spec: &RuleSpec| {
            spec.direction == direction
                && packet.is_of(spec)
                && match spec.remote {
                    Remote::Anywhere => true,
                    Remote::Prefix(prefix) => prefix.contains(&address),
                    Remote::Set(set) => self.members.get(&set).is_none_or(has_remote),
                }
        };
        let rules = self.rules().filter(|(_, spec)| allows(spec));
        rules.map(|(rule, _)| rule).collect()
    }
}
