//! The `qos` extension.

pub mod dpdk;
mod flood;
pub mod kernel_rates;
mod queues;
mod rates;
mod recovery;
pub mod support;
mod takeover;

pub fn tests() -> Vec<lab::Test> {
    let topics = [
        takeover::tests(),
        rates::tests(),
        recovery::tests(),
        queues::tests(),
    ];
    topics.into_iter().flatten().collect()
}
