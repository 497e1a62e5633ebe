//! Typed values.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;

use super::{Kind, trim};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// An option without a default that nothing sets, or a number set to empty text.
    Unset,
    /// Also choices, addresses and host names.
    Text(String),
    Bool(bool),
    Integer(i64),
    Float(f64),
    List(Vec<String>),
    Dict(BTreeMap<String, String>),
}

impl Value {
    /// What a reference to this value expands to. Lists and dictionaries have no usable form.
    pub(super) fn as_expansion(&self) -> Option<String> {
        Some(match self {
            Self::Unset => String::new(),
            Self::Text(text) => text.clone(),
            Self::Bool(true) => "True".to_owned(),
            Self::Bool(false) => "False".to_owned(),
            Self::Integer(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::List(_) | Self::Dict(_) => return None,
        })
    }
}

impl Kind {
    /// The error says what to write instead, and does not repeat `text`.
    pub fn parse(self, text: &str) -> Result<Value, String> {
        let as_text = || Value::Text(text.to_owned());
        match self {
            Self::Text | Self::Secret => Ok(as_text()),
            Self::Choice(choices) if choices.contains(&text) => Ok(as_text()),
            Self::Choice(choices) => Err(format!("must be one of {}", choices.join(", "))),
            Self::Bool => match text.to_ascii_lowercase().as_str() {
                "true" | "1" | "on" | "yes" => Ok(Value::Bool(true)),
                "false" | "0" | "off" | "no" => Ok(Value::Bool(false)),
                _ => Err("must be true or false".to_owned()),
            },
            Self::Integer(..) | Self::Float(..) if trim(text).is_empty() => Ok(Value::Unset),
            Self::Integer(min, max) => number(text, min, max, "whole number").map(Value::Integer),
            Self::Float(min, max) => number(text, min, max, "number").map(Value::Float),
            Self::List => Ok(Value::List(items(text))),
            Self::Dict => dictionary(text).map(Value::Dict),
            Self::Ip | Self::Host if text.parse::<IpAddr>().is_ok() => Ok(as_text()),
            Self::Ip => Err("must be one IPv4 or IPv6 address, without a prefix length".to_owned()),
            Self::Host => host_name(text).map(Value::Text).ok_or_else(|| {
                "must be an IP address, or a host name of letters, digits, hyphens and dots"
                    .to_owned()
            }),
        }
    }
}

fn number<T>(text: &str, min: T, max: T, what: &str) -> Result<T, String>
where
    T: FromStr + PartialOrd + Display + Copy,
{
    // Python allows one underscore between two digits.
    let text = text.trim();
    let is_digit = |c: char| c.is_ascii_digit();
    let well_grouped = text
        .match_indices('_')
        .all(|(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit));
    let parsed = text.replace('_', "").parse().ok();
    parsed
        .filter(|number| well_grouped && (min..=max).contains(number))
        .ok_or_else(|| format!("must be a {what} from {min} to {max}"))
}

fn items(text: &str) -> Vec<String> {
    let text = trim(text).trim_end_matches(',');
    if text.is_empty() {
        return Vec::new();
    }
    text.split(',').map(|item| trim(item).to_owned()).collect()
}

fn dictionary(text: &str) -> Result<BTreeMap<String, String>, String> {
    const SHAPE: &str = "must be key:value pairs with commas between them";
    let mut pairs = BTreeMap::new();
    let mut rest = Some(trim(text)).filter(|text| !text.is_empty());
    // A key runs to the next colon, even across commas.
    while let Some(text) = rest {
        let (key, tail) = text
            .split_once(':')
            .filter(|(key, _)| !trim(key).is_empty())
            .ok_or(SHAPE)?;
        let mut parts = tail.splitn(2, ',');
        let value = parts.next().unwrap_or_default();
        rest = parts.next();
        if pairs
            .insert(trim(key).to_owned(), trim(value).to_owned())
            .is_some()
        {
            return Err("has a key twice; keep one".to_owned());
        }
    }
    Ok(pairs)
}

fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b == b'-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    let ends_in_number = name.rsplit('.').next()?.bytes().all(|b| b.is_ascii_digit());
    (text.len() <= 253 && name.split('.').all(is_label) && !ends_in_number).then(|| name.to_owned())
}
