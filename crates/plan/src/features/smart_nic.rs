//! `baremetal_smartnic`: the agent runs on a bare-metal server's NIC, and plugs the representor that a
//! port's binding names. It is then a port like any other.

use std::collections::{BTreeMap, BTreeSet};

use model::{Known, Network, Port, PortId, VifType, Vnic};

use crate::features::prelude::*;
use crate::names::ID_IN_DEVICE;
use crate::{HostItem, Representor};

#[derive(Default)]
pub(super) struct SmartNic {
    /// The ports whose bindings name each device, on whichever host.
    claims: BTreeMap<PortName, BTreeSet<PortId>>,
    claimed_by: BTreeMap<PortId, PortName>,
    /// The claimed devices that the host was found to have no use for.
    spare: Tracked<PortName, ()>,
}

impl Feature for SmartNic {
    fn is_on(config: &Config) -> bool {
        config.smart_nic
    }

    fn learn(&mut self, fact: &Fact, _: &Config, stale: &mut Stale) {
        match fact {
            Fact::Resource(update) if let Some((id, port)) = update.get::<Port>() => {
                let named = port.value().and_then(|port| named_device(port));
                // A fault in the name is told under the port's id, which is too long for a device's.
                let name = named.map(|name| match checked(name) {
                    Ok(name) => name.into(),
                    Err(_) => id.to_string().into(),
                });
                self.claim(id, name, stale);
            }
            Fact::SpareDevice(name, is_spare) if self.claims.contains_key(name) => {
                self.spare.set(name.clone(), is_spare.then_some(()), stale);
            }
            // Should it leave the switch, the host is asked anew.
            Fact::SwitchPort(name, Some(_)) => {
                self.spare.set(name.clone(), None, stale);
            }
            _ => {}
        }
    }

    /// Only an interface that this agent plugged, that has the id of a smart NIC's port, or that is a
    /// deleted port's and stands in the way of one.
    fn removes(&self, view: &View<'_>, name: &PortName, vif: &Vif) -> Option<DownReason> {
        let id = vif.id?;
        let has_left = match view.get::<Port>(id) {
            Known::Unknown | Known::Invalid(_) => false,
            Known::Absent => {
                // Whatever Nova or another agent makes for a port is named after it.
                let is_made = name.ends_with(&id.to_string()[..ID_IN_DEVICE]);
                let is_wanted = self.wanted_by(view, name).next().is_some();
                vif.is_representor || (is_wanted && !is_made && checked(Some(name)).is_ok())
            }
            Known::Is(port) => {
                let named = named_device(port);
                // Any change of the profile has the server bind the port anew.
                let stays = named == Some(Some(&**name))
                    && is_on_host(port, view.host())
                    && (is_bound(port) || port.is_being_bound());
                let is_adopted = named.is_some() && checked(Some(name)).is_ok();
                (vif.is_representor || is_adopted) && !stays
            }
        };
        has_left.then_some(DownReason::LeftSmartNic)
    }

    fn plan_port(&self, view: &View<'_>, port: &PluggedPort<'_>, plan: &mut OwnerPlan) {
        if let Some(open) = port.open()
            && named_device(open.bound.port) == Some(Some(&**port.name))
            && let Some((_, Row::Access { representor, .. })) = plan.rows.first_mut()
        {
            *representor = interface_for(view, open.bound.port);
        }
    }

    fn plan_owner(&self, view: &View<'_>, _: &Features, owner: &Owner, plan: &mut OwnerPlan) {
        let Owner::Port(name) = owner else {
            return;
        };
        let mut is_taken = view.switch_port(name).is_some();
        let holder = view.switch_port(name).and_then(|it| it.vif()?.id);
        for port in self.wanted_by(view, name) {
            let fault = match checked(named_device(port).flatten()) {
                Ok(_) if holder == Some(port.id) => continue,
                Ok(_) if is_taken => format!("device {name} is in use"),
                Ok(_) => {
                    is_taken = true;
                    self.plug(view, name, port, plan);
                    continue;
                }
                Err(fault) => fault,
            };
            let id = port.id;
            (plan.warnings).push(format!("smart NIC port {id} is not plugged: {fault}"));
        }
    }

    fn owners(&self, _: &Facts) -> Vec<Owner> {
        let names = self.claims.keys().cloned();
        names.map(Owner::Port).collect()
    }
}

impl SmartNic {
    /// The ports that are bound here and name the device.
    fn wanted_by<'a>(&self, view: &View<'a>, name: &PortName) -> impl Iterator<Item = &'a Port> {
        let claims = self.claims.get(name).into_iter().flatten();
        let ports = claims.filter_map(|&id| view.get::<Port>(id).value());
        ports
            .filter(|port| is_on_host(port, view.host()) && is_bound(port))
            .map(|port| &**port)
    }

    fn claim(&mut self, id: PortId, name: Option<PortName>, stale: &mut Stale) {
        let old = replace(&mut self.claimed_by, id, name.clone());
        if old == name {
            return;
        }
        let changes = [old.zip(Some(false)), name.zip(Some(true))];
        for (name, is_claimed) in changes.into_iter().flatten() {
            let ports = self.claims.entry(name.clone()).or_default();
            toggle(ports, id, is_claimed);
            if ports.is_empty() {
                self.claims.remove(&name);
                self.spare.set(name.clone(), None, stale);
            }
            stale.owners.insert(Owner::Port(name));
        }
    }

    /// The host's own devices, such as the one that reaches the server, are on no switch.
    fn plug(&self, view: &View<'_>, name: &PortName, port: &Port, plan: &mut OwnerPlan) {
        let device = name.to_string();
        plan.host.push(HostItem::SpareDevice { device });
        if view.read(&self.spare, name).is_some()
            && let Some(interface) = interface_for(view, port)
        {
            plan.rows.push((name.clone(), Row::Representor(interface)));
        }
    }
}

/// `None` if it is no smart NIC's port.
fn named_device(port: &Port) -> Option<Option<&str>> {
    match &port.active_binding()?.vnic {
        Vnic::SmartNic(device) => Some(device.as_deref()),
        Vnic::Normal | Vnic::Function => None,
    }
}

fn is_on_host(port: &Port, host: &str) -> bool {
    port.active_binding().is_some_and(|it| it.host == host)
}

fn is_bound(port: &Port) -> bool {
    (port.active_binding()).is_some_and(|it| it.vif_type == VifType::Ovs)
}

fn checked(name: Option<&str>) -> Result<&str, String> {
    let name = name.ok_or("its binding:profile has no local_link_information with a port_id")?;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    // Guests' and trunks' devices can exist before they are plugged.
    let is_reserved = |prefix: &str| {
        name.strip_prefix(prefix)
            .is_some_and(|id| id.len() == ID_IN_DEVICE)
    };
    if !(1..=15).contains(&name.len()) || !name.chars().all(is_plain) {
        Err(format!("{name:?} is not the name of a device"))
    } else if name.starts_with("ovs-")
        || ["tap", "qvo", "qvb", "qbr", "tpi-", "spi-"]
            .into_iter()
            .any(is_reserved)
    {
        Err(format!("{name} is named as no representor is"))
    } else {
        Ok(name)
    }
}

/// `None` until its network is known.
fn interface_for(view: &View<'_>, port: &Port) -> Option<Box<Representor>> {
    let network = view.get::<Network>(port.network).value()?;
    Some(Box::new(Representor {
        id: port.id,
        mac: port.mac,
        server: port.labels.device_id.clone(),
        mtu: network.mtu,
    }))
}
