//! Every option's value as the agent would take it, with secrets masked.

use blake2::{Blake2s256, Digest};
use oslo::config::{Kind, Setting, Value};
use oslo::messaging::TransportUrl;
use serde_json::json;

use super::bus;
use super::options::{self, Declared};
use super::reader::Reader;

const MASK: &str = "****";

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Resolved {
    /// `section.option`
    pub key: String,
    pub value: serde_json::Value,
    pub origin: String,
    /// Tells apart two values whose secrets are masked.
    digest: [u8; 32],
}

pub(super) fn resolve(mut written: Reader) -> Vec<Resolved> {
    bus::url(&mut written);
    let resolved = options::ALL.iter().filter_map(|option| {
        let setting = written.setting(option)?;
        Some(Resolved {
            key: option.key(),
            value: shown(option, setting),
            origin: setting.origin.to_string(),
            digest: Blake2s256::digest(format!("{:?}", setting.value)).into(),
        })
    });
    resolved.collect()
}

/// The options that both have, with other values.
pub fn differences<'a>(
    one: &'a [Resolved],
    other: &'a [Resolved],
) -> impl Iterator<Item = (&'a Resolved, &'a Resolved)> {
    one.iter().filter_map(|it| {
        let differs = |same: &&Resolved| same.key == it.key && same.digest != it.digest;
        Some((it, other.iter().find(differs)?))
    })
}

fn shown(option: &Declared, setting: &Setting) -> serde_json::Value {
    // An indented line continues the value above it, and may well be a password's.
    let first_line = |text: &str| match text.split_once('\n') {
        Some((first, _)) => format!("{first}\n{MASK}"),
        None => text.to_owned(),
    };
    match &setting.value {
        Value::Text(url) if option.spec.kind == Kind::Secret && !url.contains('\n') => {
            json!(
                url.parse::<TransportUrl>()
                    .map_or(MASK.into(), |url| url.to_string())
            )
        }
        _ if setting.secret => json!(MASK),
        Value::Unset => json!(null),
        Value::Text(text) => json!(first_line(text)),
        Value::Bool(on) => json!(on),
        Value::Integer(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::List(_) | Value::Dict(_) if has_swallowed_a_line(&setting.value) => json!(MASK),
        Value::List(items) => json!(items),
        Value::Dict(pairs) => json!(pairs),
    }
}

fn has_swallowed_a_line(value: &Value) -> bool {
    let is_suspect = |text: &String| text.contains(['\n', '=']) || text.contains("://");
    match value {
        Value::List(items) => items.iter().any(is_suspect),
        Value::Dict(pairs) => pairs.keys().chain(pairs.values()).any(is_suspect),
        _ => false,
    }
}
