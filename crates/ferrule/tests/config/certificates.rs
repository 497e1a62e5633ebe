//! Which brokers the agent would talk to, and what `ferrule check` says of the others.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned, crypto};

/// All of the broker's certificates have `key.pem` for their key.
const MAKE_CERTIFICATES: &str = r#"
    key() { openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$1"; }
    authority() { key "$1.key"; openssl req -x509 -key "$1.key" -subj "/CN=$2" -out "$1.pem"; }
    authority ca ours; authority stranger other; authority namesake ours
    key key.pem; openssl req -new -key key.pem -subj /CN=127.0.0.1 -out request
    named=subjectAltName=IP:127.0.0.1
    issue() {
        printf '%b\n' "$2" >extensions; out=$1.pem; shift 2
        openssl x509 -req -in request -CA ca.pem -CAkey ca.key -extfile extensions -out "$out" "$@"
    }
    issue good $named
    issue misnamed subjectAltName=DNS:mq.example.org
    issue nameless basicConstraints=CA:FALSE
    issue client "$named\nextendedKeyUsage=clientAuth"
    issue critical "$named\n1.2.3.4=critical,ASN1:NULL"
    issue sha1 $named -sha1
    openssl req -x509 -key key.pem -subj /CN=mq -addext $named -out marked.pem

    # Without extensions, `openssl ca` makes version 1.
    printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\nserial=serial\npolicy=p\n[p]\nCN=supplied\n' >ca.cnf
    dated() {
        : >index; echo 01 >serial; out=$1.pem; from=$2; to=$3; shift 3
        openssl ca -batch -notext -config ca.cnf -cert ca.pem -keyfile ca.key -md sha256 -outdir . \
            -in request -startdate "${from}0101000000Z" -enddate "${to}0101000000Z" -out "$out" "$@"
    }
    echo $named >extensions
    dated expired 2001 2002 -extfile extensions
    dated early 2101 2102 -extfile extensions
    dated version1 2001 2102
"#;

fn server(dir: &Path, certificate: &str) -> ServerConnection {
    #[allow(deprecated, reason = "only for lacking post-quantum key exchange")]
    let provider = crypto::ring::default_provider();
    let key = PrivateKeyDer::from_pem_file(dir.join("key.pem")).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let chain = vec![CertificateDer::from_pem_file(dir.join(certificate)).unwrap()];
    let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key));
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(identity));
    ServerConnection::new(config.into()).unwrap()
}

/// Whether the agent began to speak AMQP, and so would have logged in; or else the check's words.
/// `system` is the file of the system's authorities.
fn dial(dir: &Path, certificate: &str, system: &str, options: &str) -> Result<(), String> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let connection = server(dir, &format!("{certificate}.pem"));
    let broker = thread::spawn(move || {
        let mut stream = StreamOwned::new(connection, listener.accept().unwrap().0);
        let mut greeting = [0; 4];
        stream.read_exact(&mut greeting).is_ok() && &greeting == b"AMQP"
    });
    let text = format!(
        "[DEFAULT]\nstate_path = .\ntransport_url = rabbit://user:hunter2@{address}/\n\
         [ovs]\novsdb_connection = unix:{}/absent.sock\n\
         [oslo_messaging_rabbit]\nssl = true\n{options}",
        dir.display()
    );
    fs::write(dir.join("agent.ini"), text).unwrap();
    let mut check = Command::new(env!("CARGO_BIN_EXE_ferrule"));
    check.current_dir(dir).env_clear().env("HOME", dir);
    check.env("SSL_CERT_FILE", format!("{system}.pem"));
    check.args(["check", "--json", "--config-file=agent.ini"]);
    let verdict: Value = serde_json::from_slice(&check.output().unwrap().stdout).unwrap();
    // This ends the broker if the agent never dialled.
    drop(TcpStream::connect(address));
    if broker.join().unwrap() {
        return Ok(());
    }
    let findings = verdict["findings"].as_array().unwrap().iter();
    let relevant = findings.filter(|it| it["subject"] == "broker" || it["subject"] == "config");
    Err(relevant.map(|it| it["detail"].to_string()).collect())
}

#[test]
fn a_broker_is_verified_and_each_refusal_has_its_remedy() {
    const OURS: &str = "ssl_ca_file = ca.pem";
    const ANY: &str = "ssl_accept_any_certificate = true";
    const ANY_NAME: &str = "ssl_enforce_hostname_verification = false";
    let dir = TempDir::new().unwrap();
    let mut shell = Command::new("sh");
    shell.current_dir(&dir).args(["-ec", MAKE_CERTIFICATES]);
    let made = shell.output().unwrap();
    assert!(made.status.success(), "{made:?}");

    let (ours_by_any_name, both) = (format!("{OURS}\n{ANY_NAME}"), format!("{OURS}\n{ANY}"));
    let mut wrong = Vec::new();
    for (certificate, system, options, refusal) in [
        ("good", "ca", "", None),
        ("good", "stranger", OURS, None),
        ("good", "stranger", ANY, None),
        ("version1", "stranger", ANY, None),
        ("misnamed", "stranger", &ours_by_any_name, None),
        ("marked", "stranger", "ssl_ca_file = marked.pem", None),
        ("good", "stranger", "", Some("this system's authorities")),
        ("good", "absent", "", Some("absent.pem")),
        ("good", "stranger", &both, Some("cannot go with")),
        (
            "good",
            "ca",
            "ssl_ca_file = stranger.pem",
            Some("add its authority's certificate"),
        ),
        ("good", "namesake", "", Some("made anew")),
        ("misnamed", "ca", OURS, Some("mq.example.org")),
        // Anyone can have a certificate for some name from a public authority.
        ("misnamed", "ca", ANY_NAME, Some("mq.example.org")),
        ("nameless", "ca", OURS, Some("common name does not count")),
        ("expired", "ca", OURS, Some("expired at 2002-01-01")),
        ("early", "ca", OURS, Some("only from 2101-01-01")),
        ("version1", "ca", OURS, Some("X.509 version 1")),
        ("marked", "ca", OURS, Some("CA:FALSE")),
        ("client", "ca", OURS, Some("serverAuth")),
        ("critical", "ca", OURS, Some("critical extension")),
        ("sha1", "ca", OURS, Some("SHA-256")),
    ] {
        match (dial(dir.path(), certificate, system, options), refusal) {
            (Ok(()), None) => {}
            (Err(said), Some(wanted)) if said.contains(wanted) => {}
            (outcome, _) => wrong.push(format!("{certificate}, {system}, {options}: {outcome:?}")),
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
