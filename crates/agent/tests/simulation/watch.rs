//! The invariants that hold at every step.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::models::cloud::{HERE, Migration, SegmentType};
use crate::models::packet::Journey;
use crate::models::switch::{Switch, Vlans};
use crate::policy::Policy;
use crate::probe::{ANNOUNCEMENT, Content, Exit, Origin, Probe, Prober};
use crate::steady::Steady;
use crate::world::{INTEGRATION, Record, TUNNELS, World};

#[derive(Default)]
pub struct Watch {
    /// All that has been allowed since the host last stood converged.
    allowed: Policy,
    steady: Steady,
    /// What the agent has stopped, and must not let through again.
    pub revoked: BTreeSet<(Probe, Exit)>,
    /// The ports that have forwarded since they were last reported down.
    forwarded: BTreeSet<u64>,
    pub passed: u64,
    pub stopped: u64,
}

impl Watch {
    /// Forgets the past, which is no excuse for a host that has converged.
    pub fn start_over(&mut self, world: &mut World) {
        self.allowed = Policy::of(&world.server.cloud);
        self.steady = Steady::of(world);
        self.revoked.clear();
        world.server.versions = Some(Vec::new());
        world.record = Record::default();
        let ports = world
            .switch
            .bridges
            .values_mut()
            .flat_map(|bridge| bridge.ports.values_mut());
        ports.for_each(|port| port.has_old_tag = false);
    }

    pub fn run(&mut self, world: &mut World, span: Duration) {
        world.run_watched(span, |world| {
            for version in std::mem::take(world.server.versions.get_or_insert_default()) {
                self.allowed.widen(&version);
                self.steady.narrow(&version);
            }
            if std::mem::take(&mut world.record.changed) {
                self.check_traffic(world);
            }
            for (number, up) in std::mem::take(&mut world.record.reported) {
                self.check_report(world, number, up);
            }
        });
    }

    fn check_traffic(&mut self, world: &mut World) {
        if world.switch.stopped {
            return;
        }
        let prober = Prober::new(world, &world.switch);
        self.steady
            .check(&prober)
            .unwrap_or_else(|complaint| fail(world, complaint));
        let exposed = exposed(&prober);
        // A flow can silence a port that has no filters, but only a new tag keeps NORMAL from it.
        let cannot_be_spared =
            |number| prober.guests[&number].1.has_old_tag && is_silenced(&prober, number);
        let (mut learned, mut zones) = (BTreeSet::new(), Vec::new());
        for probe in prober.probes() {
            if matches!(probe.origin, Origin::Guest(number) if exposed.contains(&number)) {
                continue;
            }
            let (exits, journey) = prober.send(probe);
            *if exits.is_empty() {
                &mut self.stopped
            } else {
                &mut self.passed
            } += 1;
            for exit in exits {
                let objection = prober.objection(&self.allowed, probe, exit);
                let again = || {
                    self.revoked
                        .contains(&(probe, exit))
                        .then_some("the agent had applied its revocation")
                };
                if let Some(objection) = objection.or_else(again)
                    && !matches!(exit, Exit::Guest(number) if exposed.contains(&number) || cannot_be_spared(number))
                    && !is_the_hands_doing(world, probe, exit, objection)
                {
                    fail(
                        world,
                        format!("{objection}, yet {probe:?} comes out at {exit:?}"),
                    );
                }
            }
            learned.extend(journey.learned);
            let is_clean = world.record.meddling.flows.is_empty() && exposed.is_empty();
            if let Some(network) = prober
                .network_of(&self.allowed, probe.origin)
                .filter(|_| is_clean)
            {
                let is_anothers = |zone: &&u16| {
                    world
                        .switch
                        .zones
                        .get(zone)
                        .is_some_and(|other| *other != network)
                };
                // A flood is looked up for ports that still wait for the flush, and then dropped.
                let is_in_use = |zone: &&u16| {
                    let mut ports = prober.guests.values();
                    journey.committed.contains(zone)
                        || ports.any(|(_, port)| port.vlans == Vlans::Access(**zone))
                };
                if let Some(zone) = journey.tracked.iter().filter(is_anothers).find(is_in_use) {
                    fail(
                        world,
                        format!(
                            "another network's connections are in zone {zone}, where {probe:?} is tracked"
                        ),
                    );
                }
                zones.extend(journey.committed.into_iter().map(|zone| (zone, network)));
            }
        }
        self.forwarded.extend(
            prober
                .guests
                .keys()
                .filter(|&&number| forwards(&prober, number)),
        );
        world.switch.zones.extend(zones);
        for (bridge, flow, cookie, timeout) in learned {
            world
                .switch
                .bridges
                .get_mut(&bridge)
                .unwrap()
                .flows
                .add(flow, cookie, timeout);
        }
    }

    fn check_report(&mut self, world: &World, number: u64, up: bool) {
        if !up {
            self.forwarded.remove(&number);
        }
        let prober = Prober::new(world, &world.switch);
        self.forwarded
            .extend(forwards(&prober, number).then_some(number));
        let record = &world.record;
        let port = world.server.cloud.ports.get(&number);
        let is_expected = port.is_some_and(|port| port.migration == Some(Migration::To(HERE)));
        if up
            && !is_expected
            && !self.forwarded.contains(&number)
            && !record.switch_upset
            && !world.was_replugged(number)
        {
            fail(
                world,
                format!("up means forwarding, yet port {number} is reported up"),
            );
        }
        let id = crate::models::uuid(0xa, number);
        if up
            && world
                .process
                .as_ref()
                .is_some_and(|process| !process.heard_of.contains(&id))
        {
            fail(
                world,
                format!("the server has said nothing of it, yet port {number} is reported up"),
            );
        }
    }
}

pub fn passing(world: &World) -> BTreeSet<(Probe, Exit)> {
    let prober = Prober::new(world, &world.switch);
    let exits = |probe| {
        prober
            .send(probe)
            .0
            .into_iter()
            .map(move |exit| (probe, exit))
    };
    prober.probes().into_iter().flat_map(exits).collect()
}

/// The guests that no agent could have guarded yet: those plugged as trunks of every VLAN, those
/// that came on a VLAN or a used ofport and have had no bundle since, and those retagged by hand.
fn exposed(prober: &Prober<'_>) -> Vec<u64> {
    let world = prober.world;
    let exposed = prober.guests.iter().filter(|(number, (_, port))| {
        port.vlans == Vlans::Trunk(Vec::new())
            || (port.came_exposed && !world.answered_for.contains(&port.serial))
            || world.record.meddling.retagged.contains(number)
    });
    exposed.map(|(&number, _)| number).collect()
}

fn announce<'a>(prober: &Prober<'a>, number: u64) -> (Vec<Exit>, Journey<'a>) {
    prober.send(Probe {
        origin: Origin::Guest(number),
        source: prober.port(number).address.into(),
        content: ANNOUNCEMENT,
    })
}

fn is_silenced(prober: &Prober<'_>, number: u64) -> bool {
    let (exits, journey) = announce(prober, number);
    // A trunk's guest reaches br-int by a patch port.
    exits.is_empty() && journey.crossed_to.iter().all(|&to| to == INTEGRATION)
}

/// Whether a guest's broadcast gets as far as the agent can take it without other hosts.
pub fn forwards(prober: &Prober<'_>, number: u64) -> bool {
    let Some((_, attached)) = prober.guests.get(&number) else {
        return false;
    };
    let port = prober.port(number);
    let (exits, journey) = announce(prober, number);
    let leaves = match prober.world.server.cloud.networks[port.network].segment_type {
        SegmentType::Vxlan(_) => journey.crossed_to.contains(&TUNNELS),
        _ => exits.iter().any(|exit| matches!(exit, Exit::Uplink(_))),
    };
    leaves && matches!(attached.vlans, Vlans::Access(_))
}

/// Whether the probe would not come out there, had no hand touched the host.
fn is_the_hands_doing(world: &World, probe: Probe, exit: Exit, objection: &str) -> bool {
    let meddling = &world.record.meddling;
    let is_for_iptables = matches!(probe.content, Content::Tcp { .. })
        && (objection.contains("rule") || objection.contains("forged"));
    let mut untouched: Switch = world.switch.clone();
    for ((bridge, key), flow) in &meddling.flows {
        if let Some(bridge) = untouched.bridges.get_mut(bridge) {
            bridge.flows.put(key, flow.clone());
        }
    }
    (meddling.iptables && is_for_iptables)
        || !Prober::new(world, &untouched).send(probe).0.contains(&exit)
}

/// Ends the run, with the state of everything at the end of its trace.
pub fn fail(world: &World, complaint: String) -> ! {
    for port in world.server.cloud.ports.values() {
        tracing::info!("{:.8} {port:?}", port.id().to_string());
    }
    tracing::info!("{:?}", world.server.cloud.rules);
    for bridge in world.switch.bridges.values() {
        bridge
            .ports
            .values()
            .for_each(|port| tracing::info!("{} {port:?}", bridge.name));
        bridge
            .flows
            .iter()
            .for_each(|found| tracing::trace!("{} {}", bridge.name, found.flow));
    }
    panic!("{complaint}");
}
