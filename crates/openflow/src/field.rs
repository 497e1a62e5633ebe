//! Packet fields, parts of them, and the values that they hold.

use std::ops::BitOr;

use crate::MacAddr;

/// Values of [`Field::EthType`].
pub mod eth_type {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const RARP: u16 = 0x8035;
    pub const IPV6: u16 = 0x86dd;
}

/// Values of [`Field::IpProto`].
pub mod ip_proto {
    pub const ICMP: u8 = 1;
    pub const IGMP: u8 = 2;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
}

/// The bit of [`Field::VlanVid`] and [`Field::VlanTci`] that says a tag is there.
pub(crate) const VLAN_PRESENT: u128 = 0x1000;
pub(crate) const VLAN_ID_MASK: u128 = 0x0fff;
pub(crate) const VLAN_PCP_SHIFT: u32 = 13;

/// An OpenFlow port number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OfPort(pub u32);

impl OfPort {
    pub const IN_PORT: Self = Self(0xffff_fff8);
    pub const NORMAL: Self = Self(0xffff_fffa);
    pub const FLOOD: Self = Self(0xffff_fffb);
    pub const ALL: Self = Self(0xffff_fffc);
    pub const CONTROLLER: Self = Self(0xffff_fffd);
    pub const LOCAL: Self = Self(0xffff_fffe);

    /// Whether it is above `OFPP_MAX`, as all of those are.
    pub fn is_reserved(self) -> bool {
        self.0 > 0xffff_ff00
    }
}

/// Connection-tracking flags. Combine them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CtState(pub u8);

impl CtState {
    pub const NONE: Self = Self(0);
    pub const NEW: Self = Self(0x01);
    pub const ESTABLISHED: Self = Self(0x02);
    pub const RELATED: Self = Self(0x04);
    pub const REPLY: Self = Self(0x08);
    pub const INVALID: Self = Self(0x10);
    pub const TRACKED: Self = Self(0x20);
}

impl BitOr for CtState {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A field's name on the wire: the upper 23 bits of an OXM header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FieldCode(u32);

impl FieldCode {
    /// Must come first in a match.
    pub const PACKET_TYPE: Self = Self(oxm(44));
    /// How OVS reports [`Field::TcpFlags`] in OpenFlow 1.4: as an experimenter's field.
    pub const ONF_TCP_FLAGS: Self = Self(0xffff << 7 | 42);
    /// Names no field. It stands for whatever cannot be expressed, and is never sent.
    pub const INVALID: Self = Self(nx(127));

    pub fn of_header(header: u32) -> Self {
        Self(header >> 9)
    }

    pub fn header(self, masked: bool, value_len: usize) -> u32 {
        let payload_len = (value_len as u32) << u32::from(masked);
        self.0 << 9 | u32::from(masked) << 8 | payload_len
    }
}

const fn oxm(number: u32) -> u32 {
    0x8000 << 7 | number
}

/// Nicira's numbering of the OpenFlow 1.0 fields.
const fn nxm(number: u32) -> u32 {
    number
}

/// Nicira's own fields.
const fn nx(number: u32) -> u32 {
    1 << 7 | number
}

const REGISTERS: u8 = 16;

/// How `ovs-ofctl` writes a field's value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notation {
    Decimal,
    Hex,
    Port,
    Mac,
    Ipv4,
    Ipv6,
    Frag,
    CtState,
}

pub(crate) struct FieldInfo {
    pub code: FieldCode,
    /// Bytes on the wire.
    pub len: usize,
    /// Bits that OVS keeps.
    pub bits: u16,
    pub notation: Notation,
    /// The register's number follows each name.
    pub match_name: &'static str,
    pub set_name: &'static str,
    pub subfield_name: &'static str,
}

macro_rules! fields {
    ($($field:ident: $code:ident($number:literal) $(or $twin:ident($twin_number:literal))?,
       $len:literal, $bits:literal, $notation:ident, $matched:literal, $set:literal, $sub:literal;)*) => {
        /// A field that flows match or change.
        ///
        /// Every field is declared after its prerequisites: OVS requires that order in a match.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Field {
            /// Registers 0 to 15.
            Reg(u8),
            $($field,)*
        }

        impl Field {
            pub(crate) fn info(self) -> FieldInfo {
                match self {
                    Field::Reg(index) => FieldInfo {
                        code: match index {
                            ..REGISTERS => FieldCode(nx(index.into())),
                            _ => FieldCode::INVALID,
                        },
                        len: 4,
                        bits: 32,
                        notation: Notation::Hex,
                        match_name: "reg",
                        set_name: "reg",
                        subfield_name: "NXM_NX_REG",
                    },
                    $(Field::$field => FieldInfo {
                        code: FieldCode($code($number)),
                        len: $len,
                        bits: $bits,
                        notation: Notation::$notation,
                        match_name: $matched,
                        set_name: $set,
                        subfield_name: $sub,
                    },)*
                }
            }

            pub(crate) fn from_code(FieldCode(code): FieldCode) -> Option<Self> {
                $(if code == $code($number) $(|| code == $twin($twin_number))? {
                    return Some(Field::$field);
                })*
                let index = u8::try_from(code.checked_sub(nx(0))?).ok()?;
                (index < REGISTERS).then_some(Field::Reg(index))
            }
        }
    };
}

// Code and its older twin, bytes, bits, notation, then the name in a match, in set_field, in a subfield.
fields! {
    PktMark:    nx(33),             4,  32,  Hex,     "pkt_mark",    "pkt_mark",    "NXM_NX_PKT_MARK";
    ConjId:     nx(37),             4,  32,  Decimal, "conj_id",     "conj_id",     "NXM_NX_CONJ_ID";
    CtState:    nx(105),            4,  8,   CtState, "ct_state",    "ct_state",    "NXM_NX_CT_STATE";
    CtZone:     nx(106),            2,  16,  Decimal, "ct_zone",     "ct_zone",     "NXM_NX_CT_ZONE";
    CtMark:     nx(107),            4,  32,  Hex,     "ct_mark",     "ct_mark",     "NXM_NX_CT_MARK";
    CtLabel:    nx(108),            16, 128, Hex,     "ct_label",    "ct_label",    "NXM_NX_CT_LABEL";
    CtProto:    nx(119),            1,  8,   Decimal, "ct_nw_proto", "ct_nw_proto", "NXM_NX_CT_NW_PROTO";
    CtSrcPort:  nx(124),            2,  16,  Decimal, "ct_tp_src",   "ct_tp_src",   "NXM_NX_CT_TP_SRC";
    CtDstPort:  nx(125),            2,  16,  Decimal, "ct_tp_dst",   "ct_tp_dst",   "NXM_NX_CT_TP_DST";
    EthType:    oxm(5) or nxm(3),   2,  16,  Hex,     "dl_type",     "eth_type",    "NXM_OF_ETH_TYPE";
    TunnelId:   oxm(38) or nx(16),  8,  64,  Hex,     "tun_id",      "tun_id",      "NXM_NX_TUN_ID";
    InPort:     oxm(0),             4,  32,  Port,    "in_port",     "in_port_oxm", "OXM_OF_IN_PORT";
    VlanTci:    nxm(4),             2,  16,  Hex,     "vlan_tci",    "vlan_tci",    "NXM_OF_VLAN_TCI";
    VlanVid:    oxm(6),             2,  13,  Decimal, "vlan_vid",    "vlan_vid",    "OXM_OF_VLAN_VID";
    VlanPcp:    oxm(7),             1,  3,   Decimal, "dl_vlan_pcp", "vlan_pcp",    "OXM_OF_VLAN_PCP";
    EthSrc:     oxm(4) or nxm(2),   6,  48,  Mac,     "dl_src",      "eth_src",     "NXM_OF_ETH_SRC";
    EthDst:     oxm(3) or nxm(1),   6,  48,  Mac,     "dl_dst",      "eth_dst",     "NXM_OF_ETH_DST";
    ArpSpa:     oxm(22) or nxm(16), 4,  32,  Ipv4,    "arp_spa",     "arp_spa",     "NXM_OF_ARP_SPA";
    ArpTpa:     oxm(23) or nxm(17), 4,  32,  Ipv4,    "arp_tpa",     "arp_tpa",     "NXM_OF_ARP_TPA";
    ArpOp:      oxm(21) or nxm(15), 2,  16,  Decimal, "arp_op",      "arp_op",      "NXM_OF_ARP_OP";
    ArpSha:     oxm(24) or nx(17),  6,  48,  Mac,     "arp_sha",     "arp_sha",     "NXM_NX_ARP_SHA";
    ArpTha:     oxm(25) or nx(18),  6,  48,  Mac,     "arp_tha",     "arp_tha",     "NXM_NX_ARP_THA";
    Ipv4Src:    oxm(11) or nxm(7),  4,  32,  Ipv4,    "nw_src",      "ip_src",      "NXM_OF_IP_SRC";
    Ipv4Dst:    oxm(12) or nxm(8),  4,  32,  Ipv4,    "nw_dst",      "ip_dst",      "NXM_OF_IP_DST";
    Ipv6Src:    oxm(26) or nx(19),  16, 128, Ipv6,    "ipv6_src",    "ipv6_src",    "NXM_NX_IPV6_SRC";
    Ipv6Dst:    oxm(27) or nx(20),  16, 128, Ipv6,    "ipv6_dst",    "ipv6_dst",    "NXM_NX_IPV6_DST";
    IpProto:    oxm(10) or nxm(6),  1,  8,   Decimal, "nw_proto",    "nw_proto",    "NXM_OF_IP_PROTO";
    IpDscp:     oxm(8),             1,  6,   Decimal, "ip_dscp",     "ip_dscp",     "OXM_OF_IP_DSCP";
    IpFrag:     nx(26),             1,  2,   Frag,    "nw_frag",     "ip_frag",     "NXM_NX_IP_FRAG";
    TcpSrc:     oxm(13) or nxm(9),  2,  16,  Decimal, "tp_src",      "tcp_src",     "NXM_OF_TCP_SRC";
    TcpDst:     oxm(14) or nxm(10), 2,  16,  Decimal, "tp_dst",      "tcp_dst",     "NXM_OF_TCP_DST";
    TcpFlags:   nx(34),             2,  12,  Hex,     "tcp_flags",   "tcp_flags",   "NXM_NX_TCP_FLAGS";
    UdpSrc:     oxm(15) or nxm(11), 2,  16,  Decimal, "tp_src",      "udp_src",     "NXM_OF_UDP_SRC";
    UdpDst:     oxm(16) or nxm(12), 2,  16,  Decimal, "tp_dst",      "udp_dst",     "NXM_OF_UDP_DST";
    SctpSrc:    oxm(17),            2,  16,  Decimal, "tp_src",      "sctp_src",    "OXM_OF_SCTP_SRC";
    SctpDst:    oxm(18),            2,  16,  Decimal, "tp_dst",      "sctp_dst",    "OXM_OF_SCTP_DST";
    IcmpType:   oxm(19) or nxm(13), 1,  8,   Decimal, "icmp_type",   "icmp_type",   "NXM_OF_ICMP_TYPE";
    IcmpCode:   oxm(20) or nxm(14), 1,  8,   Decimal, "icmp_code",   "icmp_code",   "NXM_OF_ICMP_CODE";
    Icmpv6Type: oxm(29) or nx(21),  1,  8,   Decimal, "icmp_type",   "icmpv6_type", "NXM_NX_ICMPV6_TYPE";
    Icmpv6Code: oxm(30) or nx(22),  1,  8,   Decimal, "icmp_code",   "icmpv6_code", "NXM_NX_ICMPV6_CODE";
    NdTarget:   oxm(31) or nx(23),  16, 128, Ipv6,    "nd_target",   "nd_target",   "NXM_NX_ND_TARGET";
    NdSll:      oxm(32) or nx(24),  6,  48,  Mac,     "nd_sll",      "nd_sll",      "NXM_NX_ND_SLL";
    NdTll:      oxm(33) or nx(25),  6,  48,  Mac,     "nd_tll",      "nd_tll",      "NXM_NX_ND_TLL";
}

impl Field {
    /// The mask of an exact match, which is also the largest value.
    pub fn full_mask(self) -> u128 {
        low_bits(self.info().bits)
    }

    /// Whether OVS has this field and `value` fits in it.
    pub(crate) fn holds(self, value: u128) -> bool {
        self.info().code != FieldCode::INVALID && value <= self.full_mask()
    }
}

/// A run of bits in a field, counted from the least significant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subfield {
    pub field: Field,
    pub offset: u16,
    pub len: u16,
}

impl Subfield {
    pub fn whole(field: Field) -> Self {
        let len = match field {
            // A subfield cannot reach the bit that says a tag is there.
            Field::VlanVid => 12,
            Field::CtState => 32,
            _ => field.info().bits,
        };
        Self::bits(field, 0, len)
    }

    pub const fn bits(field: Field, offset: u16, len: u16) -> Self {
        Self { field, offset, len }
    }

    pub(crate) fn is_whole(self) -> bool {
        self == Self::whole(self.field)
    }

    pub(crate) fn is_valid(self) -> bool {
        let end = self.offset.saturating_add(self.len);
        self.field.holds(0) && self.len > 0 && end <= Self::whole(self.field).len
    }
}

pub(crate) fn low_bits(count: u16) -> u128 {
    !u128::MAX.unbounded_shl(count.into())
}

/// Reads up to 16 bytes as a big-endian number.
pub(crate) fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |n, &byte| n << 8 | u128::from(byte))
}

pub(crate) fn mac_number(mac: MacAddr) -> u128 {
    number(mac.as_bytes())
}

pub(crate) fn number_mac(value: u128) -> MacAddr {
    let [.., a, b, c, d, e, f] = value.to_be_bytes();
    MacAddr::new(a, b, c, d, e, f)
}

/// Appends the low `len` bytes of `value`, at most 16.
pub(crate) fn put_number(out: &mut Vec<u8>, value: u128, len: usize) {
    out.extend_from_slice(&value.to_be_bytes()[16 - len..]);
}
