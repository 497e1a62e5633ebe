//! How long the agents take to follow the activation of a migrating port's binding. The push and the
//! report are seen on each host's management interface, and flows as `ovs-ofctl monitor` prints them.

mod support;

use std::os::fd::AsRawFd;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{Agent, Cloud, Hypervisor, NetworkType, Test, wait_until};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use support::{Monitor, first_after};

const MIGRATIONS: usize = 20;
/// Lets the server finish with the last call, so that the next push is the activation's.
const REST: Duration = Duration::from_millis(700);
const MOST_FRAMES: usize = 1_000_000;

fn main() -> ExitCode {
    let tests = vec![Test::exclusive(activation)];
    lab::run_tests(env!("CARGO_BIN_EXE_ferrule"), tests)
}

/// Every frame on a host's interfaces, as text, with its time.
struct Tap(Receiver<(Instant, String)>);

impl Tap {
    fn start(host: &Hypervisor) -> Result<Self> {
        let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_CLOEXEC);
        let open = || {
            Ok(socket::socket(
                family,
                SockType::Raw,
                flags,
                SockProtocol::EthAll,
            )?)
        };
        let (socket, (sender, frames)) = (host.enter(open)?, channel());
        std::thread::spawn(move || {
            let mut frame = vec![0; 1 << 16];
            (0..MOST_FRAMES).try_for_each(|_| {
                let length =
                    socket::recv(socket.as_raw_fd(), &mut frame, MsgFlags::empty()).ok()?;
                let (now, text) = (Instant::now(), String::from_utf8_lossy(&frame[..length]));
                sender.send((now, text.into_owned())).ok()
            })
        });
        Ok(Self(frames))
    }

    fn time_of(&self, text: &str, after: Instant) -> Result<Instant> {
        first_after(&self.0, after, &[text])
    }
}

fn activation(cloud: &Cloud) -> Result<()> {
    let neutron = cloud.neutron();
    let native =
        || (cloud.host(Agent::Ferrule)).set("securitygroup", "firewall_driver", "openvswitch");
    let [one, other, third] = lab::start_all([native(), native(), native()])?;
    let network = neutron.network(NetworkType::Vxlan)?;
    let _peer = third.boot(&network)?;
    let port = one.create_port(&network)?;
    let mut guest = one.plug_dummy(&port)?;
    neutron.wait_for_status(&port, "ACTIVE")?;
    let mut ends = [(&one, Tap::start(&one)?), (&other, Tap::start(&other)?)];
    let mac = port.mac.to_string().to_lowercase();

    let mut times = [const { Vec::new() }; 3];
    for _ in 0..MIGRATIONS {
        let [(source, source_tap), (target, target_tap)] = &ends;
        let monitors = [(*source, "br-int"), (&third, "br-tun")];
        let [closing, entry] = monitors.map(|(host, bridge)| Monitor::of_flows(host, bridge));
        let (closing, entry) = (closing?, entry?);
        neutron.add_binding(&port, target.name())?;
        neutron.announce_migration(&port, target.name())?;
        let arrived = target.plug_dummy(&port)?;
        wait_until("the target to be wired", || {
            Ok(target.tag(&port)?.is_some_and(|tag| tag < 4095))
        })?;
        std::thread::sleep(REST);

        let called = Instant::now();
        neutron.activate_binding(&port, target.name())?;
        let at_source = source_tap.time_of("neutron-vo-Port", called)?;
        let at_target = target_tap.time_of("neutron-vo-Port", called)?;
        let followed = [
            closing.time_after(called, &["ADDED", "table=0"])? - at_source,
            target_tap.time_of("update_device_list", at_target)? - at_target,
            entry.time_after(called, &["ADDED", "table=20", &mac])? - at_target,
        ];
        (times.iter_mut().zip(followed)).for_each(|(times, time)| times.push(time));

        std::mem::replace(&mut guest, arrived).unplug()?;
        neutron.delete_binding(&port, source.name())?;
        neutron.finish_migration(&port, target.name())?;
        neutron.wait_for_status(&port, "ACTIVE")?;
        ends.reverse();
    }
    let steps = [
        "the source closed",
        "the target's report sent",
        "a third host's entry (through the server)",
    ];
    for (step, mut times) in steps.into_iter().zip(times) {
        times.sort();
        let (median, longest) = (times[MIGRATIONS / 2], times[MIGRATIONS - 1]);
        println!("push to {step}: median {median:.1?}, longest {longest:.1?}");
    }
    Ok(())
}
