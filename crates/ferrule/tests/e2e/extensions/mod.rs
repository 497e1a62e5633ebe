//! The extensions that serve guests, log their traffic or copy it.

mod calls;
mod dhcp;
mod dns;
mod local_ip;
mod log;
mod metadata;
mod offload;
mod services;
mod smart_nic;
mod taas;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        taas::tests(),
        services::tests(),
        dhcp::tests(),
        dns::tests(),
        log::tests(),
        metadata::tests(),
        local_ip::tests(),
        offload::tests(),
        smart_nic::tests(),
    ];
    topics.into_iter().flatten().collect()
}
