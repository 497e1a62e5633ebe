//! The `dns_forwarder` extension, with dig and dnsmasq.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use hickory_proto::op::Message;
use hickory_proto::rr::{Name, RData, Record};
use lab::{Agent, Cloud, Guest, Hypervisor, PATIENCE, Test, Upstream, json};

use super::services::{
    ANSWER, FORWARDER, KNOWS_EXAMPLE, RESOLVER_PORT, dig, instance, lease, network, serving,
    stand_in_for_router,
};
use crate::operators::says;
use crate::support::same;

const OTHER_PORT: u16 = 5302;

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        only_questions_are_relayed_and_only_their_answers_return,
    )]
}

fn use_resolvers(host: &Hypervisor, ports: &[u16]) -> Result<()> {
    let list = Vec::from_iter(ports.iter().map(|port| format!("127.0.0.1:{port}")));
    host.set(
        "dns_forwarder",
        "upstream_dns_server_ports",
        &list.join(","),
    )?;
    says(host, "reload", 0, &["upstream_dns_server_ports"]).map(drop)
}

fn shows(guest: &Guest, line: &str, wanted: &str) -> Result<()> {
    let shown = dig(guest, &format!("@{FORWARDER} {line}"))?;
    ensure!(
        shown.contains(wanted),
        "dig {line} lacks {wanted:?}: {shown}"
    );
    Ok(())
}

fn only_questions_are_relayed_and_only_their_answers_return(cloud: &Cloud) -> Result<()> {
    let host = serving(cloud, Agent::Ferrule, "openvswitch");
    let host = host
        .set("dns_forwarder", "upstream_dns_query_timeout", "600")
        .start()?;
    let long = format!(
        "--txt-record=long.test{}",
        format!(",{}", "x".repeat(250)).repeat(8)
    );
    let resolver = Upstream::resolver(
        &host,
        RESOLVER_PORT,
        &[KNOWS_EXAMPLE, &long, "--log-queries"],
    )?;
    let network = network(cloud, json!({}), Some("slaac"))?;
    let guest = instance(cloud, &host, &network, json!({}))?;
    lease(&guest)?;
    stand_in_for_router(&guest, "2001:db8:77::")?;
    for server in [FORWARDER, "fd00::254"] {
        for transport in ["+notcp", "+tcp"] {
            let line = format!("+short {transport} @{server} www.example");
            same(&line, dig(&guest, &line)?, ANSWER)?;
        }
    }
    shows(&guest, "+ignore long.test TXT", " tc ")?;
    let whole = dig(&guest, &format!("+short @{FORWARDER} long.test TXT"))?;
    same("the long record", whole.matches('x').count(), 2000)?;

    shows(&guest, "+comments transfer.example AXFR", "REFUSED")?;
    shows(&guest, "version.bind TXT CH", "REFUSED")?;
    shows(&guest, "+opcode=update update.example", "NOTIMP")?;
    shows(&guest, "control.example", ANSWER)?;
    lab::wait_until("the resolver's log", || {
        Ok(resolver.log().contains("control.example"))
    })?;
    for name in ["transfer.example", "version.bind", "update.example"] {
        ensure!(!resolver.log().contains(name), "{name} was relayed");
    }

    // The test is the resolver: it answers a later query first, and each wrongly before rightly.
    let own = host.enter(|| Ok(UdpSocket::bind(("127.0.0.1", OTHER_PORT))?))?;
    own.set_read_timeout(Some(PATIENCE))?;
    use_resolvers(&host, &[OTHER_PORT])?;
    let receive = || {
        let mut bytes = [0; 512];
        let (length, from) = own.recv_from(&mut bytes)?;
        anyhow::Ok((Message::from_vec(&bytes[..length])?, from))
    };
    let answer = |(query, to): (Message, _)| {
        same(
            "the options relayed",
            query
                .edns
                .iter()
                .flat_map(|it| it.options().as_ref())
                .count(),
            0,
        )?;
        let with = |last| {
            let mut answer = query.clone().into_response();
            let data = RData::from(std::net::IpAddr::from([192, 0, 2, last]));
            answer.add_answer(Record::from_rdata(query.queries[0].name.clone(), 5, data));
            answer
        };
        let (mut other_id, mut other_name) = (with(1), with(2));
        other_id.metadata.id ^= 1;
        other_name.queries[0].name = Name::from_ascii("other.example.")?;
        let stranger = host.enter(|| Ok(UdpSocket::bind("127.0.0.1:0")?))?;
        stranger.send_to(&with(3).to_vec()?, to)?;
        for message in [other_id, other_name, with(4)] {
            own.send_to::<std::net::SocketAddr>(&message.to_vec()?, to)?;
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let ask = |name| {
            let guest = &guest;
            scope.spawn(move || {
                dig(
                    guest,
                    &format!("+short +subnet=192.0.2.0/24 @{FORWARDER} {name}"),
                )
            })
        };
        let (first, first_query) = (ask("first.example"), receive()?);
        let (second, second_query) = (ask("second.example"), receive()?);
        for (asker, query) in [(second, second_query), (first, first_query)] {
            answer(query)?;
            same(
                "the answer",
                asker.join().ok().context("dig")??,
                "192.0.2.4",
            )?;
        }
        anyhow::Ok(())
    })?;

    // Now it is silent, for longer than a guest waits.
    use_resolvers(&host, &[OTHER_PORT, RESOLVER_PORT])?;
    shows(&guest, "failover.example", ANSWER)?;
    same(
        "the first asked",
        receive()?.0.queries[0].name.to_ascii(),
        "failover.example.",
    )?;
    drop((own, resolver));
    shows(&guest, "nobody.example", "SERVFAIL")?;
    host.wait_for_log(&format!("The resolver at 127.0.0.1:{RESOLVER_PORT} failed"))
}
