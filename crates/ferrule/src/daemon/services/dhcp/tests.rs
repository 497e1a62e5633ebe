use std::net::{Ipv6Addr, SocketAddr};

use dhcproto::{Decodable, Encodable, v4, v6};
use model::{MacAddr, PortId, Uuid};
use plan::service::{LeaseV4, LeaseV6};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::daemon::services::frame::End;

const MAC: MacAddr = MacAddr::new(2, 0, 0, 0, 0, 5);
const OWN: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 5);
const OLD: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 6);

fn lease() -> Lease {
    let option = |(code, length)| DhcpOption {
        code,
        value: vec![1; length],
        for_ipxe: None,
    };
    let options = Vec::from([(200, 4), (201, 255), (202, 255), (203, 600)].map(option));
    let v4 = |last| LeaseV4 {
        address: [10, 0, 0, last].into(),
        server: [10, 0, 0, 1].into(),
        options: options.clone(),
    };
    Lease {
        port: PortId(Uuid::nil()),
        macs: [MAC].into(),
        mtu: 1450,
        config: DhcpConfig {
            ipv6: true,
            server_mac: MacAddr::new(2, 0, 0, 0, 0, 1),
            lease_time: 800,
            renewal_time: None,
            rebinding_time: None,
        },
        v4: vec![v4(5), v4(6)],
        v6: Some(LeaseV6 {
            addresses: vec![OWN],
            options: options.clone(),
        }),
    }
}

fn ask(from: &str, request: &[u8]) -> Option<Vec<u8>> {
    let address: SocketAddr = from.parse().unwrap();
    let guest = End { mac: MAC, address };
    let service = guest;
    answer(&lease(), Ends { guest, service }, request).map(|(_, it)| it)
}

fn ask_v4(mac: MacAddr, kind: v4::MessageType, options: &[v4::DhcpOption]) -> Option<Vec<u8>> {
    ask(
        "0.0.0.0:68",
        &lab::dhcp::message(mac, kind, options).to_vec().unwrap(),
    )
}

fn ask_v6(kind: v6::MessageType, held: Ipv6Addr) -> v6::Message {
    let address = v6::DhcpOption::IAAddr(v6::IAAddr {
        addr: held,
        preferred_life: 9,
        valid_life: 9,
        opts: v6::DhcpOptions::new(),
    });
    let (id, t1, t2, opts) = (7, 0, 0, [address].into_iter().collect());
    let options = [
        v6::DhcpOption::ClientId(vec![1, 2, 3]),
        v6::DhcpOption::ServerId(vec![4, 5, 6]),
        v6::DhcpOption::IANA(v6::IANA { id, t1, t2, opts }),
    ];
    let mut request = v6::Message::new(kind);
    request.set_opts(options.into_iter().collect());
    v6::Message::from_bytes(&ask("[fe80::5]:546", &request.to_vec().unwrap()).unwrap()).unwrap()
}

#[test]
fn a_guest_keeps_any_of_its_addresses_and_no_other() {
    for (last, kind, given) in [
        (6, v4::MessageType::Ack, [10, 0, 0, 6]),
        (7, v4::MessageType::Nak, [0; 4]),
    ] {
        let wanted = v4::DhcpOption::RequestedIpAddress([10, 0, 0, last].into());
        let reply = ask_v4(MAC, v4::MessageType::Request, &[wanted]).unwrap();
        let reply = v4::Message::from_bytes(&reply).unwrap();
        assert_eq!(
            (reply.opts().msg_type(), reply.yiaddr().octets()),
            (Some(kind), given)
        );
    }
    let other = MacAddr::new(2, 0, 0, 0, 0, 9);
    assert_eq!(ask_v4(other, v4::MessageType::Discover, &[]), None);
}

#[test]
fn a_small_client_gets_what_it_asked_for_first() {
    let options = [
        v4::DhcpOption::MaxMessageSize(576),
        v4::DhcpOption::ParameterRequestList(vec![202.into()]),
    ];
    let reply = ask_v4(MAC, v4::MessageType::Discover, &options).unwrap();
    assert!(reply.len() + 28 <= 576, "{} bytes", reply.len());
    let reply = v4::Message::from_bytes(&reply).unwrap();
    let has = [200, 201, 202, 203].map(|code| reply.opts().get(code.into()).is_some());
    assert_eq!(has, [true, false, true, false]);
}

#[test]
fn a_renewal_from_any_server_ends_an_address_that_the_port_has_lost() {
    let reply = ask_v6(v6::MessageType::Renew, OLD);
    let server = v6::DhcpOption::ServerId(vec![4, 5, 6]);
    assert_eq!(reply.opts().get(v6::OptionCode::ServerId), Some(&server));
    let Some(v6::DhcpOption::IANA(association)) = reply.opts().get(v6::OptionCode::IANA) else {
        panic!("no association in {reply:?}");
    };
    assert_eq!(
        (association.id, association.t1, association.t2),
        (7, 400, 700)
    );
    let lives = association.opts.iter().filter_map(|it| match it {
        v6::DhcpOption::IAAddr(it) => Some((it.addr, it.valid_life)),
        _ => None,
    });
    assert_eq!(BTreeMap::from_iter(lives), [(OWN, 800), (OLD, 0)].into());
}

#[test]
fn only_the_ports_own_address_is_confirmed() {
    for (held, status) in [(OWN, v6::Status::Success), (OLD, v6::Status::NotOnLink)] {
        let reply = ask_v6(v6::MessageType::Confirm, held);
        let msg = String::new();
        let wanted = v6::DhcpOption::StatusCode(v6::StatusCode { status, msg });
        assert_eq!(reply.opts().get(v6::OptionCode::StatusCode), Some(&wanted));
    }
}

proptest! {
    #[test]
    fn any_options_get_an_answer_that_fits_or_none(
        kind in 0..14u8,
        options in vec((prop_oneof![0..16u8, 50..62u8], vec(any::<u8>(), 0..40)), 0..12),
        cut in 0..4usize,
    ) {
        let mut four = lab::dhcp::message(MAC, kind.into(), &[]).to_vec().unwrap();
        four.pop();
        let mut six = vec![kind, 0, 0, 1];
        for (code, value) in &options {
            four.extend([&[*code, value.len() as u8], &value[..]].concat());
            six.extend([&[0, *code, 0, value.len() as u8], &value[..]].concat());
        }
        for (from, request, headers) in [("0.0.0.0:68", four, 28), ("[fe80::5]:546", six, 48)] {
            let reply = ask(from, &request[..request.len() - cut]).unwrap_or_default();
            prop_assert!(reply.len() + headers <= 1450);
        }
    }
}
