use super::{assert_refused, load};

const ON: &str = "[agent]\nextensions = dhcp,dns_forwarder,metadata_path\n";

#[test]
fn the_services_read_the_stock_agents_sections() {
    let text = "[DEFAULT]\ndns_domain = Example.org.\ndhcp_lease_duration = -1\n\
        [DNS_FORWARDER]\nupstream_dns_server_ports = 192.0.2.1:53, [2001:db8::1]:5353,\n\
        [METADATA]\nnova_metadata_host = 2001:db8::2\nmetadata_proxy_shared_secret = hunter2";
    let settings = load(&format!("{ON}{text}")).unwrap();
    assert_eq!(settings.notices, [""; 0]);
    let (services, upstreams) = (&settings.agent.plan.services, &settings.upstreams);
    assert_eq!(services.dns_domain, "example.org");
    assert_eq!(services.dhcp.unwrap().lease_time, u32::MAX);
    let resolvers = format!("{:?}", upstreams.resolvers.addresses);
    assert_eq!(resolvers, "[192.0.2.1:53, [2001:db8::1]:5353]");
    assert_eq!(
        upstreams.nova.as_ref().unwrap().url,
        "http://[2001:db8::2]:8775/"
    );
    assert!(!format!("{upstreams:?}").contains("hunter2"));
}

#[test]
fn a_bad_option_stops_only_the_service_that_reads_it() {
    for (text, expected) in [
        ("[DEFAULT]\nbase_mac = 01:00:5e:00:00:00", "unicast MAC"),
        ("[DEFAULT]\ndns_domain = a b", "domain name"),
        ("[DEFAULT]\ndhcp_lease_duration = 0", "-1, or at least"),
        (
            "[dns_forwarder]\nupstream_dns_server_ports = 192.0.2.1:53,192.0.2.2",
            "item 2 is not",
        ),
        (
            "[dns_forwarder]\nclient_dns_server_ports = 224.0.0.251:53,169.254.0.53:53",
            "item 1 is not",
        ),
        ("[dns_forwarder]\nclient_dns_server_ports =", "is empty"),
        (
            "[dns_forwarder]\nclient_dns_server_ports = 169.254.169.254:80",
            "another port",
        ),
        (
            "[metadata]\nnova_metadata_host = http://nova",
            "a name or an address",
        ),
        (
            "[metadata]\nnova_metadata_host = nova:8775",
            "a name or an address",
        ),
        (
            "[metadata]\nnova_metadata_protocol = https\nauth_ca_cert = /absent",
            "/absent",
        ),
        (
            "[metadata]\nnova_metadata_protocol = https\nnova_client_priv_key = k",
            "nova_client_cert",
        ),
    ] {
        assert_refused(&format!("{ON}{text}"), expected);
        assert!(load(text).is_ok(), "{text}");
    }
}
