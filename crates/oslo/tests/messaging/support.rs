//! The Python peer, and shorthands.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use lab::Broker;
use oslo::messaging::{Bus, Call, Error, Event, Options, Request};
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub struct Peer {
    process: Child,
    lines: mpsc::Receiver<Value>,
}

impl Peer {
    pub fn start(broker: &Broker) -> Self {
        Self::at(&broker.url())
    }

    /// The URL's query sets options of `[oslo_messaging_rabbit]`.
    pub fn at(url: &str) -> Self {
        let mut process = Command::new(lab::venv().join("bin/python"))
            .arg("-Wignore")
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/messaging/peer.py"
            ))
            .arg(url)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("Python with Neutron, from scripts/install");
        let output = BufReader::new(process.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel(16);
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                sender
                    .blocking_send(serde_json::from_str(&line).unwrap())
                    .ok();
            }
        });
        Self { process, lines }
    }

    pub fn send(&mut self, command: &str, arguments: Value) {
        let input = self.process.stdin.as_mut().unwrap();
        writeln!(input, "{}", json!([command, arguments])).unwrap();
    }

    pub async fn read(&mut self) -> Value {
        self.lines.recv().await.expect("the peer has ended")
    }

    pub async fn run(&mut self, command: &str, arguments: Value) -> Value {
        self.send(command, arguments);
        self.read().await
    }

    pub async fn serve(&mut self, topic: &str, host: &str) {
        self.run("serve", json!({"topic": topic, "host": host}))
            .await;
    }

    /// Casts `count(number=N)` for each N below `count`.
    pub async fn cast(&mut self, target: Value, count: usize) {
        self.run("cast", json!({"target": target, "count": count}))
            .await;
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub struct Events(pub mpsc::Receiver<Event>);

impl Events {
    pub async fn next(&mut self) -> Event {
        self.0.recv().await.expect("the bus has ended")
    }

    pub async fn connected(&mut self) {
        let event = self.next().await;
        assert!(matches!(event, Event::Connected), "{event:?}");
    }

    pub async fn disconnected(&mut self) {
        let event = self.next().await;
        assert!(matches!(event, Event::Disconnected), "{event:?}");
    }

    pub async fn request(&mut self) -> Request {
        match self.next().await {
            Event::Request(request) => request,
            other => panic!("{other:?} in place of a request"),
        }
    }
}

pub fn options(broker: &Broker) -> Options {
    Options {
        url: broker.url().parse().unwrap(),
        host: "rust".into(),
        reconnect_delay: Duration::from_millis(50),
        retry_interval_max: Duration::from_millis(200),
        ..Options::default()
    }
}

pub async fn connect(options: Options) -> (Bus, Events) {
    let (bus, events) = Bus::start(options);
    let mut events = Events(events);
    let outcome = tokio::time::timeout(lab::PATIENCE, events.connected()).await;
    assert!(outcome.is_ok(), "{:?}", bus.condition());
    (bus, events)
}

pub fn request<'a>(topic: &'a str, method: &'a str, args: Value) -> Call<'a> {
    Call {
        topic,
        namespace: None,
        version: "1.1",
        method,
        args,
        timeout: None,
    }
}

pub async fn call(bus: &Bus, call: Call<'_>) -> Result<Value, Error> {
    Ok(serde_json::from_str(bus.call(call).await?.get()).unwrap())
}

/// Makes a virtual host, and a user of that name. In one step, since `rabbitmqctl` is slow to start.
pub fn add_site(broker: &Broker, name: &str, password: &str) {
    let steps = format!(
        r#"Name = <<"{name}">>, All = <<".*">>, By = <<"test">>,
           ok = rabbit_auth_backend_internal:add_user(Name, <<"{password}">>, By),
           ok = rabbit_vhost:add(Name, By),
           ok = rabbit_auth_backend_internal:set_permissions(Name, Name, All, All, All, By)."#
    );
    broker.ctl(&["eval", &steps]).unwrap();
}

/// Each queue's name, followed by the given columns of `rabbitmqctl list_queues`.
pub fn queues(broker: &Broker, columns: &[&str]) -> Vec<String> {
    queues_in(broker, "/", columns)
}

pub fn queues_in(broker: &Broker, vhost: &str, columns: &[&str]) -> Vec<String> {
    let command = [&["list_queues", "--silent", "-p", vhost, "name"], columns].concat();
    let listing = broker.ctl(&command).unwrap();
    listing
        .lines()
        .map(|line| line.replace('\t', " "))
        .collect()
}

/// Waits until a bus that cannot connect says `wanted` of why not, and returns all that it says.
pub async fn complaint(bus: &Bus, wanted: &str) -> String {
    let deadline = Instant::now() + lab::PATIENCE;
    loop {
        let condition = bus.condition().unwrap_or_default();
        if condition.contains(wanted) {
            return condition;
        }
        assert!(Instant::now() < deadline, "{wanted:?} in {condition:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
