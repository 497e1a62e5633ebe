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
    ("state_path", &["state-path"], &options::STATE_PATH),
];

/// The flag that turns a boolean one off.
fn negation(flag: &str, option: &Declared) -> Option<String> {
    (option.spec.kind == Kind::Bool).then(|| format!("no{flag}"))
}

impl ConfigArgs {
    /// Whether this flag matters only to the running agent. Other commands take it, so that the
    /// agent's command line can be pasted.
    pub fn is_logging_flag(name: &str) -> bool {
        let mut flags = FLAGS
            .iter()
            .filter(|it| it.2.spec != options::STATE_PATH.spec);
        flags.any(|&(flag, _, option)| {
            flag == name || negation(flag, option).as_deref() == Some(name)
        })
    }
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
        let repeatable = |name: &str| {
            let name = clap::builder::Str::from(name.to_owned());
            Arg::new(&name).long(name).action(ArgAction::Append)
        };
        let path = |name| repeatable(name).value_parser(value_parser!(PathBuf));
        let switch = |name: &str, value| repeatable(name).num_args(0).default_missing_value(value);
        let file = "Read this file. May be repeated; later files, directories and flags win";
        let dir = "Read this directory's *.conf files, sorted by name. May be repeated";
        let mut command = command
            .arg(path(CONFIG_FILE).value_name("PATH").help(file))
            .arg(path(CONFIG_DIR).value_name("DIR").help(dir));
        for &(flag, aliases, option) in FLAGS {
            let arg = match option.spec.kind {
                Kind::Bool => switch(flag, "true"),
                _ => repeatable(flag).value_name("VALUE"),
            };
            command = command.arg(arg.aliases(aliases).help(option.describe()));
            if let Some(off) = negation(flag, option) {
                command =
                    command.arg(switch(&off, "false").help(format!("The opposite of --{flag}")));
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
            for flag in std::iter::once(flag).chain(negation(flag, option).as_deref()) {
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
        let off = "--nodebug --nouse-syslog --nouse-journal --nouse-json --nowatch-log-file";
        let arguments = ConfigArgs::from_words(off.split(' ')).unwrap().arguments;
        let booleans = FLAGS.iter().filter(|it| it.2.spec.kind == Kind::Bool);
        let wanted = booleans.map(|(flag, _, option)| Argument::Flag {
            flag: format!("--no{flag}"),
            option: option.spec,
            text: "false".into(),
        });
        assert_eq!(arguments, Vec::from_iter(wanted));
        assert!(ConfigArgs::from_words(["--nolog-file"]).is_err());
    }
}
