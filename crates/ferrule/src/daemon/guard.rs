//! A takeover from another agent is rehearsed before anything is changed, since a container is
//! started without `ferrule check`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent::{BridgeEvent, Event, Refusal};
use openflow::Switch;
use ovsdb::Replica;
use plan::LocalVlan;
use plan::pipeline::COOKIE;
use plan::pipeline::integration::{CANARY, EGRESS_RULES};
use sd_notify::NotifyState;
use strum::VariantNames;
use tokio::sync::{mpsc, watch};

use super::handle::AdminHandle;
use super::input::Input;
use super::netfilter;
use super::openflow::identity_of;
use crate::error::Error;
use crate::rehearsal::findings::{Findings, Outcome};
use crate::rehearsal::predecessor::{Predecessor, controllers, was_ferrules};
use crate::rehearsal::server::with_server;
use crate::rehearsal::{Rehearsal, Snapshot, TIME_LIMIT};
use crate::settings::{Harm, Settings};

/// Enough for VRRP.
const LISTEN: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// The integration bridge's latest connection.
type Bridge = watch::Receiver<Option<Switch>>;

/// What the integration bridge's flows tell.
#[derive(Clone, Copy, PartialEq)]
enum Flows {
    OwnOrNone,
    Others {
        filter: bool,
    },
    /// The bridge would connect only after a change of its settings.
    Unreadable,
}

/// Returns once the agent may act, with the news of the bridges that have connected meanwhile.
pub(super) async fn pass(
    settings: &Settings,
    replica: &Replica,
    handle: &AdminHandle,
    inputs: &mut mpsc::Receiver<Input>,
) -> Result<Vec<Input>, Error> {
    if !may_do_harm(settings, replica) {
        return Ok(Vec::new());
    }
    let (connected, bridge) = watch::channel(None);
    let bridge = will_connect(settings, replica).then_some(bridge);
    let mut judging = std::pin::pin!(judge(settings, bridge, handle));
    let mut connections = BTreeMap::<_, Vec<_>>::new();
    loop {
        let input = tokio::select! {
            verdict = &mut judging => break verdict?,
            Some(input) = inputs.recv() => input,
        };
        match &input {
            Input::BridgeConnected(id, switch) => {
                if identity_of(switch).is_named(&settings.agent.plan.integration_bridge) {
                    connected.send_replace(Some(switch.clone()));
                }
                connections.entry(*id).or_default().push(input);
            }
            Input::Event(Event::Bridge(id, BridgeEvent::Unwatched)) => {
                connections.entry(*id).or_default().push(input);
            }
            Input::Event(Event::Bridge(id, BridgeEvent::Closed { .. })) => {
                connections.remove(id);
            }
            // The agent begins by reading each bridge.
            _ => {}
        }
    }
    show(handle, None).await;
    Ok(connections.into_values().flatten().collect())
}

/// As far as OVSDB tells, so that most starts wait for nothing.
fn may_do_harm(settings: &Settings, replica: &Replica) -> bool {
    let mut tags = replica.ports().filter_map(|(_, port)| port.tag);
    !was_ferrules(settings, replica)
        // A bridge without a controller loses its flows when it gets one.
        && controllers(settings, replica).next().is_some()
        && tags.any(|tag| LocalVlan::new(tag).is_some())
        && settings.accept_on_takeover.len() < Harm::VARIANTS.len()
}

fn will_connect(settings: &Settings, replica: &Replica) -> bool {
    let config = &settings.agent.plan;
    let bridge = replica.bridge_named(&config.integration_bridge);
    bridge.is_some_and(|(_, it)| it.protocols.is_empty() || it.protocols.contains("OpenFlow14"))
        && controllers(settings, replica).any(|it| it.target == config.controller_target)
}

async fn judge(
    settings: &Settings,
    mut bridge: Option<Bridge>,
    handle: &AdminHandle,
) -> Result<(), Error> {
    let name = &settings.agent.plan.integration_bridge;
    show(handle, Some(format!("bridge {name}"))).await;
    let mut flows = read(&mut bridge).await;
    if flows != Flows::OwnOrNone {
        tracing::info!("Another agent ran here last; rehearsing the takeover");
        show(handle, Some("a rehearsal of the takeover".into())).await;
    }
    let (mut pause, mut last_obstacle) = (FIRST_RETRY, None);
    while flows != Flows::OwnOrNone {
        let findings = rehearse(settings, flows).await?;
        let obstacle = findings.obstacle();
        let obstacle =
            obstacle.map(|it| oslo::log::escape(format!("{}: {}", it.subject, it.detail)));
        if let Some(obstacle) = &obstacle {
            if last_obstacle.as_ref() != Some(obstacle) {
                tracing::warn!(
                    "The takeover waits, with nothing changed, until it can be rehearsed ({obstacle}). \
                     To go on without, restart with [agent] accept_on_takeover = {}",
                    Harm::VARIANTS.join(",")
                );
                let awaited = format!("a rehearsal of the takeover ({obstacle})");
                show(handle, Some(awaited)).await;
            }
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(LONGEST_RETRY);
        }
        // A switch that was emptied meanwhile needs flows, perhaps even to reach the broker.
        flows = read(&mut bridge).await;
        if obstacle.is_none() && flows != Flows::OwnOrNone {
            return conclude(&findings, &settings.accept_on_takeover);
        }
        last_obstacle = obstacle;
    }
    Ok(())
}

/// Waits for the bridge, since no agent can do anything without it.
async fn read(bridge: &mut Option<Bridge>) -> Flows {
    let Some(bridge) = bridge else {
        return Flows::Unreadable;
    };
    loop {
        let switch = bridge.borrow_and_update().clone();
        if let Some(switch) = switch
            && let Ok(flows) = read_tables(&switch).await
        {
            return flows;
        }
        if bridge.changed().await.is_err() {
            return Flows::Unreadable;
        }
    }
}

async fn read_tables(switch: &Switch) -> Result<Flows, openflow::Error> {
    let others_priorities = async |table: plan::pipeline::Table| {
        let flows = switch.count_flows(Some(table.number)).await?.into_iter();
        let others = flows.filter(|it| it.installed.cookie != COOKIE);
        Ok::<_, openflow::Error>(BTreeSet::from_iter(
            others.map(|it| it.installed.flow.key.priority),
        ))
    };
    // Each agent puts its cookie on the canary as it starts.
    if !others_priorities(CANARY).await?.contains(&0) {
        return Ok(Flows::OwnOrNone);
    }
    // The stock driver writes the table's default even if security groups are off.
    let filter = others_priorities(EGRESS_RULES).await?.last() > Some(&0);
    Ok(Flows::Others { filter })
}

async fn rehearse(settings: &Settings, flows: Flows) -> Result<Findings, Error> {
    let flows_filter = match flows {
        Flows::Others { filter } => Some(filter),
        Flows::OwnOrNone | Flows::Unreadable => None,
    };
    if settings.agent.plan.firewall.noop_by_default && flows_filter == Some(true) {
        return Err(Refusal::FirewallUnset("openvswitch").into());
    }
    let mut findings = Findings::default();
    with_server(settings, &mut findings, async |bus, findings| {
        let Some(bus) = bus else { return Ok(()) };
        let microseconds = TIME_LIMIT.as_micros().try_into().unwrap_or(u32::MAX);
        sd_notify::notify(false, &[NotifyState::ExtendTimeoutUsec(microseconds)]).ok();
        let switch = Snapshot::read(settings).await;
        let Ok(switch) = switch.map_err(|it| findings.add("switch", Outcome::Problem, it)) else {
            return Ok(());
        };
        let rehearsal = Rehearsal {
            settings,
            switch: &switch,
            filters: netfilter::first_events(settings, &mut netfilter::client(settings)?).await?,
            predecessor: Some(Predecessor::stock(settings, &switch.replica, flows_filter).await),
            listen: LISTEN,
        };
        Ok::<_, Error>(rehearsal.run(Some(bus), findings).await?)
    })
    .await?;
    Ok(findings)
}

async fn show(handle: &AdminHandle, awaited: Option<String>) {
    let shown = handle.run(|running| {
        running.takeover_awaits = awaited;
        Ok(())
    });
    shown.await.ok();
}

fn conclude(findings: &Findings, accepted: &BTreeSet<Harm>) -> Result<(), Error> {
    let (mut needed, mut reasons) = (accepted.clone(), Vec::new());
    for finding in &findings.0 {
        let text = [finding.detail.clone(), finding.commands.join("; ")].join(" ");
        let text = oslo::log::escape(text.trim_end());
        match (finding.harm, finding.outcome) {
            (Some(harm), Outcome::Problem) => {
                needed.insert(harm);
                reasons.push(text);
            }
            (Some(_), _) => tracing::warn!("Accepted for the takeover: {text}"),
            (None, Outcome::NotChecked) => tracing::warn!("Not rehearsed: {text}"),
            (None, Outcome::Change) => tracing::info!("At the takeover, {text}"),
            (None, _) => {}
        }
    }
    if reasons.is_empty() {
        tracing::info!("The rehearsal found nothing against it; taking over");
        return Ok(());
    }
    let accept = Vec::from_iter(needed.into_iter().map(<&str>::from)).join(",");
    Err(Error::HarmfulTakeover { reasons, accept })
}
