//! The forwarder's side towards guests. A resolver gets a guest's question, and nothing else of its message.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hyper::body::Bytes;
use plan::service::DnsClient;
use tokio::io::DuplexStream;
use tokio::time::timeout;

use super::resolvers::{Resolvers, Transport, framed};

const WITHOUT_EDNS: u16 = 512;
const LONGEST_DATAGRAM: u16 = 1232;
/// IPv6's and UDP's.
const HEADERS: u16 = 48;
const IDLE_CONNECTION: Duration = Duration::from_secs(10);
const OWN_NAME_SECONDS: u32 = 60;

pub(super) async fn answer_datagram(
    resolvers: &Resolvers,
    client: &DnsClient,
    query: &[u8],
) -> Option<Vec<u8>> {
    answer(resolvers, client, query, Transport::Udp).await
}

pub(super) async fn serve_stream(
    resolvers: Arc<Resolvers>,
    client: Arc<DnsClient>,
    stream: DuplexStream,
) {
    let mut messages = framed(stream);
    while let Ok(Some(Ok(query))) = timeout(IDLE_CONNECTION, messages.next()).await
        && let Some(answer) = answer(&resolvers, &client, &query, Transport::Tcp).await
        && messages.send(Bytes::from(answer)).await.is_ok()
    {}
}

/// `None` for what is no query.
async fn answer(
    resolvers: &Resolvers,
    client: &DnsClient,
    query: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok();
    let query = query.filter(|it| it.message_type == MessageType::Query)?;
    let mut own = Message::response(query.id, query.op_code);
    own.metadata = Metadata::response_from_request(&query.metadata);
    own.metadata.recursion_available = true;
    own.queries.extend(query.queries.first().cloned());
    let fits = query.max_payload().min(LONGEST_DATAGRAM);
    let fits = fits
        .min(client.mtu.saturating_sub(HEADERS))
        .max(WITHOUT_EDNS);
    own.edns = query.edns.as_ref().map(|asked| {
        let mut edns = Edns::new();
        edns.set_max_payload(fits)
            .set_dnssec_ok(asked.flags().dnssec_ok);
        edns
    });
    own.metadata.response_code = match &query.queries[..] {
        _ if query.op_code != OpCode::Query => ResponseCode::NotImp,
        [question] if !is_lookup(question) => ResponseCode::Refused,
        [question] if let Some(records) = own_records(client, question) => {
            own.answers = records;
            ResponseCode::NoError
        }
        [_] => {
            let mut forwarded = Message::query();
            forwarded.metadata.recursion_desired = query.recursion_desired;
            forwarded.metadata.checking_disabled = query.checking_disabled;
            forwarded.metadata.authentic_data = query.authentic_data;
            (forwarded.queries, forwarded.edns) = (own.queries.clone(), own.edns.clone());
            match resolvers.ask(&forwarded, transport).await {
                Some(answer) if transport == Transport::Udp && answer.len() > fits.into() => {
                    own.metadata.truncation = true;
                    ResponseCode::NoError
                }
                Some(mut answer) => {
                    *answer.first_chunk_mut()? = query.id.to_be_bytes();
                    return Some(answer);
                }
                None => ResponseCode::ServFail,
            }
        }
        _ => ResponseCode::FormErr,
    };
    own.to_vec().ok()
}

/// A resolver may trust its host with whole zones, and with what other classes tell of itself.
fn is_lookup(question: &Query) -> bool {
    question.query_class == DNSClass::IN
        && !matches!(question.query_type, RecordType::AXFR | RecordType::IXFR)
}

/// `None` unless it asks for the addresses of the guest's own name.
fn own_records(client: &DnsClient, question: &Query) -> Option<Vec<Record>> {
    let name = Name::from_ascii(format!("{}.", client.name.as_ref()?)).ok()?;
    let data = client.addresses.iter().map(|&it| RData::from(it));
    let data = data.filter(|it| it.record_type() == question.query_type);
    let record = |data| Record::from_rdata(question.name.clone(), OWN_NAME_SECONDS, data);
    let is_own = name == question.name && question.query_type.is_ip_addr();
    is_own.then(|| data.map(record).collect())
}
