//! The bodies of the fuzz targets. See docs/dev/input-limits.md.
//!
//! Each takes any bytes, panics if it finds a fault, and says whether the input made sense.

use agent::diagnosis::packets;
use model::{TrunkId, TunnelType, Uuid};
use neutron::api::Request;
use neutron::{Notification, Objects, ResourceType, Version, lookup, topics, trunk};
use oslo::messaging::TransportUrl;

pub use netfilter::fuzzing::{dump as netfilter_dump, helper as netfilter_helper};
pub use openflow::fuzz as openflow;
pub use oslo::config::fuzz as ini;
pub use ovsdb::fuzz as ovsdb;

/// Takes `input` for a message from the broker: any cast on any topic, or the answer to a call.
pub fn rpc(input: &[u8]) -> bool {
    let (request, result) = oslo::messaging::fuzz(input);
    let mut understood = false;
    for kind in ResourceType::all() {
        if let Some(request) = &request {
            let topic = topics::pushes(kind, Version(1, 0));
            let to_host = kind == ResourceType::Port;
            understood |=
                Notification::read(&topic, to_host, &request.method, &request.args).is_ok();
        }
        if let Some(result) = &result {
            understood |= Objects::read(kind, result).is_ok();
        }
    }
    if let Some(request) = &request {
        for topic in trunk::topics() {
            understood |= Notification::read(&topic, false, &request.method, &request.args).is_ok();
        }
    }
    if let Some(result) = &result {
        let (kind, address) = (TunnelType::Vxlan, [192, 0, 2, 1].into());
        let sync = Request::TunnelSync { kind, address };
        let update = Request::UpdateDevices {
            up: Vec::new(),
            down: Vec::new(),
            refresh_tunnels: false,
        };
        let pull = Request::Trunk(trunk::Request::Pull(Vec::new()));
        let bind = Request::Trunk(trunk::Request::Bind(TrunkId(Uuid::nil()), Vec::new()));
        let network = Uuid::nil().into();
        understood |= (lookup::subnets(network).read)(result).is_ok()
            | (lookup::agents(None).read)(result).is_ok()
            | (lookup::ports_with_address(address, None).read)(result).is_ok();
        for call in [
            sync,
            update,
            pull,
            bind,
            Request::HostMacs,
            Request::OwnHostMac,
        ] {
            understood |= call.read_reply(result).is_ok();
        }
    }
    understood
}

/// Takes `input` for a frame that a guest sent as IGMP or MLD.
pub fn membership(input: &[u8]) -> bool {
    let frame = openflow::MembershipFrame::read(input);
    frame.is_some_and(|frame| frame.records().is_some_and(|records| !records.is_empty()))
}

/// Takes `input` for a frame that the switch copies for a diagnosis: a probe, a DHCP server's
/// answer, or anything that a filter dropped.
pub fn copied_frame(input: &[u8]) -> bool {
    let headers = packets::Headers::read(input);
    assert!((headers.iter()).all(|it| !it.to_string().contains(char::is_control)));
    packets::read_dhcp_id(input);
    packets::read_path_probe(input).is_some() || headers.is_some()
}

pub fn transport_url(input: &[u8]) -> bool {
    let Ok(url) = String::from_utf8_lossy(input).parse::<TransportUrl>() else {
        return false;
    };
    assert!(url.hosts().iter().all(|host| host.port != 0));
    assert!(url.to_string().contains(":****@"));
    true
}

/// A libFuzzer target under cargo-fuzz. Otherwise a program that replays the files it is given.
#[macro_export]
macro_rules! target {
    ($body:path) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            $body(input);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                $body(&std::fs::read(path)?);
            }
            Ok(())
        }
    };
}

#[cfg(test)]
mod tests;
