//! A packet as flows see it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::field::{VLAN_ID_MASK, VLAN_PRESENT, low_bits, mac_number, number_mac};
use crate::{Field, MacAddr, Match, Subfield};

/// A field that is not set is zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    fields: BTreeMap<Field, u128>,
    /// The tags under the outermost.
    inner_tags: Vec<u128>,
}

/// The tag's priority bits are not modelled, so its two fields are one.
fn key(field: Field) -> Field {
    match field {
        Field::VlanTci => Field::VlanVid,
        other => other,
    }
}

impl Packet {
    pub fn get(&self, field: Field) -> u128 {
        self.fields.get(&key(field)).copied().unwrap_or_default()
    }

    pub fn set(&mut self, field: Field, value: u128) {
        let field = key(field);
        self.fields.insert(field, value & field.full_mask());
    }

    pub fn with(mut self, field: Field, value: impl Into<u128>) -> Self {
        self.set(field, value.into());
        self
    }

    pub fn with_mac(self, field: Field, mac: MacAddr) -> Self {
        self.with(field, mac_number(mac))
    }

    pub fn with_address(self, field: Field, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(field, address.to_bits()),
            IpAddr::V6(address) => self.with(field, address.to_bits()),
        }
    }

    pub fn with_vlan(self, vlan: Option<u16>) -> Self {
        let tag = vlan.map_or(0, |id| VLAN_PRESENT | u128::from(id));
        self.with(Field::VlanVid, tag)
    }

    pub fn mac(&self, field: Field) -> MacAddr {
        number_mac(self.get(field))
    }

    pub fn vlan(&self) -> Option<u16> {
        let tag = self.get(Field::VlanVid);
        (tag & VLAN_PRESENT != 0).then_some((tag & VLAN_ID_MASK) as u16)
    }

    /// Whether the fields that are modelled fit.
    pub(super) fn fits(&self, matches: &Match) -> bool {
        (matches.fields()).all(|(field, value, mask)| self.get(field) & mask == value)
    }

    pub(super) fn read(&self, part: Subfield) -> u128 {
        self.get(part.field).unbounded_shr(part.offset.into()) & low_bits(part.len)
    }

    pub(super) fn write(&mut self, part: Subfield, value: u128) {
        let shifted = |bits: u128| bits.unbounded_shl(part.offset.into());
        let mask = shifted(low_bits(part.len));
        self.set(
            part.field,
            self.get(part.field) & !mask | shifted(value) & mask,
        );
    }

    pub(super) fn push_vlan(&mut self) {
        self.inner_tags.push(self.get(Field::VlanVid));
        self.set(Field::VlanVid, VLAN_PRESENT);
    }

    pub(super) fn pop_vlan(&mut self) {
        let inner = self.inner_tags.pop().unwrap_or_default();
        self.set(Field::VlanVid, inner);
    }

    pub(super) fn untrack(&mut self) {
        let tracking = Field::CtState..=Field::CtDstPort;
        self.fields.retain(|field, _| !tracking.contains(field));
    }

    /// What a patch port does not carry.
    pub(super) fn clear_metadata(&mut self) {
        self.untrack();
        (self.fields).retain(|field, _| !matches!(field, Field::Reg(_) | Field::TunnelId));
    }
}
