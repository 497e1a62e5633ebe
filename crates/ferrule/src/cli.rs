//! The command line.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::diagnosis::Traffic;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::admin::protocol::{LONGEST_PAUSE, TraceRequest};
use crate::commands::{self, CaptureArgs, ChangesArgs, Ranking};
use crate::settings::ConfigArgs;
use crate::settings::options::PROGRAM;
use crate::vswitchd;

/// OpenStack Neutron's Open vSwitch agent.
///
/// Exit status: 0 on success, 1 on an error, 2 on a mistake in the command line, and 3 if a
/// question's answer is no: the agent is not ready, the port is not up, the packet is dropped,
/// the check found a problem, or a reloaded option needs a restart. It is 4 if trace or
/// diagnose cannot tell.
#[derive(Parser)]
#[command(name = "ferrule", version, propagate_version = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run the agent
    Run(ConfigArgs),
    /// Show the effective settings, where each was set, and where the running agent differs
    #[command(
        after_help = "Example: ferrule config --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini"
    )]
    Config(QueryArgs),
    /// Check, changing nothing, whether this host is fit for the agent
    ///
    /// Run it as the agent's user, with the agent's files. The stock agent may be running.
    #[command(
        after_help = "Example: ferrule check --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini"
    )]
    Check {
        #[command(flatten)]
        traffic: TrafficArgs,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Show the running agent's links, what it still awaits, and the host's problems
    #[command(after_help = "Example: ferrule status --json")]
    Status(QueryArgs),
    /// List the Neutron ports on the switch
    #[command(after_help = "Example: ferrule ports --json")]
    Ports(QueryArgs),
    /// List the network segments that have a local VLAN
    #[command(after_help = "Example: ferrule networks --json")]
    Networks(QueryArgs),
    /// List the tunnels to other hosts
    #[command(after_help = "Example: ferrule tunnels --json")]
    Tunnels(QueryArgs),
    /// Say why a port is up or down, with its history, rules and flows
    #[command(after_help = "Example: ferrule explain 10.0.0.21")]
    Explain {
        /// Its id or its instance's, or the start of either; its name, device, MAC or IP address
        port: String,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// List what has changed on this host, and when. The agent need not be running
    #[command(after_help = "Example: ferrule changes --since 03:12 --port 10.0.0.21")]
    Changes(ChangesArgs),
    /// Run tcpdump on a port's device. Needs root
    #[command(after_help = "Example: ferrule capture 10.0.0.21 udp port 67 -c 10 -w dhcp.pcap")]
    Capture(CaptureArgs),
    /// Say why one port cannot reach another, by asking both hosts and probing the path between
    ///
    /// It runs on any machine that has the broker's settings. The exit status is 0 if the traffic passes, 3 if it fails, and 4 if that cannot be seen.
    #[command(
        after_help = "Example: ferrule diagnose web1 db1 tcp/5432\n         ferrule diagnose web1 dhcp"
    )]
    Diagnose {
        #[command(flatten)]
        traffic: PacketArgs,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Follow the first packet of a connection through this host's flows and iptables. Nothing is sent
    #[command(after_help = "Example: ferrule trace 10.0.0.21 10.0.0.22 tcp/22")]
    Trace {
        #[command(flatten)]
        traffic: PacketArgs,
        #[command(flatten)]
        switch: SwitchArgs,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Count what ports' filters drop, by port and reason
    #[command(after_help = "Example: ferrule drops --port 10.0.0.21 --follow")]
    Drops {
        /// Only this port's, named as for explain
        #[arg(long)]
        port: Option<String>,
        /// Show the packets' headers as they are dropped, up to 20 a second for each port
        #[arg(long, short)]
        follow: bool,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// List the ports and projects that send, receive and hold connections most
    #[command(after_help = "Example: ferrule top --by connections")]
    Top {
        #[arg(long, value_enum, default_value = "bytes")]
        by: Ranking,
        /// How many to list
        #[arg(long, short = 'n', default_value = "20")]
        count: usize,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Write one archive for a support ticket, without secrets
    #[command(after_help = "Example: ferrule bundle --output /tmp/hv1.tar.gz")]
    Bundle {
        /// A new file [default: ferrule-bundle-TIME.tar.gz]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        switch: SwitchArgs,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Show every Ferrule host's status, and name those that do not answer
    ///
    /// It runs on any machine that has the broker's settings.
    #[command(after_help = "Example: ferrule fleet --json")]
    Fleet(QueryArgs),
    /// List the agent's flows, with their tables' names and their owners
    #[command(after_help = "Example: ferrule flows --port 10.0.0.21")]
    Flows {
        /// Only those of this port, named as for explain
        #[arg(long, group = "owner")]
        port: Option<String>,
        /// Only those of this network and its ports, by an id or its start
        #[arg(long, group = "owner")]
        network: Option<String>,
        /// Only those of this security group and the members that it admits
        #[arg(long, group = "owner")]
        group: Option<String>,
        #[command(flatten)]
        query: QueryArgs,
    },
    /// Stop the running agent's repairs for a while, so that the switch can be changed by hand
    ///
    /// New ports and changes from the server are still applied. The configuration is read only for
    /// state_path, where the agent listens.
    #[command(after_help = "Example: ferrule pause 15m")]
    Pause {
        /// Such as 90s, 15m or 1h30m, up to 24h. 0 ends a pause
        #[arg(value_parser = duration)]
        duration: Duration,
        #[command(flatten)]
        config: ConfigArgs,
    },
    /// Have the running agent read its configuration again, as SIGHUP does, and say what changed
    ///
    /// Ports that it does not concern lose no packet. A bad file changes nothing. The exit status is 3 if a changed option needs a restart.
    #[command(after_help = "Example: ferrule reload --json")]
    Reload(QueryArgs),
    /// End the connections that the hybrid firewall has cut, before the stock agent takes over
    ///
    /// The stock agent accepts any packet of a tracked connection. This deletes or disables the conntrack
    /// entries that the guests' present iptables rules do not allow, and prints them. The agent does the same
    /// by itself, so this is needed only if it was killed just after a change. It needs root.
    ForgetRevoked,
    /// Write iptables for an agent that lacks the rights. The agent starts this by itself
    NetfilterHelper,
    /// Change network devices for an agent that lacks the rights. The agent starts this by itself
    HostHelper,
    /// Listen to multicast for a check or an agent that lacks the rights. Those start this by themselves
    MulticastHelper,
}

#[derive(Debug, Args)]
pub struct QueryArgs {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = "The agent's configuration")]
    pub config: ConfigArgs,
}

#[derive(Debug, Args)]
pub struct PacketArgs {
    /// A port as for explain, or the address of something else
    from: String,
    /// The same
    to: String,
    /// tcp/PORT, udp/PORT, sctp/PORT, icmp, icmp/TYPE, icmp/TYPE/CODE, arp or dhcp
    #[arg(default_value = "icmp")]
    packet: Traffic,
    /// The address that FROM sends from, if not its port's first
    #[arg(long, value_name = "ADDRESS")]
    source: Option<IpAddr>,
    /// The port that it sends from [default: 49152, or the other of DHCP's]
    #[arg(long, value_name = "NUMBER")]
    source_port: Option<u16>,
}

impl From<PacketArgs> for TraceRequest {
    fn from(args: PacketArgs) -> Self {
        Self {
            from: args.from,
            to: args.to,
            traffic: args.packet,
            source: args.source,
            source_port: args.source_port,
        }
    }
}

#[derive(Debug, Args)]
pub struct SwitchArgs {
    /// The folder of ovs-vswitchd's pid file and control socket
    #[arg(long, value_name = "DIR", env = vswitchd::RUN_DIR_VARIABLE, default_value = vswitchd::RUN_DIR)]
    pub ovs_rundir: PathBuf,
}

#[derive(Debug, Args)]
pub struct TrafficArgs {
    /// How long to listen for multicast and broadcast that no rule allows, such as 30s or 5m
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    pub listen: Duration,
    /// List the traffic that the agent would newly stop as a change, not as a problem
    #[arg(long)]
    pub accept_stopped_traffic: bool,
}

pub fn definition() -> clap::Command {
    Cli::command().mut_subcommands(|command| match command.get_name() {
        "run" => command,
        _ => command.mut_args(|arg| {
            let is_hidden = arg.is_hide_set() || ConfigArgs::is_logging_flag(arg.get_id().as_str());
            arg.hide(is_hidden)
        }),
    })
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => (text.parse::<jiff::SignedDuration>().ok())
            .and_then(|duration| duration.try_into().ok()),
    };
    duration
        .filter(|duration| *duration <= LONGEST_PAUSE && duration.subsec_nanos() == 0)
        .ok_or("give whole seconds, minutes or hours up to 24h, such as 90s, 15m or 1h30m")
}

/// Reads this process's arguments. Prints and exits on `--help`, `--version` and mistakes.
pub fn parse() -> Command {
    try_parse(std::env::args_os().collect()).unwrap_or_else(|error| {
        if error.use_stderr() && wants_json() {
            let text = error.to_string();
            let first = text.split("\n\n").next().unwrap_or_default();
            commands::print_json_error(first.trim_start_matches("error: "));
        }
        error.exit()
    })
}

fn try_parse(words: Vec<OsString>) -> Result<Command, clap::Error> {
    // `--version` prints this name. The manuals, which are named by it, keep their own.
    let definition = definition().mut_subcommands(|command| command.display_name("ferrule"));
    let matches = definition.try_get_matches_from(with_implied_run(words))?;
    Ok(Cli::from_arg_matches(&matches)?.command)
}

/// It looks at the words themselves, so that it also holds for a command line with a mistake.
pub fn wants_json() -> bool {
    let mut flags = std::env::args_os().skip(1).take_while(|word| word != "--");
    flags.any(|word| word == "--json")
}

/// Under the stock agent's name the program is `ferrule run`. That agent takes nothing but flags,
/// so a word in front of them can still choose another command.
fn with_implied_run(mut words: Vec<OsString>) -> Vec<OsString> {
    let name = words.first().and_then(|path| Path::new(path).file_name());
    let has_command = words
        .get(1)
        .is_some_and(|word| !word.as_encoded_bytes().starts_with(b"-"));
    if name.is_some_and(|name| name == PROGRAM.name) && !has_command {
        words.insert(1, "run".into());
    }
    words
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use oslo::config::Argument;

    use super::*;

    #[test]
    fn files_directories_and_flags_keep_their_order() {
        let line = "--config-file=a -d --config-dir b --nodebug --config-file c --logfile x --debug --nouse-json";
        let args = ConfigArgs::from_words(line.split(' ')).unwrap();
        let shown = args.arguments.iter().map(|argument| match argument {
            Argument::File(path) => format!("file {}", path.display()),
            Argument::Dir(path) => format!("dir {}", path.display()),
            Argument::Flag { option, text, .. } => format!("{}={text}", option.name),
        });
        assert_eq!(
            shown.collect::<Vec<_>>().join(", "),
            "file a, debug=true, dir b, debug=false, file c, log_file=x, debug=true, use_json=false"
        );
    }

    #[test]
    fn under_the_stock_agents_name_run_is_implied() {
        for (line, wanted) in [
            (
                "/opt/neutron-openvswitch-agent",
                "/opt/neutron-openvswitch-agent run",
            ),
            (
                "neutron-openvswitch-agent -d",
                "neutron-openvswitch-agent run -d",
            ),
            (
                "neutron-openvswitch-agent netfilter-helper",
                "neutron-openvswitch-agent netfilter-helper",
            ),
            ("ferrule -d", "ferrule -d"),
        ] {
            let words = with_implied_run(line.split(' ').map(OsString::from).collect());
            assert_eq!(words.join(" ".as_ref()), wanted);
        }
        definition().debug_assert();
    }

    #[test]
    fn a_pause_is_whole_seconds_up_to_a_day() {
        for (text, seconds) in [
            ("0", 0),
            ("45", 45),
            ("90s", 90),
            ("15m", 900),
            ("1h30m", 5400),
            ("24h", 86400),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in [
            "",
            "soon",
            "-5s",
            "500ms",
            "25h",
            "86401",
            "99999999999999999999",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    fn printed(line: &str) -> String {
        try_parse(line.split(' ').map(OsString::from).collect())
            .unwrap_err()
            .to_string()
    }

    #[test]
    fn the_version_is_ferrules_under_any_name() {
        for line in ["neutron-openvswitch-agent --version", "ferrule status -V"] {
            assert_eq!(
                printed(line),
                concat!("ferrule ", env!("CARGO_PKG_VERSION"), "\n")
            );
        }
    }

    #[test]
    fn a_querys_help_is_short_and_has_an_example_that_parses() {
        let definition = definition();
        let is_query = |it: &&clap::Command| {
            it.get_name() != "run" && it.get_arguments().any(|arg| arg.get_id() == "debug")
        };
        for name in definition
            .get_subcommands()
            .filter(is_query)
            .map(|it| it.get_name())
        {
            let help = printed(&format!("ferrule {name} --help"));
            assert!(
                !help.contains("syslog") && help.contains("--config-file"),
                "{help}"
            );
            let (_, example) = help.split_once("Example: ").expect(name);
            let line = format!(
                "{} --nouse-syslog --state-path /a --state_path /b",
                example.lines().next().unwrap()
            );
            try_parse(line.split(' ').map(OsString::from).collect()).unwrap();
        }
        assert!(printed("ferrule run --help").contains("--nouse-syslog"));
    }

    #[test]
    fn version_and_mistakes_stop_the_program() {
        let kind = |word| {
            Cli::try_parse_from(["ferrule", "run", word])
                .err()
                .unwrap()
                .kind()
        };
        assert_eq!(kind("--version"), ErrorKind::DisplayVersion);
        assert_eq!(kind("--conf"), ErrorKind::UnknownArgument);
        assert_eq!(kind("--config-file"), ErrorKind::InvalidValue);
    }
}
