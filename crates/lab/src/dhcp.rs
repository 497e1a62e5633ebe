//! A guest's DHCP clients, and messages that no client sends on demand.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use dhcproto::v4::{CLIENT_PORT, DhcpOption, Message, MessageType, SERVER_PORT};
use dhcproto::{Decodable, Encodable};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use tempfile::TempDir;

use crate::frame::{Frame, Mac};
use crate::guest::Guest;
use crate::process::Daemon;
use crate::wait::wait_for;

/// Applies udhcpc's lease and dhclient's address, and notes each event. Debian's own scripts would
/// rewrite the machine's /etc/resolv.conf.
const SCRIPT: &str = r#"#!/bin/sh -e
if [ "$1" = bound ]; then
  ip -4 address flush dev "$interface"
  ip address add "$ip/$mask" dev "$interface"
  # shellcheck disable=SC2086
  echo $staticroutes | xargs -r -n2 sh -c 'ip route replace "$0" via "$1" dev "$interface"'
fi
[ -z "$new_ip_address" ] || ip address replace "$new_ip_address/$new_subnet_mask" dev "$interface"
printf '%s\n\n' "$(env reason="${reason:-$1}")" >>"${0%/*}/events"
"#;

/// What a client told its script. `reason` says why.
pub type Event = BTreeMap<String, String>;

/// It runs until it is dropped.
pub struct Client {
    daemon: Daemon,
    dir: TempDir,
}

impl Client {
    pub fn udhcpc(guest: &Guest, args: &[&str]) -> Result<Self> {
        let own = [
            "-f",
            "-t60",
            "-T1",
            "-O",
            "staticroutes",
            "-i",
            "eth0",
            "-s",
            "script",
        ];
        Self::start(guest, "udhcpc", &[args, &own].concat(), "")
    }

    pub fn dhclient(guest: &Guest, args: &[&str]) -> Result<Self> {
        let files = [
            "-sf", "script", "-cf", "config", "-lf", "leases", "--no-pid",
        ];
        Self::start(
            guest,
            "dhclient",
            &[args, &["-d"], &files, &["eth0"]].concat(),
            "initial-interval 1; backoff-cutoff 2;",
        )
    }

    fn start(guest: &Guest, program: &str, args: &[&str], config: &str) -> Result<Self> {
        let dir = TempDir::new()?;
        let files = [
            ("script", SCRIPT),
            ("config", config),
            ("leases", ""),
            ("events", ""),
        ];
        for (name, text) in files {
            fs::write(dir.path().join(name), text)?;
        }
        fs::set_permissions(dir.path().join("script"), fs::Permissions::from_mode(0o755))?;
        let mut command = guest.command(program);
        command.args(
            args.iter()
                .map(|&word| match files.iter().any(|(name, _)| *name == word) {
                    true => dir.path().join(word),
                    false => word.into(),
                }),
        );
        let daemon = Daemon::new(program, dir.path());
        daemon.start(command)?;
        Ok(Self { daemon, dir })
    }

    /// Waits for an event that has all these values, and then forgets all events so far.
    pub fn wait_for(&self, values: &[(&str, &str)]) -> Result<Event> {
        let path = self.dir.path().join("events");
        let read = |text: &str| -> Event {
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect()
        };
        let fits = |event: &Event| {
            (values.iter()).all(|&(key, value)| event.get(key).is_some_and(|it| it == value))
        };
        let found = wait_for(&format!("a DHCP event with {values:?}"), || {
            Ok(fs::read_to_string(&path)?
                .split("\n\n")
                .map(read)
                .find(fits))
        });
        let events = fs::read_to_string(&path)?;
        self.forget_events()?;
        found.map_err(|error| error.context(format!("{}\n{events}", self.log())))
    }

    pub fn forget_events(&self) -> Result<()> {
        Ok(fs::write(self.dir.path().join("events"), "")?)
    }

    pub fn log(&self) -> String {
        self.daemon.log_text()
    }
}

/// A message from a client that has no address.
pub fn message(mac: Mac, kind: MessageType, options: &[DhcpOption]) -> Message {
    let mut message = Message::default();
    let options = options
        .iter()
        .cloned()
        .chain([DhcpOption::MessageType(kind)]);
    message
        .set_chaddr(mac.as_bytes())
        .set_opts(options.collect());
    message
}

/// The message as a broadcast.
pub fn frame(mac: Mac, message: &Message) -> Result<Frame> {
    let (from, to) = (message.ciaddr().octets(), Ipv4Addr::BROADCAST.octets());
    let mut packet = Vec::new();
    let headers = PacketBuilder::ipv4(from, to, 64).udp(CLIENT_PORT, SERVER_PORT);
    headers.write(&mut packet, &message.to_vec()?)?;
    Ok(Frame::ethernet(mac, Mac::broadcast(), 0x0800, &packet))
}

/// The server's message in a frame, if it has one.
pub fn reply_in(frame: &[u8]) -> Option<Message> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(it) if it.destination_port() == CLIENT_PORT => {
            Message::from_bytes(it.payload()).ok()
        }
        _ => None,
    }
}
