//! Whether a guest can get its address.

use std::net::Ipv4Addr;
use std::sync::Arc;

use agent::diagnosis::{Cause, Fault, Traffic};
use model::{DeviceOwner, Port};
use neutron::lookup;

use super::Diagnosis;
use super::report::{Failed, Report};
use crate::diagnosis::Verdict;
use crate::diagnosis::directory::Directory;
use crate::diagnosis::ends::{End, Ends};
use crate::diagnosis::questions::Question;
use crate::diagnosis::route;

const SERVERS_TRIED: usize = 3;

fn ipv4_end(port: Arc<Port>) -> Option<End> {
    let address = *port.fixed_ips.iter().find(|it| it.is_ipv4())?;
    Some(End {
        port: Some(port),
        address,
    })
}

/// One server that answers is enough.
pub(super) async fn of_network(port: Arc<Port>, directory: &Directory) -> Result<Report, String> {
    let from =
        ipv4_end(port.clone()).ok_or("dhcp is for IPv4, and the port has no such address")?;
    if let Some(report) = of_own_host(&port, &from, directory).await? {
        return Ok(report);
    }
    let servers = directory.ask(lookup::dhcp_ports(port.network)).await?;
    let mut reports = Vec::new();
    for to in servers.into_iter().filter_map(ipv4_end).take(SERVERS_TRIED) {
        let ends = Ends {
            from: from.clone(),
            to,
            doubt: None,
        };
        let mut diagnosis = Diagnosis::of(&ends, Traffic::Dhcp, directory);
        diagnosis.follow(&ends, Traffic::Dhcp, None).await?.ok();
        if diagnosis.report.verdict == Verdict::Passes {
            return Ok(diagnosis.report);
        }
        reports.push(diagnosis.report);
    }
    if let Some(report) = reports
        .into_iter()
        .min_by_key(|it| it.verdict == Verdict::Fails)
    {
        return Ok(report);
    }
    let mut report = Report::new(format!("dhcp from {}", from.address), &from, None);
    let missing = format!("no DHCP agent has a port on network {}", port.network);
    if route::is_on_provider(&port) {
        report.unseen(
            None,
            "dhcp",
            format!("{missing}, and a server outside Neutron is not asked"),
        );
    } else if let Some(other) = directory
        .ports_on(port.network)
        .await?
        .iter()
        .find(|it| route::is_unchecked(it) && it.id != port.id)
    {
        report.unseen(
            None,
            "dhcp",
            format!(
                "{missing}, and the guest of port {}, which may be a server, is not asked",
                other.id
            ),
        );
    } else {
        report.fail(
            route::host_of(&port),
            "dhcp",
            Cause::NoDhcpReply.because(missing),
        );
    }
    Ok(report)
}

/// `None` unless the port's host takes its requests itself.
async fn of_own_host(
    port: &Port,
    from: &End,
    directory: &Directory,
) -> Result<Option<Report>, String> {
    let Some(host) = route::host_of(port) else {
        return Ok(None);
    };
    if !(directory.agent_of(host).await?).is_some_and(|it| it.has_extension("dhcp")) {
        return Ok(None);
    }
    let report = Report::new(format!("dhcp from {}", from.address), from, None);
    let mut diagnosis = Diagnosis {
        directory,
        report,
        admitted: None,
    };
    let question = Question::OwnLease { port: port.id };
    let answer: Result<Result<Option<Ipv4Addr>, Fault>, _> = diagnosis.ask(host, question).await;
    let report = &mut diagnosis.report;
    match answer {
        Ok(Ok(None)) => return Ok(None),
        Ok(Ok(Some(address))) => report.pass(
            Some(host),
            "dhcp",
            format!("the dhcp extension offers {address}"),
        ),
        Ok(Err(fault)) => {
            report.fail(Some(host), "port", fault);
        }
        Err(why) => report.unseen(Some(host), "dhcp", why),
    }
    Ok(Some(diagnosis.report))
}

impl Diagnosis<'_> {
    /// Sends a real request to a DHCP agent's server. A guest's is sent nothing.
    pub(super) async fn ask_dhcp_server(&mut self, ends: &Ends) -> Result<(), Failed> {
        let (Some(client), Some(server)) = (&ends.from.port, &ends.to.port) else {
            return Ok(());
        };
        let (Some(host), DeviceOwner::DHCP) =
            (route::host_of(server), server.device_owner.as_str())
        else {
            return Ok(());
        };
        let question = Question::AskDhcp {
            server: server.id,
            client: client.mac,
        };
        match self.ask(host, question).await {
            Ok(true) => self.report.pass(
                Some(host),
                "dhcp",
                "the server makes an offer to the port's MAC",
            ),
            Ok(false) => {
                let mut fault = Cause::NoDhcpReply.because(format!(
                    "the server behind port {} makes no offer to the port's MAC",
                    server.id
                ));
                fault.advice = format!(
                    "See the DHCP agent's log on {host}, and whether dnsmasq runs in qdhcp-{}.",
                    server.network
                );
                return Err(self.report.fail(Some(host), "dhcp", fault));
            }
            Err(why) => self.report.unseen(Some(host), "dhcp", why),
        }
        Ok(())
    }
}
