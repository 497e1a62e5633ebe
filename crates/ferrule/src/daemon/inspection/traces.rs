//! Following a conversation through this host, and looking at one of its ports.

use std::sync::Arc;

use agent::diagnosis::{Cause, Conversation, Fault, Station};
use agent::report::Explanation;
use agent::{Agent, OpenPort};
use netfilter::Device;
use plan::pipeline::watch;

use super::{Inspector, aside, host, text};
use crate::daemon::handle::Running;
use crate::diagnosis::questions::{Condition, Traced};

impl Inspector {
    pub async fn trace(&self, conversation: Conversation) -> Result<Traced, String> {
        conversation.check()?;
        for station in [&conversation.from, &conversation.to] {
            if let Err(fault) = self.working_port(station.clone()).await? {
                return Ok(Err(fault));
            }
        }
        let plan = match self.read(move |it| it.plan_trace(&conversation)).await? {
            Ok(Some(plan)) => plan,
            Ok(None) => return Ok(Ok(Vec::new())),
            Err(fault) => return Ok(Err(fault)),
        };
        let packets = plan.bridged_packets();
        let rules = match packets.is_empty() {
            true => Vec::new(),
            false => self.iptables.trace(packets).await?,
        };
        let _turn = self.dumping.lock().await;
        let mut bridges = plan.models();
        let (plan, rules) = (Arc::new(plan), Arc::new(rules));
        // Only the tables that the frames come to, and one at a time, so that bundles pass between.
        loop {
            let (running, rules) = (plan.clone(), rules.clone());
            let outcome;
            (outcome, bridges) = aside(move || (running.run(&bridges, &rules), bridges)).await?;
            let unread = match outcome {
                Ok(traces) => return Ok(Ok(traces)),
                Err(unread) => unread,
            };
            for (index, table) in unread {
                let switch = self.switch_of(plan.bridges[index].connection)?;
                let mut flows = switch.count_flows(Some(table)).await.map_err(text)?;
                flows.retain(|it| !watch::has_cookie(it.installed.cookie));
                // A tap's copies say nothing of where the packet itself goes.
                let bridge = plan.bridges[index].id;
                flows.retain(|it| !plan::pipeline::makes_copies(bridge, &it.installed.flow));
                bridges[index].add_table(table, flows);
            }
        }
    }

    /// The same, with the MACs that bridges have learned if the agent may read them.
    pub(super) async fn trace_fully(&self, conversation: Conversation) -> Result<Traced, String> {
        let (mut traced, vswitchd) = (self.trace(conversation).await?, self.vswitchd.clone());
        aside(move || {
            if let Ok(traces) = &mut traced {
                vswitchd.check_learned_macs(traces);
                // The asker shows the verdicts alone.
                traces.iter_mut().for_each(|it| it.steps.clear());
            }
            traced
        })
        .await
    }

    /// `None` if the station is elsewhere.
    async fn working_port(
        &self,
        station: Station,
    ) -> Result<Result<Option<OpenPort>, Fault>, String> {
        let port = self.read(move |it| it.local_port(&station)).await?;
        if let Ok(Some(port)) = &port
            && let Some(tap) = port.attachment.tap
            && !has_link(tap).await
        {
            let detail = format!(
                "port {} is open, but its device {} has no link",
                port.attachment.id,
                tap.as_str()
            );
            return Ok(Err(Cause::PortDown.because(detail)));
        }
        Ok(port)
    }

    /// How a port stands, and its way to the host at `peer`.
    pub(super) async fn examine(
        &self,
        station: Station,
        peer: Option<std::net::IpAddr>,
    ) -> Result<Result<Condition, Fault>, String> {
        let port = match self.working_port(station).await? {
            Ok(port) => port.ok_or("the port is not this host's")?,
            Err(fault) => return Ok(Err(fault)),
        };
        let (underlay, vlan, segment) =
            (self.underlay(peer).await?, port.vlan, port.segment.clone());
        let uplink = move |agent: &Agent| {
            let bridge = agent.planner().config().uplink(&segment)?;
            agent.uplink(bridge, &underlay, |network| network.vlan == vlan)
        };
        let (table, vswitchd) = (
            port.attachment.filter.and_then(|it| it.1),
            self.vswitchd.clone(),
        );
        Ok(Ok(Condition {
            label: port.label(),
            segment: port.segment.to_string(),
            is_tunnelled: matches!(port.segment, model::SegmentType::Tunnel { .. }),
            mtu: port.mtu,
            uplink: self.read(uplink).await?,
            conntrack: aside(move || table.map(|it| host::conntrack_use(it, &vswitchd))).await?,
        }))
    }

    /// What the agent knows of a port, and for one behind a Linux bridge what the host has.
    pub async fn explain(&self, port: String) -> Result<Explanation, String> {
        let explain = move |it: &mut Running| {
            Ok((it.agent.explain(&port, it.cx.now)?, it.agent.attachments()))
        };
        let (mut explanation, ports) = self.handle.run(explain).await?;
        let Explanation {
            port,
            warnings,
            iptables,
            ..
        } = &mut explanation;
        if let Some(tap) = ports
            .iter()
            .find(|it| Some(it.id) == port.id)
            .and_then(|it| it.tap)
        {
            if !has_link(tap).await {
                warnings.push(format!(
                    "its device {} has no link, so nothing passes",
                    tap.as_str()
                ));
            }
            match self.iptables.guests().await {
                Ok(mut guests) => *iptables = guests.remove(&tap),
                Err(why) => warnings.push(format!("its iptables rules cannot be read: {why}")),
            }
        }
        Ok(explanation)
    }

    /// Every bridge's ports and flows with their counters, other programs' flows too.
    pub async fn describe_switch(&self) -> Result<String, String> {
        let bridges = self.read(|it| {
            let ids = it.planner().config().bridges().map(|(id, _)| id);
            Vec::from_iter(ids.filter_map(|id| it.wiring(id)))
        });
        let (bridges, _turn) = (bridges.await?, self.dumping.lock().await);
        let mut lines = Vec::new();
        for bridge in bridges {
            let flows = self
                .switch_of(bridge.connection)?
                .count_flows(None)
                .await
                .map_err(text)?;
            lines.push(
                aside(move || {
                    let ports = bridge
                        .ports
                        .iter()
                        .map(|port| format!("{} {port:?}\n", bridge.name));
                    let flows = flows.iter().map(|it| {
                        format!(
                            "{} n_packets={},{}\n",
                            bridge.name, it.packets, it.installed
                        )
                    });
                    String::from_iter(ports.chain(flows))
                })
                .await?,
            );
        }
        Ok(lines.concat())
    }
}

/// The switch sees only its own end of a Linux bridge.
async fn has_link(tap: Device) -> bool {
    host::is_running(tap.as_str().to_owned()).await
}
