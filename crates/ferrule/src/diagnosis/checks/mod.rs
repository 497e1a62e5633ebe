//! Why one port cannot reach another, found by asking both ends' agents.

mod dhcp;
mod leg;
mod probes;
mod report;
mod sender;

use std::sync::Arc;

use agent::diagnosis::{Cause, Conversation, Fault, Traffic};
use model::{Port, PortId};
use neutron::lookup::{self, PortFilter};
use serde::de::DeserializeOwned;

use self::report::Failed;
pub use self::report::Report;
use crate::admin::protocol::TraceRequest;
use crate::diagnosis::directory::Directory;
use crate::diagnosis::ends::{self, Ends, Name};
use crate::diagnosis::questions::Question;
use crate::diagnosis::route::{self, Gap};

/// As TO, any of the network's DHCP servers.
const ANY_DHCP_SERVER: &str = "dhcp";

struct Diagnosis<'a> {
    directory: &'a Directory,
    report: Report,
    /// How many packets have passed the check of the sender's source, if that is counted.
    admitted: Option<u64>,
}

async fn name(text: String, local: Vec<PortId>, directory: &Directory) -> Result<Name, String> {
    let ports = match local.is_empty() {
        true => Vec::new(),
        false => directory.ask(lookup::ports(PortFilter::Id(&local))).await?,
    };
    Ok(Name { text, ports })
}

/// The ids are of this host's ports that fit FROM and TO.
pub async fn run(
    request: TraceRequest,
    [near, far]: [Vec<PortId>; 2],
    directory: &Directory,
) -> Result<Report, String> {
    let from = name(request.from, near, directory).await?;
    if request.to == ANY_DHCP_SERVER {
        return dhcp::of_network(from.resolve(directory).await?, directory).await;
    }
    let names = [from, name(request.to, far, directory).await?];
    let ends = ends::find(names, request.source, directory).await?;
    let mut diagnosis = Diagnosis::of(&ends, request.traffic, directory);
    let found = diagnosis
        .follow(&ends, request.traffic, request.source_port)
        .await?;
    if let Ok(Some(first)) = found
        && request.traffic != Traffic::Dhcp
        && let Some(port) = &ends.from.port
    {
        diagnosis.check_sender(port, first).await.ok();
    }
    Ok(diagnosis.report)
}

impl<'a> Diagnosis<'a> {
    fn of(ends: &Ends, traffic: Traffic, directory: &'a Directory) -> Self {
        let packet = traffic.between(ends.from.address, ends.to.address);
        let report = Report::new(packet, &ends.from, Some(&ends.to));
        Self {
            directory,
            report,
            admitted: None,
        }
    }

    /// The error names the host, and says what is not seen because of it.
    async fn ask<T: DeserializeOwned>(&self, host: &str, question: Question) -> Result<T, String> {
        let why = match question.put(&self.directory.bus, host).await {
            Ok(answer) => return Ok(answer),
            Err(why) => why,
        };
        Err(match self.directory.agent_of(host).await {
            Ok(None) => format!("{host} has no Open vSwitch agent"),
            Ok(Some(agent)) if agent.ferrule_version().is_none() => {
                format!("{host} runs an agent that cannot be asked, such as the stock one")
            }
            _ => format!("the agent of {host} {why}"),
        })
    }

    /// If nothing fails, this returns the conversation on the first network.
    async fn follow(
        &mut self,
        ends: &Ends,
        traffic: Traffic,
        source_port: Option<u16>,
    ) -> Result<Result<Option<Conversation>, Failed>, String> {
        let mut route = route::find(ends, self.directory).await;
        route::locate(&mut route.legs, None, self.directory).await?;
        let legs = route.legs.into_iter().map(|[from, to]| Conversation {
            from,
            to,
            traffic,
            source_port,
        });
        let legs = Vec::from_iter(legs);
        legs.iter().try_for_each(Conversation::check)?;
        let following = async {
            for port in [&ends.from, &ends.to].into_iter().flat_map(|end| &end.port) {
                self.check_record(port)?;
            }
            let mut rest = legs.iter();
            if let Some(leg) = rest.next() {
                self.check_leg(leg).await?;
            }
            match route.gap {
                Some(Gap::NoRoute(port, fault)) => {
                    return Err(self.report.fail(route::host_of(&port), "route", fault));
                }
                Some(Gap::Unseen(what) | Gap::Unknown(what)) => {
                    self.report.unseen(None, "route", what)
                }
                None => {}
            }
            for leg in rest {
                self.check_leg(leg).await?;
            }
            if traffic == Traffic::Dhcp {
                self.ask_dhcp_server(ends).await?;
            }
            Ok(legs.first().cloned())
        };
        Ok(following.await)
    }

    /// What the server knows of a port holds whichever agent its host runs.
    fn check_record(&mut self, port: &Arc<Port>) -> Result<(), Failed> {
        let (why, advice) = if route::is_unbound(port) {
            let advice = "Attach it to a server, or see why its binding failed. For a virtual address, name the port that has it in a pair.";
            ("bound to no host", advice.into())
        } else if !port.admin_state_up {
            (
                "administratively down",
                format!("Enable it: openstack port set --enable {}", port.id),
            )
        } else {
            return Ok(());
        };
        let fault = Cause::PortDown.because(format!("port {} is {why}", port.id));
        Err(self
            .report
            .fail(route::host_of(port), "port", Fault { advice, ..fault }))
    }
}
