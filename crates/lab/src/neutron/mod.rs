//! A client of Neutron's REST API.

mod migration;
mod resources;

use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::Value;
use ureq::http::{Method, Request};

use crate::http::{Http, json_of};
pub use resources::{Network, NetworkType, Port};

/// Where the API listens, on the controller.
pub const ENDPOINT: &str = "http://192.0.2.1:9696";
/// The server checks no tokens, and gives this project whatever names no other.
pub(crate) const PROJECT_ID: &str = "fake_project_id";

/// Paths are relative to `/v2.0/`. A reply other than 2xx is an error that holds Neutron's message.
pub struct Neutron {
    http: Http,
    flat_networks: Mutex<Vec<String>>,
}

impl Neutron {
    pub(crate) fn new() -> Self {
        Self {
            http: Http::new(),
            flat_networks: Mutex::default(),
        }
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.request(Method::GET, path, String::new())
    }

    pub fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.request(Method::POST, path, body.to_string())
    }

    pub fn put(&self, path: &str, body: Value) -> Result<Value> {
        self.request(Method::PUT, path, body.to_string())
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.request(Method::DELETE, path, String::new()).map(drop)
    }

    /// The members of a collection, such as `ports?network_id=ID`.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        let reply = self.get(path)?;
        let mut members = reply.as_object().into_iter().flatten();
        let list = members.find(|(name, _)| !name.ends_with("_links"));
        list.and_then(|(_, list)| list.as_array().cloned())
            .with_context(|| format!("{path} is not a collection: {reply}"))
    }

    fn request(&self, method: Method, path: &str, body: String) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{ENDPOINT}/v2.0/{path}"))
            .header("Content-Type", "application/json")
            .body(body.into())?;
        json_of(&self.http.send(request)?)
    }
}

/// A string field of a resource.
pub(crate) fn text(resource: &Value, field: &str) -> Result<String> {
    let value = resource[field].as_str();
    Ok(value
        .with_context(|| format!("no {field} in {resource}"))?
        .to_owned())
}
