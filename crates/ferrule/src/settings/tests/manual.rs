//! The manual says of each option what the code does.

use super::*;

/// Ends the help of Ferrule's own options.
const OWN: &str = "; the stock agent has no such option";

fn manual_path() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/configuration.md")
}

#[test]
fn the_manual_names_the_options_that_need_a_restart() {
    let manual = fs::read_to_string(manual_path()).unwrap();
    let (_, section) = manual.split_once("## Options that need a restart").unwrap();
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
    let (section, name) = (spec.section, spec.name);
    let meaning = match option.help.strip_suffix(OWN) {
        Some(help) => help.to_owned(),
        None => format!("{status} | {}", option.help),
    };
    format!(
        "| {section} | `{name}` | {kind} | {default} | {meaning}{} |\n",
        String::from_iter(old_names)
    )
}

#[test]
fn the_manual_lists_every_option() {
    const OWN_HEADER: &str =
        "| Section | Option | Type | Default | Meaning |\n|---|---|---|---|---|\n";
    const STOCK_HEADER: &str =
        "| Section | Option | Type | Default | Status | Meaning |\n|---|---|---|---|---|---|\n";
    let found = fs::read_to_string(manual_path()).unwrap();
    let mut wanted = found.clone();
    for (header, is_own) in [(OWN_HEADER, true), (STOCK_HEADER, false)] {
        let listed = (options::ALL.iter()).filter(|it| it.help.ends_with(OWN) == is_own);
        let rows: String = listed.map(manual_row).collect();
        wanted = with_rows(&wanted, header, &rows);
    }
    if found != wanted && std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(manual_path(), &wanted).unwrap();
    }
    assert!(
        found == wanted,
        "docs/configuration.md was out of date: UPDATE_DOCS=1 makes this test rewrite its tables"
    );
}

/// The page, with `rows` in place of those of the table that starts with `header`.
fn with_rows(page: &str, header: &str, rows: &str) -> String {
    let (before, rest) = page.split_once(header).unwrap();
    let lines = rest.split_inclusive('\n');
    let after: String = lines.skip_while(|line| line.starts_with('|')).collect();
    [before, header, rows, &after].concat()
}
