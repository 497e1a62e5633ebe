//! The outcome of a call to the server.

use neutron::api::Reply;

use super::job::Blame;
use crate::messages::{CallError, CallId};

pub(crate) struct Answer {
    pub id: CallId,
    pub result: Result<Reply, CallError>,
}

impl Answer {
    /// `kind` is the `Reply::try_as_*_ref` that fits the request.
    pub fn read<T>(&self, kind: fn(&Reply) -> Option<&T>) -> Result<&T, CallError> {
        let reply = self.result.as_ref().map_err(CallError::clone)?;
        kind(reply)
            .ok_or_else(|| CallError::Failed("the answer is for another kind of request".into()))
    }
}

impl CallError {
    pub(crate) fn blame(&self) -> Blame {
        match self {
            Self::Unanswered(_) | Self::TimedOut => Blame::Peer,
            Self::Failed(_) => Blame::Content,
        }
    }

    /// The server sends no failure for an answer that the broker refuses.
    pub(crate) fn advice_on_pull(&self) -> &'static str {
        match self {
            Self::TimedOut => {
                "; if the server logs \"Can not send reply\", raise RabbitMQ's max_message_size \
                 (16 MiB from version 4.0), and if it is only slow, rpc_response_timeout"
            }
            _ => "",
        }
    }
}
