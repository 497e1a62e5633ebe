//! What `dhcp`, `dns_forwarder` and `metadata_path` share: the way from a guest to the agent.
//!
//! SWITCHING notes which service a packet is for. If its port is served, the packet goes to the
//! agent behind the port's meter. Any other comes back, and is switched as if nothing had looked.

mod dhcp;
mod dns;
mod extra_options;
mod metadata;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use model::{Known, MacAddr, Network, Port, SavedPort, Subnets};
use openflow::{Meter, MeterId, MeterUnit, PacketIn};

pub(super) use self::dhcp::Dhcp;
pub(super) use self::dns::DnsForwarder;
pub(super) use self::metadata::MetadataPath;
use crate::features::prelude::*;
use crate::pipeline::integration::{DHCPV6, SERVICES, SWITCHING};
use crate::service::{METADATA_V4, METADATA_V6};
use crate::shaping::FIRST_SERVICE_METER;

const ASKED_SHIFT: u16 = 16;
const ASKED_BITS: u16 = 2;
const USUAL_MTU: u16 = 1500;
const METADATA_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(METADATA_V4), IpAddr::V6(METADATA_V6)];

/// The service that a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u32)]
pub enum Asked {
    Dhcp = 1,
    Dns,
    Metadata,
}

impl Asked {
    /// With the port that asks. `None` if the packet is for no service.
    pub fn by(packet: &PacketIn<'_>) -> Option<(OfPort, Self)> {
        if packet.table != SERVICES && packet.table != DHCPV6 {
            return None;
        }
        let noted = packet.fields.get_reg(SERVICE_REGISTER.number)?;
        (packet.fields.get_in_port()).zip(Self::from_repr(noted >> ASKED_SHIFT))
    }

    /// Offers `table` what matches. An uplink's frames are tagged here, and so never do.
    fn sort(self, matches: Match, table: Table) -> Flow {
        let note = Action::Load {
            value: self as u64,
            dst: SERVICE_REGISTER.bits(ASKED_SHIFT, ASKED_BITS),
        };
        let matches = noted(matches.untagged(), 0);
        SWITCHING.flow(priority::TO_SERVICE, matches, [note, table.jump()])
    }

    fn sort_to(self, address: SocketAddr, protocol: u8, port: Field) -> Flow {
        let matches = Match::any().ip_dst(address.ip().into()).ip_proto(protocol);
        self.sort(matches.exact(port, address.port().into()), SERVICES)
    }

    /// Offers the search for an address's MAC.
    fn sort_neighbours(self, address: IpAddr) -> Flow {
        let matches = match address {
            IpAddr::V4(it) => Match::any().arp().arp_op(ARP_REQUEST).arp_tpa(it.into()),
            IpAddr::V6(it) => {
                (Match::any().icmpv6(icmpv6::NEIGHBOUR_SOLICITATION)).nd_target(it.into())
            }
        };
        self.sort(matches, SERVICES)
    }

    fn take(self, table: Table, ofport: OfPort, matches: Match) -> Flow {
        let matches = noted(matches.in_port(ofport), self as u128);
        // The stock agent could neither read nor sweep a table with a metered controller action.
        let send = [Action::Meter(meter(ofport)), Action::Controller(CONTROLLER)];
        table.flow(priority::PLAIN, matches, send)
    }

    fn of(found: &FoundFlow<'_>) -> Option<Self> {
        let (value, _) = found.matches.get(SERVICE_REGISTER.field())?;
        Self::from_repr((value >> ASKED_SHIFT).try_into().ok()?)
    }
}

fn noted(matches: Match, asked: u128) -> Match {
    let mask = (1 << ASKED_BITS) - 1;
    let field = SERVICE_REGISTER.field();
    matches.masked(field, asked << ASKED_SHIFT, mask << ASKED_SHIFT)
}

fn meter(ofport: OfPort) -> MeterId {
    MeterId(FIRST_SERVICE_METER + ofport.0)
}

#[derive(Default)]
pub(super) struct Services;

impl Feature for Services {
    fn is_on(config: &Config) -> bool {
        config.services.is_any_on()
    }

    /// The stock agent's flows lead to a controller that has gone, and would not let a packet by.
    fn hold_scope(found: &FoundFlow<'_>) -> Option<HoldScope> {
        let is_stocks = match found.table {
            SERVICES | DHCPV6 => found.priority.0 > priority::PLAIN.0 || found.actions.is_empty(),
            SWITCHING => {
                (priority::TO_SERVICE.0..=priority::TO_SERVICE.0 + 1).contains(&found.priority.0)
                    && found.matches.get(Field::UdpDst).is_some()
                    && found.matches.get(SERVICE_REGISTER.field()).is_none()
            }
            _ => false,
        };
        is_stocks.then_some(HoldScope::Never)
    }

    fn plan_bridge(&self, _: &View<'_>, bridge: BridgeId, plan: &mut OwnerPlan) {
        if bridge == BridgeId::Integration {
            let back = |it: Table| it.flow(priority::DEFAULT, Match::any(), [SWITCHING.resubmit()]);
            plan.br_int([SERVICES, DHCPV6].map(back));
        }
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if let Some(guest) = Guest::of(view, port)
            && let Some(rate) = view.config().services.packet_rate
        {
            let limit = Meter {
                unit: MeterUnit::Packets,
                rate,
                burst: Some(rate),
            };
            plan.meters.push((meter(guest.ofport), limit));
        }
    }
}

/// A port that forwards, and is not one of Neutron's own.
struct Guest<'a> {
    port: &'a Port,
    ofport: OfPort,
    macs: BTreeSet<MacAddr>,
    mtu: Option<u16>,
    /// If saved facts stand in for the server.
    saved: Option<&'a SavedPort>,
}

impl<'a> Guest<'a> {
    fn of(view: &View<'a>, plugged: &PluggedPort<'a>) -> Option<Self> {
        if plugged.phase.is_closed() {
            return None;
        }
        let (port, mtu, saved) = match &plugged.admitted {
            Some(AdmittedPort { bound, .. }) => {
                let network = view.get::<Network>(bound.port.network).value()?;
                (bound.port, network.mtu, None)
            }
            None => {
                let saved = view.get::<SavedPort>(plugged.vif.id?).value()?;
                let is_the_same = plugged.vif.attached_mac == Some(saved.port.mac);
                is_the_same.then_some((&*saved.port, saved.mtu, Some(&**saved)))?
            }
        };
        (!port.device_owner.is_trusted()).then_some(Self {
            port,
            ofport: plugged.switch.ofport.valid()?,
            macs: own_macs(port, plugged.vif),
            mtu: mtu.and_then(|it| it.try_into().ok()).filter(|&it| it > 0),
            saved,
        })
    }

    /// `None` while they are unknown.
    fn subnets(&self, view: &View<'a>) -> Option<&'a Subnets> {
        match (self.saved, view.get::<Subnets>(self.port.id)) {
            (Some(saved), _) => saved.subnets.as_ref(),
            (None, Known::Is(subnets)) => Some(subnets),
            (None, _) => None,
        }
    }

    /// The most that an answer's packet may be.
    fn packet_limit(&self) -> u16 {
        self.mtu.map_or(USUAL_MTU, |it| it.min(USUAL_MTU))
    }

    /// As the DHCP agent names a guest that has this address. `None` if that is no valid name.
    fn name(&self, address: IpAddr, domain: &str) -> Option<String> {
        let own = self.port.dhcp.dns_name.trim_end_matches('.');
        let name = match own {
            "" => format!("host-{}", address.to_string().replace(['.', ':'], "-")),
            own => own.to_owned(),
        };
        let is_whole = domain.is_empty() || name.ends_with(&format!(".{domain}"));
        let name = if is_whole {
            name
        } else {
            format!("{name}.{domain}")
        };
        is_domain_name(&name).then_some(name)
    }
}

pub fn is_domain_name(name: &str) -> bool {
    extra_options::labels(name).is_some()
}

/// The services' addresses whose MAC the agent tells. No port can have a link-local one of these,
/// but for a DHCP agent's, which serves metadata if this agent does not.
fn on_link_addresses(config: &Config) -> impl Iterator<Item = (Asked, IpAddr)> {
    let is_link_local = |address: &IpAddr| match address {
        IpAddr::V4(it) => it.is_link_local(),
        IpAddr::V6(it) => it.is_unicast_link_local(),
    };
    let dns = config.services.dns_addresses.iter().map(SocketAddr::ip);
    let dns = dns.filter(|it| is_link_local(it) && !METADATA_ADDRESSES.contains(it));
    let metadata = METADATA_ADDRESSES.into_iter();
    let metadata = metadata.filter(|_| config.services.metadata);
    let dns = BTreeSet::from_iter(dns).into_iter();
    (metadata.map(|it| (Asked::Metadata, it))).chain(dns.map(|it| (Asked::Dns, it)))
}

fn neighbour_flows(config: &Config, asked: Asked) -> impl Iterator<Item = Flow> {
    let own = on_link_addresses(config).filter(move |&(it, _)| it == asked);
    own.map(move |(_, address)| asked.sort_neighbours(address))
}
