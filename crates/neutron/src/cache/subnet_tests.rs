//! A SLAAC subnet's deletion, in all orders with the ports that had addresses from it.

use model::{AddressPair, PolicyChange};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::*;
use crate::Notification;

/// Pushes of Neutron 29, as two subnets were created and deleted. It pushed no port for a deletion.
const RECORDING: &str = include_str!("../../tests/slaac.jsonl");
const OWN_ADDRESSES: [&str; 2] = ["10.0.101.252", "2001:db8:a:1:f816:3eff:fecf:b0bb"];
const MEMBERS_ADDRESSES: [&str; 2] = ["10.0.103.247", "2001:db8:a:2:f816:3eff:fef4:4d9b"];

#[derive(Clone, Copy)]
enum Push {
    OwnPort,
    Member,
    MembersSubnet,
    MembersSubnetDeleted,
    OwnSubnetDeleted,
}

impl Push {
    fn objects(self) -> Objects {
        #[derive(Deserialize)]
        struct Cast {
            topic: String,
            args: Box<RawValue>,
        }
        let line = RECORDING.lines().nth(self as usize).unwrap();
        let Cast { topic, args } = serde_json::from_str(line).unwrap();
        match Notification::read(&topic, false, "push", &args) {
            Ok(Notification::Push(objects)) => objects,
            other => panic!("{other:?}"),
        }
    }

    fn port(self) -> Port {
        match &self.objects().0[0].body {
            Body::Port(Known::Is(port)) => Port::clone(port),
            other => panic!("{other:?}"),
        }
    }
}

/// A cache, and what its changes add up to.
struct Host {
    cache: Cache,
    own: Vec<String>,
    members: BTreeSet<String>,
    pulls: usize,
}

impl Host {
    /// With the local port, whose group admits the member's.
    fn new() -> Self {
        let (own, member) = (Push::OwnPort.port(), Push::Member.port());
        let mut host = Self {
            cache: Cache::new(own.bindings[0].host.clone(), &Kinds::of(true, &[])),
            own: Vec::new(),
            members: BTreeSet::new(),
            pulls: 0,
        };
        host.push(Push::OwnPort.objects());
        let [id, members] = [own, member].map(|port| *port.security_groups.first().unwrap());
        let wrap =
            |data| json!([{"versioned_object.version": "1.0", "versioned_object.data": data}]);
        let rules = wrap(
            json!({"id": Uuid::nil(), "security_group_id": id, "direction": "ingress",
            "ethertype": "IPv6", "remote_group_id": members}),
        );
        let group = to_raw_value(&wrap(json!({"id": id, "stateful": true, "rules": rules})));
        host.push(Objects::read(ResourceType::SecurityGroup, &group.unwrap()).unwrap());
        host.pulls = 0;
        host
    }

    fn push(&mut self, objects: Objects) {
        self.cache.pushed(objects);
        self.take_changes();
    }

    fn members_pulled(&mut self, sent: Stamp) {
        let group = Push::Member.port().security_groups.first().unwrap().0;
        (self.cache).pulled(Query::Members, &[group], sent, Push::Member.objects());
        self.take_changes();
    }

    fn take_changes(&mut self) {
        for change in self.cache.take_changes() {
            match change {
                Change::Resource(update) => {
                    if let Some((_, Known::Is(port))) = update.get::<Port>() {
                        self.own = port.fixed_ips.iter().map(ToString::to_string).collect();
                    }
                }
                Change::Policy(PolicyChange::Member(_, member, is_in)) => {
                    let address = member.prefix.addr().to_string();
                    assert!(match is_in {
                        true => self.members.insert(address),
                        false => self.members.remove(&address),
                    });
                }
                Change::Missing(..) => self.pulls += 1,
                _ => {}
            }
        }
    }

    fn members(&self) -> Vec<&str> {
        self.members.iter().map(String::as_str).collect()
    }
}

#[test]
fn addresses_go_with_their_subnet_and_nothing_is_pulled() {
    let mut host = Host::new();
    host.push(Push::Member.objects());
    host.push(Push::MembersSubnet.objects());
    assert_eq!(host.members(), MEMBERS_ADDRESSES);
    host.push(Push::MembersSubnetDeleted.objects());
    assert_eq!(host.members(), MEMBERS_ADDRESSES[..1]);
    assert_eq!(host.own, OWN_ADDRESSES);
    host.push(Push::OwnSubnetDeleted.objects());
    assert_eq!(host.own, OWN_ADDRESSES[..1]);
    assert_eq!(host.pulls, 0);
}

#[test]
fn a_port_that_was_read_before_the_deletion_brings_no_address_back() {
    let mut host = Host::new();
    let sent = host.cache.begin_pull();
    host.push(Push::MembersSubnetDeleted.objects());
    host.push(Push::OwnSubnetDeleted.objects());
    host.members_pulled(sent);
    assert_eq!(host.members(), MEMBERS_ADDRESSES[..1]);
    host.push(Push::Member.objects());
    host.push(Push::OwnPort.objects());
    assert_eq!(host.members(), MEMBERS_ADDRESSES[..1]);
    assert_eq!(host.own, OWN_ADDRESSES[..1]);

    // The server was restored from a backup.
    let sent = host.cache.begin_pull();
    host.members_pulled(sent);
    assert_eq!(host.members(), MEMBERS_ADDRESSES);
}

#[test]
fn an_address_pair_outlasts_the_subnet_of_its_address() {
    let (mut host, mut objects, mut member) =
        (Host::new(), Push::Member.objects(), Push::Member.port());
    let (mac, prefix) = (member.mac, member.fixed_ips[1].into());
    member.address_pairs.push(Ok(AddressPair { mac, prefix }));
    objects.0[0].body = Body::Port(Known::Is(member.into()));
    host.push(objects);
    for _repeated in 0..2 {
        host.push(Push::MembersSubnetDeleted.objects());
        assert_eq!(host.members(), MEMBERS_ADDRESSES);
    }
}
