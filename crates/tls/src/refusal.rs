//! Why one side refused the other's certificate, and what would mend it.

use std::io;

use tokio_rustls::rustls::pki_types::UnixTime;
use tokio_rustls::rustls::{self, AlertDescription, CertificateError};

use crate::Trust;

/// What the reader knows two files by: their options, or their paths.
pub struct Labels<'a> {
    pub authorities: &'a str,
    pub certificate: &'a str,
}

/// The cause and the remedy, if a certificate is why a connection failed.
pub fn explain(error: &io::Error, trust: &Trust, labels: &Labels) -> Option<String> {
    match cause(error)? {
        rustls::Error::InvalidCertificate(fault) => Some(theirs(fault, trust, labels.authorities)),
        rustls::Error::AlertReceived(alert) => ours(*alert, labels.certificate),
        _ => None,
    }
}

pub fn is_wrong_name(error: &io::Error) -> bool {
    matches!(
        cause(error),
        Some(rustls::Error::InvalidCertificate(
            CertificateError::NotValidForNameContext { .. }
        ))
    )
}

fn cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// The faults for which rustls has no name of its own.
pub(crate) fn detail(fault: &CertificateError) -> Option<&webpki::Error> {
    match fault {
        CertificateError::Other(other) => other.0.downcast_ref(),
        _ => None,
    }
}

fn theirs(fault: &CertificateError, trust: &Trust, file: &str) -> String {
    use CertificateError::*;
    let what = match (fault, detail(fault)) {
        (UnknownIssuer, _) if *trust == Trust::System => format!(
            "is signed by none of this system's authorities; \
             name its authority's certificate in {file}"
        ),
        (UnknownIssuer, _) => format!(
            "is signed by an unknown authority; add its authority's certificate, \
             and any intermediate one that the server does not send, to {file}"
        ),
        (BadSignature, _) => format!(
            "has a signature that does not verify; if its authority was made anew, put the \
             present one in {file}; if an RSA key has under 2048 bits, replace it"
        ),
        (
            NotValidForNameContext {
                expected,
                presented,
            },
            _,
        ) if presented.is_empty() => format!(
            "has no subjectAltName, and its common name does not count; \
             have one issued with {} as a subjectAltName",
            expected.to_str()
        ),
        (
            NotValidForNameContext {
                expected,
                presented,
            },
            _,
        ) => format!(
            "is for {}, and not for {}; dial a name that it has, or have one issued with this name",
            presented.join(", "),
            expected.to_str()
        ),
        (ExpiredContext { time, not_after }, _) => format!(
            "or one in its chain expired at {}; renew it, unless this host's clock ({}) is wrong",
            date(*not_after),
            date(*time)
        ),
        (NotValidYetContext { time, not_before }, _) => format!(
            "or one in its chain is valid only from {}; correct this host's clock ({}), or wait",
            date(*not_before),
            date(*time)
        ),
        (Expired, _) => "expired before it began; have a new one issued".into(),
        (InvalidPurposeContext { .. }, _) => {
            "is not for servers; have one issued with serverAuth in its extendedKeyUsage".into()
        }
        (
            UnsupportedSignatureAlgorithmContext { .. }
            | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            _,
        ) => "is signed by an unsupported algorithm, such as SHA-1; \
              have one issued with SHA-256, and keys of RSA, P-256, P-384 or Ed25519"
            .into(),
        (_, Some(webpki::Error::UnsupportedCertVersion)) => {
            "is of X.509 version 1; have one of version 3 issued, \
             as `openssl x509 -req` does when -extfile gives it a subjectAltName"
                .into()
        }
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => format!(
            "is marked as an authority's; have one issued with basicConstraints CA:FALSE, \
             or put that very certificate in {file}"
        ),
        (_, Some(webpki::Error::EndEntityUsedAsCa)) => format!(
            "is signed by a certificate that is not marked CA:TRUE; \
             have that one issued again, or put it in {file}"
        ),
        (_, Some(webpki::Error::UnsupportedCriticalExtension)) => {
            "has an unknown critical extension; have one issued without it".into()
        }
        _ => format!("cannot be used ({fault}); have a new one issued"),
    };
    format!("the server's certificate {what}")
}

fn ours(alert: AlertDescription, file: &str) -> Option<String> {
    use AlertDescription::*;
    Some(match alert {
        CertificateRequired => format!("the server demands a certificate; set {file}"),
        UnknownCA => format!(
            "the server knows no authority for our certificate; \
             see that the server trusts the signer of {file}"
        ),
        CertificateExpired => format!(
            "the server finds our certificate out of date; renew {file}, or correct the server's clock"
        ),
        CertificateRevoked => format!("the server finds our certificate revoked; replace {file}"),
        BadCertificate | UnsupportedCertificate | CertificateUnknown | DecryptError => format!(
            "the server refuses our certificate ({alert:?}), and its log says why; \
             see that {file} is for clients, and that the server trusts the signer"
        ),
        _ => return None,
    })
}

fn date(time: UnixTime) -> String {
    let seconds = i64::try_from(time.as_secs()).unwrap_or(i64::MAX);
    (jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MAX)).to_string()
}
