//! Message bodies: JSON inside a JSON string, and a failure in one more.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::limits::MAX_NAME;
use super::limits::{MAX_BODY_BYTES, MAX_DEPTH, MAX_FAILURE_BYTES, nests_too_deeply};
use super::{Call, Failure, ReplyTo, Request, Route};

const VERSION: &str = "2.0";

/// Why a body was dropped. It quotes nothing, as a message may carry a token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Malformed {
    #[error("it is not an RPC message in JSON (column {0})")]
    Json(usize),
    #[error("its envelope is not of version {VERSION}")]
    Version,
    #[error("its {0} is longer than {MAX_NAME} bytes")]
    LongName(&'static str),
    #[error("it is larger than {} MiB", MAX_BODY_BYTES >> 20)]
    Size,
    #[error("it nests more than {MAX_DEPTH} deep")]
    Depth,
}

impl From<serde_json::Error> for Malformed {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error.column())
    }
}

/// One of the answers to a call; the last has `ending` set.
#[derive(Debug)]
pub(super) struct Reply {
    pub call_id: String,
    pub result: Option<Box<RawValue>>,
    pub failure: Option<Failure>,
    pub ending: bool,
}

pub(super) fn new_id() -> String {
    Uuid::new_v4().simple().to_string()
}

/// A call if there is somewhere to reply to, and otherwise a cast.
pub(super) fn encode_request(call: Call, reply_to: Option<&ReplyTo>) -> Vec<u8> {
    let mut message = admin_context();
    message["_unique_id"] = new_id().into();
    message["method"] = call.method.into();
    message["version"] = call.version.into();
    message["args"] = call.args;
    if let Some(namespace) = call.namespace {
        message["namespace"] = namespace.into();
    }
    if let Some(ReplyTo { queue, call_id }) = reply_to {
        message["_reply_q"] = queue.as_str().into();
        message["_msg_id"] = call_id.as_str().into();
        message["_timeout"] = Value::Null;
    }
    seal(&message)
}

/// Also returns the id by which a duplicate is known.
pub(super) fn decode_request(
    body: &[u8],
    topic: &str,
    route: Route,
) -> Result<(Request, Option<String>), Malformed> {
    #[derive(Deserialize)]
    struct Wire {
        method: String,
        namespace: Option<String>,
        version: Option<String>,
        args: Option<Box<RawValue>>,
        _context_request_id: Option<String>,
        _unique_id: Option<String>,
        _msg_id: Option<String>,
        _reply_q: Option<String>,
    }
    let wire: Wire = open(body)?;
    for (key, name) in [
        ("method", Some(&wire.method)),
        ("namespace", wire.namespace.as_ref()),
        ("version", wire.version.as_ref()),
        ("_msg_id", wire._msg_id.as_ref()),
        ("_reply_q", wire._reply_q.as_ref()),
    ] {
        if name.is_some_and(|name| name.len() > MAX_NAME) {
            return Err(Malformed::LongName(key));
        }
    }
    let reply_to = match (wire._reply_q, wire._msg_id) {
        (Some(queue), Some(call_id)) => Some(ReplyTo { queue, call_id }),
        _ => None,
    };
    let request = Request {
        topic: topic.into(),
        route,
        method: wire.method,
        namespace: wire.namespace,
        version: wire.version.unwrap_or_else(|| "1.0".into()),
        args: (wire.args).map_or_else(|| RawValue::from_string("{}".into()), Ok)?,
        request_id: wire._context_request_id,
        reply_to,
        is_late: false,
    };
    Ok((request, wire._unique_id))
}

pub(super) fn encode_reply(call_id: &str, outcome: Result<Value, Failure>) -> Vec<u8> {
    let (result, failure) = match outcome {
        Ok(result) => (result, None),
        Err(Failure {
            class,
            module,
            message,
        }) => {
            let message = &message[..message.floor_char_boundary(MAX_FAILURE_BYTES)];
            let failure = json!({
                "class": class, "module": module, "message": message,
                "tb": [], "args": [message], "kwargs": {},
            });
            (Value::Null, Some(failure.to_string()))
        }
    };
    seal(&json!({
        "_msg_id": call_id, "_unique_id": new_id(),
        "result": result, "failure": failure, "ending": true,
    }))
}

pub(super) fn decode_reply(body: &[u8]) -> Result<Reply, Malformed> {
    #[derive(Deserialize)]
    struct Wire {
        _msg_id: String,
        result: Option<Box<RawValue>>,
        failure: Option<String>,
        #[serde(default)]
        ending: bool,
    }
    let wire: Wire = open(body)?;
    // A failure that cannot be read is a failure all the same.
    let failure = wire.failure.map(|text| {
        serde_json::from_str(&text).unwrap_or_else(|_| Failure {
            class: "Exception".into(),
            module: "builtins".into(),
            message: "its description cannot be read".into(),
        })
    });
    Ok(Reply {
        call_id: wire._msg_id,
        result: wire.result,
        failure,
        ending: wire.ending,
    })
}

fn seal(message: &Value) -> Vec<u8> {
    let envelope = json!({"oslo.version": VERSION, "oslo.message": message.to_string()});
    envelope.to_string().into_bytes()
}

fn open<T: DeserializeOwned>(body: &[u8]) -> Result<T, Malformed> {
    #[derive(Deserialize)]
    struct Envelope {
        #[serde(rename = "oslo.version")]
        version: Option<String>,
        #[serde(rename = "oslo.message")]
        message: Option<String>,
    }
    if body.len() > MAX_BODY_BYTES {
        return Err(Malformed::Size);
    }
    if nests_too_deeply(body) {
        return Err(Malformed::Depth);
    }
    let Envelope { version, message } = serde_json::from_slice(body)?;
    match version.zip(message) {
        Some((version, _)) if version != VERSION => Err(Malformed::Version),
        Some((_, message)) if nests_too_deeply(message.as_bytes()) => Err(Malformed::Depth),
        Some((_, message)) => Ok(serde_json::from_str(&message)?),
        None => Ok(serde_json::from_slice(body)?),
    }
}

fn admin_context() -> Value {
    let now = jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M:%S%.6f");
    let Value::Object(context) = json!({
        "request_id": format!("req-{}", Uuid::new_v4()),
        "timestamp": now.to_string(),
        "roles": ["admin", "member", "reader"],
        "is_admin": true, "is_admin_project": true,
        "has_global_access": true, "can_set_project_id": true,
        "read_only": false, "show_deleted": false,
        "user": null, "user_id": null, "user_name": null, "user_domain": null,
        "project": null, "project_id": null, "project_name": null, "project_domain": null,
        "domain": null, "system_scope": null, "auth_token": null,
        "resource_uuid": null, "global_request_id": null,
        "user_identity": "- - - - - -",
    }) else {
        unreachable!("the literal is an object")
    };
    let prefixed = |(key, value)| (format!("_context_{key}"), value);
    context.into_iter().map(prefixed).collect()
}
