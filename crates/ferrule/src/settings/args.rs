//! The command line's part of the configuration.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, value_parser};
use oslo::config::{Argument, Kind};

use super::options::{self, Declared};

/// The files, directories and flags that configure the agent, in the order given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigArgs {
    pub arguments: Vec<Argument>,
}

const CONFIG_FILE: &str = "config-file";
const CONFIG_DIR: &str = "config-dir";

/// The options that the stock agent takes as flags: the flag, its former spellings, the option.
const FLAGS: &[(&str, &[&str], &Declared)] = &[
    ("debug", &[], &options::DEBUG),
    ("log-file", &["logfile"], &options::LOG_FILE),
    ("log-dir", &["logdir"], &options::LOG_DIR),
    (
        "log-config-append",
        &["log-config", "log_config"],
        &options::LOG_CONFIG_APPEND,
    ),
    ("log-date-format", &[], &options::LOG_DATE_FORMAT),
    ("use-syslog", &[], &options::USE_SYSLOG),
    ("use-journal", &[], &options::USE_JOURNAL),
    ("use-json", &[], &options::USE_JSON),
    ("syslog-log-facility", &[], &options::SYSLOG_LOG_FACILITY),
    ("watch-log-file", &[], &options::WATCH_LOG_FILE),
    ("state_path", &[], &options::STATE_PATH),
];

/// Each boolean flag and the flag that turns it off.
const NEGATIONS: &[(&str, &str)] = &[
    ("debug", "nodebug"),
    ("use-syslog", "nouse-syslog"),
    ("use-journal", "nouse-journal"),
    ("use-json", "nouse-json"),
    ("watch-log-file", "nowatch-log-file"),
];

fn negation(flag: &str) -> Option<&'static str> {
    NEGATIONS
        .iter()
        .find(|(on, _)| *on == flag)
        .map(|(_, off)| *off)
}

#[cfg(test)]
impl ConfigArgs {
    /// What `ferrule run` makes of these words.
    pub(crate) fn from_words<'a>(
        words: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new("run").no_binary_name(true));
        Self::from_arg_matches(&command.try_get_matches_from(words)?)
    }
}

impl Args for ConfigArgs {
    fn augment_args(command: clap::Command) -> clap::Command {
        let repeatable = |name| Arg::new(name).long(name).action(ArgAction::Append);
        let path = |name| repeatable(name).value_parser(value_parser!(PathBuf));
        let switch = |name, value| repeatable(name).num_args(0).default_missing_value(value);
        let mut command =
            command
                .arg(path(CONFIG_FILE).value_name("PATH").help(
                    "Read this file. May be repeated; later files, directories and flags win",
                ))
                .arg(
                    path(CONFIG_DIR).value_name("DIR").help(
                        "Read this directory's *.conf files, sorted by name. May be repeated",
                    ),
                );
        for &(flag, aliases, option) in FLAGS {
            let arg = match option.spec.kind {
                Kind::Bool => switch(flag, "true"),
                _ => repeatable(flag).value_name("VALUE"),
            };
            command = command.arg(arg.aliases(aliases).help(option.describe()));
            if let Some(off) = negation(flag) {
                command =
                    command.arg(switch(off, "false").help(format!("The opposite of --{flag}")));
            }
        }
        command.mut_arg("debug", |debug| debug.short('d'))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

/// Each use of a flag, with its position on the command line.
fn uses<T>(matches: &ArgMatches, flag: &str) -> impl Iterator<Item = (usize, T)>
where
    T: Clone + Send + Sync + 'static,
{
    let positions = matches.indices_of(flag).into_iter().flatten();
    positions.zip(matches.get_many(flag).into_iter().flatten().cloned())
}

impl FromArgMatches for ConfigArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut placed = Vec::new();
        placed.extend(uses(matches, CONFIG_FILE).map(|(at, path)| (at, Argument::File(path))));
        placed.extend(uses(matches, CONFIG_DIR).map(|(at, path)| (at, Argument::Dir(path))));
        for &(flag, _, option) in FLAGS {
            for flag in std::iter::once(flag).chain(negation(flag)) {
                placed.extend(uses(matches, flag).map(|(at, text)| {
                    let (flag, option) = (format!("--{flag}"), option.spec);
                    (at, Argument::Flag { flag, option, text })
                }));
            }
        }
        placed.sort_by_key(|(at, _)| *at);
        Ok(Self {
            arguments: placed.into_iter().map(|(_, argument)| argument).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.arguments
            .extend(Self::from_arg_matches(matches)?.arguments);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_boolean_flag_can_be_turned_off() {
        for (flag, _, option) in FLAGS {
            let expected = (option.spec.kind == Kind::Bool).then(|| format!("no{flag}"));
            assert_eq!(negation(flag), expected.as_deref());
        }
    }
}
