//! Traffic that the running agent lets through against the policy, and that this one would stop.

pub(super) mod capture;
mod multicast;
mod rules;

use std::fmt;
use std::time::Duration;

use model::{Direction, Family, GroupId, Remote, RuleSpec, Service, Uuid};
use oslo::messaging::Bus;
use plan::{Enforcer, Planner};

use super::findings::Outcome::NotChecked;
use super::findings::{Finding, Findings};
use super::predecessor::Predecessor;
use crate::settings::{Harm, Settings};
use agent::Agent;
use agent::report::State;

const SUBJECT: &str = "traffic";
/// Stands for the group that a port without any must be given.
const NEW_GROUP: GroupId = GroupId(Uuid::nil());

/// A port that is open now, and would be open and filtered.
struct Guest<'a> {
    name: String,
    port: &'a model::Port,
    enforcer: Enforcer,
    groups: Vec<GroupId>,
    rules: Vec<(GroupId, &'a RuleSpec)>,
}

pub(super) struct Traffic<'a> {
    /// As the rehearsal has left it.
    pub agent: &'a Agent,
    pub predecessor: Option<&'a Predecessor<'a>>,
    pub replica: &'a ovsdb::Replica,
    pub bus: &'a Bus,
}

impl Traffic<'_> {
    pub async fn judge(self, settings: &Settings, listen: Duration, findings: &mut Findings) {
        let Self {
            agent,
            predecessor,
            replica,
            bus,
        } = self;
        let (planner, guests) = (agent.planner(), guests(agent));
        if guests.is_empty() {
            return;
        }
        let mut watched = Vec::new();
        if predecessor.is_none() {
            let detail = "what stateless groups, /0 address pairs and new filters would stop: the \
                      Ferrule that ran here last does not answer, so what it enforced is unknown";
            findings.add(SUBJECT, NotChecked, detail);
        }
        for guest in &guests {
            if predecessor.is_some_and(|now| now.frees_unaddressed(guest.enforcer)) {
                guest.check_sources(findings);
            }
            let is_watched = match predecessor {
                Some(now) if !now.filters(guest.enforcer) => {
                    guest.check_new_filter(findings);
                    false
                }
                Some(now) => {
                    if planner.is_stateless(&guest.name, guest.port) && now.tracks(guest.port.id) {
                        guest.check_replies(planner, findings);
                    }
                    if now.opens_groups() {
                        guest.check_open_groups(planner, findings);
                    }
                    !now.filters_multicast()
                }
                None => true,
            };
            if is_watched && guest.enforcer == Enforcer::Flows {
                watched.push(guest);
            }
        }
        let watch = multicast::Watch {
            planner,
            replica,
            bus,
            settings,
            time: listen,
        };
        watch.run(&watched, findings).await;
    }
}

fn guests(agent: &Agent) -> Vec<Guest<'_>> {
    let planner = agent.planner();
    let guest = |shown: agent::report::Port| {
        let is_open = shown.local_vlan.and(shown.ofport).is_some();
        let stays_open =
            shown.state != State::Down && agent.intended_vlan_of(&shown.name).is_some();
        if !is_open || !stays_open {
            return None;
        }
        let groups = shown.security_groups?;
        let rules = groups.iter().filter_map(|&id| planner.group(id));
        let rules = rules.flat_map(|group| &group.rules);
        let rules = rules.filter_map(|rule| Some((rule.group, rule.allows.as_ref().ok()?)));
        Some(Guest {
            port: planner.port(shown.id?)?,
            enforcer: planner.enforcer_of(&shown.name, shown.id?)?,
            rules: rules.collect(),
            groups,
            name: shown.name,
        })
    };
    agent.ports().into_iter().filter_map(guest).collect()
}

impl fmt::Display for Guest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.port.id, self.name)
    }
}

impl Guest<'_> {
    fn first_group(&self) -> GroupId {
        self.groups.first().copied().unwrap_or(NEW_GROUP)
    }

    fn subnets(&self) -> impl Iterator<Item = Uuid> {
        self.port.fixed_ips.allocations().map(|(id, _)| id.0)
    }

    fn has_address_of(&self, family: Family) -> bool {
        let fixed = self.port.fixed_ips.iter().map(|&address| address.into());
        let mut prefixes = fixed.chain(self.port.pairs().map(|pair| pair.prefix));
        prefixes.any(|prefix| Family::of(prefix) == family)
    }

    /// Those of `wanted` that the port could use, and has not got.
    fn lacking(
        &self,
        wanted: impl Iterator<Item = (GroupId, RuleSpec)>,
    ) -> Vec<(GroupId, RuleSpec)> {
        let usable = wanted.filter(|(_, rule)| self.has_address_of(rule.family));
        rules::lacking(usable, &self.rules)
    }

    fn check_replies(&self, planner: &Planner, findings: &mut Findings) {
        let admits_anyone = |rule: &RuleSpec| match rule.remote {
            Remote::Set(set) => {
                (planner.members(set)).any(|it| Family::of(it.prefix) == rule.family)
            }
            Remote::Anywhere | Remote::Prefix(_) => true,
        };
        let used = self.rules.iter().filter(|(_, rule)| admits_anyone(rule));
        let wanted = used.flat_map(|&(group, rule)| {
            (rules::replies(rule).into_iter()).map(move |reply| (group, reply))
        });
        let detail = format!(
            "{self} has stateless groups, but its replies pass without a rule now. To keep them, \
             set [securitygroup] honor_stateless_groups = false, or run"
        );
        self.report(detail, &self.lacking(wanted), findings);
    }

    fn check_open_groups(&self, planner: &Planner, findings: &mut Findings) {
        let is_opened = |rule: &RuleSpec| match rule.remote {
            Remote::Set(set) => (planner.members(set))
                .any(|it| it.mac.is_some() && Family::of(it.prefix) == rule.family),
            Remote::Anywhere | Remote::Prefix(_) => false,
        };
        let opened = self.rules.iter().filter(|(_, rule)| is_opened(rule));
        let wanted = opened.map(|&(group, rule)| {
            let mut rule = rule.clone();
            rule.remote = Remote::Anywhere;
            (group, rule)
        });
        let detail = format!(
            "{self} has rules for a remote group that a member's /0 address pair opens to everyone \
             now. The pair would count only for its own MAC. To keep everyone, run"
        );
        self.report(detail, &self.lacking(wanted), findings);
    }

    fn check_new_filter(&self, findings: &mut Findings) {
        let everything = |direction| {
            [Family::V4, Family::V6].map(|family| RuleSpec {
                direction,
                family,
                service: Service::Any,
                remote: Remote::Anywhere,
            })
        };
        let wanted = [Direction::Ingress, Direction::Egress].into_iter();
        let wanted = wanted
            .flat_map(everything)
            .map(|it| (self.first_group(), it));
        let detail = format!(
            "{self} is not filtered now, and would pass only what its {} rule(s) allow. To keep \
             everything, turn off its port security, or run",
            self.rules.len()
        );
        self.report(detail, &self.lacking(wanted), findings);
    }

    fn check_sources(&self, findings: &mut Findings) {
        let (id, mac) = (self.port.id, self.port.mac);
        let is_paired = |family| {
            let mut wide = self.port.pairs().filter(|it| it.prefix.prefix_len() == 0);
            wide.any(|pair| pair.mac == mac && Family::of(pair.prefix) == family)
        };
        let lacking = [(Family::V4, "0.0.0.0/0"), (Family::V6, "::/0")].into_iter();
        let lacking = lacking.filter(|&(family, _)| !is_paired(family));
        let commands = Vec::from_iter(lacking.map(|(_, prefix)| {
            format!("openstack port set --allowed-address ip-address={prefix} {id}")
        }));
        if !self.port.fixed_ips.is_empty() || commands.is_empty() {
            return;
        }
        let detail = format!(
            "{self} has no fixed address and may send from any now. It could send only from \
                 its address pairs. Add a pair for each prefix that it sends from, and \
                 accept the rest. These keep every address, but on hybrid hosts that are \
                 not upgraded yet, they open the rules that name its groups to everyone"
        );
        findings
            .add_harm(Harm::StoppedTraffic, Some(id), detail)
            .commands = commands;
    }

    /// Nothing is reported if no rule is wanted.
    fn report<'f>(
        &self,
        detail: String,
        wanted: &[(GroupId, RuleSpec)],
        findings: &'f mut Findings,
    ) -> Option<&'f mut Finding> {
        if wanted.is_empty() {
            return None;
        }
        let (id, new_group) = (self.port.id, format!("port-{}", self.port.id));
        let mut commands = Vec::from_iter(wanted.iter().map(|(group, rule)| match *group {
            NEW_GROUP => rules::command(&new_group, rule),
            group => rules::command(&group.to_string(), rule),
        }));
        if self.groups.is_empty() {
            // A new group allows all egress by itself.
            commands.retain(|command| !command.contains("--egress"));
            commands.insert(0, format!("openstack security group create {new_group}"));
            commands.push(format!(
                "openstack port set --security-group {new_group} {id}"
            ));
        }
        let finding = findings.add_harm(Harm::StoppedTraffic, Some(id), detail);
        finding.commands = commands;
        Some(finding)
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_port_without_a_fixed_address_is_told_the_pairs_that_it_lacks() {
        let id = Uuid::nil();
        let mut port = model::Port {
            id: model::PortId(id),
            network: model::NetworkId(id),
            mac: "fa:16:3e:00:00:05".parse().unwrap(),
            admin_state_up: true,
            active: true,
            device_owner: "compute:nova".into(),
            fixed_ips: Default::default(),
            address_pairs: Vec::new(),
            port_security: true,
            security_groups: Default::default(),
            qos_policy: None,
            bindings: Vec::new(),
            levels: Vec::new(),
            tx_steering: None,
            dhcp: Default::default(),
            labels: model::Labels::default(),
        };
        let commands = |port: &model::Port| {
            let guest = Guest {
                name: "qvo1".into(),
                port,
                enforcer: Enforcer::Iptables,
                groups: Vec::new(),
                rules: Vec::new(),
            };
            let mut findings = Findings(Vec::new());
            guest.check_sources(&mut findings);
            Vec::from_iter(findings.0.into_iter().flat_map(|it| it.commands))
        };
        let add = |prefix| format!("openstack port set --allowed-address ip-address={prefix} {id}");
        assert_eq!(commands(&port), ["0.0.0.0/0", "::/0"].map(add));
        port.address_pairs.push(Ok(model::AddressPair {
            mac: port.mac,
            prefix: "0.0.0.0/0".parse().unwrap(),
        }));
        assert_eq!(commands(&port), [add("::/0")]);
        port.fixed_ips = [std::net::IpAddr::from([10, 0, 0, 5])]
            .into_iter()
            .collect();
        assert_eq!(commands(&port), [""; 0]);
    }
}
