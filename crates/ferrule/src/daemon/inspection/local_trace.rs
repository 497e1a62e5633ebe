//! The agent's part of `ferrule trace`: finding the ends, and tracing the legs that are here.

use std::sync::Arc;
use std::time::Duration;

use agent::diagnosis::Conversation;

use super::Inspector;
use crate::admin::protocol::{LocalTrace, TraceRequest};
use crate::diagnosis::directory::Directory;
use crate::diagnosis::ends::{self, End, Name};
use crate::diagnosis::route::{self, Gap};

/// A trace must come even if the server is away.
const SERVER_PATIENCE: Duration = Duration::from_secs(4);

impl Inspector {
    async fn name(&self, text: String) -> Result<Name, String> {
        self.read(move |agent| {
            let ports = agent.port_ids_fitting(&text).into_iter();
            let ports = ports.filter_map(|id| agent.planner().port(id).cloned());
            Name {
                ports: ports.map(Arc::new).collect(),
                text,
            }
        })
        .await
    }

    /// By the agent's own connection to the broker.
    pub async fn directory(&self) -> Result<Directory, String> {
        let finding = self.handle.run(|it| {
            let broker = (it.broker.as_ref()).ok_or("the agent has not reached OVSDB yet")?;
            Ok(Directory {
                bus: broker.bus.clone(),
                patience: SERVER_PATIENCE,
            })
        });
        finding.await
    }

    pub async fn trace_here(&self, request: TraceRequest) -> Result<LocalTrace, String> {
        let directory = self.directory().await?;
        let host = self.read(|it| it.host().to_owned()).await?;
        let names = [self.name(request.from).await?, self.name(request.to).await?];
        let ends = ends::find(names, request.source, &directory).await?;
        let is_here = |end: &End| end.port.as_ref().is_some_and(|port| port.concerns(&host));
        let mut route = route::find(&ends, &directory).await;
        if let Err(why) = route::locate(&mut route.legs, Some(&host), &directory).await {
            route.gap = Some(Gap::Unknown(why));
        }
        let mut trace = LocalTrace::default();
        for [from, to] in route.legs {
            let conversation = Conversation {
                from,
                to,
                traffic: request.traffic,
                source_port: request.source_port,
            };
            match self.trace(conversation).await? {
                Ok(frames) => trace.frames.extend(frames),
                Err(fault) => drop(trace.fault.get_or_insert(fault)),
            }
        }
        let ends = [ends.from, ends.to];
        if trace.frames.is_empty() && trace.fault.is_none() && !ends.iter().any(is_here) {
            return Err(
                "neither end is a port on this host; `ferrule diagnose` works from any host".into(),
            );
        }
        for (end, role) in ends
            .iter()
            .zip(["sender", "receiver"])
            .filter(|it| !is_here(it.0))
        {
            let place = end.port.as_ref().map(|port| {
                let host = route::host_of(port).map(|host| format!(" on {host}"));
                format!(" It is port {}{}.", port.id, host.unwrap_or_default())
            });
            let place = place.unwrap_or_default();
            (trace.notes).push(format!(
                "The {role} is not on this host, so its filters are not traced.{place}"
            ));
        }
        match route.gap {
            Some(Gap::NoRoute(_, fault)) => drop(trace.fault.get_or_insert(fault)),
            Some(Gap::Unseen(what)) if !ends.iter().all(is_here) && !trace.frames.is_empty() => {
                trace.notes.push(format!("Not seen: {what}."))
            }
            Some(Gap::Unseen(what) | Gap::Unknown(what)) => trace.unseen = Some(what),
            None => {}
        }
        trace.packet = request.traffic.between(ends[0].address, ends[1].address);
        Ok(trace)
    }
}
