//! Lines and variables that look as if they set an option, but that oslo.config passes over in silence.

use std::path::Path;

use super::ini::{Section, split_assignment};
use super::spelling::{Neighbours, meant};
use super::{Environment, Fault, OptionSpec, Origin};

const MAX_NOTICES_PER_FILE: usize = 20;

pub(super) fn near_misses(
    path: &Path,
    sections: &[Section],
    options: &[OptionSpec],
    neighbours: Neighbours,
) -> Vec<Fault> {
    let mut notices = Vec::new();
    let origin = |line| Origin::Line(path.to_owned(), line);
    for section in sections {
        let meant = |key| meant(&section.name, key, options, neighbours);
        for entry in &section.entries {
            let place = (section.name.as_str(), entry.key);
            let is_read = |option: &OptionSpec| option.names().any(|name| name == place);
            if !options.iter().any(is_read)
                && let Some(option) = meant(entry.key)
            {
                // The key is all but an option's name, so it is no secret.
                let cause = if entry.key == option.name {
                    "is ignored in this section"
                } else {
                    "is no option, and is ignored"
                };
                let message = format!("{:?} {cause}; did you mean {option}?", entry.key);
                notices.push(Fault::at(origin(entry.line), message));
            }
            for (line, text) in (entry.line..).zip(&entry.lines).skip(1) {
                let option = split_assignment(text).and_then(|(key, _)| meant(key));
                if option.is_some() || (text.starts_with('[') && text.ends_with(']')) {
                    notices.push(Fault {
                        origin: origin(line),
                        option: option.map(OptionSpec::to_string),
                        message: format!(
                            "this line is indented, so it only continues the value on line {}; \
                             remove the leading white space",
                            entry.line
                        ),
                    });
                }
            }
            if notices.len() >= MAX_NOTICES_PER_FILE {
                notices.truncate(MAX_NOTICES_PER_FILE);
                return notices;
            }
        }
    }
    notices
}

pub(super) fn misspelt_variables(
    environment: &Environment,
    options: &[OptionSpec],
    neighbours: Neighbours,
) -> Vec<Fault> {
    let notice = |variable: &String| {
        let (section, name) = variable.strip_prefix("OS_")?.split_once("__")?;
        let section = super::ini::section_name(section);
        let option = meant(&section, &name.to_lowercase(), options, neighbours)?;
        let right = option.variable();
        (right != *variable).then(|| {
            let origin = Origin::Variable(variable.escape_debug().to_string());
            Fault::at(origin, format!("is ignored; did you mean {right}?"))
        })
    };
    environment.variables.keys().filter_map(notice).collect()
}
