//! From a frame's way through flows and iptables to its fate.

use model::{Direction, DropReason, Peer, SegmentType};
use netfilter::RuleTrace;
use openflow::trace::{self, Trace};
use openflow::{Action, Field, InstalledFlow, OfPort};
use plan::pipeline::integration::{DROPPED, EGRESS_RULES, EGRESS_SWITCHING, INGRESS_RULES};
use plan::pipeline::{self, COOKIE, PORT_REGISTER, Table, drops, tunnel};

use super::frames::Frame;
use super::plan::{INTEGRATION, Party};
use super::{Cause, Fate, FrameKind, FrameTrace, Link, Lookup, Step, TracePlan};

/// So that an answer through the broker stays small.
const MOST_STEPS: usize = 80;
const LONGEST_FLOW: usize = 400;
const SOURCE_ADDRESSES: [Field; 3] = [Field::ArpSpa, Field::Ipv4Src, Field::Ipv6Src];

pub(super) struct Judge<'a> {
    plan: &'a TracePlan,
    index: usize,
    frame: &'a Frame,
    sender: Party<'a>,
    receiver: Party<'a>,
    found: FrameTrace,
}

impl<'a> Judge<'a> {
    pub fn new(plan: &'a TracePlan, index: usize, [sender, receiver]: [Party<'a>; 2]) -> Self {
        let frame = &plan.frames[index];
        let found = FrameTrace {
            kind: frame.kind,
            packet: frame.to_string(),
            fate: Fate::Unknown(String::new()),
            rules: Vec::new(),
            notes: Vec::new(),
            steps: Vec::new(),
            admitted_from_source: None,
            lookups: Vec::new(),
        };
        Self {
            plan,
            index,
            frame,
            sender,
            receiver,
            found,
        }
    }

    /// `filters` are what iptables does as the frame leaves its sender, and as it arrives.
    pub fn judge(
        mut self,
        trace: Result<Trace<'_>, Fate>,
        filters: [Option<RuleTrace>; 2],
    ) -> FrameTrace {
        let (Ok(mut fate) | Err(mut fate)) = self.follow(trace, filters);
        let mut ends = [self.sender, self.receiver]
            .into_iter()
            .filter_map(|it| it.local);
        if let (Fate::Dropped(fault), Some(end)) = (&fate, ends.find(|it| it.is_waiting)) {
            let (port, detail) = (&end.label, &fault.detail);
            fate = Fate::Unknown(format!(
                "port {port} is still being wired, and for now {detail}"
            ));
        }
        self.found.fate = fate;
        let surplus = self.found.steps.len().saturating_sub(MOST_STEPS);
        self.found.steps.drain(..surplus);
        self.found
    }

    fn follow(
        &mut self,
        trace: Result<Trace<'_>, Fate>,
        [egress, ingress]: [Option<RuleTrace>; 2],
    ) -> Result<Fate, Fate> {
        self.pass_iptables(egress, Direction::Egress)?;
        let trace = trace?;
        let way =
            Vec::from_iter((0..trace.steps.len()).filter(|&it| self.is_on_the_way(&trace, it)));
        let steps = Vec::from_iter(way.iter().map(|&it| &trace.steps[it]));
        self.note_steps(&steps);
        if let Some(&step) = trace.doubts.iter().find(|it| way.contains(it)) {
            let flow = self.name(&trace.steps[step]);
            return Err(Fate::Unknown(format!(
                "what {flow} does cannot be followed"
            )));
        }
        let Some(arrival) = self.arrival(&trace)? else {
            return Err(self.blame(&trace, &steps));
        };
        self.note_lookups(&trace);
        self.pass_iptables(ingress, Direction::Ingress)?;
        Ok(arrival)
    }

    fn party(&self, direction: Direction) -> Party<'a> {
        match direction {
            Direction::Egress => self.sender,
            Direction::Ingress => self.receiver,
        }
    }

    fn allowing(&self, direction: Direction) -> Option<&'a crate::report::Rule> {
        self.party(direction).local?.allowing[self.index].first()
    }

    fn pass_iptables(
        &mut self,
        rules: Option<RuleTrace>,
        direction: Direction,
    ) -> Result<(), Fate> {
        let Some(rules) = rules else {
            return Ok(());
        };
        if direction == Direction::Egress {
            self.found.admitted_from_source = rules.admitted_from_source;
        }
        let last = rules
            .steps
            .last()
            .map(|it| format!("{:?} in chain {} of table {}", it.rule, it.chain, it.table));
        let last = last.unwrap_or_default();
        self.found
            .steps
            .extend(rules.steps.into_iter().map(|rule| Step {
                bridge: "iptables".into(),
                table: None,
                table_name: Some(format!("{} {}", rule.table, rule.chain)),
                flow: format!("{:.LONGEST_FLOW$}", rule.rule),
                packets: rule.packets,
            }));
        match rules.fate {
            netfilter::Fate::Accepted => {
                self.found.rules.extend(self.allowing(direction).cloned());
                Ok(())
            }
            netfilter::Fate::Dropped(reason) => Err(self.refusal(reason, "iptables")),
            netfilter::Fate::DroppedByOther => {
                let detail = format!("iptables drops it by a rule that is not the agent's: {last}");
                Err(Fate::Dropped(Cause::ForeignRule.because(detail)))
            }
            netfilter::Fate::Unknown(why) => Err(Fate::Unknown(why)),
        }
    }

    /// A flood also meets other ports' filters, and the uplink when its addressee is here.
    fn is_on_the_way(&self, trace: &Trace<'_>, index: usize) -> bool {
        let step = &trace.steps[index];
        if step.bridge != INTEGRATION {
            let is_leaving = trace.steps[..index]
                .iter()
                .any(|it| it.bridge == INTEGRATION);
            return !is_leaving || self.receiver.local.is_none();
        }
        let labelled = Some(OfPort(step.packet.get(PORT_REGISTER.field()) as u32));
        let [sender, receiver] = [self.sender, self.receiver].map(|it| Some(it.local?.ofport));
        let is_arriving = pipeline::is_ingress(step.table, &step.packet);
        let is_senders =
            step.table != EGRESS_SWITCHING || [sender, Some(OfPort(0))].contains(&labelled);
        labelled == receiver || (!is_arriving && is_senders)
    }

    fn note_steps(&mut self, steps: &[&trace::Step<'_>]) {
        for step in steps {
            let key = step.flow.map(|it| &it.installed.flow.key);
            let is_of = |table: Table| step.bridge == INTEGRATION && step.table == table;
            if key.is_some_and(|key| pipeline::is_rule(key.priority)) && !self.frame.is_reply {
                let sides = [
                    (EGRESS_RULES, Direction::Egress),
                    (INGRESS_RULES, Direction::Ingress),
                ];
                let side = sides.into_iter().find(|side| is_of(side.0));
                let rule = side.and_then(|(_, direction)| self.allowing(direction));
                // A logged group is tried twice.
                let rule = rule.filter(|it| self.found.rules.iter().all(|seen| seen.id != it.id));
                self.found.rules.extend(rule.cloned());
            }
            let checks_source = |matches: &openflow::Match| {
                SOURCE_ADDRESSES
                    .iter()
                    .any(|&field| matches.get(field).is_some())
            };
            if let Some(flow) = step
                .flow
                .filter(|_| key.is_some_and(|it| checks_source(&it.matches)))
                && self.sender.local.is_some()
                && pipeline::checks_sources(step.table)
                && step.bridge == INTEGRATION
            {
                self.found.admitted_from_source.get_or_insert(flow.packets);
            }
            if key.is_some_and(|key| pipeline::skips_group(key.table, key.priority)) {
                continue;
            }
            let bridge = &self.plan.bridges[step.bridge];
            self.found.steps.push(Step {
                bridge: bridge.name.clone(),
                table: Some(step.table),
                table_name: pipeline::table_name(bridge.id, step.table).map(str::to_owned),
                flow: (step.flow).map_or("no flow".into(), |it| text_of(&it.installed)),
                packets: step.flow.map_or(0, |it| it.packets),
            });
        }
        for end in [self.sender, self.receiver]
            .into_iter()
            .filter_map(|it| it.local)
        {
            if end.groups.is_none() && self.frame.kind == FrameKind::First {
                let note = format!("No security group applies to port {}.", end.label);
                self.found.notes.push(note);
            }
        }
    }

    fn note_lookups(&mut self, trace: &Trace<'_>) {
        let switchings = trace.switchings.iter();
        let lookups = switchings.filter_map(|it| {
            let is_known = it.destination.is_unicast() && self.receiver.station.host.is_some();
            (is_known && !it.outputs.is_empty()).then_some(Lookup {
                bridge: self.plan.bridges[it.bridge].name.clone(),
                vlan: it.vlan?,
                mac: it.destination,
                ofports: self.plan.bridges[it.bridge].with_bonds(&it.outputs),
            })
        });
        self.found.lookups = lookups.collect();
    }

    /// `None` if it goes nowhere that leads to the receiver.
    fn arrival(&self, trace: &Trace<'_>) -> Result<Option<Fate>, Fate> {
        let exit_to = |party: Party<'_>| {
            let place = (INTEGRATION, party.local?.ofport);
            Some(&trace.exits.iter().find(|exit| exit.0 == place)?.1)
        };
        if let (Some(end), Some(_)) = (self.receiver.local, exit_to(self.receiver)) {
            return Ok(Some(Fate::Delivered(format!(
                "it reaches port {}",
                end.label
            ))));
        }
        if let (FrameKind::Solicitation, Some(answer)) = (self.frame.kind, exit_to(self.sender)) {
            let mac = answer.mac(Field::ArpSha);
            let text = format!(
                "the ARP responder answers with {}",
                mac.to_string().to_lowercase()
            );
            return match self.receiver.station.mac {
                Some(own) if own != mac => {
                    let detail = format!("{text}, which is not the addressee's MAC");
                    Err(Fate::Dropped(Cause::StaleForwardingEntry.because(detail)))
                }
                _ => Ok(Some(Fate::Answered(text))),
            };
        }
        // Only learning tells which of its hosts an HA router is live on.
        let is_surely_here = self.receiver.local.is_some() && self.receiver.station.host.is_some();
        Ok(self
            .departure(trace)
            .filter(|_| !is_surely_here)
            .map(Fate::Left))
    }

    /// The ports by which it leaves the uplink's bridge for another host.
    fn outputs<'t>(
        &self,
        trace: &'t Trace<'_>,
    ) -> impl Iterator<Item = (&'a super::PortWiring, &'t trace::Packet)> {
        let uplink = self.plan.uplink();
        let exits = trace
            .exits
            .iter()
            .filter(|((bridge, _), _)| *bridge != INTEGRATION);
        exits.filter_map(move |((_, ofport), packet)| Some((uplink?.numbered(*ofport)?, packet)))
    }

    fn departure(&self, trace: &Trace<'_>) -> Option<String> {
        let mut outputs = self.outputs(trace);
        let station = self.receiver.station;
        let SegmentType::Tunnel { kind, key } = self.plan.segment else {
            let (port, _) = outputs.find(|(port, _)| port.link == Link::Device && !port.is_down)?;
            let bridge = &self.plan.uplink()?.name;
            return Some(format!(
                "it leaves this host by {bridge}, port {}",
                port.name
            ));
        };
        let tunnels = outputs.filter_map(|(port, packet)| match port.link {
            Link::Tunnel(peer) if packet.get(Field::TunnelId) == key.into() => Some((peer, port)),
            _ => None,
        });
        let tunnels = Vec::from_iter(tunnels);
        let wanted = station.endpoint.map(|address| Peer { kind, address });
        let (peer, port) = tunnels
            .iter()
            .find(|it| wanted.is_none_or(|peer| it.0 == peer))?;
        let host = match (&station.host, wanted) {
            (Some(host), Some(_)) => format!("{host} at {}", peer.address),
            _ => peer.address.to_string(),
        };
        let others = match tunnels.len() - 1 {
            0 => String::new(),
            count => format!(", and is flooded to {count} more"),
        };
        Some(format!(
            "it leaves this host by a tunnel, {}, to {host}{others}",
            port.name
        ))
    }

    fn name(&self, step: &trace::Step<'_>) -> String {
        let place = self.place(step);
        match step.flow {
            Some(flow) => format!("the flow {:?} in {place}", text_of(&flow.installed)),
            None => format!("{place}, which has no flow for it"),
        }
    }

    fn place(&self, step: &trace::Step<'_>) -> String {
        format!(
            "table {} of {}",
            step.table, self.plan.bridges[step.bridge].name
        )
    }

    fn is_foreign(&self, step: &trace::Step<'_>) -> bool {
        let bridge = self.plan.bridges[step.bridge].id;
        step.flow.is_some_and(|flow| {
            let is_learned = Table::of(bridge, step.table).is_some()
                && !pipeline::is_managed(bridge, &flow.installed);
            let expires = (flow.installed.hard_timeout, flow.installed.idle_timeout) != (0, 0);
            flow.installed.cookie != COOKIE && !(is_learned && expires)
        })
    }

    /// Why it did not arrive.
    fn blame(&self, trace: &Trace<'_>, steps: &[&trace::Step<'_>]) -> Fate {
        let fails = |cause: Cause, detail: String| Fate::Dropped(cause.because(detail));
        let foreign = steps.iter().rfind(|step| self.is_foreign(step));
        let is_counting =
            |step: &&trace::Step<'_>| step.bridge == INTEGRATION && step.table == DROPPED;
        if let Some(at) = steps.iter().position(is_counting)
            && let Some((_, reason)) = drops::labelled(|field| steps[at].packet.get(field))
            && let Some(refuser) = at.checked_sub(1)
        {
            let fate = self.refusal(reason, &self.place(steps[refuser]));
            let is_unexpected =
                matches!(&fate, Fate::Dropped(it) if it.cause == Cause::MissingFlow);
            if !is_unexpected || foreign.is_none() {
                return fate;
            }
        }
        let Some(&last) = (steps.iter().rfind(|it| it.bridge != INTEGRATION))
            .filter(|_| self.receiver.local.is_none())
            .or(steps.last())
        else {
            return Fate::Unknown("it meets no flow".into());
        };
        let wrong_tunnel = self.outputs(trace).find_map(|(port, _)| match port.link {
            Link::Tunnel(peer) if self.receiver.local.is_none() => Some(peer.address),
            _ => None,
        });
        let is_entry = self.plan.bridges[last.bridge].id == plan::BridgeId::Tunnel
            && [tunnel::UNICAST.number, tunnel::FLOOD.number].contains(&last.table);
        let port_host = self.receiver.station.endpoint;
        let port_host = port_host.map_or(String::new(), |it| {
            format!(", and its addressee is at {it}")
        });
        let is_output = |action: &Action| matches!(action, Action::Output(it) if !it.is_reserved());
        match (wrong_tunnel, foreign) {
            (Some(address), _) if is_entry => {
                let detail = format!("{} sends it to {address}{port_host}", self.name(last));
                return fails(Cause::StaleForwardingEntry, detail);
            }
            (None, _)
                if is_entry
                    && last
                        .flow
                        .is_some_and(|it| it.installed.flow.actions.iter().any(is_output)) =>
            {
                let detail = format!(
                    "{} sends it to no tunnel that exists{port_host}",
                    self.name(last)
                );
                return fails(Cause::StaleForwardingEntry, detail);
            }
            (_, Some(step)) => {
                let detail = format!(
                    "it goes no further than {}, which is not the agent's",
                    self.name(step)
                );
                return fails(Cause::ForeignFlow, detail);
            }
            _ => {}
        }
        let is_crossing = self.sender.local.is_none() || self.receiver.local.is_none();
        if let Some(fault) = self.plan.uplink_fault().filter(|_| is_crossing) {
            return Fate::Dropped(fault);
        }
        if let Some(stopped) = trace.switchings.iter().rfind(|it| it.outputs.is_empty())
            && stopped.bridge != INTEGRATION
        {
            let bridge = &self.plan.bridges[stopped.bridge].name;
            let detail = format!(
                "no uplink of {bridge} carries {}: see its tag and trunks",
                self.plan.segment
            );
            return fails(Cause::VlanNotCarried, detail);
        }
        if is_crossing && self.plan.uplink().is_none() {
            return fails(
                Cause::NoRoute,
                "a local network reaches no other host".into(),
            );
        }
        let bridge = self.plan.bridges[last.bridge].id;
        let priority = last.flow.map(|it| it.installed.flow.key.priority);
        let detail = match priority.and_then(|it| pipeline::drop_reason(bridge, last.table, it)) {
            Some(reason) => format!("{reason} ({})", self.place(last)),
            None => format!("it goes no further than {}", self.name(last)),
        };
        match is_entry {
            true => fails(Cause::StaleForwardingEntry, detail + &port_host),
            false => fails(Cause::MissingFlow, detail),
        }
    }

    /// The agent's own filter, at `place`, has dropped it.
    fn refusal(&self, reason: DropReason, place: &str) -> Fate {
        let direction = match reason {
            DropReason::EgressRule => Some(Direction::Egress),
            DropReason::IngressRule => Some(Direction::Ingress),
            _ => None,
        };
        if let Some(rule) = direction.and_then(|it| self.allowing(it)) {
            let detail = format!("rule {} allows it, but is not in force ({place})", rule.id);
            return Fate::Dropped(Cause::MissingFlow.because(detail));
        }
        let mut fault = Cause::from(reason).because(format!("{} ({place})", reason.explanation()));
        let group = direction.and_then(|it| self.party(it).local?.groups.as_ref()?.first());
        if let (Some(direction), Some(group), Some(packet)) =
            (direction, group, self.frame.for_rules())
        {
            fault.advice += &format!(" For example: {}", rule_command(direction, &packet, *group));
        }
        Fate::Dropped(fault)
    }
}

/// Without its table, which stands beside it.
fn text_of(flow: &InstalledFlow) -> String {
    let text = flow.flow.to_string();
    let text = text.split_once(',').map_or(&*text, |(_, rest)| rest);
    match flow.cookie {
        COOKIE => format!("{text:.LONGEST_FLOW$}"),
        cookie => format!("cookie={cookie:#x},{text:.LONGEST_FLOW$}"),
    }
}

fn rule_command(direction: Direction, packet: &model::Packet, group: model::GroupId) -> String {
    let way = match direction {
        Direction::Ingress => "ingress",
        Direction::Egress => "egress",
    };
    let (ethertype, icmp) = match packet.source.is_ipv4() {
        true => ("IPv4", "icmp"),
        false => ("IPv6", "ipv6-icmp"),
    };
    let service = match packet.probe {
        model::Probe::Port { protocol, port } => {
            format!("{} --dst-port {port}", model::protocol_name(protocol))
        }
        model::Probe::Icmp { .. } => icmp.into(),
    };
    let remote = packet.remote(direction);
    format!(
        "openstack security group rule create --{way} --ethertype {ethertype} --protocol {service} --remote-ip {remote} {group}"
    )
}
