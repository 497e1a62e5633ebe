//! A client of the APIs that demand Keystone's token.

use std::net::TcpStream;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ureq::http::{Method, Request};

use super::config::{self, Api, KEYSTONE, PASSWORD, USER};
use crate::fabric::CONTROLLER_IP;
use crate::http::{Http, json_of};
use crate::neutron::{PROJECT_ID, text};

/// The first versions in which a request can name its host, and search for room.
const VERSION: &str = "compute 2.74, placement 1.4";

#[derive(Clone)]
pub struct Client {
    http: Http,
    token: String,
}

/// An API listens only once it has loaded.
pub fn answers(api: &Api) -> bool {
    TcpStream::connect((CONTROLLER_IP, api.port)).is_ok()
}

impl Client {
    pub fn sign_in() -> Result<Self> {
        let user = json!({"name": USER, "password": PASSWORD, "domain": {"id": "default"}});
        let body = json!({"auth": {
            "identity": {"methods": ["password"], "password": {"user": user}},
            "scope": {"project": {"id": PROJECT_ID}},
        }});
        let request = Request::post(format!("{}/auth/tokens", KEYSTONE.url()))
            .header("Content-Type", "application/json");
        let http = Http::new();
        let reply = http.send(request.body(body.to_string().into())?)?;
        let token = reply.headers().get("X-Subject-Token");
        let token = token.context("Keystone gave no token")?.to_str()?.into();
        Ok(Self { http, token })
    }

    pub fn fill_catalogue(&self) -> Result<()> {
        for (kind, url) in config::catalogue() {
            let service = json!({"service": {"type": kind, "name": kind}});
            let id = text(&self.post(&KEYSTONE, "services", service)?["service"], "id")?;
            let endpoint = json!({"service_id": id, "interface": "public", "url": url});
            self.post(&KEYSTONE, "endpoints", json!({"endpoint": endpoint}))?;
        }
        Ok(())
    }

    pub fn get(&self, api: &Api, path: &str) -> Result<Value> {
        self.send(Method::GET, api, path, "application/json", Vec::new())
    }

    pub fn post(&self, api: &Api, path: &str, body: Value) -> Result<Value> {
        let body = body.to_string().into();
        self.send(Method::POST, api, path, "application/json", body)
    }

    pub fn delete(&self, api: &Api, path: &str) -> Result<()> {
        (self.send(Method::DELETE, api, path, "application/json", Vec::new())).map(drop)
    }

    pub fn upload(&self, api: &Api, path: &str, data: Vec<u8>) -> Result<()> {
        (self.send(Method::PUT, api, path, "application/octet-stream", data)).map(drop)
    }

    fn send(
        &self,
        verb: Method,
        api: &Api,
        path: &str,
        kind: &str,
        body: Vec<u8>,
    ) -> Result<Value> {
        let request = Request::builder()
            .method(verb)
            .uri(format!("{}/{path}", api.url()))
            .header("Content-Type", kind)
            .header("Accept", "application/json")
            .header("OpenStack-API-Version", VERSION)
            .header("X-Auth-Token", &self.token);
        json_of(&self.http.send(request.body(body)?)?)
    }
}
