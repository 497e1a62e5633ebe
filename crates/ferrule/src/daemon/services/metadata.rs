//! The proxy between guests and Nova's metadata service.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use model::PortId;
use plan::Service;
use plan::service::Instance;
use ring::hmac;
use tokio::io::DuplexStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::frame::{End, Guest};
use super::outage::Outage;
use crate::settings::Nova;

const PATIENCE: Duration = Duration::from_secs(32);
/// Below the time after which Apache closes an idle connection, which could cut a request.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);
const IDLE_CONNECTIONS: usize = 32;
const TRIES: usize = 3;
const LONGEST_HEAD: usize = 16 << 10;
const LONGEST_REQUEST: usize = 64 << 10;
const LONGEST_RESPONSE: usize = 4 << 20;
/// TRACE would show the guest the headers that Nova gets.
const METHODS: [Method; 5] = [
    Method::GET,
    Method::HEAD,
    Method::POST,
    Method::PUT,
    Method::DELETE,
];
/// No other of a guest's reaches Nova, which believes several about who asks.
const REQUEST_HEADERS: [HeaderName; 3] = [header::ACCEPT, header::CONTENT_TYPE, header::USER_AGENT];
const RESPONSE_HEADERS: [HeaderName; 4] = [
    header::CONTENT_TYPE,
    header::CONTENT_ENCODING,
    header::CONTENT_LENGTH,
    header::LOCATION,
];

type Body = Full<Bytes>;
type Failure = Box<dyn Error + Send + Sync>;

pub(super) struct Proxy {
    nova: Nova,
    client: Client<HttpsConnector<HttpConnector>, Body>,
    sockets: Arc<Semaphore>,
    /// When each port's requests came, within the longest window.
    requests: Mutex<BTreeMap<PortId, VecDeque<Instant>>>,
    outage: Outage,
}

impl Proxy {
    pub fn new(nova: Nova, sockets: Arc<Semaphore>) -> io::Result<Self> {
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(PATIENCE / TRIES as u32));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_CONNECTION)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .build(HttpsConnector::from((connector, nova.tls.load()?)));
        Ok(Self {
            outage: Outage::of(format!("Nova's metadata service at {}", nova.url)),
            nova,
            client,
            sockets,
            requests: Mutex::default(),
        })
    }

    pub async fn serve(self: Arc<Self>, guest: Guest, from: End, stream: DuplexStream) {
        let respond = service_fn(|request| async {
            guest.pace.turn().await;
            let outcome = self.respond(&guest, from, request).await;
            Ok::<_, Infallible>(outcome.unwrap_or_else(refusal))
        });
        let mut server = http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .half_close(true)
            .title_case_headers(true);
        server
            .header_read_timeout(PATIENCE)
            .max_buf_size(LONGEST_HEAD);
        if let Err(error) = server.serve_connection(TokioIo::new(stream), respond).await {
            tracing::debug!(
                "A metadata connection of port {} failed: {error}",
                guest.port
            );
        }
    }

    async fn respond(
        &self,
        guest: &Guest,
        from: End,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, StatusCode> {
        let (head, body) = request.into_parts();
        if !METHODS.contains(&head.method) {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let body = timeout(PATIENCE, Limited::new(body, LONGEST_REQUEST).collect()).await;
        let body = body.map_err(|_| StatusCode::REQUEST_TIMEOUT)?;
        let body = body.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?.to_bytes();
        // Looked up for each request, since a port can pass to another instance.
        let instance = guest.table.find(guest.ofport, |service| match service {
            Service::Metadata(it) if it.port == guest.port => Some(it.clone()),
            _ => None,
        });
        let instance = instance.filter(|it| it.is_sender(from.mac, from.address.ip()));
        let request = instance.and_then(|it| self.request_for(&it, from, &head, body));
        let request = request.ok_or(StatusCode::NOT_FOUND)?;
        if !self.admit(guest.port) {
            return Err(StatusCode::TOO_MANY_REQUESTS);
        }
        let (outcome, status) = match timeout(PATIENCE, self.ask_nova(request)).await {
            Ok(outcome) => (outcome, StatusCode::BAD_GATEWAY),
            Err(elapsed) => (Err(elapsed.into()), StatusCode::GATEWAY_TIMEOUT),
        };
        (self.outage).note(outcome.as_ref().err().map(|it| &**it as _));
        outcome.map_err(|_| status)
    }

    /// `None` if the port is no instance's, or the request names no path.
    fn request_for(
        &self,
        instance: &Instance,
        from: End,
        head: &Parts,
        body: Bytes,
    ) -> Option<Request<Body>> {
        let id = instance.id.as_ref()?;
        let signature = hmac::sign(&self.nova.key, id.as_bytes());
        let mut url = self.nova.url.clone().into_parts();
        url.path_and_query = Some(
            head.uri
                .path_and_query()
                .filter(|it| it.path().starts_with('/'))?
                .clone(),
        );
        let mut request = Request::builder()
            .method(&head.method)
            .uri(Uri::from_parts(url).ok()?)
            .header("X-Instance-ID", id)
            .header("X-Tenant-ID", &instance.project)
            .header(
                "X-Instance-ID-Signature",
                data_encoding::HEXLOWER.encode(signature.as_ref()),
            )
            .header("X-Forwarded-For", from.address.ip().to_string());
        request
            .headers_mut()?
            .extend(only(&REQUEST_HEADERS, &head.headers));
        request.body(body.into()).ok()
    }

    fn admit(&self, port: PortId) -> bool {
        let Some(longest) = self.nova.limits.iter().map(|it| it.window).max() else {
            return true;
        };
        let mut requests = self.requests.lock().unwrap_or_else(PoisonError::into_inner);
        requests.retain(|_, times| times.back().is_some_and(|it| it.elapsed() < longest));
        let times = requests.entry(port).or_default();
        times.drain(..times.partition_point(|it| it.elapsed() >= longest));
        let is_within = self.nova.limits.iter().all(|limit| {
            let earlier = times.partition_point(|it| it.elapsed() >= limit.window);
            times.len() - earlier < limit.requests
        });
        times.extend(is_within.then(Instant::now));
        is_within
    }

    async fn ask_nova(&self, request: Request<Body>) -> Result<Response<Body>, Failure> {
        let _socket = self.sockets.acquire().await?;
        let mut outcome = self.client.request(request.clone()).await;
        for _ in 1..TRIES {
            match &outcome {
                Err(error) if error.is_connect() || request.method().is_safe() => {
                    outcome = self.client.request(request.clone()).await;
                }
                _ => break,
            }
        }
        let (head, body) = outcome?.into_parts();
        let body = Limited::new(body, LONGEST_RESPONSE).collect().await?;
        let mut response = Response::new(body.to_bytes().into());
        *response.status_mut() = head.status;
        *response.headers_mut() = only(&RESPONSE_HEADERS, &head.headers);
        Ok(response)
    }
}

fn only(names: &[HeaderName], headers: &HeaderMap) -> HeaderMap {
    let pair = |name: &HeaderName| Some((name.clone(), headers.get(name)?.clone()));
    names.iter().filter_map(pair).collect()
}

fn refusal(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(format!("{status}\n").into());
    *response.status_mut() = status;
    response
}
