use std::process::ExitCode;

use ferrule::cli::{self, Command};
use ferrule::commands::{self, Answer};
use ferrule::daemon;
use ferrule::report::FlowFilter;

/// The command worked, and its answer is no.
const NO: u8 = 3;

fn main() -> ExitCode {
    let done = |()| Answer::Yes;
    let outcome = match cli::parse() {
        Command::Run(args) => daemon::run(&args).map(done),
        Command::Config(question) => commands::config(&question),
        Command::Check { traffic, question } => commands::check(&question, &traffic),
        Command::Status(question) => commands::status(&question),
        Command::Ports(question) => commands::ports(&question),
        Command::Networks(question) => commands::networks(&question),
        Command::Tunnels(question) => commands::tunnels(&question),
        Command::Explain { port, question } => commands::explain(&question, port),
        Command::Trace {
            from,
            to,
            packet,
            ovs_rundir,
            question,
        } => commands::trace(&question, from, to, packet, &ovs_rundir),
        Command::Flows {
            port,
            network,
            group,
            question,
        } => {
            let filter = port
                .map(FlowFilter::Port)
                .or(network.map(FlowFilter::Network))
                .or(group.map(FlowFilter::Group));
            commands::flows(&question, filter.unwrap_or(FlowFilter::All))
        }
        Command::Pause { duration, config } => commands::pause(&config, duration),
        Command::ForgetRevoked => daemon::forget_revoked().map(done),
        Command::NetfilterHelper => daemon::run_helper().map(done),
    };
    match outcome {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(NO),
        Err(error) => {
            eprintln!("ferrule: {}", last_words(&error));
            ExitCode::FAILURE
        }
    }
}

/// Standard error often ends up in the journal, so outside text may start no line there either.
fn last_words(error: &daemon::Error) -> String {
    match error {
        // A list of faults, which escape what they quote.
        daemon::Error::Settings(faults) => faults.to_string(),
        other => oslo::log::escape(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fatal_error_is_one_line() {
        let refusal = ferrule::agent::Refusal::SecondAgent("a\n\x1bb".into());
        let words = last_words(&refusal.into());
        assert!(words.contains(r"(a\n\u{1b}b)"), "{words}");
    }
}
