//! Stands for Nova's `os-server-external-events` API, and keeps what Neutron sends there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::fabric::CONTROLLER_IP;
use crate::neutron::{Port, text};
use crate::process::lock;
use crate::wait::PATIENCE;

type Relay = Box<dyn Fn(Value) -> Result<Value> + Send + Sync>;

/// Neutron tells of a port only if its `device_id` is a UUID, and its owner is `compute:*`.
pub struct Notifications {
    address: SocketAddr,
    events: Mutex<Vec<Event>>,
    relay: OnceLock<Relay>,
}

#[derive(Clone)]
pub(crate) struct Event {
    pub time: SystemTime,
    pub name: String,
    port: String,
}

impl Notifications {
    /// Listens until the program ends.
    pub(crate) fn listen() -> Result<Arc<Self>> {
        let listener = TcpListener::bind((CONTROLLER_IP, 0))?;
        let shared = Arc::new(Self {
            address: listener.local_addr()?,
            events: Mutex::default(),
            relay: OnceLock::new(),
        });
        let own = shared.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if let Err(error) = own.serve(stream) {
                    eprintln!("cannot take Neutron's events for Nova: {error:#}");
                }
            }
        });
        Ok(shared)
    }

    pub(crate) fn endpoint(&self) -> String {
        format!("http://{}/v2.1", self.address)
    }

    /// Passes each request on to the real Nova.
    pub(crate) fn relay_to(&self, nova: impl Fn(Value) -> Result<Value> + Send + Sync + 'static) {
        self.relay.get_or_init(|| Box::new(nova));
    }

    /// How many `network-vif-plugged` events Nova has had for the port.
    pub fn plugged(&self, port: &Port) -> usize {
        let names = self.names(port).into_iter();
        names.filter(|name| name == "network-vif-plugged").count()
    }

    /// The port's events of every kind, oldest first.
    pub fn names(&self, port: &Port) -> Vec<String> {
        self.events(port).into_iter().map(|it| it.name).collect()
    }

    pub(crate) fn events(&self, port: &Port) -> Vec<Event> {
        let events = lock(&self.events);
        Vec::from_iter(events.iter().filter(|it| it.port == port.id).cloned())
    }

    fn serve(&self, mut stream: TcpStream) -> Result<()> {
        stream.set_read_timeout(Some(PATIENCE))?;
        let request: Value = serde_json::from_slice(&read_body(&stream)?)?;
        let mut reply = request.clone();
        for event in reply["events"].as_array_mut().context("there are none")? {
            let (time, name, port) = (SystemTime::now(), text(event, "name")?, text(event, "tag")?);
            lock(&self.events).push(Event { time, name, port });
            event["code"] = 200.into();
        }
        let (status, reply) = match self.relay.get().map_or(Ok(reply), |nova| nova(request)) {
            Ok(reply) => ("200 OK", reply.to_string()),
            // Nova refuses the events of a deleted server. Neutron logs why.
            Err(error) => ("502 Bad Gateway", format!("{error:#}")),
        };
        let (head, length) = ("Connection: close\r\nContent-Length", reply.len());
        let reply = format!("HTTP/1.1 {status}\r\n{head}: {length}\r\n\r\n{reply}");
        Ok(stream.write_all(reply.as_bytes())?)
    }
}

fn read_body(stream: &TcpStream) -> Result<Vec<u8>> {
    let (mut reader, mut length) = (BufReader::new(stream), 0);
    for line in reader.by_ref().lines() {
        let line = line?.to_lowercase();
        match line.strip_prefix("content-length:") {
            Some(value) => length = value.trim().parse()?,
            None if line.is_empty() => break,
            None => {}
        }
    }
    let mut body = vec![0; length];
    reader.read_exact(&mut body)?;
    Ok(body)
}
