//! TLS with a private authority and a client's certificate.

use lab::{Broker, Credentials, Pki};
use oslo::messaging::{Bus, Listen, LoginMethod, Options};
use serde_json::json;

use crate::support::{complaint, connect, options, request};

pub async fn both_sides_check_certificates(plain: &Broker) {
    let pki = Pki::new().unwrap();
    // ovs-pki's own certificates have no usable name.
    let certify = |file: &str, side: &str, name: &str| {
        pki.shell(&format!(
            "openssl req -x509 -newkey rsa:2048 -noenc -keyout {file}-privkey.pem -out {file}-cert.pem \
             -subj /CN={name} -addext subjectAltName=DNS:{name} -addext basicConstraints=CA:FALSE \
             -CA pki/{side}ca/cacert.pem -CAkey pki/{side}ca/private/cakey.pem"
        ))
    };
    certify("switch", "switch", "localhost").unwrap();
    certify("controller", "controller", "controller").unwrap();
    let broker = Broker::sandbox_with_tls(&pki.server).unwrap();
    broker.ctl(&["add_user", "controller", "unused"]).unwrap();
    broker.add_virtual_host("named", "controller").unwrap();

    let identity = |credentials: &Credentials| tls::Identity {
        key: credentials.key.clone(),
        certificate: credentials.certificate.clone(),
    };
    let listed = |credentials: &Credentials, checks_name| tls::Trust::Listed {
        authorities: credentials.authority.clone(),
        checks_name,
    };
    let at = |host: &str, vhost: &str, edit: &dyn Fn(&mut tls::Client)| {
        let mut client = tls::Client {
            identity: Some(identity(&pki.client)),
            trust: listed(&pki.client, true),
            versions: tls::ALL_VERSIONS,
        };
        edit(&mut client);
        let url = format!("rabbit://guest:guest@{host}:{}/{vhost}", broker.port());
        Options {
            url: url.parse().unwrap(),
            tls: Some(client),
            ..options(&broker)
        }
    };
    let only = |version| at("localhost", "", &|tls| tls.versions = version..=version);

    for accepted in [
        only(tls::Version::Tls12),
        only(tls::Version::Tls13),
        at("127.0.0.1", "", &|tls| {
            tls.trust = listed(&pki.client, false)
        }),
        at("127.0.0.1", "", &|tls| tls.trust = tls::Trust::Anyone),
        // Only the user that the certificate names may enter this virtual host.
        Options {
            login_method: LoginMethod::External,
            ..at("localhost", "named", &|_| ())
        },
    ] {
        let (bus, mut events) = connect(accepted).await;
        bus.subscribe("secret", Listen::All).await.unwrap();
        let large = json!({"value": "x".repeat(1 << 20)});
        bus.cast(request("secret", "m", large)).await.unwrap();
        assert!(events.request().await.args.get().len() > 1 << 20);
        bus.shutdown().await;
    }

    for (refused, option) in [
        (
            at("127.0.0.1", "", &|_| ()),
            "ssl_enforce_hostname_verification",
        ),
        (
            at("localhost", "", &|tls| {
                tls.trust = listed(&pki.server, true)
            }),
            "ssl_ca_file",
        ),
        (
            at("localhost", "", &|tls| tls.trust = tls::Trust::System),
            "this system's authorities",
        ),
        (
            at("localhost", "", &|tls| tls.identity = None),
            "demands a certificate; set [oslo_messaging_rabbit] ssl_cert_file",
        ),
        (
            at("localhost", "", &|tls| {
                tls.identity = Some(identity(&pki.server))
            }),
            "trusts the signer of [oslo_messaging_rabbit] ssl_cert_file",
        ),
        (at("localhost", "named", &|_| ()), "virtual host"),
        (options(&broker), "set [oslo_messaging_rabbit] ssl"),
        (
            Options {
                url: plain.url().parse().unwrap(),
                ..at("localhost", "", &|_| ())
            },
            "check that the port takes TLS",
        ),
    ] {
        let (bus, mut events) = Bus::start(refused);
        complaint(&bus, option).await;
        assert!(events.try_recv().is_err(), "{option}");
        bus.shutdown().await;
    }
}
