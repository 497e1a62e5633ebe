//! The body of the `ini` fuzz target.

use std::path::Path;

use super::{Config, Fallback, Kind, Neighbours, OptionSpec, files};

const fn option(section: &'static str, name: &'static str, kind: Kind) -> OptionSpec {
    OptionSpec {
        section,
        name,
        kind,
        default: Fallback::Unset,
        old_names: &[],
    }
}

const OPTIONS: &[OptionSpec] = &[
    option("DEFAULT", "a", Kind::Text),
    option("DEFAULT", "b", Kind::Text),
    option("DEFAULT", "secret", Kind::Secret),
    option("DEFAULT", "choice", Kind::Choice(&["x", "y"])),
    option("DEFAULT", "bool", Kind::Bool),
    option("s", "integer", Kind::Integer(i64::MIN, i64::MAX)),
    option("s", "float", Kind::Float(0.0, 1e9)),
    option("s", "list", Kind::List),
    option("s", "dict", Kind::Dict),
    option("s", "ip", Kind::Ip),
    option("s", "host", Kind::Host),
    OptionSpec {
        default: Fallback::Is("$b/${DEFAULT.b}"),
        old_names: &[("DEFAULT", "old")],
        ..option("s", "a", Kind::Text)
    },
];

/// Takes `input` for a file, and asks for an option of every kind. True if there is no fault.
pub fn fuzz(input: &[u8]) -> bool {
    let path = Path::new("fuzz.conf");
    let mut config = Config::new(OPTIONS, Neighbours::default(), "host");
    let text = files::decode(path, input).map_err(|fault| vec![fault]);
    let faults = match text.and_then(|text| config.add_text(path, &text)) {
        Ok(()) => Vec::from_iter(OPTIONS.iter().filter_map(|option| config.get(option).err())),
        Err(faults) => faults,
    };
    for fault in faults.iter().chain(config.notices()) {
        assert!(!fault.to_string().contains(char::is_control), "{fault:?}");
    }
    faults.is_empty()
}
