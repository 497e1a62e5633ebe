//! The client's side of TLS, set up from PEM files.

mod pem;
mod refusal;
mod verifier;

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, crypto, version};
use verifier::{Authorities, Verifier};

pub use refusal::{Labels, explain, is_wrong_name};

/// The files are read for each connection, so that they can be replaced without a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    pub identity: Option<Identity>,
    pub trust: Trust,
    pub versions: RangeInclusive<Version>,
}

/// Who may have signed the server's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    Listed {
        authorities: PathBuf,
        /// Whether the certificate must also name the host that was dialled.
        checks_name: bool,
    },
    /// The name is always checked, since a public authority signs for anyone.
    System,
    /// Any server is believed.
    Anyone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub key: PathBuf,
    /// Ours first, then any intermediate authorities.
    pub certificate: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Tls12,
    Tls13,
}

pub const ALL_VERSIONS: RangeInclusive<Version> = Version::Tls12..=Version::Tls13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum File {
    Key,
    Certificate,
    Authorities,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path:?} {problem}")]
pub struct FileError {
    pub file: File,
    pub path: PathBuf,
    /// The cause and the remedy. It quotes nothing from the file.
    pub problem: String,
}

impl Client {
    /// What is wrong with the files as they are now.
    pub fn faults(&self) -> Vec<FileError> {
        self.read().err().unwrap_or_default()
    }

    pub fn load(&self) -> io::Result<ClientConfig> {
        let (identity, authorities) = self.read().map_err(|errors| {
            io::Error::other(Vec::from_iter(errors.iter().map(FileError::to_string)).join("; "))
        })?;
        let authorities = match self.trust {
            Trust::System => Some(Authorities::of_system()?),
            Trust::Listed { .. } | Trust::Anyone => authorities,
        };
        let provider = provider();
        let verifier = Verifier {
            authorities,
            algorithms: provider.signature_verification_algorithms,
        };
        let versions = [
            (Version::Tls13, &version::TLS13),
            (Version::Tls12, &version::TLS12),
        ];
        let allowed = (versions.into_iter())
            .filter_map(|(name, version)| self.versions.contains(&name).then_some(version));
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&Vec::from_iter(allowed))
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match identity {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        })
    }

    fn read(&self) -> Result<(Option<CertifiedKey>, Option<Authorities>), Vec<FileError>> {
        let identity = self.identity.as_ref().map(Identity::read).transpose();
        let authorities = match &self.trust {
            Trust::Listed {
                authorities: path,
                checks_name,
            } => {
                Some(Authorities::read(path, *checks_name).map_err(fault(File::Authorities, path)))
            }
            Trust::System | Trust::Anyone => None,
        };
        match (identity, authorities.transpose()) {
            (Ok(identity), Ok(authorities)) => Ok((identity, authorities)),
            (identity, authorities) => {
                let errors = identity.err().into_iter().flatten();
                Err(errors.chain(authorities.err()).collect())
            }
        }
    }
}

impl Identity {
    fn read(&self) -> Result<CertifiedKey, Vec<FileError>> {
        let Self { key, certificate } = self;
        let identity = match (
            pem::read_key(key, &provider()).map_err(fault(File::Key, key)),
            pem::read_chain(certificate).map_err(fault(File::Certificate, certificate)),
        ) {
            (Ok(key), Ok(chain)) => CertifiedKey::new(chain, key),
            (key, chain) => return Err(key.err().into_iter().chain(chain.err()).collect()),
        };
        if identity.keys_match().is_err() {
            let problem = format!("is not the key of the certificate in {certificate:?}");
            return Err(vec![fault(File::Key, key)(problem)]);
        }
        Ok(identity)
    }
}

#[allow(deprecated, reason = "only for lacking post-quantum key exchange")]
fn provider() -> crypto::CryptoProvider {
    crypto::ring::default_provider()
}

fn fault(file: File, path: &Path) -> impl FnOnce(String) -> FileError {
    move |problem| FileError {
        file,
        path: path.to_owned(),
        problem,
    }
}
