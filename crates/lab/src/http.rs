//! Requests to the controller's APIs.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ureq::http::{Request, Response};

use crate::wait::PATIENCE;

#[derive(Clone)]
pub(crate) struct Http(ureq::Agent);

impl Http {
    pub fn new() -> Self {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(0)
            .timeout_global(Some(PATIENCE));
        Self(config.build().into())
    }

    /// A reply other than 2xx is an error that holds the server's message.
    pub fn send(&self, request: Request<Vec<u8>>) -> Result<Response<String>> {
        let what = format!("{} {}", request.method(), request.uri());
        let (head, mut body) = self.0.run(request).context(what.clone())?.into_parts();
        let (status, text) = (head.status, body.read_to_string()?);
        ensure!(status.is_success(), "{what}: {status}: {text}");
        Ok(Response::from_parts(head, text))
    }
}

/// Null for an empty reply.
pub(crate) fn json_of(reply: &Response<String>) -> Result<Value> {
    match reply.body().as_str() {
        "" => Ok(Value::Null),
        text => serde_json::from_str(text).with_context(|| format!("{text:?} is not JSON")),
    }
}
