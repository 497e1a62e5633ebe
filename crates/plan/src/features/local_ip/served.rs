//! The flows of one association.
//!
//! Ports with the same local IP want the same flows for steering and ARP, so the first by name serves
//! it, and the next when that one closes. The flows that translate are each port's own.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use openflow::{Ct, CtState, CtZone};

use super::steps::{Step, damaged_by_rewriting, go_on, looked_up, sent};
use super::{is_stateless, project_label};
use crate::features::firewall::native::commit_sent;
use crate::features::prelude::*;
use crate::pipeline::integration::LOCAL_IP;

pub(super) struct Served<'a> {
    pub config: &'a Config,
    pub port: &'a AdmittedPort<'a>,
    pub address: Ipv4Addr,
    pub fixed_ip: Ipv4Addr,
    /// Whether the port's own network gave out the address.
    pub is_from_network: bool,
}

fn host(address: Ipv4Addr) -> IpNet {
    IpAddr::V4(address).into()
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

    fn answers_from(&self, source: Ipv4Addr) -> Match {
        (self.on_network().in_port(self.port.ofport)).ip_src(host(source))
    }

    fn answers(&self) -> Match {
        self.answers_from(self.fixed_ip)
    }

    /// Any member can get any address from a network of their own, so that one draws no other
    /// project's traffic.
    fn draw(&self, matches: Match, actions: impl IntoIterator<Item = Action>) -> Flow {
        if self.is_from_network {
            return LOCAL_IP.flow(priority::CALL, matches, actions);
        }
        let own = matches.register(LOCAL_IP_REGISTER, project_label(self.port));
        LOCAL_IP.flow(priority::CALL_IN_PROJECT, own, actions)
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
            self.draw(call(), [Action::set_mac(Field::EthDst, self.mac())]),
            self.draw(request(), answer_arp(self.address, self.mac())),
            // The port itself reaches the address's real owner.
            LOCAL_IP.drop(priority::NOT_SERVED, call().in_port(self.port.ofport)),
            pass(request().in_port(self.port.ofport)),
            // That owner would take an answer to its probe or its announcement for a conflict.
            pass(request().arp_spa(Ipv4Addr::UNSPECIFIED.into())),
            pass(request().arp_spa(self.address.into())),
        ]
    }

    /// In the stock agent's zone, so that connections outlast a change of agent.
    fn tracked(&self) -> [Flow; 5] {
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
        let restored = |source| Step::Restored.matching(self.answers_from(source));
        let unchanged = [Action::CtClear].into_iter().chain(Step::Unchanged.enter());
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
                Step::LookedUp.matching(self.answers()),
                [Step::Restored.set(), nat(None)],
            ),
            LOCAL_IP.flow(
                priority::ANSWER,
                restored(self.address),
                Step::Translated.enter(),
            ),
            LOCAL_IP.flow(priority::ANSWER, restored(self.fixed_ip), unchanged),
        ]
    }

    /// Every port has these, since its callers may need them.
    fn stateless(&self) -> Vec<Flow> {
        let address = self.address.to_bits();
        let visit = |step: Step, value, then: [Action; 2]| {
            ([LOCAL_IP_REGISTER.set(value)].into_iter())
                .chain(step.enter())
                .chain(then)
        };
        let rewrite = |field, to: Ipv4Addr| [Action::set(field, to.to_bits().into())].into_iter();
        let calls = || self.to(self.address);
        let learned =
            || Step::LookedUp.matching(self.answers().register(LOCAL_IP_REGISTER, address));
        let translate = visit(Step::Called, address, Step::Translated.enter());
        let direct = |matches| {
            let actions = visit(Step::Direct, 0, go_on(self.config));
            LOCAL_IP.flow(priority::DIRECT, matches, actions)
        };
        let mut flows = vec![
            LOCAL_IP.flow(
                priority::CALL,
                sent(calls()),
                rewrite(Field::Ipv4Dst, self.fixed_ip).chain(translate),
            ),
            direct(self.untracked(self.to(self.fixed_ip))),
            // What another serving port sends is first tried as an answer of its own.
            direct(looked_up(self.to(self.fixed_ip))),
            LOCAL_IP.flow(
                priority::ANSWER,
                sent(self.answers()),
                visit(Step::LookUp, 0, Step::LookedUp.enter()),
            ),
            LOCAL_IP.flow(
                priority::LEARNED_ANSWER,
                learned(),
                rewrite(Field::Ipv4Src, self.address).chain(Step::Translated.enter()),
            ),
        ];
        for matches in [self.untracked(calls()), learned()] {
            let damaged = damaged_by_rewriting(self.config, matches);
            flows.extend(damaged.map(|it| LOCAL_IP.drop(priority::DAMAGED, it)));
        }
        flows
    }
}
