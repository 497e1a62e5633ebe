//! Flows in the syntax of `ovs-ofctl -O OpenFlow14`.
//!
//! What is not modelled prints as `unknown…` with its bytes, which `ovs-ofctl` refuses.

use std::fmt::{self, Debug, Display, Formatter, from_fn};
use std::net::{Ipv4Addr, Ipv6Addr};

use crate::field::{FieldCode, Notation, VLAN_ID_MASK, VLAN_PRESENT, number_mac};
use crate::{
    Action, Ct, CtZone, Field, Flow, FlowKey, FlowMod, InstalledFlow, Learn, LearnSource,
    LearnSpec, Match, OfPort, Subfield, eth_type, ip_proto,
};

const CT_STATE_NAMES: [&str; 8] = ["new", "est", "rel", "rpl", "inv", "trk", "snat", "dnat"];

/// Writes items with commas between them.
struct List<'a, 'b> {
    out: &'a mut Formatter<'b>,
    separator: &'static str,
}

impl<'a, 'b> List<'a, 'b> {
    fn new(out: &'a mut Formatter<'b>) -> Self {
        Self { out, separator: "" }
    }

    fn item(&mut self, item: impl Display) -> fmt::Result {
        let separator = std::mem::replace(&mut self.separator, ",");
        write!(self.out, "{separator}{item}")
    }

    fn item_if(&mut self, wanted: bool, item: impl Display) -> fmt::Result {
        if wanted { self.item(item) } else { Ok(()) }
    }
}

fn joined(items: &[impl Display]) -> impl Display {
    from_fn(move |f| {
        let mut list = List::new(f);
        items.iter().try_for_each(|item| list.item(item))
    })
}

fn hex(value: u128) -> impl Display {
    from_fn(move |f| match value {
        0 => f.write_str("0"),
        _ => write!(f, "{value:#x}"),
    })
}

fn hex_bytes(bytes: &[u8]) -> impl Display {
    from_fn(move |f| bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")))
}

fn field_name(field: Field, stem: &str) -> impl Display {
    from_fn(move |f| match field {
        Field::Reg(index) => write!(f, "{stem}{index}"),
        _ => f.write_str(stem),
    })
}

fn exact_value(field: Field, value: u128) -> impl Display {
    from_fn(move |f| match field.info().notation {
        Notation::Decimal => write!(f, "{value}"),
        Notation::Hex | Notation::CtState => write!(f, "{}", hex(value)),
        Notation::Port => write!(f, "{}", OfPort(value as u32)),
        Notation::Mac => f.write_str(&number_mac(value).to_string().to_lowercase()),
        Notation::Ipv4 => write!(f, "{}", Ipv4Addr::from_bits(value as u32)),
        Notation::Ipv6 => write!(f, "{}", Ipv6Addr::from_bits(value)),
        Notation::Frag => write!(f, "{}", fragment(value, field.full_mask())),
    })
}

fn fragment(value: u128, mask: u128) -> impl Display {
    from_fn(move |f| match (value, mask) {
        (0, 1 | 3) => f.write_str("no"),
        (1, 1) => f.write_str("yes"),
        (1, 3) => f.write_str("first"),
        (2, 2) | (3, 3) => f.write_str("later"),
        (0, 2) => f.write_str("not_later"),
        _ => write!(f, "{value:#x}/{mask:#x}"),
    })
}

fn masked_value(field: Field, value: u128, mask: u128) -> impl Display {
    let wildcards = field.full_mask() & !mask;
    let is_prefix = wildcards & wildcards.wrapping_add(1) == 0;
    let (exact, exact_mask) = (exact_value(field, value), exact_value(field, mask));
    from_fn(move |f| match field.info().notation {
        Notation::CtState => (0..8)
            .filter(|bit| mask >> bit & 1 == 1)
            .try_for_each(|bit| {
                let sign = if value >> bit & 1 == 1 { '+' } else { '-' };
                write!(f, "{sign}{}", CT_STATE_NAMES[bit])
            }),
        Notation::Frag => write!(f, "{}", fragment(value, mask)),
        _ if wildcards == 0 => write!(f, "{exact}"),
        Notation::Ipv4 | Notation::Ipv6 if is_prefix => {
            write!(f, "{exact}/{}", mask.count_ones())
        }
        Notation::Ipv4 | Notation::Ipv6 | Notation::Mac => write!(f, "{exact}/{exact_mask}"),
        _ => write!(f, "{}/{mask:#x}", hex(value)),
    })
}

/// The one word for a match's Ethernet type, and whether it covers the IP protocol too.
fn protocol_shorthand(matches: &Match) -> Option<(&'static str, bool)> {
    let protocol = matches.get_exact(Field::IpProto).map(|n| n as u8);
    Some(
        match (matches.get_exact(Field::EthType)? as u16, protocol) {
            (eth_type::IPV4, Some(ip_proto::ICMP)) => ("icmp", true),
            (eth_type::IPV4, Some(ip_proto::TCP)) => ("tcp", true),
            (eth_type::IPV4, Some(ip_proto::UDP)) => ("udp", true),
            (eth_type::IPV4, Some(ip_proto::SCTP)) => ("sctp", true),
            (eth_type::IPV4, _) => ("ip", false),
            (eth_type::IPV6, Some(ip_proto::ICMPV6)) => ("icmp6", true),
            (eth_type::IPV6, Some(ip_proto::TCP)) => ("tcp6", true),
            (eth_type::IPV6, Some(ip_proto::UDP)) => ("udp6", true),
            (eth_type::IPV6, Some(ip_proto::SCTP)) => ("sctp6", true),
            (eth_type::IPV6, _) => ("ipv6", false),
            (eth_type::ARP, _) => ("arp", false),
            (eth_type::RARP, _) => ("rarp", false),
            _ => return None,
        },
    )
}

/// Where `dump-flows` prints a field: as declared, but registers after the protocol.
fn print_order(field: Field) -> (Field, Option<u8>) {
    match field {
        Field::Reg(index) => (Field::EthType, Some(index)),
        _ => (field, None),
    }
}

fn list_match(list: &mut List, matches: &Match) -> fmt::Result {
    let shorthand = protocol_shorthand(matches);
    let has_vlan_id = matches.get_exact(Field::VlanVid) >= Some(VLAN_PRESENT);
    let mut fields: Vec<_> = matches.fields().collect();
    fields.sort_by_key(|&(field, ..)| print_order(field));
    for (field, value, mask) in fields {
        match (field, shorthand) {
            (Field::EthType, Some((word, _))) => list.item(word)?,
            (Field::EthType, None) => list.item(format_args!("dl_type={value:#06x}"))?,
            (Field::IpProto, Some((_, true))) => {}
            (Field::IpDscp, _) => list.item(format_args!("nw_tos={}", value << 2))?,
            (Field::VlanVid, _) if has_vlan_id => {
                list.item(format_args!("dl_vlan={}", value & VLAN_ID_MASK))?;
            }
            (Field::VlanVid, _) => {
                let (tci, mask) = matches.get(Field::VlanTci).unwrap_or_default();
                list.item(format_args!("vlan_tci={tci:#06x}/{mask:#06x}"))?;
            }
            (Field::VlanPcp, _) if !has_vlan_id && matches.get(Field::VlanVid).is_some() => {}
            _ => {
                let name = field_name(field, field.info().match_name);
                list.item(format_args!("{name}={}", masked_value(field, value, mask)))?;
            }
        }
    }
    for entry in matches.entries().filter(|entry| entry.known().is_none()) {
        match entry.code() {
            FieldCode::INVALID => list.item("value_out_of_range")?,
            _ => list.item(format_args!("unknown_field={}", hex_bytes(entry.bytes)))?,
        }
    }
    Ok(())
}

impl Display for OfPort {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.pad(match *self {
            Self::IN_PORT => "IN_PORT",
            Self::NORMAL => "NORMAL",
            Self::FLOOD => "FLOOD",
            Self::ALL => "ALL",
            Self::CONTROLLER => "CONTROLLER",
            Self::LOCAL => "LOCAL",
            Self(number) => return Display::fmt(&number, f),
        })
    }
}

impl Display for Subfield {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let name = field_name(self.field, self.field.info().subfield_name);
        let first = self.offset;
        match self.len {
            _ if self.is_whole() => write!(f, "{name}[]"),
            1 => write!(f, "{name}[{first}]"),
            len => {
                let last = i32::from(first) + i32::from(len) - 1;
                write!(f, "{name}[{first}..{last}]")
            }
        }
    }
}

impl Display for Match {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        list_match(&mut List::new(f), self)
    }
}

impl Debug for Match {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "Match({self})")
    }
}

impl Display for Action {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Output(OfPort::CONTROLLER) => f.write_str("CONTROLLER:65535"),
            Self::Output(port) if (OfPort::NORMAL..=OfPort::LOCAL).contains(port) => {
                write!(f, "{port}")
            }
            Self::Output(OfPort::IN_PORT) => f.write_str("IN_PORT"),
            Self::Output(port) => write!(f, "output:{port}"),
            Self::PushVlan => f.write_str("push_vlan:0x8100"),
            Self::PopVlan => f.write_str("pop_vlan"),
            &Self::SetField { field, value } => {
                let name = field_name(field, field.info().set_name);
                write!(f, "set_field:{}->{name}", exact_value(field, value))
            }
            &Self::Load { value, dst } => write!(f, "load:{}->{dst}", hex(value.into())),
            Self::Move { src, dst } => write!(f, "move:{src}->{dst}"),
            Self::OutputFrom(src) => write!(f, "output:{src}"),
            Self::Resubmit(table) => write!(f, "resubmit(,{table})"),
            Self::GotoTable(table) => write!(f, "goto_table:{table}"),
            Self::Learn(learn) => write!(f, "learn({learn})"),
            Self::Conjunction {
                id,
                clause,
                clauses,
            } => write!(f, "conjunction({id},{clause}/{clauses})"),
            Self::Ct(ct) => write!(f, "ct({ct})"),
            Self::Controller(id) => write!(f, "controller(id={id})"),
            Self::MeteredController(id, meter) => {
                write!(f, "controller(id={id},meter_id={meter})")
            }
            Self::Nat(None) => f.write_str("nat"),
            Self::Nat(Some(address)) => write!(f, "nat(dst={address})"),
            Self::CtClear => f.write_str("ct_clear"),
            Self::Clone(actions) => write!(f, "clone({})", joined(actions)),
            Self::SetQueue(queue) => write!(f, "set_queue:{queue}"),
            Self::Meter(id) => write!(f, "meter:{id}"),
            Self::Unknown(bytes) => write!(f, "unknown_action({})", hex_bytes(bytes)),
            Self::UnknownInstruction(bytes) => {
                write!(f, "unknown_instruction({})", hex_bytes(bytes))
            }
        }
    }
}

impl Display for Ct {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut list = List::new(f);
        list.item_if(self.commit, "commit")?;
        list.item_if(self.force, "force")?;
        if let Some(table) = self.table {
            list.item(format_args!("table={table}"))?;
        }
        match self.zone {
            CtZone::Value(zone) => list.item_if(zone != 0, format_args!("zone={zone}"))?,
            CtZone::Field(zone) => list.item(format_args!("zone={zone}"))?,
        }
        let mut exec = &self.exec[..];
        if let [nat @ Action::Nat(_), rest @ ..] = exec {
            list.item(nat)?;
            exec = rest;
        }
        list.item_if(!exec.is_empty(), format_args!("exec({})", joined(exec)))
    }
}

fn list_timeouts(list: &mut List, idle: u16, hard: u16) -> fmt::Result {
    list.item_if(idle != 0, format_args!("idle_timeout={idle}"))?;
    list.item_if(hard != 0, format_args!("hard_timeout={hard}"))
}

impl Display for Learn {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut list = List::new(f);
        list.item(format_args!("table={}", self.table))?;
        list_timeouts(&mut list, self.idle_timeout, self.hard_timeout)?;
        list.item(format_args!("priority={}", self.priority))?;
        list.item_if(self.flags & Self::SEND_FLOW_REMOVED != 0, "send_flow_rem")?;
        list.item_if(self.flags & Self::DELETE_LEARNED != 0, "delete_learned")?;
        list.item_if(self.cookie != 0, format_args!("cookie={:#x}", self.cookie))?;
        list.item_if(self.limit != 0, format_args!("limit={}", self.limit))?;
        self.specs.iter().try_for_each(|spec| list.item(spec))
    }
}

impl Display for LearnSpec {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Match { src, dst } => match src {
                LearnSource::Field(src) if src == dst => write!(f, "{dst}"),
                LearnSource::Value(value) if dst.is_whole() => {
                    let name = field_name(dst.field, dst.field.info().set_name);
                    write!(f, "{name}={}", exact_value(dst.field, value))
                }
                _ => write!(f, "{dst}={src}"),
            },
            Self::Load { src, dst } => write!(f, "load:{src}->{dst}"),
            Self::Output(src) => write!(f, "output:{src}"),
        }
    }
}

impl Display for LearnSource {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self::Field(src) => write!(f, "{src}"),
            Self::Value(value) => write!(f, "{}", hex(value)),
        }
    }
}

impl Display for FlowKey {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut list = List::new(f);
        list.item(format_args!("table={}", self.table))?;
        list.item(format_args!("priority={}", self.priority))?;
        list_match(&mut list, &self.matches)
    }
}

impl Display for Flow {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.actions.as_slice() {
            [] => write!(f, "{} actions=drop", self.key),
            actions => write!(f, "{} actions={}", self.key, joined(actions)),
        }
    }
}

impl Display for InstalledFlow {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mut list = List::new(f);
        list.item(format_args!("cookie={:#x}", self.cookie))?;
        list_timeouts(&mut list, self.idle_timeout, self.hard_timeout)?;
        list.item(&self.flow)
    }
}

/// A line of the file that `ovs-ofctl add-flows` reads.
impl Display for FlowMod {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Add { flow, cookie } => write!(f, "add cookie={cookie:#x},{flow}"),
            Self::DeleteStrict(key) => write!(f, "delete_strict {key}"),
            Self::Delete {
                table,
                matches,
                cookie,
            } => {
                f.write_str("delete ")?;
                let mut list = List::new(f);
                if let Some(cookie) = cookie {
                    list.item(format_args!("cookie={cookie:#x}/-1"))?;
                }
                if let Some(table) = table {
                    list.item(format_args!("table={table}"))?;
                }
                list_match(&mut list, matches)
            }
        }
    }
}
