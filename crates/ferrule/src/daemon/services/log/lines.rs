//! The two forms of a line.

use std::net::IpAddr;

use agent::diagnosis::packets::Headers;
use etherparse::{LaxNetSlice, LaxSlicedPacket};
use jiff::Zoned;
use jiff::tz::TimeZone;
use model::{Direction, Family, Packet, Probe, Verdict};
use oslo::log::{Entry, escape};
use serde_json::{Value, json};

use super::{Cause, Event, Loss, layers};

/// Parsers may look for it.
const STOCK_LOGGER: &str = "neutron.services.logapi.drivers.openvswitch.ovs_firewall_log";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Stock,
    Json,
}

impl Format {
    pub fn logger(self) -> Option<&'static str> {
        (self == Self::Stock).then_some(STOCK_LOGGER)
    }

    pub fn event(self, event: &Event, zone: &TimeZone) -> Entry {
        let (port, verdict) = (event.port.id, event.decision.verdict);
        let logs = || event.port.logs.of(verdict);
        let project = escape(logs().next().map_or("", |log| &log.project));
        let text = match self {
            Self::Stock => format!(
                "action={verdict} project_id={project} log_resource_ids=[{}] vm_port={port} pkt={}",
                Vec::from_iter(logs().map(|log| format!("'{}'", log.id))).join(", "),
                layers::describe(&event.frame)
            ),
            Self::Json => json!({
                "time": event.time,
                "action": verdict,
                "project_id": project,
                "log_resource_ids": Vec::from_iter(logs().map(|log| log.id)),
                "vm_port": port,
                "direction": event.decision.direction,
                "reason": event.decision.reason,
                "rules": rules(event).unwrap_or_default(),
                "packet": Headers::read(&event.frame),
            })
            .to_string(),
        };
        Entry {
            time: event.time.to_zoned(zone.clone()),
            is_warning: false,
            text,
        }
    }

    /// No parser of events can take this for one.
    pub fn loss(self, (port, verdict, cause): Loss, count: u64, now: &Zoned) -> Entry {
        let why = match cause {
            Cause::RateLimit => "they were over the rate limit",
            Cause::Output => "this log could not be written in time",
        };
        let text = match self {
            Self::Stock => {
                format!("{count} {verdict} events of port {port} were not logged: {why}")
            }
            Self::Json => json!({
                "time": now.timestamp(),
                "vm_port": port,
                "unlogged": {"action": verdict, "events": count, "cause": cause},
            })
            .to_string(),
        };
        Entry {
            time: now.clone(),
            is_warning: true,
            text,
        }
    }
}

/// The logged rules that allow an accepted packet.
fn rules(event: &Event) -> Option<Vec<Value>> {
    let (frame, direction) = (&event.frame, event.decision.direction);
    let packet = opening(frame).filter(|_| event.decision.verdict == Verdict::Accept)?;
    let remote_mac: [u8; 6] = match direction {
        Direction::Egress => *frame.first_chunk()?,
        Direction::Ingress => *frame.get(6..)?.first_chunk()?,
    };
    let rules = event.port.allowing(direction, &packet, remote_mac.into());
    let name = |rule: &model::Rule| json!({"id": rule.id, "security_group_id": rule.group});
    Some(rules.into_iter().map(name).collect())
}

fn opening(frame: &[u8]) -> Option<Packet> {
    let sliced = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let (family, [source, destination]) = match sliced.net.as_ref()? {
        LaxNetSlice::Ipv4(ip) => {
            let ends = [ip.header().source(), ip.header().destination()];
            (Family::V4, ends.map(IpAddr::from))
        }
        LaxNetSlice::Ipv6(ip) => {
            let ends = [ip.header().source(), ip.header().destination()];
            (Family::V6, ends.map(IpAddr::from))
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let payload = sliced.ip_payload()?;
    let protocol = payload.ip_number.0;
    let &[kind, code, high, low] = payload.payload.first_chunk().unwrap_or(&[0; 4]);
    let probe = if protocol == family.icmp_protocol() {
        let kind = Some(kind);
        Probe::Icmp { kind, code }
    } else {
        let port = u16::from_be_bytes([high, low]);
        Probe::Port { protocol, port }
    };
    Some(Packet {
        source,
        destination,
        probe,
    })
}
