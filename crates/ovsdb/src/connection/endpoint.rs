//! Where ovsdb-server listens.

use std::fmt;
use std::io;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::{Error, TlsFiles};

/// `unix:PATH`, `tcp:HOST:PORT` or `ssl:HOST:PORT`, or several with commas between, which are
/// tried in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    addresses: Vec<Address>,
    tls: Option<TlsFiles>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Address {
    Unix(PathBuf),
    Tcp(String, u16),
    Tls(String, u16),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndpointError {
    #[error("{0:?} needs a host and a port from 1 to 65535, as in tcp:127.0.0.1:6640")]
    HostAndPort(String),
    #[error("{0:?} is neither unix:PATH, tcp:HOST:PORT nor ssl:HOST:PORT")]
    Unknown(String),
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Endpoint {
    /// Whether there is an `ssl:` address, which cannot be reached without [`Self::with_tls`].
    pub fn needs_tls(&self) -> bool {
        self.addresses
            .iter()
            .any(|address| matches!(address, Address::Tls(..)))
    }

    pub fn with_tls(self, files: TlsFiles) -> Self {
        Self {
            tls: Some(files),
            ..self
        }
    }

    pub(crate) async fn open(&self, timeout: Duration) -> Result<Box<dyn Stream>, Error> {
        let mut cause = io::ErrorKind::NotFound.into();
        for address in &self.addresses {
            cause = match tokio::time::timeout(timeout, address.open(self.tls.as_ref())).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => error,
                Err(elapsed) => elapsed.into(),
            };
        }
        let endpoint = self.to_string();
        Err(Error::Connect { endpoint, cause })
    }
}

async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl Address {
    async fn open(&self, tls: Option<&TlsFiles>) -> io::Result<Box<dyn Stream>> {
        Ok(match self {
            Self::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Self::Tcp(host, port) => Box::new(dial(host, *port).await?),
            Self::Tls(host, port) => {
                let files =
                    tls.ok_or_else(|| io::Error::other("ssl: needs a key and certificates"))?;
                Box::new(files.connect(dial(host, *port).await?).await?)
            }
        })
    }

    fn parse(text: &str) -> Result<Self, EndpointError> {
        let incomplete = || EndpointError::HostAndPort(text.into());
        match text.split_once(':') {
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tcp", rest)) => Self::parse_remote(rest, Self::Tcp).ok_or_else(incomplete),
            Some(("ssl", rest)) => Self::parse_remote(rest, Self::Tls).ok_or_else(incomplete),
            _ => Err(EndpointError::Unknown(text.into())),
        }
    }

    fn parse_remote(text: &str, kind: fn(String, u16) -> Self) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let port = port.parse().ok().filter(|&port| port != 0)?;
        let bracketed = host.strip_prefix('[').and_then(|h| h.strip_suffix(']'));
        let host = bracketed.unwrap_or(host);
        let is_name = !host.is_empty() && !host.contains([':', '[', ']', ' ']);
        (is_name || host.parse::<Ipv6Addr>().is_ok()).then(|| kind(host.into(), port))
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let addresses = text.split(',').map(|part| Address::parse(part.trim()));
        Ok(Self {
            addresses: addresses.collect::<Result<_, _>>()?,
            tls: None,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lead = "";
        for address in &self.addresses {
            match address {
                Address::Unix(path) => write!(f, "{lead}unix:{}", path.display()),
                Address::Tcp(host, port) => write!(f, "{lead}tcp:{}:{port}", bracketed(host)),
                Address::Tls(host, port) => write!(f, "{lead}ssl:{}:{port}", bracketed(host)),
            }?;
            lead = ",";
        }
        Ok(())
    }
}

fn bracketed(host: &str) -> String {
    if host.contains(':') {
        format!("[{host}]")
    } else {
        host.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_the_forms_of_the_python_client() {
        for (text, shown) in [
            ("unix:/run/db.sock", "unix:/run/db.sock"),
            ("tcp:localhost:6640", "tcp:localhost:6640"),
            ("tcp:[::1]:6640", "tcp:[::1]:6640"),
            ("ssl:::1:6640", "ssl:[::1]:6640"),
            ("tcp:::1:6640", "tcp:[::1]:6640"),
            ("tcp:127.0.0.1:1, unix:db", "tcp:127.0.0.1:1,unix:db"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn refuses_the_rest_with_a_remedy() {
        for (text, remedy) in [
            ("ssl:127.0.0.1", "needs a host and a port"),
            ("tcp:127.0.0.1", "needs a host and a port"),
            ("tcp:[::1]", "needs a host and a port"),
            ("tcp:::1", "needs a host and a port"),
            ("tcp::6640", "needs a host and a port"),
            ("tcp:localhost:0", "needs a host and a port"),
            ("ptcp:6640", "neither"),
            ("unix:", "neither"),
            ("", "neither"),
        ] {
            let error = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(error.contains(remedy), "{text}: {error}");
        }
    }
}
