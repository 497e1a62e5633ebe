//! The file of saved facts: a line with the format and a checksum, then a line with the facts.

use std::time::{Duration, SystemTime};

use blake2::{Blake2s256, Digest};
use data_encoding::HEXLOWER;
use neutron::Snapshot;
use serde::{Deserialize, Serialize};

use agent::SavedFacts;

/// Raise it when an older release could misread the file in a way that opens a port.
const FORMAT: u64 = 1;
/// A clock is often set a little after a boot.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has format {0}, and this release reads only format {FORMAT}")]
    Newer(u64),
    #[error("it is dated in the future, so its age is unknown")]
    Future,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
    #[serde(default)]
    checksum: String,
}

#[derive(Serialize, Deserialize)]
struct Body {
    host: String,
    system_id: Option<String>,
    /// When the facts were last known to be the server's, in seconds since 1970.
    current_at: u64,
    facts: Snapshot,
}

fn checksum(body: &[u8]) -> String {
    HEXLOWER.encode(&Blake2s256::digest(body))
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
}

pub(super) fn write(facts: SavedFacts, now: SystemTime) -> serde_json::Result<Vec<u8>> {
    let mut body = serde_json::to_vec(&Body {
        host: facts.host,
        system_id: facts.system_id,
        current_at: since_1970(now).saturating_sub(facts.age).as_secs(),
        facts: facts.snapshot,
    })?;
    body.push(b'\n');
    let mut file = serde_json::to_vec(&Header {
        format: FORMAT,
        checksum: checksum(&body),
    })?;
    file.push(b'\n');
    file.append(&mut body);
    Ok(file)
}

pub(super) fn read(file: &[u8], now: SystemTime) -> Result<SavedFacts, Unusable> {
    let damaged = |error: serde_json::Error| Unusable::Damaged(error.to_string());
    let mut lines = file.splitn(2, |&byte| byte == b'\n');
    let (header, body) = (lines.next().unwrap_or(&[]), lines.next().unwrap_or(&[]));
    let header: Header = serde_json::from_slice(header).map_err(damaged)?;
    if header.format > FORMAT {
        return Err(Unusable::Newer(header.format));
    }
    if header.format == 0 || header.checksum != checksum(body) {
        return Err(Unusable::Damaged("its checksum is wrong".into()));
    }
    let body: Body = serde_json::from_slice(body).map_err(damaged)?;
    let (now, current_at) = (since_1970(now), Duration::from_secs(body.current_at));
    if current_at > now + CLOCK_SLACK {
        return Err(Unusable::Future);
    }
    Ok(SavedFacts {
        host: body.host,
        system_id: body.system_id,
        age: now.saturating_sub(current_at),
        snapshot: body.facts,
    })
}
