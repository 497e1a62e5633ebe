//! The packets that a flow applies to.

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::field::{
    FieldCode, VLAN_ID_MASK, VLAN_PCP_SHIFT, VLAN_PRESENT, mac_number, number, number_mac,
    put_number,
};
use crate::{CtState, Field, MacAddr, OfPort, eth_type, ip_proto};

/// The experimenter id that begins the value of an ONF extension's field.
const ONF: &[u8] = b"ONF\0";

/// A set of field values, equal to another whenever OVS reports the two alike.
///
/// Setting a field again replaces it. A value that does not fit its field is never truncated: it
/// makes the match invalid, and a commit that holds it is rejected.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Match {
    /// Whole OXM entries in the order of [`Position`], as they go on the wire.
    oxm: Box<[u8]>,
}

/// One OXM entry: header, value and perhaps a mask.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    header: u32,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Position {
    PacketType,
    Known(Field),
    /// Unknown fields keep the switch's order, which satisfies their prerequisites.
    Unknown,
}

impl<'a> Entry<'a> {
    /// Splits one entry off the front, unless it is cut short.
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let header = u32::from_be_bytes(*bytes.first_chunk()?);
        let bytes = bytes.split_off(..4 + (header & 0xff) as usize)?;
        Some(Self { header, bytes })
    }

    pub fn code(self) -> FieldCode {
        FieldCode::of_header(self.header)
    }

    /// The field, value and mask, if the field is known and has its usual length.
    pub fn known(self) -> Option<(Field, u128, u128)> {
        let (field, payload) = match (self.code(), &self.bytes[4..]) {
            (FieldCode::ONF_TCP_FLAGS, payload) => (Field::TcpFlags, payload.strip_prefix(ONF)?),
            (code, payload) => (Field::from_code(code)?, payload),
        };
        let (value, mask) = payload.split_at_checked(field.info().len)?;
        let mask = match self.header & 0x100 != 0 {
            false if mask.is_empty() => field.full_mask(),
            true if mask.len() == value.len() => number(mask),
            _ => return None,
        };
        Some((field, number(value), mask))
    }

    fn position(self) -> Position {
        match self.known() {
            Some((field, ..)) => Position::Known(field),
            None if self.code() == FieldCode::PACKET_TYPE => Position::PacketType,
            None => Position::Unknown,
        }
    }
}

impl Match {
    /// Matches every packet.
    pub fn any() -> Self {
        Self::default()
    }

    pub fn in_port(self, port: OfPort) -> Self {
        self.exact(Field::InPort, port.0.into())
    }

    pub fn eth_src(self, mac: MacAddr) -> Self {
        self.exact(Field::EthSrc, mac_number(mac))
    }

    pub fn eth_dst(self, mac: MacAddr) -> Self {
        self.exact(Field::EthDst, mac_number(mac))
    }

    pub fn eth_dst_masked(self, mac: MacAddr, mask: MacAddr) -> Self {
        self.masked(Field::EthDst, mac_number(mac), mac_number(mask))
    }

    pub fn eth_type(self, eth_type: u16) -> Self {
        self.exact(Field::EthType, eth_type.into())
    }

    /// Tagged with this id.
    pub fn vlan(self, id: u16) -> Self {
        self.exact(Field::VlanVid, VLAN_PRESENT + u128::from(id))
    }

    /// The 12 id bits alone, as in flows learned from `NXM_OF_VLAN_TCI[0..11]`.
    ///
    /// A [`FlowMod::Delete`](crate::FlowMod::Delete) needs this to reach such flows, which are
    /// wider than [`Self::vlan`].
    pub fn vlan_id_bits(self, id: u16) -> Self {
        match u128::from(id) {
            id @ ..=VLAN_ID_MASK => self.masked(Field::VlanVid, id, VLAN_ID_MASK),
            _ => self.invalid(),
        }
    }

    /// Tagged with any id.
    pub fn tagged(self) -> Self {
        self.masked(Field::VlanVid, VLAN_PRESENT, VLAN_PRESENT)
    }

    pub fn untagged(self) -> Self {
        self.exact(Field::VlanVid, 0)
    }

    pub fn tunnel_id(self, id: u64) -> Self {
        self.exact(Field::TunnelId, id.into())
    }

    pub fn arp(self) -> Self {
        self.eth_type(eth_type::ARP)
    }

    pub fn arp_op(self, op: u16) -> Self {
        self.arp().exact(Field::ArpOp, op.into())
    }

    pub fn arp_spa(self, net: Ipv4Net) -> Self {
        self.arp().ipv4_net(Field::ArpSpa, net)
    }

    pub fn arp_tpa(self, net: Ipv4Net) -> Self {
        self.arp().ipv4_net(Field::ArpTpa, net)
    }

    pub fn arp_tha(self, mac: MacAddr) -> Self {
        self.arp().exact(Field::ArpTha, mac_number(mac))
    }

    pub fn ip_src(self, net: IpNet) -> Self {
        self.ip_net(Field::Ipv4Src, Field::Ipv6Src, net)
    }

    pub fn ip_dst(self, net: IpNet) -> Self {
        self.ip_net(Field::Ipv4Dst, Field::Ipv6Dst, net)
    }

    /// Needs an IPv4 or IPv6 [`Self::eth_type`] beside it.
    pub fn ip_proto(self, protocol: u8) -> Self {
        self.exact(Field::IpProto, protocol.into())
    }

    pub fn icmpv6(self, icmp_type: u8) -> Self {
        self.eth_type(eth_type::IPV6)
            .ip_proto(ip_proto::ICMPV6)
            .exact(Field::Icmpv6Type, icmp_type.into())
    }

    /// Needs [`Self::icmpv6`] 135 or 136 beside it.
    ///
    /// It matches code 0 too. Without an exact code, Open vSwitch before 3.1.4 leaves the target
    /// out of the kernel's flow, and one target's verdict then holds for all.
    pub fn nd_target(self, net: Ipv6Net) -> Self {
        self.exact(Field::Icmpv6Code, 0)
            .ipv6_net(Field::NdTarget, net)
    }

    pub fn reg(self, index: u8, value: u32) -> Self {
        self.exact(Field::Reg(index), value.into())
    }

    /// The flags in `set` are on and those in `unset` are off.
    pub fn ct_state(self, set: CtState, unset: CtState) -> Self {
        if set.0 & unset.0 != 0 {
            return self.invalid();
        }
        self.masked(Field::CtState, set.0.into(), (set | unset).0.into())
    }

    pub fn ct_zone(self, zone: u16) -> Self {
        self.exact(Field::CtZone, zone.into())
    }

    pub fn conj_id(self, id: u32) -> Self {
        self.exact(Field::ConjId, id.into())
    }

    pub fn exact(self, field: Field, value: u128) -> Self {
        self.masked(field, value, u128::MAX)
    }

    /// Matches the bits of `value` that are in `mask`. An empty mask removes the field.
    pub fn masked(self, field: Field, value: u128, mask: u128) -> Self {
        let value = value & mask;
        let mask = mask & field.full_mask();
        if !field.holds(value) {
            return self.invalid();
        }
        if field == Field::VlanTci {
            return self.vlan_tci(value, mask);
        }
        let info = field.info();
        let partial = mask != field.full_mask();
        let mut entry = Vec::new();
        if mask != 0 {
            entry.extend(info.code.header(partial, info.len).to_be_bytes());
            put_number(&mut entry, value, info.len);
            if partial {
                put_number(&mut entry, mask, info.len);
            }
        }
        self.insert(Position::Known(field), &entry)
    }

    /// The value and mask of a field that is matched.
    pub fn get(&self, field: Field) -> Option<(u128, u128)> {
        if field == Field::VlanTci {
            let (vid, vid_mask) = self.get(Field::VlanVid)?;
            let (pcp, pcp_mask) = self.get(Field::VlanPcp).unwrap_or_default();
            return Some((
                pcp << VLAN_PCP_SHIFT | vid,
                pcp_mask << VLAN_PCP_SHIFT | vid_mask,
            ));
        }
        self.fields()
            .find_map(|(found, value, mask)| (found == field).then_some((value, mask)))
    }

    /// The value of a field that is matched in full.
    pub fn get_exact(&self, field: Field) -> Option<u128> {
        let (value, mask) = self.get(field)?;
        (mask == field.full_mask()).then_some(value)
    }

    pub fn get_in_port(&self) -> Option<OfPort> {
        self.get_exact(Field::InPort).map(|n| OfPort(n as u32))
    }

    /// The one VLAN id matched, whether by [`Self::vlan`] or by [`Self::vlan_id_bits`].
    pub fn get_vlan(&self) -> Option<u16> {
        let (value, mask) = self.get(Field::VlanVid)?;
        let one_id = mask & VLAN_ID_MASK == VLAN_ID_MASK && value != 0;
        one_id.then_some((value & VLAN_ID_MASK) as u16)
    }

    pub fn get_reg(&self, index: u8) -> Option<u32> {
        self.get_exact(Field::Reg(index)).map(|n| n as u32)
    }

    pub fn get_mac(&self, field: Field) -> Option<MacAddr> {
        self.get_exact(field).map(number_mac)
    }

    /// The known fields, each with its value and mask.
    pub fn fields(&self) -> impl Iterator<Item = (Field, u128, u128)> {
        self.entries().filter_map(Entry::known)
    }

    /// Whether it also matches on a field that is not modelled here.
    pub fn has_unknown_field(&self) -> bool {
        self.entries().any(|it| it.position() == Position::Unknown)
    }

    /// False once a value did not fit its field.
    pub fn is_valid(&self) -> bool {
        self.entries().all(|e| e.code() != FieldCode::INVALID)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut rest = &*self.oxm;
        std::iter::from_fn(move || Entry::take(&mut rest))
    }

    pub(crate) fn with_entry(self, entry: Entry) -> Self {
        match entry.known() {
            Some((field, value, mask)) => self.masked(field, value, mask),
            None => self.insert(entry.position(), entry.bytes),
        }
    }

    fn insert(self, position: Position, entry: &[u8]) -> Self {
        let (mut start, mut end) = (0, 0);
        for old in self.entries() {
            let old_position = old.position();
            if old_position > position {
                break;
            }
            end += old.bytes.len();
            if old_position < position || position == Position::Unknown {
                start = end;
            }
        }
        let oxm = [&self.oxm[..start], entry, &self.oxm[end..]].concat();
        Self { oxm: oxm.into() }
    }

    fn invalid(self) -> Self {
        let marker = FieldCode::INVALID.header(false, 0).to_be_bytes();
        self.insert(Position::Unknown, &marker)
    }

    /// OpenFlow 1.4 reports a TCI as an id and a priority, so that is the form kept.
    fn vlan_tci(self, value: u128, mask: u128) -> Self {
        let vid = value & Field::VlanVid.full_mask();
        let pcp_mask = if value == 0 {
            0
        } else {
            mask >> VLAN_PCP_SHIFT
        };
        self.masked(Field::VlanVid, vid, mask).masked(
            Field::VlanPcp,
            value >> VLAN_PCP_SHIFT,
            pcp_mask,
        )
    }

    fn ip_net(self, v4: Field, v6: Field, net: IpNet) -> Self {
        match net {
            IpNet::V4(net) => self.eth_type(eth_type::IPV4).ipv4_net(v4, net),
            IpNet::V6(net) => self.eth_type(eth_type::IPV6).ipv6_net(v6, net),
        }
    }

    fn ipv4_net(self, field: Field, net: Ipv4Net) -> Self {
        let (address, mask) = (net.addr().to_bits(), net.netmask().to_bits());
        self.masked(field, address.into(), mask.into())
    }

    fn ipv6_net(self, field: Field, net: Ipv6Net) -> Self {
        self.masked(field, net.addr().to_bits(), net.netmask().to_bits())
    }
}
