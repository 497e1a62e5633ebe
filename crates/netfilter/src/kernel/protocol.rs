//! What the agent and its privileged helper say: one line of JSON in, one out.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};

use crate::{
    BridgedPacket, ConnectionCounts, Device, DroppedPacket, Edit, Error, GuestRules, RuleTrace,
    Snapshot, SweepSummary,
};

const LONGEST_MESSAGE: usize = 64 << 20;
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub(crate) enum Request<'a> {
    Open {
        version: String,
        needs_ipset: bool,
    },
    Read,
    Apply(Cow<'a, [Edit]>),
    Sweep {
        afresh: bool,
    },
    SendProbes,
    RemoveCopies,
    /// In place of `Open`, for a helper that is only asked questions.
    OpenForQuestions {
        version: String,
    },
    Ask(Question),
}

/// None names a rule to write: the copies that following needs are made from the ports' own rules.
#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Trace(Vec<BridgedPacket>),
    Guests,
    Follow(bool),
    DroppedPackets,
    LoggedPackets,
    Connections(Vec<(u16, IpAddr)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Rules(Box<Snapshot>),
    Swept(Option<SweepSummary>),
    Traces(Vec<RuleTrace>),
    Guests(BTreeMap<Device, GuestRules>),
    Dropped(Vec<DroppedPacket>),
    Logged(Vec<crate::LoggedPacket>),
    Counts(ConnectionCounts),
}

pub(crate) type Reply = Result<Answer, Error>;

pub(crate) async fn send(
    output: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    output.write_all(&line).await?;
    output.flush().await
}

pub(crate) fn lines<R: AsyncRead>(input: R) -> FramedRead<R, LinesCodec> {
    FramedRead::new(input, LinesCodec::new_with_max_length(LONGEST_MESSAGE - 1))
}

/// `None` at the end of the input.
pub(crate) async fn receive<T: DeserializeOwned>(
    lines: &mut FramedRead<impl AsyncRead + Unpin, LinesCodec>,
) -> io::Result<Option<T>> {
    let line = lines.try_next().await.map_err(|error| match error {
        LinesCodecError::Io(cause) => cause,
        LinesCodecError::MaxLineLengthExceeded => io::Error::other("a message has 64 MiB or more"),
    })?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_message_is_refused() {
        let mut endless = lines(tokio::io::repeat(b' '));
        let error = receive::<Reply>(&mut endless).await.unwrap_err();
        assert!(error.to_string().contains("64 MiB"), "{error}");
    }

    #[test]
    fn names_are_checked_as_they_arrive() {
        let accepts = |edit: &str| {
            serde_json::from_str::<Request>(&format!(r#"{{"Apply": [{edit}]}}"#)).is_ok()
        };
        let delete = |table, name| {
            format!(r#"{{"Delete": {{"family": "V4", "table": "{table}", "name": "{name}"}}}}"#)
        };
        assert!(accepts(&delete("Filter", "i1")));
        assert!(!accepts(&delete("Filter", r"i1\n-F")));
        assert!(!accepts(&delete("Mangle", "i1")));
        assert!(!accepts(r#"{"Destroy": "blocklist"}"#));
    }
}
