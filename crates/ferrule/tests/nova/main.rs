//! A guest's life under the real Nova, libvirt and QEMU. See docs/dev/nova.md.

mod life;
mod scene;
mod services;
mod traffic;

use lab::{Cloud, Test};

fn main() -> std::process::ExitCode {
    type Body = fn(&Cloud, &str) -> anyhow::Result<()>;
    let bodies: [(_, Body); 3] = [
        (
            "a_guest_needs_no_other_agent",
            services::a_guest_needs_no_other_agent,
        ),
        ("a_port_follows_its_guest", life::a_port_follows_its_guest),
        (
            "a_guest_visits_a_stock_host",
            life::a_guest_visits_a_stock_host,
        ),
    ];
    let mut tests = Vec::new();
    for (name, body) in bodies {
        for firewall in ["openvswitch", "iptables_hybrid"] {
            // Beside another's emulator, a test would measure the wait for the processor.
            let test = Test::exclusive(move |cloud| body(cloud, firewall));
            tests.push(test.named(format!("{name}::{firewall}")));
        }
    }
    lab::run_tests(env!("CARGO_BIN_EXE_ferrule"), tests)
}
