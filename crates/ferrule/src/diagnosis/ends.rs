//! From the words FROM and TO to two ports, or a port and an address.

use std::net::IpAddr;
use std::sync::Arc;

use model::{Port, PortId, Uuid};
use neutron::lookup::{self, PortFilter};

use super::directory::Directory;
use super::route;

const LISTED: usize = 5;

/// What an operator wrote, and the ports that it is known to fit.
pub struct Name {
    pub text: String,
    /// At first, those of this host.
    pub ports: Vec<Arc<Port>>,
}

#[derive(Clone, Debug)]
pub struct End {
    pub port: Option<Arc<Port>>,
    pub address: IpAddr,
}

pub struct Ends {
    pub from: End,
    pub to: End,
    /// Why an address may be a port's after all.
    pub doubt: Option<String>,
}

impl Name {
    fn address(&self) -> Option<IpAddr> {
        self.text.parse().ok()
    }

    fn add(&mut self, found: Vec<Arc<Port>>) {
        for port in found.into_iter().filter(|it| !route::is_reservation(it)) {
            if self.ports.iter().all(|known| known.id != port.id) {
                self.ports.push(port);
            }
        }
    }

    /// An instance has all its ports on one host, so what fits here is not looked for elsewhere.
    async fn look_up(&mut self, directory: &Directory) -> Result<(), String> {
        let text = self.text.as_str();
        if !self.ports.is_empty() || self.address().is_some() {
            return Ok(());
        }
        let id = text.parse::<Uuid>().ok().map(|id| [PortId(id)]);
        let filters = match (&id, text.parse()) {
            (Some(id), _) => vec![PortFilter::Id(id), PortFilter::DeviceId([text])],
            (_, Ok(mac)) => vec![PortFilter::mac(mac)],
            _ => vec![PortFilter::Name([text]), PortFilter::DeviceId([text])],
        };
        // An empty name would fit every port that has none.
        for filter in filters.into_iter().filter(|_| !text.is_empty()) {
            self.ports = directory.ask(lookup::ports(filter)).await?;
            if !self.ports.is_empty() {
                return Ok(());
            }
        }
        Err(format!(
            "no port fits {text:?}. One on another host needs its whole id, its instance's, its name, its MAC or its address"
        ))
    }

    /// Tenants reuse addresses, so the other end's networks are tried first.
    async fn look_up_address(
        &mut self,
        other: &[Arc<Port>],
        directory: &Directory,
    ) -> Result<(), String> {
        let Some(address) = self.address() else {
            return Ok(());
        };
        let networks = other.iter().take(LISTED).map(|it| Some(it.network));
        for network in networks.chain([None]) {
            if !self.shares_network_with(other) {
                self.add(directory.ports_with_address(address, network).await?);
            }
        }
        Ok(())
    }

    fn shares_network_with(&self, others: &[Arc<Port>]) -> bool {
        (self.ports.iter()).any(|port| others.iter().any(|other| other.network == port.network))
    }

    /// The one port that it stands for, or for an address perhaps none.
    fn only(&self, ports: Vec<&Arc<Port>>) -> Result<Option<Arc<Port>>, String> {
        if ports.len() > 1 {
            let ids =
                Vec::from_iter(ports.iter().take(LISTED).map(|it| it.id.to_string())).join(", ");
            return Err(format!("{:?} fits {} ports: {ids}", self.text, ports.len()));
        }
        Ok(ports.first().map(|&port| port.clone()))
    }

    /// Its ports that go best with any of `others`: on one network, or else in one project.
    fn best_with(&self, others: &[Arc<Port>]) -> Vec<&Arc<Port>> {
        let rank = |port: &Port| {
            let ranks = others.iter().map(|other| {
                (
                    other.network == port.network,
                    other.labels.project == port.labels.project,
                )
            });
            ranks.max()
        };
        let best = self.ports.iter().map(|it| rank(it)).max().flatten();
        self.ports.iter().filter(|it| rank(it) == best).collect()
    }

    /// For a command that names one port.
    pub async fn resolve(mut self, directory: &Directory) -> Result<Arc<Port>, String> {
        self.look_up(directory).await?;
        if self.ports.is_empty() {
            self.look_up_address(&[], directory).await?;
        }
        let port = self.only(self.ports.iter().collect())?;
        port.ok_or_else(|| format!("no port has the address {}", self.text))
    }
}

/// `source` is what the sender puts in its packets, if not its own address.
pub async fn find(
    [mut from, mut to]: [Name; 2],
    source: Option<IpAddr>,
    directory: &Directory,
) -> Result<Ends, String> {
    from.look_up(directory).await?;
    to.look_up(directory).await?;
    // The end that is known already tells where to look for the other.
    let certainty = |name: &Name| (name.address().is_none(), !name.ports.is_empty());
    let (known, other) = match certainty(&to) > certainty(&from) {
        true => (&mut to, &mut from),
        false => (&mut from, &mut to),
    };
    let finding = async {
        if known.ports.is_empty() {
            known.look_up_address(&[], directory).await?;
        }
        other.look_up_address(&known.ports, directory).await?;
        known.look_up_address(&other.ports, directory).await
    };
    let doubt = finding.await.err();
    if other.address().is_some() && !known.ports.is_empty() {
        // Another tenant's private address is more likely also some machine's outside the cloud.
        other.ports.retain(|port| {
            let is_kin = |it: &Arc<Port>| {
                it.network == port.network || it.labels.project == port.labels.project
            };
            route::is_on_provider(port) || known.ports.iter().any(is_kin)
        });
    }
    let ports = [
        from.only(from.best_with(&to.ports))?,
        to.only(to.best_with(&from.ports))?,
    ];
    if ports.iter().all(Option::is_none) {
        return Err(doubt.unwrap_or_else(|| "neither end is a port".into()));
    }
    let addresses = |given: Option<IpAddr>, port: &Option<Arc<Port>>| match (given, port) {
        (None, Some(port)) => port.fixed_ips.to_vec(),
        _ => Vec::from_iter(given),
    };
    let sources = addresses(source.or(from.address()), &ports[0]);
    let destinations = addresses(to.address(), &ports[1]);
    let pair = |is_ipv4| {
        let first = |list: &[IpAddr]| list.iter().copied().find(|it| it.is_ipv4() == is_ipv4);
        first(&sources).zip(first(&destinations))
    };
    let (source, destination) = (pair(true).or_else(|| pair(false)))
        .ok_or("the two ends have no addresses of one family")?;
    let doubt = doubt.filter(|_| ports.iter().any(Option::is_none));
    let [from, to] = ports;
    let end = |port, address| End { port, address };
    Ok(Ends {
        from: end(from, source),
        to: end(to, destination),
        doubt,
    })
}
