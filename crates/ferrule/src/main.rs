use std::process::ExitCode;

use agent::report::FlowFilter;
use ferrule::cli::{self, Command};
use ferrule::commands::Verdict;
use ferrule::error::Error;
use ferrule::{commands, daemon};

/// The command worked, and its answer is no.
const NO: u8 = 3;
const UNKNOWN: u8 = 4;

fn run(command: Command) -> Result<Verdict, Error> {
    let answer = match command {
        Command::Run(args) => daemon::run(&args).map(|()| true),
        Command::NetfilterHelper => daemon::run_netfilter_helper().map(|()| true),
        Command::HostHelper => daemon::run_host_helper().map(|()| true),
        Command::MulticastHelper => daemon::run_multicast_helper().map(|()| true),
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
        Command::Diagnose { traffic, query } => return commands::diagnose(&query, traffic),
        Command::Trace {
            traffic,
            switch,
            query,
        } => return commands::trace(&query, traffic, switch.ovs_rundir),
        Command::Drops {
            port,
            follow,
            query,
        } => commands::drops(&query, port, follow),
        Command::Top { by, count, query } => commands::top(&query, by, count),
        Command::Bundle {
            output,
            switch,
            query,
        } => commands::bundle(&query, output, switch.ovs_rundir),
        Command::Fleet(query) => commands::fleet(&query),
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
    Ok(if answer? {
        Verdict::Passes
    } else {
        Verdict::Fails
    })
}

fn main() -> ExitCode {
    match run(cli::parse()) {
        Ok(Verdict::Passes) => ExitCode::SUCCESS,
        Ok(Verdict::Fails) => ExitCode::from(NO),
        Ok(Verdict::Unknown) => ExitCode::from(UNKNOWN),
        Err(error) => {
            eprintln!("ferrule: {}", last_words(&error));
            if cli::wants_json() {
                commands::print_json_error(&error);
            }
            match error {
                Error::HarmfulTakeover { .. } => ExitCode::from(NO),
                _ => ExitCode::FAILURE,
            }
        }
    }
}

/// Standard error often ends up in the journal, so outside text may start no line there either.
fn last_words(error: &Error) -> String {
    match error {
        // A list of faults, which escape what they quote.
        Error::Settings(_) | Error::NotReloaded(_) | Error::HarmfulTakeover { .. } => {
            error.to_string()
        }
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
