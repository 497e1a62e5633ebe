//! Judging a server's certificate.

use std::io;
use std::path::Path;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::pem::read_certificates;
use crate::refusal::detail;

#[derive(Debug)]
pub(crate) struct Verifier {
    /// Without any, every certificate passes. Proof of its key would then show nothing, and is
    /// not checked either, since that would refuse X.509 version 1.
    pub authorities: Option<Authorities>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
pub(crate) struct Authorities {
    listed: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    checks_name: bool,
}

impl Authorities {
    pub fn read(path: &Path, checks_name: bool) -> Result<Self, String> {
        let listed = read_certificates(path)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(listed.iter().cloned());
        if roots.is_empty() {
            return Err("holds no usable certificate; copy it again".into());
        }
        Ok(Self {
            listed,
            roots,
            checks_name,
        })
    }

    /// Those that OpenSSL would find, which heeds `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn of_system() -> io::Result<Self> {
        let found = rustls_native_certs::load_native_certs();
        if let ([], [error, ..]) = (&found.certs[..], &found.errors[..]) {
            let message = format!("this system's authorities cannot be read: {error}");
            return Err(io::Error::other(message));
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.certs.iter().cloned());
        Ok(Self {
            listed: found.certs,
            roots,
            checks_name: true,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(authorities) = &self.authorities else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(certificate)?;
        let (roots, algorithms) = (&authorities.roots, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            algorithms,
        ) {
            Ok(()) => {}
            // `openssl req -x509` marks a self-signed certificate as an authority's, which webpki
            // refuses in a server. Its dates are checked first, and give another error.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if authorities.listed.contains(certificate) => {}
            // The server's own has been parsed, so this is an authority's, which passes once listed.
            Err(rustls::Error::InvalidCertificate(fault))
                if detail(&fault) == Some(&webpki::Error::UnsupportedCertVersion) =>
            {
                return Err(CertificateError::UnknownIssuer.into());
            }
            Err(error) => return Err(error),
        }
        if authorities.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.authorities.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.authorities.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
