//! ovs-vswitchd's control socket, for the little that only it can tell. It usually needs root.

use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use agent::diagnosis::{Cause, Fate, FrameTrace, Lookup};
use serde::Deserialize;
use serde_json::json;

/// The variable that Open vSwitch's own tools read, and their default.
pub const RUN_DIR_VARIABLE: &str = "OVS_RUNDIR";
pub const RUN_DIR: &str = "/var/run/openvswitch";
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 64 << 20;
const USERSPACE_DATAPATH: &str = "netdev@ovs-netdev";

/// Its calls block.
#[derive(Clone)]
pub(crate) struct Vswitchd(pub PathBuf);

impl Vswitchd {
    pub fn from_environment() -> Self {
        Self(std::env::var_os(RUN_DIR_VARIABLE).map_or(RUN_DIR.into(), PathBuf::from))
    }

    pub fn ask(&self, command: &str, arguments: &[&str]) -> Result<String, String> {
        let failed = |cause| format!("cannot ask ovs-vswitchd in {}: {cause}", self.0.display());
        self.exchange(command, arguments).map_err(failed)
    }

    fn exchange(&self, command: &str, arguments: &[&str]) -> io::Result<String> {
        #[derive(Deserialize)]
        struct Reply {
            result: Option<String>,
            error: Option<String>,
        }
        let pid = fs::read_to_string(self.0.join("ovs-vswitchd.pid"))?;
        let pid: u32 =
            (pid.trim().parse()).map_err(|_| io::Error::other("its pid file holds no pid"))?;
        let mut stream = UnixStream::connect(self.0.join(format!("ovs-vswitchd.{pid}.ctl")))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let request = json!({"id": 0, "method": command, "params": arguments});
        stream.write_all(request.to_string().as_bytes())?;
        let answer = BufReader::new(stream.take(LONGEST_ANSWER));
        let reply = Reply::deserialize(&mut serde_json::Deserializer::from_reader(answer))?;
        (reply.result).ok_or_else(|| io::Error::other(reply.error.unwrap_or_default()))
    }

    /// The userspace datapath's conntrack entries, and their limit.
    pub fn conntrack_use(&self) -> Result<[u64; 2], String> {
        let number = |command| {
            let text = self.ask(command, &[USERSPACE_DATAPATH])?;
            (text.trim().parse()).map_err(|_| format!("{command} gave no number"))
        };
        Ok([
            number("dpctl/ct-get-nconns")?,
            number("dpctl/ct-get-maxconns")?,
        ])
    }

    /// Hands over the zone and the two addresses of each of its connections.
    pub fn each_connection(&self, mut visit: impl FnMut(u16, [IpAddr; 2])) -> Result<(), String> {
        let listing = self.ask("dpctl/dump-conntrack", &[USERSPACE_DATAPATH])?;
        let connections = listing.lines().filter_map(read_connection);
        connections.for_each(|(zone, addresses)| visit(zone, addresses));
        Ok(())
    }

    /// Corrects the traces that `NORMAL` would send another way than was assumed.
    pub fn check_learned_macs(&self, traces: &mut [FrameTrace]) {
        for trace in traces {
            for lookup in std::mem::take(&mut trace.lookups) {
                let bridge = &lookup.bridge;
                match self.ask("fdb/show", &[bridge]) {
                    Ok(table) => {
                        if let Some(port) = learned_elsewhere(&table, &lookup) {
                            let detail = format!(
                                "{bridge} has learned the addressee's MAC on port {port}, which does not lead to it"
                            );
                            let mut fault = Cause::StaleForwardingEntry.because(detail);
                            fault.advice = format!(
                                "Find what else uses that MAC. `ovs-appctl fdb/flush {bridge}` forgets it."
                            );
                            trace.fate = Fate::Dropped(fault);
                        }
                    }
                    Err(why) => trace.notes.push(format!(
                        "The MACs that {bridge} has learned are not checked: {why}."
                    )),
                }
            }
        }
    }
}

/// The lines of `fdb/show` read `PORT VLAN MAC AGE`.
fn learned_elsewhere<'a>(table: &'a str, lookup: &Lookup) -> Option<&'a str> {
    table.lines().find_map(|line| {
        let [port, vlan, mac, _] = *Vec::from_iter(line.split_whitespace()) else {
            return None;
        };
        let is_it = vlan.parse() == Ok(lookup.vlan) && mac.parse() == Ok(lookup.mac);
        let is_right = port.parse().is_ok_and(|it| lookup.ofports.contains(&it));
        (is_it && !is_right).then_some(port)
    })
}

fn read_connection(line: &str) -> Option<(u16, [IpAddr; 2])> {
    let value = |key| {
        line.split([',', '(', ')'])
            .find_map(|it| it.strip_prefix(key))
    };
    let address = |key| value(key)?.parse().ok();
    Some((
        value("zone=")?.parse().ok()?,
        [address("src=")?, address("dst=")?],
    ))
}
