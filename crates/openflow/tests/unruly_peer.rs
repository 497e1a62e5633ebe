//! The connection against peers that behave as a healthy Open vSwitch never does.

use std::time::Duration;

use openflow::{CommitError, Error, Switch, Timeouts};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const LONG: Duration = Duration::from_secs(3600);
const SHORT: Duration = Duration::from_secs(10);

const HELLO: u8 = 0;
const ERROR: u8 = 1;
const ECHO_REQUEST: u8 = 2;
const ECHO_REPLY: u8 = 3;
const FEATURES_REPLY: u8 = 6;
const PORT_STATUS: u8 = 12;
const BARRIER_REPLY: u8 = 21;

struct Peer(TcpStream);

impl Peer {
    async fn send(&mut self, kind: u8, xid: u32, body: &[u8]) {
        let len = (8 + body.len() as u16).to_be_bytes();
        let message = [&[5, kind], &len[..], &xid.to_be_bytes(), body].concat();
        self.0.write_all(&message).await.unwrap();
    }

    async fn receive(&mut self) -> (u8, u32, Vec<u8>) {
        let kind = self.0.read_u16().await.unwrap() as u8;
        let mut body = vec![0; usize::from(self.0.read_u16().await.unwrap()) - 8];
        let xid = self.0.read_u32().await.unwrap();
        self.0.read_exact(&mut body).await.unwrap();
        (kind, xid, body)
    }

    async fn introduce_itself(&mut self) {
        self.send(HELLO, 0, &[]).await;
        let _hello = self.receive().await;
        let (_, features, _) = self.receive().await;
        let _ports = self.receive().await;
        let (_, barrier, _) = self.receive().await;
        self.send(FEATURES_REPLY, features, &[0; 24]).await;
        self.send(BARRIER_REPLY, barrier, &[]).await;
    }
}

async fn dial(
    request: Duration,
    probe: Option<Duration>,
) -> (Peer, impl Future<Output = Result<Switch, Error>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).await;
    let (stream, _) = listener.accept().await.unwrap();
    let handshake = Switch::handshake(stream, Timeouts { request, probe });
    (Peer(peer.unwrap()), handshake)
}

async fn connect(request: Duration, probe: Option<Duration>) -> (Peer, Switch) {
    let (mut peer, handshake) = dial(request, probe).await;
    let (switch, ()) = tokio::join!(handshake, peer.introduce_itself());
    (peer, switch.unwrap())
}

#[tokio::test]
async fn an_address_in_use_is_refused() {
    let first = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let second = TcpListener::bind(first.local_addr().unwrap()).await;
    assert_eq!(second.unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
}

#[tokio::test]
async fn a_mute_peer_fails_the_handshake() {
    let (_peer, handshake) = dial(SHORT, None).await;
    tokio::time::pause();
    assert!(matches!(handshake.await, Err(Error::Timeout { .. })));
}

#[tokio::test]
async fn a_peer_of_another_protocol_fails_the_handshake() {
    let (mut peer, handshake) = dial(SHORT, None).await;
    peer.0.write_all(&[0; 8]).await.unwrap();
    assert!(matches!(handshake.await, Err(Error::Protocol(_))));
}

#[tokio::test]
async fn an_unanswered_request_closes_the_connection() {
    let (_peer, switch) = connect(SHORT, None).await;
    tokio::time::pause();
    let outcome = switch.commit(&[]).await;
    assert!(matches!(
        outcome,
        Err(CommitError::Failed(Error::Timeout { .. }))
    ));
    assert!(matches!(switch.closed().await, Error::Timeout { .. }));
}

#[tokio::test]
async fn an_unanswered_probe_closes_the_connection() {
    let (mut peer, switch) = connect(LONG, Some(SHORT)).await;
    tokio::time::pause();
    assert!(matches!(
        switch.dump_flows().await,
        Err(Error::Silent(SHORT))
    ));
    let (_dump, _barrier) = (peer.receive().await, peer.receive().await);
    assert_eq!(peer.receive().await.0, ECHO_REQUEST);
}

#[tokio::test]
async fn echoes_are_answered_and_news_is_ignored() {
    let (mut peer, _switch) = connect(SHORT, None).await;
    peer.send(PORT_STATUS, 0, &[0; 48]).await;
    peer.send(ECHO_REQUEST, 7, b"ping").await;
    assert_eq!(peer.receive().await, (ECHO_REPLY, 7, b"ping".to_vec()));
}

#[tokio::test]
async fn a_dump_that_never_came_is_not_an_empty_table() {
    let (mut peer, switch) = connect(SHORT, None).await;
    let skip_the_dump = async {
        let (_dump, (_, barrier, _)) = (peer.receive().await, peer.receive().await);
        peer.send(BARRIER_REPLY, barrier, &[]).await;
    };
    let (dump, ()) = tokio::join!(switch.dump_flows(), skip_the_dump);
    assert!(matches!(dump, Err(Error::Protocol(_))));
}

#[tokio::test]
async fn dropping_the_last_handle_hangs_up() {
    let (mut peer, switch) = connect(SHORT, None).await;
    drop(switch);
    let read = tokio::time::timeout(SHORT, peer.0.read(&mut [0; 8])).await;
    assert_eq!(read.unwrap().unwrap(), 0);
}

#[tokio::test]
async fn a_refused_monitor_leaves_the_connection_good() {
    let (mut peer, switch) = connect(SHORT, None).await;
    let refuse = async {
        let ((_, monitor, _), (_, barrier, _)) = (peer.receive().await, peer.receive().await);
        peer.send(ERROR, monitor, &[0, 16, 0, 5]).await;
        peer.send(BARRIER_REPLY, barrier, &[]).await;
    };
    let (watch, ()) = tokio::join!(switch.watch_flows(), refuse);
    assert!(matches!(watch, Err(Error::Refused { .. })));
    peer.send(ECHO_REQUEST, 7, b"ping").await;
    assert_eq!(peer.receive().await.0, ECHO_REPLY);
}
