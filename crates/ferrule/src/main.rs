use std::process::ExitCode;

use agent::report::FlowFilter;
use ferrule::cli::{self, Command};
use ferrule::error::Error;
use ferrule::{commands, daemon};

/// The command worked, and its answer is no.
const NO: u8 = 3;

fn main() -> ExitCode {
    let answer = match cli::parse() {
        Command::Run(args) => daemon::run(&args).map(|()| true),
        Command::NetfilterHelper => daemon::run_netfilter_helper().map(|()| true),
        Command::HostHelper => daemon::run_host_helper().map(|()| true),
        Command::Reload(query) => commands::reload(&query),
        Command::Config(query) => commands::config(&query),
        Command::Check { traffic, query } => commands::check(&query, &traffic),
        Command::Status(query) => commands::status(&query),
        Command::Ports(query) => commands::ports(&query),
        Command::Networks(query) => commands::networks(&query),
        Command::Tunnels(query) => commands::tunnels(&query),
        Command::Explain { port, query } => commands::explain(&query, port),
        Command::Changes(args) => commands::changes(&args),
        Command::Capture(args) => commands::capture(&args),
        Command::Trace {
            from,
            to,
            packet,
            ovs_rundir,
            query,
        } => commands::trace(&query, from, to, packet, &ovs_rundir),
        Command::Flows {
            port,
            network,
            group,
            query,
        } => {
            let filter = port
                .map(FlowFilter::Port)
                .or(network.map(FlowFilter::Network))
                .or(group.map(FlowFilter::Group));
            commands::flows(&query, filter.unwrap_or(FlowFilter::All))
        }
        Command::Pause { duration, config } => commands::pause(&config, duration).map(|()| true),
        Command::ForgetRevoked => commands::forget_revoked().map(|()| true),
    };
    match answer {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(NO),
        Err(error) => {
            eprintln!("ferrule: {}", last_words(&error));
            if cli::wants_json() {
                commands::print_json_error(&error);
            }
            ExitCode::FAILURE
        }
    }
}

/// Standard error often ends up in the journal, so outside text may start no line there either.
fn last_words(error: &Error) -> String {
    match error {
        // A list of faults, which escape what they quote.
        Error::Settings(_) | Error::NotReloaded(_) => error.to_string(),
        other => oslo::log::escape(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fatal_error_is_one_line() {
        let refusal = agent::Refusal::SecondAgent("a\n\x1bb".into());
        let words = last_words(&refusal.into());
        assert!(words.contains(r"(a\n\u{1b}b)"), "{words}");
    }
}
