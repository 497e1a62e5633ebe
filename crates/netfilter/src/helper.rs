//! The privileged helper: one line of JSON in, one out, until its input ends.

use std::borrow::Cow;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

use crate::executor::Executor;
use crate::{Edit, Error, Snapshot, Swept};

const LONGEST_MESSAGE: u64 = 64 << 20;
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub(crate) enum Request<'a> {
    Open { version: String, needs_ipset: bool },
    Read,
    Apply(Cow<'a, [Edit]>),
    Sweep { afresh: bool },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Rules(Box<Snapshot>),
    Swept(Option<Swept>),
}

pub(crate) type Reply = Result<Answer, Error>;

/// Serves a [`crate::Client`] on standard input and output. A malformed request ends it.
pub async fn serve() -> io::Result<()> {
    let (mut input, mut output) = (BufReader::new(tokio::io::stdin()), tokio::io::stdout());
    let mut executor = Executor::default();
    while let Some(request) = receive(&mut input).await? {
        send(&mut output, &executor.execute(&request).await).await?;
    }
    Ok(())
}

pub(crate) async fn send(
    output: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    output.write_all(&line).await?;
    output.flush().await
}

/// `None` at the end of the input.
pub(crate) async fn receive<T: DeserializeOwned>(
    input: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    match input
        .take(LONGEST_MESSAGE)
        .read_until(b'\n', &mut line)
        .await?
    {
        0 => Ok(None),
        length if length as u64 == LONGEST_MESSAGE => {
            Err(io::Error::other("a message has 64 MiB or more"))
        }
        _ => Ok(Some(serde_json::from_slice(&line)?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_endless_message_is_refused() {
        let mut endless = BufReader::new(tokio::io::repeat(b' '));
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
