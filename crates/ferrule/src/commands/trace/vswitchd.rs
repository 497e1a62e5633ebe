//! ovs-vswitchd's control socket, and the text of its answers.

use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use plan::pipeline::COOKIE;
use serde::Deserialize;
use serde_json::json;

const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: u64 = 64 << 20;

pub(super) fn ask(run_dir: &Path, command: &str, arguments: &[&str]) -> io::Result<String> {
    #[derive(Deserialize)]
    struct Reply {
        result: Option<String>,
        error: Option<String>,
    }
    let pid = fs::read_to_string(run_dir.join("ovs-vswitchd.pid"))?;
    let pid: u32 = pid
        .trim()
        .parse()
        .map_err(|_| io::Error::other("its pid file holds no pid"))?;
    let mut stream = UnixStream::connect(run_dir.join(format!("ovs-vswitchd.{pid}.ctl")))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let request = json!({"id": 0, "method": command, "params": arguments});
    stream.write_all(request.to_string().as_bytes())?;
    let answer = BufReader::new(stream.take(LONGEST_ANSWER));
    let reply = Reply::deserialize(&mut serde_json::Deserializer::from_reader(answer))?;
    (reply.result).ok_or_else(|| io::Error::other(reply.error.unwrap_or_default()))
}

/// A port's number in the datapath, from `dpif/show`, whose lines read `NAME OFPORT/NUMBER: ...`.
pub(super) fn datapath_port(listing: &str, name: &str) -> Option<u32> {
    listing.lines().find_map(|line| {
        let numbers = line.trim_start().strip_prefix(name)?.strip_prefix(' ')?;
        numbers.split_once(':')?.0.split_once('/')?.1.parse().ok()
    })
}

/// What `ofproto/trace` printed.
#[derive(Debug, Default)]
pub(super) struct Trace {
    pub steps: Vec<Step>,
    /// The datapath's ports that the packet goes out of.
    pub outputs: Vec<u32>,
    pub enters_tunnel: bool,
}

/// A flow that the packet met.
#[derive(Debug, PartialEq)]
pub(super) struct Step {
    pub bridge: String,
    pub table: u8,
    pub priority: u16,
    pub is_the_agents: bool,
    /// Its actions include `NORMAL`.
    pub switches: bool,
    pub text: String,
}

impl Trace {
    pub fn read(text: &str) -> Self {
        let mut trace = Self::default();
        // A patch port's far side is indented, and the trace may return from it.
        let mut bridges: Vec<(usize, &str)> = Vec::new();
        for line in text.lines() {
            let content = line.trim_start();
            let depth = line.len() - content.len();
            if let Some(name) = content
                .strip_prefix("bridge(\"")
                .and_then(|it| it.strip_suffix("\")"))
            {
                bridges.retain(|(other, _)| *other < depth);
                bridges.push((depth, name));
            } else if let Some(actions) = content.strip_prefix("Datapath actions: ") {
                trace.outputs.extend(outputs(actions));
            } else if content == "NORMAL" {
                if let Some(step) = trace.steps.last_mut() {
                    step.switches = true;
                }
            } else if content.starts_with("-> output to") && content.ends_with("tunnel") {
                trace.enters_tunnel = true;
            } else if let Some((table, flow)) = content.split_once(". ")
                && let Ok(table) = table.parse()
                && let Some((_, bridge)) = bridges.iter().rfind(|(other, _)| *other <= depth)
            {
                trace.steps.push(Step {
                    bridge: (*bridge).to_owned(),
                    table,
                    priority: priority(flow).unwrap_or_default(),
                    is_the_agents: flow.ends_with(&format!("cookie {COOKIE:#x}")),
                    switches: false,
                    text: flow.split(", cookie").next().unwrap_or(flow).to_owned(),
                });
            }
        }
        trace
    }
}

fn priority(flow: &str) -> Option<u16> {
    let (_, rest) = flow.split_once("priority ")?;
    let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

/// An output is a bare number, at the top or within `clone`. Other actions' arguments are not.
fn outputs(actions: &str) -> Vec<u32> {
    let (mut outputs, mut within, mut start) = (Vec::new(), Vec::new(), 0);
    for (at, mark) in actions
        .match_indices([',', '(', ')'])
        .chain([(actions.len(), "")])
    {
        let word = &actions[start..at];
        start = at + mark.len();
        if mark == "(" {
            within.push(word);
            continue;
        }
        if within.iter().all(|action| *action == "clone") {
            outputs.extend(word.parse::<u32>());
        }
        if mark == ")" {
            within.pop();
        }
    }
    outputs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_numbers_are_outputs() {
        for (actions, wanted) in [
            ("drop", &[][..]),
            ("ct(zone=1),recirc(7)", &[]),
            ("meter(3),ct(commit,zone=1),4,pop_vlan,5", &[4, 5]),
            ("clone(tnl_push(tnl_port(6),out_port(1)),2),3", &[2, 3]),
            ("))(", &[]),
        ] {
            assert_eq!(outputs(actions), wanted, "{actions}");
        }
    }

    #[test]
    fn a_port_is_found_by_its_whole_name() {
        let listing =
            "  br-int:\n    tap10 4/9: (system)\n    tap1 3/7: (system)\n    patch 1/none: (patch)";
        let ports = ["tap1", "patch", "tap"].map(|name| datapath_port(listing, name));
        assert_eq!(ports, [Some(7), None, None]);
    }
}
