//! The manual says of each option what the code does.

use super::*;

#[test]
fn the_manual_names_the_options_that_need_a_restart() {
    let manual = include_str!("../../../../../docs/configuration.md");
    let (_, section) = manual.split_once("## Reloading").unwrap();
    let (section, _) = section.split_once("\n## ").unwrap();
    for option in options::NEED_RESTART {
        let name = option.spec.name;
        assert!(section.contains(&format!("`{name}`")), "{name}");
    }
}

fn manual_row(option: &Declared) -> String {
    let spec = option.spec;
    let kind = match spec.kind {
        Kind::Text => "text".to_owned(),
        Kind::Secret => "secret".to_owned(),
        Kind::Choice(choices) => choices.join(", "),
        Kind::Bool => "boolean".to_owned(),
        Kind::Integer(..0, _) => "integer".to_owned(),
        Kind::Integer(min, max) if max >= i32::MAX.into() => format!("integer from {min}"),
        Kind::Integer(min, max) => format!("integer, {min} to {max}"),
        Kind::Float(min, max) => format!("number, {min} to {max}"),
        Kind::List => "list".to_owned(),
        Kind::Dict => "pairs".to_owned(),
        Kind::Ip => "address".to_owned(),
        Kind::Host => "host name".to_owned(),
    };
    let default = match spec.default {
        Fallback::Unset | Fallback::Is("") => String::new(),
        Fallback::Is(text) => format!("`{text}`"),
        Fallback::HostName => "the host's name".to_owned(),
    };
    let status = match option.support {
        Support::Works => "works",
        Support::NoEffect => "no effect",
        Support::Noticed => "notice",
        Support::Refused => "refused",
    };
    let old_names = spec
        .old_names
        .iter()
        .map(|(section, name)| format!(". Formerly `[{section}] {name}`"));
    let (section, name, help) = (spec.section, spec.name, option.help);
    format!(
        "| {section} | `{name}` | {kind} | {default} | {status} | {help}{} |\n",
        String::from_iter(old_names)
    )
}

#[test]
fn the_manual_lists_every_option() {
    const HEADER: &str =
        "| Section | Option | Type | Default | Status | Meaning |\n|---|---|---|---|---|---|\n";
    let rows: String = options::ALL.iter().map(manual_row).collect();
    assert_page_ends("configuration.md", HEADER, &rows);
}

#[test]
fn the_manual_gives_every_option_its_compatibility() {
    const START: &str = "| `[DEFAULT]` ";
    let mut rows = String::new();
    for section in options::ALL.chunk_by(|one, other| one.spec.section == other.spec.section) {
        for (status, kinds) in [
            ("works", &[Support::Works][..]),
            ("no effect", &[Support::NoEffect, Support::Noticed]),
            ("refused", &[Support::Refused]),
        ] {
            let fitting = section
                .iter()
                .filter(|option| kinds.contains(&option.support));
            let names: Vec<_> = fitting
                .map(|option| format!("`{}`", option.spec.name))
                .collect();
            if !names.is_empty() {
                rows += &format!(
                    "| `[{}]` {} | {status} | |\n",
                    section[0].spec.section,
                    names.join(", ")
                );
            }
        }
    }
    assert_page_ends("compatibility.md", START, rows.strip_prefix(START).unwrap());
}

/// All that follows the first `marker` must be `wanted`.
fn assert_page_ends(page: &str, marker: &str, wanted: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../docs")
        .join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (prose, found) = text.split_once(marker).unwrap();
    if found != wanted && std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, [prose, marker, wanted].concat()).unwrap();
    }
    assert!(
        found == wanted,
        "docs/{page} was out of date: UPDATE_DOCS=1 makes this test rewrite its table"
    );
}
