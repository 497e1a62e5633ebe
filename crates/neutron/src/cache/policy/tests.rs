//! The order of pushes and pulls, through the cache's own interface.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use model::*;
use uuid::Uuid;

use crate::{
    Body, Cache, Change, GroupObject, Kinds, Object, Objects, Query, ResourceType, Version,
};

const LOCAL: u128 = 1;
const WEB: u128 = 10;
const ADMINS: u128 = 11;
const GROUPS: Query = Query::ById(ResourceType::SecurityGroup);

fn object(id: u128, revision: u64, body: Body) -> Object {
    Object {
        id: Uuid::from_u128(id),
        version: Version(1, 0),
        revision,
        body,
    }
}

fn group_id(id: u128) -> GroupId {
    GroupId(Uuid::from_u128(id))
}

/// Its address is its id.
fn port(id: u128, revision: u64, groups: &[u128]) -> Object {
    let host = if id == LOCAL { "here" } else { "there" };
    let port = Port {
        id: PortId(Uuid::from_u128(id)),
        network: NetworkId(Uuid::nil()),
        mac: MacAddr::nil(),
        admin_state_up: true,
        active: true,
        device_owner: "compute:nova".into(),
        fixed_ips: vec![Ipv4Addr::from(id as u32).into()].into(),
        address_pairs: vec![],
        port_security: true,
        security_groups: groups.iter().copied().map(group_id).collect(),
        qos_policy: None,
        bindings: vec![Binding {
            vnic: model::Vnic::Normal,
            host: host.into(),
            active: true,
            migrating_to: None,
            vif_type: VifType::Ovs,
        }],
        levels: vec![],
        tx_steering: None,
        dhcp: Default::default(),
        labels: model::Labels::default(),
    };
    object(id, revision, Body::Port(Known::Is(port.into())))
}

fn rule(id: u128, group: u128, admits: u128) -> Object {
    let remote = Remote::Set(SetId::Group(group_id(admits)));
    let allows = Ok(RuleSpec {
        direction: Direction::Ingress,
        family: Family::V4,
        service: Service::Any,
        remote,
    });
    let rule = Rule {
        id: RuleId(Uuid::from_u128(id)),
        group: group_id(group),
        allows,
    };
    object(id, 0, Body::Rule(Known::Is(rule.into())))
}

fn group(id: u128, rules: Vec<Object>) -> Object {
    object(
        id,
        1,
        Body::Group(Known::Is(
            GroupObject {
                stateful: true,
                rules: Objects(rules),
            }
            .into(),
        )),
    )
}

fn deleted(kind: ResourceType, id: u128) -> Object {
    Object::absent(kind, Uuid::from_u128(id))
}

/// A cache, and what its changes add up to.
struct Host {
    cache: Cache,
    in_force: Option<Vec<u128>>,
    rules: BTreeMap<u128, Vec<u128>>,
    members: BTreeSet<String>,
    missing: Vec<(Query, u128)>,
}

impl Host {
    /// With one local port in WEB, whose rule 20 admits ADMINS. Those are still to be pulled.
    fn new() -> Self {
        let cache = Cache::new("here".into(), &Kinds::of(true, &[]));
        let mut host = Self {
            cache,
            in_force: None,
            rules: BTreeMap::new(),
            members: BTreeSet::new(),
            missing: vec![],
        };
        host.push(port(LOCAL, 1, &[WEB]));
        host.pull(
            GROUPS,
            WEB,
            |_| {},
            vec![group(WEB, vec![rule(20, WEB, ADMINS)])],
        );
        host
    }

    fn push(&mut self, object: Object) {
        self.cache.pushed(Objects(vec![object]));
        self.take_changes();
    }

    /// `meanwhile` happens after the server has made its answer, and before that arrives.
    fn pull(
        &mut self,
        query: Query,
        id: u128,
        meanwhile: impl FnOnce(&mut Self),
        answer: Vec<Object>,
    ) {
        let sent = self.cache.begin_pull();
        meanwhile(self);
        self.cache
            .pulled(query, &[Uuid::from_u128(id)], sent, Objects(answer));
        self.take_changes();
    }

    fn take_changes(&mut self) {
        for change in self.cache.take_changes() {
            match change {
                Change::Missing(query, id) => self.missing.push((query, id.as_u128())),
                Change::Policy(PolicyChange::PortGroups(_, groups)) => {
                    self.in_force =
                        groups.map(|groups| groups.iter().map(|id| id.0.as_u128()).collect());
                }
                Change::Policy(PolicyChange::Group(id, Known::Is(group))) => {
                    self.rules.insert(
                        id.0.as_u128(),
                        group.rules.iter().map(|rule| rule.id.0.as_u128()).collect(),
                    );
                }
                Change::Policy(PolicyChange::Group(id, _)) => {
                    drop(self.rules.remove(&id.0.as_u128()))
                }
                Change::Policy(PolicyChange::Member(_, member, true)) => {
                    assert!(self.members.insert(member.prefix.to_string()))
                }
                Change::Policy(PolicyChange::Member(_, member, false)) => {
                    assert!(self.members.remove(&member.prefix.to_string()))
                }
                Change::Resource(_) => {}
            }
        }
    }

    fn members(&self) -> Vec<&str> {
        self.members.iter().map(String::as_str).collect()
    }
}

#[test]
fn a_port_gets_new_groups_only_when_all_about_them_is_known() {
    let mut host = Host::new();
    assert_eq!(
        (&host.in_force, host.missing.last()),
        (&None, Some(&(Query::Members, ADMINS)))
    );
    host.pull(Query::Members, ADMINS, |_| {}, vec![]);
    assert_eq!(host.in_force, Some(vec![WEB]));

    host.push(port(LOCAL, 2, &[12]));
    host.pull(GROUPS, 12, |_| {}, vec![group(12, vec![rule(21, 12, 13)])]);
    assert_eq!(
        (&host.in_force, &host.rules[&WEB]),
        (&Some(vec![WEB]), &vec![20])
    );
    host.pull(Query::Members, 13, |_| {}, vec![]);
    assert_eq!(
        (host.in_force, host.rules),
        (Some(vec![12]), [(12, vec![21])].into())
    );
}

#[test]
fn a_member_that_left_during_the_pull_stays_out() {
    let mut host = Host::new();
    let meanwhile = |host: &mut Host| {
        host.push(port(2, 2, &[]));
        host.push(deleted(ResourceType::Port, 3));
        host.push(port(5, 1, &[ADMINS]));
        // Far more than are remembered when no pull is under way.
        (1000..20_000).for_each(|id| host.push(deleted(ResourceType::Port, id)));
    };
    host.pull(
        Query::Members,
        ADMINS,
        meanwhile,
        [2, 3, 4].map(|id| port(id, 1, &[ADMINS])).into(),
    );
    assert_eq!(host.members(), ["0.0.0.4/32", "0.0.0.5/32"]);
}

#[test]
fn a_pull_finds_the_member_and_the_rule_whose_removal_was_lost() {
    let mut host = Host::new();
    host.pull(
        Query::Members,
        ADMINS,
        |_| {},
        vec![port(2, 1, &[ADMINS]), port(3, 1, &[ADMINS])],
    );
    host.pull(Query::Members, ADMINS, |_| {}, vec![port(3, 1, &[ADMINS])]);
    assert_eq!(host.members(), ["0.0.0.3/32"]);
    host.pull(GROUPS, WEB, |_| {}, vec![group(WEB, vec![])]);
    assert_eq!((host.rules[&WEB].len(), host.members.len()), (0, 0));
}

#[test]
fn a_deleted_rule_is_not_brought_back_by_an_older_list() {
    let mut host = Host::new();
    let meanwhile = |host: &mut Host| {
        host.push(deleted(ResourceType::SecurityGroupRule, 20));
        host.push(rule(21, WEB, ADMINS));
    };
    let old = || group(WEB, vec![rule(20, WEB, ADMINS)]);
    host.pull(GROUPS, WEB, meanwhile, vec![old()]);
    host.push(old());
    assert_eq!(host.rules[&WEB], [21]);
}

#[test]
fn nothing_is_kept_after_the_last_local_port() {
    let mut host = Host::new();
    host.pull(Query::Members, ADMINS, |_| {}, vec![port(2, 1, &[ADMINS])]);
    host.push(deleted(ResourceType::Port, LOCAL));
    assert_eq!(
        (
            host.cache.kept().count(),
            host.rules.len(),
            host.members.len(),
            host.in_force
        ),
        (0, 0, 0, None)
    );
}

impl Host {
    fn news(&mut self) -> Vec<String> {
        let words = |news| match news {
            crate::News::Port { id, before, .. } => {
                format!("port {} {}", id.0.as_u128(), before.value().is_some())
            }
            crate::News::Rule(rule, is_added) => format!("rule {} {is_added}", rule.id.0.as_u128()),
            crate::News::Stateful(_, stateful) => format!("stateful {stateful}"),
            crate::News::Member(_, member, has_joined) => format!("{} {has_joined}", member.prefix),
        };
        self.cache.take_news().into_iter().map(words).collect()
    }
}

#[test]
fn what_is_only_learned_replayed_or_forgotten_is_no_news() {
    let mut host = Host::new();
    let admins = || vec![port(2, 1, &[ADMINS])];
    host.pull(Query::Members, ADMINS, |_| {}, admins());
    assert_eq!(host.news(), ["port 1 false"]);
    host.members.clear();
    host.cache.replay();
    host.pull(Query::Members, ADMINS, |_| {}, admins());
    assert_eq!(host.news(), [""; 0]);

    host.push(port(3, 1, &[ADMINS]));
    host.push(rule(21, WEB, ADMINS));
    host.pull(
        GROUPS,
        WEB,
        |_| {},
        vec![group(WEB, vec![rule(21, WEB, ADMINS)])],
    );
    assert_eq!(
        host.news(),
        ["rule 21 true", "rule 20 false", "0.0.0.3/32 true"]
    );
    host.push(port(LOCAL, 2, &[]));
    assert_eq!(host.news(), ["port 1 true"]);
}

#[test]
fn what_changed_while_no_agent_ran_is_news() {
    let mut host = Host::new();
    host.pull(
        Query::Members,
        ADMINS,
        |_| {},
        vec![port(2, 1, &[ADMINS]), port(3, 1, &[ADMINS])],
    );
    let earlier = host.cache.snapshot();
    host.cache = Cache::new("here".into(), &Kinds::of(true, &[]));
    host.members.clear();
    host.cache.compare_with(&earlier);
    host.push(port(LOCAL, 1, &[WEB]));
    let rules = vec![rule(20, WEB, ADMINS), rule(21, WEB, ADMINS)];
    host.pull(GROUPS, WEB, |_| {}, vec![group(WEB, rules)]);
    host.pull(Query::Members, ADMINS, |_| {}, vec![port(3, 1, &[ADMINS])]);
    assert_eq!(host.news(), ["rule 21 true", "0.0.0.2/32 false"]);
}
