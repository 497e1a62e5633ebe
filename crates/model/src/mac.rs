//! MACs in the spellings of Python's netaddr, which the server accepts and passes on.

pub use macaddr::MacAddr6 as MacAddr;

/// Words of hex digits that may lack leading zeros: six bytes, three or two longer words, or one.
pub fn parse_mac(text: &str) -> Result<MacAddr, String> {
    let read = || {
        let separator = text.chars().find(|c| ":-.".contains(*c)).unwrap_or(':');
        let digits = match (text.split(separator).count(), separator) {
            (6, ':' | '-') => 1..=2,
            (3, _) => 1..=4,
            (2, ':' | '-') => 5..=6,
            (1, _) => 11..=12,
            _ => return None,
        };
        text.split(separator).try_fold(0, |number: u64, word| {
            let is_hex = word.bytes().all(|byte| byte.is_ascii_hexdigit());
            let value = u64::from_str_radix(word, 16).ok()?;
            (is_hex && digits.contains(&word.len())).then(|| number << (4 * digits.end()) | value)
        })
    };
    let number = read().ok_or_else(|| format!("{text:?} is not a MAC address"))?;
    let [_, _, octets @ ..] = number.to_be_bytes();
    Ok(octets.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_server_refuses_is_not_guessed_at() {
        for text in [
            "",
            "5e:101",
            "0:0:5e-0:1:1",
            "0.0.5e.0.1.1",
            "000:0:5e:0:1:1",
            "+0:0:5e:0:1:1",
            "0::5e:0:1:1",
            "1577058561",
            "02:00:00:00:00:00:00:01",
            "é:0:5e:0:1:1",
        ] {
            assert!(parse_mac(text).is_err(), "{text}");
        }
    }
}
