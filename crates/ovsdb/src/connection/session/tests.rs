//! Servers that are silent, slow or mad, in virtual time.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::DuplexStream;

use super::*;
use crate::{Client, Updates};

const TIMEOUT: Duration = Duration::from_secs(10);

struct Server(DuplexStream, Framer);

impl Server {
    async fn read(&mut self) -> Value {
        loop {
            if let Some(message) = self.1.next().unwrap() {
                return serde_json::from_slice(message).unwrap();
            }
            self.1.push(&[self.0.read_u8().await.unwrap()]);
        }
    }

    async fn write(&mut self, message: Value) {
        self.0
            .write_all(message.to_string().as_bytes())
            .await
            .unwrap();
    }

    async fn answer(&mut self, method: &str, result: Value) {
        let request = self.read().await;
        assert_eq!(request["method"], method);
        (self.write(json!({"id": request["id"], "result": result, "error": null}))).await;
    }
}

async fn connect() -> (Client, Updates, Server) {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let (client, mut updates) = Client::over(Box::new(ours), TIMEOUT, None);
    let mut server = Server(theirs, Framer::default());
    server.answer("monitor_cond", json!({})).await;
    assert!(matches!(updates.next().await, Ok(Event::Update(u)) if u.is_snapshot));
    (client, updates, server)
}

#[tokio::test(start_paused = true)]
async fn an_echo_is_answered() {
    let (_client, _updates, mut server) = connect().await;
    (server.write(json!({"id": "e", "method": "echo", "params": [7]}))).await;
    assert_eq!(
        server.read().await,
        json!({"id": "e", "result": [7], "error": null})
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_is_probed_and_then_given_up() {
    let (_client, mut updates, mut server) = connect().await;
    let start = Instant::now();
    server.answer("echo", json!([])).await;
    assert!(matches!(updates.next().await, Err(Error::Timeout(_))));
    assert_eq!(start.elapsed(), 3 * TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_transaction_ends_even_a_talkative_connection() {
    let (client, mut updates, mut server) = connect().await;
    let start = Instant::now();
    client.submit(Transaction::default());
    sleep(TIMEOUT / 2).await;
    (server.write(json!({"id": "e", "method": "echo", "params": []}))).await;
    assert!(matches!(updates.next().await, Err(Error::Timeout(_))));
    assert_eq!(start.elapsed(), TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn a_slow_application_is_not_held_against_the_server() {
    let (client, mut updates, mut server) = connect().await;
    client.submit(Transaction::default());
    for _ in 0..100 {
        (server.write(json!({"id": null, "method": "update2", "params": [null, {}]}))).await;
    }
    sleep(5 * TIMEOUT).await;
    for _ in 0..100 {
        assert!(matches!(updates.next().await, Ok(Event::Update(_))));
    }
    sleep(TIMEOUT / 2).await;
    server.answer("transact", json!([])).await;
    assert!(matches!(updates.next().await, Ok(Event::Done(Ok(())))));
}

#[tokio::test(start_paused = true)]
async fn too_many_transactions_end_the_connection() {
    let (client, mut updates, _server) = connect().await;
    (0..5000).for_each(|_| client.submit(Transaction::default()));
    assert!(matches!(updates.next().await, Err(Error::Overloaded)));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_updates_hangs_up() {
    let (_client, updates, mut server) = connect().await;
    drop(updates);
    assert_eq!(server.0.read(&mut [0]).await.unwrap(), 0);
}

#[test]
fn unread_echoes_do_not_pile_up() {
    let mut session = Session::new(mpsc::channel(1).0, TIMEOUT);
    let echo = json!({"id": 1, "method": "echo", "params": ["x".repeat(100_000)]}).to_string();
    for _ in 0..20 {
        session.receive(echo.as_bytes()).unwrap();
    }
    assert!(session.unsent.len() < MAX_ECHO_BACKLOG + echo.len());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_buffers_is_flushed() {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let buffering = tokio::io::BufWriter::new(ours);
    let (_client, mut updates) = Client::over(Box::new(buffering), TIMEOUT, None);
    let mut server = Server(theirs, Framer::default());
    server.answer("monitor_cond", json!({})).await;
    assert!(matches!(updates.next().await, Ok(Event::Update(_))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_message_never_passes_for_an_outcome(at in any::<prop::sample::Index>(), byte: u8) {
        let row = json!({"modify": {"tag": 1, "other_config": ["map", [["a", "b"]]]}});
        let tables = json!({"Port": {uuid::Uuid::nil().to_string(): row}});
        let message = json!({"id": null, "method": "update2", "params": [null, tables]});
        let mut bytes = message.to_string().into_bytes();
        *at.get_mut(&mut bytes) = byte;
        let event = Session::new(mpsc::channel(1).0, TIMEOUT).receive(&bytes);
        prop_assert!(matches!(event, Ok(None | Some(Event::Update(_))) | Err(Error::Protocol(_))));
    }
}
