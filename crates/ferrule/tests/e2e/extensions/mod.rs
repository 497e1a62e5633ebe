//! The extensions that serve guests, log their traffic or copy it.

mod dhcp;
mod dns;
mod metadata;
mod services;
mod taas;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        taas::tests(),
        services::tests(),
        dhcp::tests(),
        dns::tests(),
        metadata::tests(),
    ];
    topics.into_iter().flatten().collect()
}
