//! The flows of one association.
//!
//! Ports with the same local IP want the same flows for steering and ARP, so the first by name serves
//! it, and the next when that one closes. The flows that translate are each port's own.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use openflow::ip_proto::{ICMP, TCP, UDP};
use openflow::{Ct, CtState, CtZone, Learn, LearnSource, LearnSpec, Subfield, eth_type};

use super::is_stateless;
use super::steps::{Step, damaged_by_rewriting, go_on, sent};
use crate::features::firewall::native::commit_sent;
use crate::features::prelude::*;
use crate::pipeline::integration::LOCAL_IP;

/// As the stock agent's.
const IDLE_SECONDS: u16 = 30;
/// Every call starts it anew.
const LIFETIME_SECONDS: u16 = 300;
/// For each serving port, so that no tenant can fill the table.
const MOST_LEARNED: u32 = 8192;
/// Each with its source and destination port.
const SESSIONS: [(u8, Field, Field); 2] = [
    (TCP, Field::TcpSrc, Field::TcpDst),
    (UDP, Field::UdpSrc, Field::UdpDst),
];

pub(super) struct Served<'a> {
    pub config: &'a Config,
    pub port: &'a AdmittedPort<'a>,
    pub address: Ipv4Addr,
    pub fixed_ip: Ipv4Addr,
}

fn host(address: Ipv4Addr) -> IpNet {
    IpAddr::V4(address).into()
}

fn is(field: Field, value: impl Into<u128>) -> LearnSpec {
    has(Subfield::whole(field), value)
}

fn has(dst: Subfield, value: impl Into<u128>) -> LearnSpec {
    let src = LearnSource::Value(value.into());
    LearnSpec::Match { src, dst }
}

fn mirrors(dst: Field, from: Field) -> LearnSpec {
    LearnSpec::matching(Subfield::whole(dst), Subfield::whole(from))
}

impl Served<'_> {
    pub fn flows(&self) -> Vec<Flow> {
        let mut flows = Vec::from(self.steering());
        flows.extend(self.stateless());
        if !is_stateless(self.config, self.port) {
            flows.extend(self.tracked());
        }
        if self.config.firewall.enforcer() != FirewallDriver::Noop {
            // The caller's filter must know the connection by the address that it called.
            let new = self
                .to(self.address)
                .ct_state(CtState::TRACKED | CtState::NEW, CtState::NONE);
            let actions = [commit_sent(), LOCAL_IP.resubmit()];
            flows.push(LOCAL_IP.flow(priority::COMMIT_CALL, sent(new), actions));
        }
        flows
    }

    fn tag(&self) -> u16 {
        self.port.record.vlan.tag()
    }

    /// A running guest keeps the MAC that it was plugged with.
    fn mac(&self) -> model::MacAddr {
        let bound = &self.port.bound;
        bound.vif.attached_mac.unwrap_or(bound.port.mac)
    }

    fn on_network(&self) -> Match {
        Match::any().register(VLAN_REGISTER, self.tag().into())
    }

    fn to(&self, address: Ipv4Addr) -> Match {
        self.on_network().eth_dst(self.mac()).ip_dst(host(address))
    }

    fn answers(&self) -> Match {
        (self.on_network().in_port(self.port.ofport)).ip_src(host(self.fixed_ip))
    }

    /// From a caller for whom conntrack does not translate.
    fn untracked(&self, matches: Match) -> Match {
        if is_stateless(self.config, self.port) {
            sent(matches)
        } else {
            Step::Stateless.matching(matches)
        }
    }

    fn steering(&self) -> [Flow; 6] {
        let call = || Step::Steer.matching(self.on_network().ip_dst(host(self.address)));
        let request = || {
            let arp = self.on_network().arp().arp_op(ARP_REQUEST);
            sent(arp.arp_tpa(self.address.into()))
        };
        let pass = |matches| LOCAL_IP.flow(priority::NOT_SERVED, matches, go_on(self.config));
        [
            LOCAL_IP.flow(
                priority::CALL,
                call(),
                [Action::set_mac(Field::EthDst, self.mac())],
            ),
            LOCAL_IP.flow(
                priority::CALL,
                request(),
                answer_arp(self.address, self.mac()),
            ),
            // The port itself reaches the address's real owner.
            LOCAL_IP.drop(priority::NOT_SERVED, call().in_port(self.port.ofport)),
            pass(request().in_port(self.port.ofport)),
            // That owner would take an answer to its probe or its announcement for a conflict.
            pass(request().arp_spa(Ipv4Addr::UNSPECIFIED.into())),
            pass(request().arp_spa(self.address.into())),
        ]
    }

    /// In the stock agent's zone, so that connections outlast a change of agent.
    fn tracked(&self) -> [Flow; 3] {
        let nat = |destination: Option<Ipv4Addr>| {
            Action::from(Ct {
                commit: destination.is_some(),
                table: Some(LOCAL_IP.number),
                zone: CtZone::Value(self.tag()),
                exec: vec![Action::Nat(destination)],
                ..Ct::default()
            })
        };
        let address = self.address.to_bits();
        let map = [
            LOCAL_IP_REGISTER.set(address),
            Step::Mapped.set(),
            nat(Some(self.fixed_ip)),
        ];
        let mapped = self.to(self.fixed_ip).register(LOCAL_IP_REGISTER, address);
        let not_learned = self.answers().register(LOCAL_IP_REGISTER, 0);
        [
            LOCAL_IP.flow(
                priority::TRACKED_CALL,
                Step::Tracked.matching(self.to(self.address)),
                map,
            ),
            LOCAL_IP.flow(
                priority::TRACKED_CALL,
                Step::Mapped.matching(mapped),
                Step::Translated.enter(),
            ),
            LOCAL_IP.flow(
                priority::ANSWER,
                Step::LookedUp.matching(not_learned),
                [Step::Translated.set(), nat(None)],
            ),
        ]
    }

    /// Every port has these, since its callers may need them.
    fn stateless(&self) -> Vec<Flow> {
        let call = |priority, matches, learn: Option<Action>| {
            let rewrite = Action::set(Field::Ipv4Dst, self.fixed_ip.to_bits().into());
            let actions = learn
                .into_iter()
                .chain([self.learn_fragments(self.address), rewrite]);
            LOCAL_IP.flow(
                priority,
                sent(matches),
                actions.chain(Step::Translated.enter()),
            )
        };
        let calls = || self.to(self.address);
        let mut flows = Vec::from(SESSIONS.map(|(protocol, source, destination)| {
            let reverse = [
                is(Field::IpProto, protocol),
                mirrors(source, destination),
                mirrors(destination, source),
            ];
            let learn = self.learn(priority::LEARNED_REPLY, &reverse, self.address);
            call(
                priority::SESSION_CALL,
                calls().ip_proto(protocol),
                Some(learn),
            )
        }));

        // No port tells what an echo or a fragment answers, so the caller's last packet does.
        let direct = |priority, matches, learn: Option<Action>| {
            let actions = learn
                .into_iter()
                .chain([self.learn_fragments(Ipv4Addr::UNSPECIFIED)]);
            LOCAL_IP.flow(
                priority,
                self.untracked(matches),
                actions.chain(go_on(self.config)),
            )
        };
        let look_up = [LOCAL_IP_REGISTER.set(0)]
            .into_iter()
            .chain(Step::LookUp.enter());
        flows.extend([
            call(
                priority::SESSION_CALL,
                calls().ip_proto(ICMP),
                Some(self.learn_echoes(self.address)),
            ),
            call(priority::CALL, calls(), None),
            direct(
                priority::DIRECT_ECHO,
                self.to(self.fixed_ip).ip_proto(ICMP),
                Some(self.learn_echoes(Ipv4Addr::UNSPECIFIED)),
            ),
            direct(priority::DIRECT, self.to(self.fixed_ip), None),
            LOCAL_IP.flow(
                priority::ANSWER,
                sent(self.answers()),
                look_up.chain(Step::LookedUp.enter()),
            ),
        ]);
        let damaged = damaged_by_rewriting(self.config, self.untracked(calls()));
        flows.extend(damaged.map(|it| LOCAL_IP.drop(priority::TRACKED_CALL, it)));
        flows
    }

    fn learn_echoes(&self, source: Ipv4Addr) -> Action {
        let reply = echo_reply(model::Family::V4);
        let replies = [is(Field::IpProto, ICMP), is(Field::IcmpType, reply)];
        self.learn(priority::LEARNED_REPLY, &replies, source)
    }

    fn learn_fragments(&self, source: Ipv4Addr) -> Action {
        let fragments = [has(Subfield::bits(Field::IpFrag, 0, 1), true)];
        self.learn(priority::LEARNED_FRAGMENTS, &fragments, source)
    }

    /// Has such answers to the packet's sender come from `source`, or as they are if it is unspecified.
    fn learn(&self, priority: Priority, answers: &[LearnSpec], source: Ipv4Addr) -> Action {
        let ends = [
            has(LOCAL_IP_STEP, Step::LookUp as u8),
            is(VLAN_REGISTER.field(), self.tag()),
            is(Field::EthType, eth_type::IPV4),
            is(Field::Ipv4Src, self.fixed_ip.to_bits()),
            mirrors(Field::Ipv4Dst, Field::Ipv4Src),
        ];
        let load = LearnSpec::Load {
            src: LearnSource::Value(source.to_bits().into()),
            dst: LOCAL_IP_REGISTER.whole(),
        };
        Action::from(Learn {
            table: LOCAL_IP.number,
            priority: priority.0,
            idle_timeout: IDLE_SECONDS,
            hard_timeout: LIFETIME_SECONDS,
            cookie: COOKIE << 32 | u64::from(self.tag()) << 16 | u64::from(self.port.ofport.0),
            flags: Learn::DELETE_LEARNED,
            limit: MOST_LEARNED,
            specs: ends
                .into_iter()
                .chain(answers.iter().copied())
                .chain([load])
                .collect(),
        })
    }
}
