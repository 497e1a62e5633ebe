//! The `metadata_path` extension, with curl, and a server that shows what Nova would get.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Agent, Cloud, Guest, Pki, Test, Upstream, json, wait_until};

use super::services::{
    METADATA, NOVA_PORT, SECRET, curl, gets_metadata, instance, lease, names_instance, network,
    serving,
};
use crate::operators::says;
use crate::support::same;

const TLS_PORT: u16 = 8776;
const CERTIFICATES: &str = "
    make() {
      name=$1; shift
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -subj /CN=$name -keyout $name.key -out $name.crt \"$@\"
      cat $name.crt $name.key >$name.pem
    }
    make ca; make stranger
    for name in nova agent; do
      make $name -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
    done";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(a_guest_is_known_by_its_port_alone)]
}

fn has_a_limit_of_its_own(greedy: &Guest, neighbour: &Guest) -> Result<()> {
    let address = ([169, 254, 169, 254], 80).into();
    let connect = |limit| greedy.enter(|| Ok(TcpStream::connect_timeout(&address, limit)?));
    let held = (0..16).map(|_| connect(lab::PATIENCE));
    let held = held.collect::<Result<Vec<_>>>()?;
    ensure!(
        connect(Duration::from_secs(1)).is_err(),
        "a 17th connection was accepted"
    );
    gets_metadata(neighbour, METADATA)?;
    drop(held);
    gets_metadata(greedy, METADATA)
}

fn a_guest_is_known_by_its_port_alone(cloud: &Cloud) -> Result<()> {
    let host = serving(cloud, Agent::Ferrule, "openvswitch");
    let host = host.set("DEFAULT", "debug", "true").start()?;
    let _nova = Upstream::echo(&host, NOVA_PORT, None)?;
    // Two tenants with the same address and MAC.
    let mac = format!("02:00:00:77:{:02x}:05", fastrand::u8(..));
    let twin = || {
        let fields = json!({"fixed_ips": [{"ip_address": "10.77.0.5"}], "mac_address": mac});
        let guest = instance(cloud, &host, &network(cloud, json!({}), None)?, fields)?;
        lease(&guest).map(|_| guest)
    };
    let (guest, other) = (twin()?, twin()?);
    gets_metadata(&guest, METADATA)?;
    gets_metadata(&other, METADATA)?;
    has_a_limit_of_its_own(&other, &guest)?;

    let url = format!("{METADATA}/openstack/latest/password?a=b");
    let mut forged = vec![url.as_str(), "--data", "sealed"];
    for header in [
        "X-Instance-ID: forged",
        "X_Instance_ID: forged",
        "X-Tenant-ID: forged",
        "X-Metadata-Provider: forged",
        "X-Forwarded-For: forged",
    ] {
        forged.extend(["-H", header]);
    }
    let (_, request) = curl(&guest, &forged)?;
    names_instance(&request, &guest)?;
    ensure!(
        request.starts_with("POST /openstack/latest/password?a=b")
            && request.contains("x-forwarded-for: 10.77.0.5")
            && request.ends_with("sealed")
            && !request.contains("forged"),
        "Nova got {request}"
    );
    same("TRACE", curl(&guest, &["-XTRACE", METADATA])?.0, 405)?;
    let long = "x".repeat(70_000);
    same(
        "a long body",
        curl(&guest, &["-HExpect:", "--data", &long, METADATA])?.0,
        413,
    )?;
    // As if it routed for another instance.
    guest.run(&["ip", "address", "add", "10.77.0.99/24", "dev", "eth0"])?;
    same(
        "another's address",
        curl(&guest, &["--interface", "10.77.0.99", METADATA])?.0,
        404,
    )?;
    let large = format!("{METADATA}/large");
    ensure!(
        curl(&guest, &[&large])? == (200, Upstream::large_body()),
        "a long answer was spoilt"
    );

    let slow = format!("{METADATA}/slow");
    std::thread::scope(|scope| {
        let asker = scope.spawn(|| curl(&guest, &[&slow]));
        wait_until("the request to be under way", || {
            Ok(guest
                .run(&["ss", "-Htn", "state", "established"])?
                .contains("169.254.169.254"))
        })?;
        other.unplug()?;
        same(
            "the slow answer",
            asker.join().ok().context("curl")??,
            (200, "slow".to_owned()),
        )
    })?;
    other.plug(&host)?;

    let pki = Pki::new()?;
    pki.shell(CERTIFICATES)?;
    let file = |name: &str| pki.dir().join(name);
    let _secure = Upstream::echo(&host, TLS_PORT, Some([&file("nova.pem"), &file("ca.crt")]))?;
    let status_with = |options: &[(&str, &str)]| {
        for &(key, value) in options {
            let path = file(value);
            host.set(
                "metadata",
                key,
                if path.exists() {
                    path.to_str().context("a path")?
                } else {
                    value
                },
            )?;
        }
        says(&host, "reload", 0, &[])?;
        anyhow::Ok(curl(&guest, &[METADATA])?.0)
    };
    let port = TLS_PORT.to_string();
    let tls = [
        ("nova_metadata_protocol", "https"),
        ("nova_metadata_port", &port),
        ("auth_ca_cert", "ca.crt"),
    ];
    same("without a certificate", status_with(&tls)?, 502)?;
    let identity = [
        ("nova_client_cert", "agent.crt"),
        ("nova_client_priv_key", "agent.key"),
    ];
    same("with one", status_with(&identity)?, 200)?;
    same(
        "under another authority",
        status_with(&[("auth_ca_cert", "stranger.crt")])?,
        502,
    )?;
    host.wait_for_log("invalid peer certificate")?;
    same(
        "unverified",
        status_with(&[("nova_metadata_insecure", "true")])?,
        200,
    )?;

    for (key, value) in [
        ("rate_limit_enabled", "true"),
        ("base_query_rate_limit", "2"),
        ("base_window_duration", "600"),
    ] {
        host.set("metadata_rate_limiting", key, value)?;
    }
    let statuses = [
        status_with(&[])?,
        curl(&guest, &[METADATA])?.0,
        curl(&guest, &[METADATA])?.0,
    ];
    same("the statuses", statuses, [200, 200, 429])?;
    lease(&other)?;
    gets_metadata(&other, METADATA)?;

    let signature = request
        .lines()
        .find_map(|it| it.strip_prefix("x-instance-id-signature: "));
    let shown = host.agent_log() + &says(&host, "config", 0, &["metadata_proxy_shared_secret"])?;
    for hidden in [SECRET, signature.context("no signature")?] {
        ensure!(!shown.contains(hidden), "{hidden} is shown");
    }
    Ok(())
}
