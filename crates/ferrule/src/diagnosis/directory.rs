//! Asking the Neutron server about ports, subnets and hosts anywhere in the cloud.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use model::{NetworkId, Port};
use neutron::lookup::{self, Lookup, PortFilter};
use oslo::messaging::{Bus, Call};

use crate::daemon::broker::for_bus;

/// More ports than this with one address are not worth pulling to list them.
const MOST_NAMESAKES: usize = 50;

#[derive(Clone)]
pub struct Directory {
    pub bus: Bus,
    /// For each call.
    pub patience: Duration,
}

impl Directory {
    pub async fn ask<T>(&self, Lookup { call, read }: Lookup<T>) -> Result<T, String> {
        let call = Call {
            timeout: Some(self.patience),
            ..for_bus(call)
        };
        let reply = (self.bus.call(call).await)
            .map_err(|error| format!("cannot ask the Neutron server: {error}"))?;
        read(&reply).map_err(|error| format!("the Neutron server's answer cannot be read: {error}"))
    }

    /// On one network, or on any.
    pub async fn ports_with_address(
        &self,
        address: IpAddr,
        network: Option<NetworkId>,
    ) -> Result<Vec<Arc<Port>>, String> {
        let ids = self
            .ask(lookup::ports_with_address(address, network))
            .await?;
        match ids.len() {
            0 => Ok(Vec::new()),
            1..=MOST_NAMESAKES => self.ask(lookup::ports(PortFilter::Id(&ids))).await,
            count => Err(format!(
                "{count} ports have the address {address}: name a port by its id"
            )),
        }
    }

    pub async fn ports_on(&self, network: NetworkId) -> Result<Vec<Arc<Port>>, String> {
        self.ask(lookup::ports(PortFilter::NetworkId([network])))
            .await
    }

    pub async fn agent_of(&self, host: &str) -> Result<Option<lookup::Agent>, String> {
        Ok(self.ask(lookup::agents(Some(host))).await?.pop())
    }
}
