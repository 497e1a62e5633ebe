//! `ssl:` connections.

use std::io;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::connection::framing::Framer;

/// See [`tls::Client`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub key: PathBuf,
    pub certificate: PathBuf,
    pub authorities: PathBuf,
}

impl TlsFiles {
    /// What is wrong with the files as they are now.
    pub fn faults(&self) -> Vec<tls::FileError> {
        self.client().faults()
    }

    fn client(&self) -> tls::Client {
        tls::Client {
            identity: Some(tls::Identity {
                key: self.key.clone(),
                certificate: self.certificate.clone(),
            }),
            trust: tls::Trust::Listed {
                authorities: self.authorities.clone(),
                // Nor do Open vSwitch's own clients, and ovs-pki puts no host name in a certificate.
                checks_name: false,
            },
            versions: tls::ALL_VERSIONS,
        }
    }

    pub(crate) async fn connect(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::new(self.client().load()?));
        // The name is not checked, and an address is not even sent.
        let name = ServerName::from(Ipv4Addr::UNSPECIFIED);
        let handshake = async {
            let mut stream = connector.connect(name, stream).await?;
            await_acceptance(&mut stream).await?;
            Ok(stream)
        };
        handshake.await.map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &io::Error) -> io::Error {
        let labels = tls::Labels {
            authorities: &format!("{:?}", self.authorities),
            certificate: &format!("{:?}", self.certificate),
        };
        let refusal = tls::explain(error, &self.client().trust, &labels);
        io::Error::other(refusal.unwrap_or_else(|| {
            format!(
                "TLS failed: {error}; check that the port is a pssl: one, \
                 and that the server trusts the signer of {}",
                labels.certificate
            )
        }))
    }
}

/// In TLS 1.3 the client finishes before the server has judged its certificate. One echo shows it.
async fn await_acceptance(stream: &mut TlsStream<TcpStream>) -> io::Result<()> {
    (stream.write_all(br#"{"id":0,"method":"echo","params":[]}"#)).await?;
    stream.flush().await?;
    let mut framer = Framer::default();
    while framer.next().map_err(io::Error::other)?.is_none() {
        framer.push(&[stream.read_u8().await?]);
    }
    Ok(())
}
