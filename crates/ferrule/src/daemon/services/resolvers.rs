//! Asking the upstream resolvers.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{SinkExt, StreamExt};
use hickory_proto::op::{Header, Message, MessageType, Query, ResponseCode};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::outage::Outage;
use crate::settings;

/// A resolver that is silent for this long is joined by the next. Guests give up after 2 to 5 s.
const HEAD_START: Duration = Duration::from_millis(500);
/// One that answered in the place of a silent one goes first for this long.
const STANDING_IN: Duration = Duration::from_secs(30);
const LONGEST_DATAGRAM: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

pub(super) struct Resolvers {
    all: Vec<(SocketAddr, Outage)>,
    timeout: Duration,
    /// The one that is asked first, and since when.
    stand_in: Mutex<Option<(usize, Instant)>>,
    sockets: Arc<Semaphore>,
}

impl Resolvers {
    pub fn new(settings: &settings::Resolvers, sockets: Arc<Semaphore>) -> Self {
        let watched = |&it| (it, Outage::of(format!("The resolver at {it}")));
        Self {
            all: settings.addresses.iter().map(watched).collect(),
            timeout: settings.timeout,
            stand_in: Mutex::default(),
            sockets,
        }
    }

    fn stand_in(&self) -> MutexGuard<'_, Option<(usize, Instant)>> {
        self.stand_in.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first useful answer, or else the last that tells of a failure.
    pub async fn ask(
        &self,
        query: &Message,
        transport: Transport,
    ) -> Option<(ResponseCode, Vec<u8>)> {
        let stand_in = self
            .stand_in()
            .filter(|(_, since)| since.elapsed() < STANDING_IN);
        let (first, count) = (stand_in.map_or(0, |(index, _)| index), self.all.len());
        let mut untried = (first..first + count).map(|it| it % count).peekable();
        let mut asked = FuturesUnordered::new();
        let mut last = None;
        loop {
            let ask = |index| async move { (index, self.ask_one(index, query, transport).await) };
            asked.extend(untried.next().map(ask));
            let (index, outcome) = tokio::select! {
                outcome = asked.next() => match outcome {
                    Some(outcome) => outcome,
                    None => return last,
                },
                () = sleep(HEAD_START), if untried.peek().is_some() => continue,
            };
            match outcome {
                Some((ResponseCode::ServFail | ResponseCode::Refused, _)) => last = outcome,
                Some(_) => {
                    // One name that fails says nothing against a resolver.
                    if index != first && last.is_none() {
                        *self.stand_in() = Some((index, Instant::now()));
                    }
                    return outcome;
                }
                None => {}
            }
        }
    }

    async fn ask_one(
        &self,
        index: usize,
        query: &Message,
        transport: Transport,
    ) -> Option<(ResponseCode, Vec<u8>)> {
        let (address, outage) = &self.all[index];
        let exchange = async {
            let _socket = self.sockets.acquire().await.map_err(io::Error::other)?;
            match transport {
                Transport::Udp => over_udp(*address, query).await,
                Transport::Tcp => over_tcp(*address, query).await,
            }
        };
        let outcome = timeout(self.timeout, exchange).await;
        let outcome = outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outage.note(outcome.as_ref().err().map(|it| it as _));
        outcome.ok()
    }
}

/// Each query has a port of its own, which hears only from its resolver.
async fn over_udp(resolver: SocketAddr, query: &Message) -> io::Result<(ResponseCode, Vec<u8>)> {
    let any: SocketAddr = match resolver {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    };
    let socket = UdpSocket::bind(any).await?;
    socket.connect(resolver).await?;
    socket
        .send(&query.to_vec().map_err(io::Error::other)?)
        .await?;
    loop {
        let mut answer = Vec::with_capacity(LONGEST_DATAGRAM);
        socket.recv_buf(&mut answer).await?;
        if let Some(code) = code_if_answer(query, &answer) {
            return Ok((code, answer));
        }
    }
}

async fn over_tcp(resolver: SocketAddr, query: &Message) -> io::Result<(ResponseCode, Vec<u8>)> {
    let stream = TcpStream::connect(resolver).await?;
    // Otherwise each query would keep one of the host's ports for a minute.
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    let mut messages = framed(stream);
    let written = query.to_vec().map_err(io::Error::other)?;
    messages.send(hyper::body::Bytes::from(written)).await?;
    let answer = messages
        .next()
        .await
        .ok_or(io::ErrorKind::UnexpectedEof)??;
    let code = code_if_answer(query, &answer).ok_or(io::ErrorKind::InvalidData)?;
    Ok((code, answer.into()))
}

/// DNS messages on a stream.
pub(super) fn framed<S: AsyncRead + AsyncWrite>(stream: S) -> Framed<S, LengthDelimitedCodec> {
    let mut codec = LengthDelimitedCodec::builder();
    codec.length_field_type::<u16>().new_framed(stream)
}

/// Its records are not read, so that one of an unusual form reaches the guest as it is.
fn code_if_answer(query: &Message, answer: &[u8]) -> Option<ResponseCode> {
    let mut decoder = BinDecoder::new(answer);
    let header = Header::read(&mut decoder).ok()?;
    let question = Query::read(&mut decoder).ok()?;
    let is_answer = header.message_type == MessageType::Response
        && (header.id, header.op_code) == (query.id, query.op_code)
        && header.counts.queries == 1
        && query.queries == [question];
    is_answer.then_some(header.response_code)
}
