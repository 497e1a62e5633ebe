//! Traffic that nothing gives the agent a reason to interrupt.

use std::collections::BTreeMap;

use crate::converged::destinations;
use crate::models::cloud::{Cloud, HERE, Host, Port, SegmentType};
use crate::policy::Policy;
use crate::probe::{Content, Exit, Origin, Probe, Prober};
use crate::world::World;

type Place = (Option<Host>, SegmentType);

#[derive(Default)]
pub struct Steady {
    /// What every version since the last calm has allowed.
    policy: Policy,
    /// The ports that have stayed where they were.
    places: BTreeMap<u64, Place>,
    /// Each with its two ports.
    streams: Vec<(Probe, Exit, [u64; 2])>,
}

fn place(cloud: &Cloud, port: &Port) -> Place {
    let host = port.host.filter(|host| *host == HERE).or(port.running_on());
    (host, cloud.networks[port.network].segment_type)
}

impl Steady {
    pub fn of(world: &World) -> Self {
        let (cloud, prober) = (&world.server.cloud, Prober::new(world, &world.switch));
        let mut streams = Vec::new();
        for probe in prober.probes() {
            let Content::Tcp { to, .. } = probe.content else {
                continue;
            };
            let from = match probe.origin {
                Origin::Guest(from) | Origin::Remote(from) => from,
                // A tunnel goes with its host's last port.
                Origin::Routed(_, network)
                    if !matches!(cloud.networks[network].segment_type, SegmentType::Vxlan(_)) =>
                {
                    to
                }
                _ => continue,
            };
            let exits = destinations(&prober, probe).into_iter();
            streams.extend(exits.map(|exit| (probe, exit, [from, to])));
        }
        let places = cloud
            .ports
            .values()
            .map(|port| (port.number, place(cloud, port)));
        Self {
            policy: Policy::of(cloud),
            places: places.collect(),
            streams,
        }
    }

    pub fn narrow(&mut self, cloud: &Cloud) {
        self.policy.narrow(&Policy::of(cloud));
        self.places.retain(|number, was| {
            cloud
                .ports
                .get(number)
                .is_some_and(|port| place(cloud, port) == *was)
        });
    }

    /// Kills, outages and bad messages are no excuse. Trouble with the switch or iptables is.
    pub fn check(&mut self, prober: &Prober<'_>) -> Result<(), String> {
        let record = &prober.world.record;
        if record.switch_upset || record.writes_failed || record.meddling.iptables {
            self.streams.clear();
        }
        self.streams.retain(|&(probe, exit, ports)| {
            // A subport is where its parent is, though it is bound there only later.
            let has_stayed = |port: &u64| {
                let trunk = prober.world.server.cloud.trunk_of(*port);
                self.places.contains_key(port)
                    && trunk.is_none_or(|it| self.places.contains_key(&it.parent))
                    && !prober.world.was_replugged(*port)
            };
            ports.iter().all(has_stayed) && prober.objection(&self.policy, probe, exit).is_none()
        });
        for &(probe, exit, _) in &self.streams {
            let (exits, _) = prober.send(probe);
            if !exits.contains(&exit) {
                return Err(format!(
                    "it has been allowed all along, yet {probe:?} comes out at {exits:?} and not at {exit:?}"
                ));
            }
        }
        Ok(())
    }
}
