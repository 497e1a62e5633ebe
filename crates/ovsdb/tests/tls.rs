//! `ssl:` connections to a real ovsdb-server.

use lab::{Credentials, Pki, Switch};
use ovsdb::{Client, Endpoint, Error, Event, Replica, TlsFile, TlsFiles, Transaction};

fn files(credentials: &Credentials) -> TlsFiles {
    TlsFiles {
        key: credentials.key.clone(),
        certificate: credentials.certificate.clone(),
        authorities: credentials.authority.clone(),
    }
}

fn endpoint(address: &str, credentials: &Credentials) -> Endpoint {
    let endpoint: Endpoint = address.parse().unwrap();
    endpoint.with_tls(files(credentials))
}

/// Connects, reads the snapshot and commits a transaction that spans many TLS records.
async fn converse(endpoint: &Endpoint) -> Result<ovsdb::Updates, Error> {
    let (client, mut updates) = Client::connect(endpoint, lab::PATIENCE, None).await?;
    let mut transaction = Transaction::default();
    transaction.request_reconfigure();
    transaction.comment("x".repeat(1 << 20));
    client.submit(transaction);
    let mut replica = Replica::default();
    loop {
        match updates.next().await? {
            Event::Update(update) => drop(replica.apply(update)),
            Event::Done(result) => break result?,
        }
    }
    assert!(replica.root().unwrap().next_cfg > 0);
    Ok(updates)
}

async fn assert_refused(endpoint: &Endpoint, expected: &str) {
    let error = converse(endpoint).await.unwrap_err();
    assert!(matches!(error, Error::Connect { .. }), "{error}");
    assert!(error.to_string().contains(expected), "{error}");
}

#[tokio::test]
async fn each_side_must_trust_the_other() {
    let (pki, switch) = (Pki::new().unwrap(), Switch::sandbox().unwrap());
    let address = switch.serve_tls(&pki.server).unwrap();
    let mut updates = converse(&endpoint(&address, &pki.client)).await.unwrap();

    let distrustful = Credentials {
        authority: pki.server.authority.clone(),
        ..pki.client.clone()
    };
    assert_refused(&endpoint(&address, &distrustful), "an unknown authority").await;
    assert_refused(&address.parse().unwrap(), "needs a key").await;

    // The files are read anew for each connection.
    let client = endpoint(&address, &pki.client);
    pki.shell("rm controller-cert.pem; pki -b sign controller switch")
        .unwrap();
    assert_refused(&client, "that the server trusts the signer").await;

    switch.stop_ovsdb().unwrap();
    let ending = loop {
        if let Err(error) = updates.next().await {
            break error;
        }
    };
    assert!(matches!(ending, Error::Closed), "{ending}");
}

#[tokio::test]
async fn a_self_signed_certificate_vouches_for_itself_while_it_is_valid() {
    let pki = Pki::new().unwrap();
    pki.shell(
        "pki req plain; pki self-sign plain
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x \
             -keyout marked-privkey.pem -out marked-cert.pem
         cp marked-privkey.pem expired-privkey.pem
         openssl x509 -in marked-cert.pem -signkey marked-privkey.pem -days -1 -out expired-cert.pem",
    )
    .unwrap();
    for (name, unlisted) in [
        ("plain", "an unknown authority"),
        ("marked", "put that very certificate in"),
        ("expired", "expired"),
    ] {
        let certificate = pki.dir().join(format!("{name}-cert.pem"));
        let server = Credentials {
            key: pki.dir().join(format!("{name}-privkey.pem")),
            certificate: certificate.clone(),
            ..pki.server.clone()
        };
        let switch = Switch::sandbox().unwrap();
        let address = switch.serve_tls(&server).unwrap();
        assert_refused(&endpoint(&address, &pki.client), unlisted).await;
        let client = Credentials {
            authority: certificate,
            ..pki.client.clone()
        };
        match name {
            "expired" => assert_refused(&endpoint(&address, &client), "xpired").await,
            _ => drop(converse(&endpoint(&address, &client)).await.unwrap()),
        }
    }
}

#[test]
fn a_wrong_file_is_named_with_its_fault() {
    let pki = Pki::new().unwrap();
    pki.shell(
        "openssl genrsa -out short.pem 1024
         openssl pkey -in controller-privkey.pem -aes128 -passout pass:secret -out locked.pem
         head -n -1 controller-cert.pem > cut.pem
         truncate -s 1048577 huge.pem
         mkfifo pipe",
    )
    .unwrap();
    for (file, name, expected) in [
        (TlsFile::Key, "absent", "cannot be read"),
        (TlsFile::Key, "pipe", "not a regular file"),
        (TlsFile::Key, "controller-cert.pem", "holds no private key"),
        (TlsFile::Key, "locked.pem", "without a passphrase"),
        (TlsFile::Key, "short.pem", "unusable key"),
        (TlsFile::Key, "switch-privkey.pem", "is not the key of"),
        (TlsFile::Certificate, "controller-req.pem", "no certificate"),
        (TlsFile::Certificate, "cut.pem", "damaged"),
        (TlsFile::Authorities, "short.pem", "no certificate"),
        (TlsFile::Authorities, "huge.pem", "larger than 1 MiB"),
    ] {
        let mut files = files(&pki.client);
        *match file {
            TlsFile::Key => &mut files.key,
            TlsFile::Certificate => &mut files.certificate,
            TlsFile::Authorities => &mut files.authorities,
        } = pki.dir().join(name);
        let errors = files.faults();
        assert!(
            matches!(&errors[..], [error] if error.file == file && error.problem.contains(expected)),
            "{name}: {errors:?}"
        );
    }
}
