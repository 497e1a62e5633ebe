//! OVSDB over TLS, and what others write there.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, NetworkType, Pki, Test};

use crate::support::phrases::{CLOSED, LOST_OVSDB};
use crate::support::{Log, bare, connected, same};

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        guests_are_wired_over_tls_and_odd_names_stay_data,
    )]
}

fn guests_are_wired_over_tls_and_odd_names_stay_data(cloud: &Cloud) -> Result<()> {
    let (pki, host) = (Pki::new()?, cloud.host(Agent::Ferrule).build()?);
    let address = host.switch().serve_tls(&pki.server)?;
    host.set("ovs", "ovsdb_connection", &address)?;
    for (option, path) in [
        ("ssl_key_file", &pki.client.key),
        ("ssl_cert_file", &pki.client.certificate),
        ("ssl_ca_cert_file", &pki.client.authority),
    ] {
        host.set("ovs", option, &path.to_string_lossy())?;
    }
    let log = Log::from_now(&host);
    host.start_agent()?;
    log.wait_for(&["Connected to OVSDB at", &address])?;

    let name = "a\nFORGED\x1b[2J\"}";
    host.switch().vsctl(&[
        "add-port",
        "br-int",
        name,
        "--",
        "set",
        "Interface",
        name,
        r#"external_ids:iface-id="\nFORGED\"]}""#,
        r#"external_ids:attached-mac="\nFORGED""#,
    ])?;
    log.wait_for(&[r"a\nFORGED\u{1b}[2J", CLOSED])?;

    let network = bare(cloud, NetworkType::Local)?;
    connected(&host.boot(&network)?, &host.boot(&network)?)?;
    let text = log.text();
    ensure!(
        !text.contains("\nFORGED") && !text.contains('\x1b'),
        "{text}"
    );
    same("lost connections", log.lines(&[LOST_OVSDB]).len(), 0)
}
