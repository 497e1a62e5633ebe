//! The forwarder's side towards guests. A resolver gets a guest's question, and nothing else of its message.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use hickory_proto::op::{
    Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode,
};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::BinDecodable;
use hyper::body::Bytes;
use plan::service::DnsClient;
use tokio::io::DuplexStream;
use tokio::time::timeout;

use super::names::Names;
use super::pace::Pace;
use super::resolvers::{Resolvers, Transport, framed};

const LONGEST_QUERY: usize = 1024;
const MOST_RECORDS: u32 = 4;
const WITHOUT_EDNS: u16 = 512;
const LONGEST_DATAGRAM: u16 = 1232;
/// IPv6's and UDP's.
const HEADERS: u16 = 48;
const IDLE_CONNECTION: Duration = Duration::from_secs(10);
/// A port's name can move at any time.
const PORT_NAME_SECONDS: u32 = 0;
/// Under this domain the server gives no port a name.
const DEFAULT_DOMAIN: &str = "openstacklocal";

#[derive(Clone)]
pub(super) struct Forwarder {
    pub resolvers: Arc<Resolvers>,
    pub names: Names,
}

impl Forwarder {
    pub async fn serve(self, client: Arc<DnsClient>, pace: Arc<Pace>, stream: DuplexStream) {
        let mut messages = framed(stream);
        while let Ok(Some(Ok(query))) = timeout(IDLE_CONNECTION, messages.next()).await
            && let Some(answer) = self.answer(&client, &query, Transport::Tcp).await
            && messages.send(Bytes::from(answer)).await.is_ok()
        {
            pace.turn().await;
        }
    }

    /// `None` for what is no query.
    pub async fn answer(
        &self,
        client: &DnsClient,
        query: &[u8],
        transport: Transport,
    ) -> Option<Vec<u8>> {
        let query = read_query(query)?;
        let fits = query.max_payload().min(LONGEST_DATAGRAM);
        let fits = fits
            .min(client.mtu.saturating_sub(HEADERS))
            .max(WITHOUT_EDNS);
        let mut own = Message::response(query.id, query.op_code);
        own.metadata = Metadata::response_from_request(&query.metadata);
        own.metadata.recursion_available = true;
        own.queries.extend(query.queries.first().cloned());
        own.edns = query.edns.as_ref().map(|asked| {
            let mut edns = Edns::new();
            edns.set_max_payload(fits)
                .set_dnssec_ok(asked.flags().dnssec_ok);
            edns
        });
        let answer = match self.resolve(client, &query, &own, transport).await {
            Ok(answer) => answer,
            Err(code) => {
                own.metadata.response_code = code;
                own.to_vec().ok()?
            }
        };
        match transport == Transport::Udp && answer.len() > fits.into() {
            true => own.truncate().to_vec().ok(),
            false => Some(answer),
        }
    }

    /// `empty` is the answer without its records.
    async fn resolve(
        &self,
        client: &DnsClient,
        query: &Message,
        empty: &Message,
        transport: Transport,
    ) -> Result<Vec<u8>, ResponseCode> {
        let question = match &query.queries[..] {
            _ if query.op_code != OpCode::Query => return Err(ResponseCode::NotImp),
            [question] if is_lookup(question) => question,
            [_] => return Err(ResponseCode::Refused),
            _ => return Err(ResponseCode::FormErr),
        };
        let addresses = self.port_addresses(client, question).await;
        if let Some(addresses @ [_, ..]) = addresses.as_deref() {
            let data = addresses.iter().map(|&it| RData::from(it));
            let data = data.filter(|it| it.record_type() == question.query_type);
            let record = |data| Record::from_rdata(question.name.clone(), PORT_NAME_SECONDS, data);
            let mut answer = empty.clone();
            answer.answers = data.map(record).collect();
            return answer.to_vec().map_err(|_| ResponseCode::ServFail);
        }
        let mut forwarded = Message::query();
        forwarded.metadata.recursion_desired = query.recursion_desired;
        forwarded.metadata.checking_disabled = query.checking_disabled;
        forwarded.metadata.authentic_data = query.authentic_data;
        (forwarded.queries, forwarded.edns) = (empty.queries.clone(), empty.edns.clone());
        match self.resolvers.ask(&forwarded, transport).await {
            // The guest would remember that a name is not there, which may be a port's.
            Some((ResponseCode::NXDomain, _)) if addresses.is_none() => Err(ResponseCode::ServFail),
            Some((_, mut answer)) => {
                answer.splice(..2, query.id.to_be_bytes());
                Ok(answer)
            }
            None => Err(ResponseCode::ServFail),
        }
    }

    /// Of the ports of the guest's network that have the name. `None` if that is not known.
    async fn port_addresses(&self, client: &DnsClient, question: &Query) -> Option<Vec<IpAddr>> {
        let name = question.name.to_lowercase().to_ascii();
        let host = name.trim_end_matches('.').strip_suffix(&client.domain);
        let Some(host) = host.and_then(|it| it.strip_suffix('.')) else {
            return Some(Vec::new());
        };
        if client.name.as_deref() == Some(name.trim_end_matches('.')) {
            Some(client.addresses.clone())
        } else if let Some(address) = address_in(host) {
            Some(vec![address])
        } else if client.domain == DEFAULT_DOMAIN {
            Some(Vec::new())
        } else {
            self.names.find(client.network, host, &client.domain).await
        }
    }
}

/// Names can point at each other, so a message of many would be slow to read.
fn read_query(bytes: &[u8]) -> Option<Message> {
    let header = Header::from_bytes(bytes).ok()?;
    let counts = header.counts;
    let counts = [
        counts.queries,
        counts.answers,
        counts.authorities,
        counts.additionals,
    ];
    let is_query = header.message_type == MessageType::Query
        && bytes.len() <= LONGEST_QUERY
        && counts.into_iter().map(u32::from).sum::<u32>() <= MOST_RECORDS;
    is_query.then(|| Message::from_vec(bytes).ok())?
}

/// A resolver may trust its host with whole zones, and with what other classes tell of itself.
fn is_lookup(question: &Query) -> bool {
    question.query_class == DNSClass::IN
        && !matches!(question.query_type, RecordType::AXFR | RecordType::IXFR)
}

/// A port without a name is called after its address, as in `host-10-0-0-5`.
fn address_in(host: &str) -> Option<IpAddr> {
    let dashed = host.strip_prefix("host-")?;
    [".", ":"]
        .into_iter()
        .find_map(|mark| dashed.replace('-', mark).parse().ok())
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::Name;

    use super::*;

    #[test]
    fn a_query_of_many_names_is_not_read() {
        let mut query = Message::query();
        let question = Query::query(Name::from_ascii("example.").unwrap(), RecordType::A);
        for count in 1..=MOST_RECORDS + 1 {
            let bytes = query.add_query(question.clone()).to_vec().unwrap();
            assert_eq!(read_query(&bytes).is_some(), count <= MOST_RECORDS);
        }
    }
}
