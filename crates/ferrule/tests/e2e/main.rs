//! The agent on the real lab: Open vSwitch, RabbitMQ, Neutron and packets.

mod extensions;
mod firewall;
mod host;
mod hybrid;
mod native;
mod network;
mod nova;
mod operators;
mod qos;
mod reliability;
mod routing;
mod support;
mod tiers;
mod trunks;

fn main() -> std::process::ExitCode {
    // The longest tests come first, so that others run beside them. Those without a firewall come
    // last: they fill the default group, all of whose members a host with a firewall pulls.
    let tests = [
        reliability::tests(),
        qos::tests(),
        native::tests(),
        firewall::tests(),
        trunks::tests(),
        extensions::tests(),
        hybrid::tests(),
        nova::tests(),
        operators::tests(),
        host::tests(),
        network::tests(),
        // Its exclusive test needs both cores, and by then the other test programs have ended.
        routing::tests(),
    ];
    let tests = tiers::choose(tests.into_iter().flatten().collect());
    lab::run_tests(env!("CARGO_BIN_EXE_ferrule"), tests)
}
