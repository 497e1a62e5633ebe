//! Every option that the agent knows, declared once.

use oslo::config::Fallback::{HostName, Is, Unset};
use oslo::config::Kind::{Bool, Choice, Dict, Float, Host, Integer, Ip, List, Secret, Text};
use oslo::config::{Kind, Neighbours, OptionSpec, Program};

use Support::{NoEffect, Noticed, Refused, Works};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Declared {
    pub spec: OptionSpec,
    pub support: Support,
    /// A phrase without a full stop. For an option that does not work, it names the feature.
    /// Ferrule's own options end in "; the stock agent has no such option", by which the manual sorts them.
    pub help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Works,
    /// Checked, then unused: it tunes something that this agent does not have or need.
    NoEffect,
    /// As `NoEffect`, but any value other than the default is noted in the log.
    Noticed,
    /// Not built yet: any value other than the default stops the agent.
    Refused,
}

impl Declared {
    /// `section.option`
    pub fn key(&self) -> String {
        format!("{}.{}", self.spec.section, self.spec.name)
    }

    /// Whether a reload leaves it as it was.
    pub fn needs_restart(&self) -> bool {
        NEED_RESTART.contains(self)
            || (self.spec.section == RABBIT_SECTION && self.support == Works)
    }

    /// The help, and what becomes of the option.
    pub fn describe(&self) -> String {
        let support = match self.support {
            Works => "",
            NoEffect | Noticed => " (no effect)",
            Refused => " (not built yet)",
        };
        format!("{}{support}", self.help)
    }
}

pub const RABBIT_SECTION: &str = "oslo_messaging_rabbit";

/// The stock agent's names, so that its default files and its log file are found.
pub const PROGRAM: Program = Program {
    project: "neutron",
    name: "neutron-openvswitch-agent",
    neighbours: Neighbours {
        lookalikes: &[
            // The metering agent's.
            ("DEFAULT", "report_interval"),
            // Former names of the API server's options, and of the connection pool's.
            ("DEFAULT", "ssl_ca_file"),
            ("DEFAULT", "ssl_cert_file"),
            ("DEFAULT", "ssl_key_file"),
            ("DEFAULT", "rpc_conn_pool_size"),
            ("DEFAULT", "conn_pool_min_size"),
            ("DEFAULT", "conn_pool_ttl"),
            // The DHCP agent's and the metadata agent's.
            ("DEFAULT", "dhcp_renewal_time"),
            ("DEFAULT", "dhcp_rebinding_time"),
            ("DEFAULT", "auth_ca_cert"),
            ("DEFAULT", "nova_metadata_host"),
            ("DEFAULT", "nova_metadata_port"),
            ("DEFAULT", "nova_metadata_protocol"),
            ("DEFAULT", "nova_metadata_insecure"),
            ("DEFAULT", "nova_client_cert"),
            ("DEFAULT", "nova_client_priv_key"),
            ("DEFAULT", "metadata_proxy_shared_secret"),
            // openstack-helm writes this slip for the server too. Mended here alone, it would make
            // the broker refuse our queues.
            (RABBIT_SECTION, "rabbit_quorum_queues"),
        ],
        unmistakable_sections: &["securitygroup"],
    },
};

const MAX: i64 = i32::MAX as i64;
const NUMBER: Kind = Integer(-MAX, MAX);
const COUNT: Kind = Integer(0, MAX);
const POSITIVE: Kind = Integer(1, MAX);
const PORT: Kind = Integer(1, 65535);
/// Seconds that travel as 32-bit milliseconds.
const SHORT_SECONDS: Kind = Integer(0, MAX / 1000);
const TLS_VERSION: Kind = Choice(&["1.2", "1.3"]);

/// What names this agent, what its connections and helpers were started with, and what cannot change
/// under running guests.
pub const NEED_RESTART: &[Declared] = &[
    HOST,
    STATE_PATH,
    TRANSPORT_URL,
    CONTROL_EXCHANGE,
    RPC_RESPONSE_TIMEOUT,
    RPC_RESPONSE_MAX_TIMEOUT,
    RPC_PING_ENABLED,
    INTEGRATION_BRIDGE,
    DATAPATH_TYPE,
    OVSDB_CONNECTION,
    OVSDB_TIMEOUT,
    OVSDB_SSL_KEY_FILE,
    OVSDB_SSL_CERT_FILE,
    OVSDB_SSL_CA_CERT_FILE,
    OF_LISTEN_ADDRESS,
    OF_LISTEN_PORT,
    OF_REQUEST_TIMEOUT,
    OF_INACTIVITY_PROBE,
    DROP_FLOWS_ON_START,
    ACCEPT_ON_TAKEOVER,
    AUDIT_INTERVAL,
    SAVED_FACTS_MAX_AGE,
    METRICS_ADDRESS,
    ROOT_HELPER,
    FIREWALL_DRIVER,
    ENABLE_SECURITY_GROUP,
    ENABLE_IPSET,
];

macro_rules! options {
    ($([$section:expr] $(
        $constant:ident = $name:literal $(was $old:expr)?, $kind:expr, $default:expr, $support:expr, $help:literal;
    )*)*) => {
        $($(pub const $constant: Declared = Declared {
            spec: OptionSpec {
                section: $section,
                name: $name,
                kind: $kind,
                default: $default,
                old_names: &[$($old)?],
            },
            support: $support,
            help: $help,
        };)*)*

        pub const ALL: &[Declared] = &[$($($constant,)*)*];
    };
}

options! {
    ["DEFAULT"]
    HOST = "host", Host, HostName, Works, "This agent's name in Neutron; it must equal Nova's name for the host";
    STATE_PATH = "state_path", Text, Is("/var/lib/neutron"), Works, "Its folder `ferrule` holds the agent's saved state and its admin socket";
    MY_IP = "my_ip", Text, Unset, Works, "Only for `$my_ip` in other values; it is not detected";
    MY_IPV6 = "my_ipv6", Text, Unset, Works, "Only for `$my_ipv6` in other values; it is not detected";
    TRANSPORT_URL = "transport_url", Secret, Is("rabbit://"), Works, "The brokers; query keys override the options of `[oslo_messaging_rabbit]`";
    CONTROL_EXCHANGE = "control_exchange", Text, Is("neutron"), Works, "The exchange that the server uses";
    RPC_RESPONSE_TIMEOUT = "rpc_response_timeout", POSITIVE, Is("60"), Works, "Seconds to wait for a reply at first";
    RPC_RESPONSE_MAX_TIMEOUT = "rpc_response_max_timeout", POSITIVE, Is("600"), Works, "Seconds to which that wait may grow";
    RPC_RESOURCES_PROCESSING_STEP = "rpc_resources_processing_step", POSITIVE, Is("20"), Works, "Ports in one status report";
    RPC_PING_ENABLED = "rpc_ping_enabled", Bool, Is("false"), Works, "Answer `oslo_rpc_server_ping`";
    EXECUTOR_THREAD_POOL_SIZE = "executor_thread_pool_size", NUMBER, Is("64"), NoEffect, "RPC handler threads";
    CONFIG_SOURCE = "config_source", List, Is(""), Refused, "Configuration from remote sources";
    BASE_MAC = "base_mac", Text, Is("fa:16:3e:00:00:00"), Works, "The MAC that the [`dhcp` extension](extensions.md#dhcp) answers from";
    DNS_DOMAIN = "dns_domain", Text, Is("openstacklocal"), Works, "The domain of guests' names, for `dhcp` and `dns_forwarder`";
    DHCP_LEASE_DURATION = "dhcp_lease_duration", NUMBER, Is("86400"), Works, "Seconds that a lease lasts; -1 is for ever";
    EXTERNAL_PIDS = "external_pids", Text, Unset, Works, "Where the stock agent noted its haproxy, which `metadata_path` ends; unset, `external/pids` in `state_path`";
    DEBUG = "debug", Bool, Is("false"), Works, "Log at the DEBUG level";
    LOG_FILE = "log_file" was ("DEFAULT", "logfile"), Text, Unset, Works, "Log to this file; a relative path starts at `log_dir`";
    LOG_DIR = "log_dir" was ("DEFAULT", "logdir"), Text, Unset, Works, "Directory of the log file, named `neutron-openvswitch-agent.log` by default";
    USE_STDERR = "use_stderr", Bool, Is("false"), Works, "Log to standard error, besides any file";
    USE_SYSLOG = "use_syslog", Bool, Is("false"), Works, "Log to `/dev/log` too";
    USE_JOURNAL = "use_journal", Bool, Is("false"), Works, "Log to systemd's journal";
    USE_JSON = "use_json", Bool, Is("false"), Works, "Log one JSON object a line, with oslo.log's keys";
    LOG_CONFIG_APPEND = "log_config_append" was ("DEFAULT", "log_config"), Text, Unset, Noticed, "Reading a Python logging file";
    LOG_ROTATION_TYPE = "log_rotation_type", Text, Is("none"), Noticed, "Log rotation by the agent itself";
    LOG_DATE_FORMAT = "log_date_format", Text, Is("%Y-%m-%d %H:%M:%S"), Noticed, "Another date format in the log";
    LOGGING_DEFAULT_FORMAT_STRING = "logging_default_format_string", Text, Is("%(asctime)s.%(msecs)03d %(process)d %(levelname)s %(name)s [-] %(instance)s%(message)s"), Noticed, "Another layout of log lines";
    LOGGING_CONTEXT_FORMAT_STRING = "logging_context_format_string", Text, Unset, NoEffect, "Layout of log lines about a request";
    DEFAULT_LOG_LEVELS = "default_log_levels", List, Unset, NoEffect, "Log levels of Python modules";
    SYSLOG_LOG_FACILITY = "syslog_log_facility", Text, Is("LOG_USER"), Works, "The facility, for syslog and the journal";
    WATCH_LOG_FILE = "watch_log_file", Bool, Is("false"), NoEffect, "Follow a rotated log file, which the agent always does";
    TAAS_PERIODIC_INTERVAL = "taas_agent_periodic_interval", NUMBER, Is("5"), NoEffect, "How often the `taas` extension looks for new tunnels, which the agent follows at once";

    ["ovs"]
    INTEGRATION_BRIDGE = "integration_bridge", Text, Is("br-int"), Works, "The bridge that guests are plugged into";
    TUNNEL_BRIDGE = "tunnel_bridge", Text, Is("br-tun"), Works, "The bridge that holds the tunnels";
    INT_PEER_PATCH_PORT = "int_peer_patch_port", Text, Is("patch-tun"), Works, "The integration bridge's patch port to the tunnel bridge";
    TUN_PEER_PATCH_PORT = "tun_peer_patch_port", Text, Is("patch-int"), Works, "The other end of that patch";
    BRIDGE_MAPPINGS = "bridge_mappings", List, Is(""), Works, "`physnet:bridge` pairs; each network and each bridge only once";
    LOCAL_IP = "local_ip", Ip, Unset, Works, "This host's tunnel endpoint; with tunnels it must be on an interface";
    DATAPATH_TYPE = "datapath_type", Choice(&["system", "netdev"]), Is("system"), Works, "The kernel or the userspace datapath";
    VHOSTUSER_SOCKET_DIR = "vhostuser_socket_dir", Text, Is("/var/run/openvswitch"), Works, "Directory of vhost-user sockets, reported to the server";
    BRIDGE_MAC_TABLE_SIZE = "bridge_mac_table_size", COUNT, Is("50000"), Works, "MAC addresses that a bridge may learn";
    OVSDB_CONNECTION = "ovsdb_connection", Text, Is("tcp:127.0.0.1:6640"), Works, "`tcp:HOST:PORT`, `unix:PATH` or `ssl:HOST:PORT`";
    OVSDB_TIMEOUT = "ovsdb_timeout", POSITIVE, Is("10"), Works, "Seconds to wait for OVSDB";
    OVSDB_DEBUG = "ovsdb_debug", Bool, Is("false"), NoEffect, "Debug output of the Python OVSDB library";
    OVSDB_SSL_KEY_FILE = "ssl_key_file", Text, Unset, Works, "The agent's private key for `ssl:`";
    OVSDB_SSL_CERT_FILE = "ssl_cert_file", Text, Unset, Works, "The agent's certificate for `ssl:`";
    OVSDB_SSL_CA_CERT_FILE = "ssl_ca_cert_file", Text, Unset, Works, "Who may have signed ovsdb-server's certificate";
    OF_LISTEN_ADDRESS = "of_listen_address", Ip, Is("127.0.0.1"), Works, "Where the agent listens for the bridges";
    OF_LISTEN_PORT = "of_listen_port", PORT, Is("6633"), Works, "The port that it listens on";
    OF_REQUEST_TIMEOUT = "of_request_timeout", POSITIVE, Is("300"), Works, "Seconds to wait for an OpenFlow reply";
    OF_INACTIVITY_PROBE = "of_inactivity_probe", SHORT_SECONDS, Is("10"), Works, "Idle seconds before a bridge probes the agent; 0 is never";
    OF_CONNECT_TIMEOUT = "of_connect_timeout", POSITIVE, Is("300"), NoEffect, "Seconds before giving up on a bridge";
    OPENFLOW_PROCESSED_PER_PORT = "openflow_processed_per_port", Bool, Is("false"), NoEffect, "One OpenFlow transaction for each port";
    USE_VETH_INTERCONNECTION = "use_veth_interconnection", Bool, Is("false"), Works, "Join physical bridges by veth pairs, not patch ports; needs `CAP_NET_ADMIN` or `root_helper`";
    IGMP_SNOOPING_ENABLE = "igmp_snooping_enable", Bool, Is("false"), Works, "Send multicast only to the ports that have joined its group";
    IGMP_FLOOD = "igmp_flood", Bool, Is("false"), Works, "With snooping, send all multicast out of the host";
    IGMP_FLOOD_REPORTS = "igmp_flood_reports", Bool, Is("true"), Works, "With snooping, send reports out of the host";
    IGMP_FLOOD_UNREGISTERED = "igmp_flood_unregistered", Bool, Is("false"), Works, "With snooping, flood groups that nobody has joined";
    QOS_METER_BANDWIDTH = "qos_meter_bandwidth", Bool, Is("false"), Works, "Have `qos` limit bandwidth with OpenFlow meters, rather than policing and queues";
    TRUNK_ENABLED = "trunk_enabled", Bool, Is("true"), Works, "Wire [trunks](features.md#trunks)";
    RP_BANDWIDTHS = "resource_provider_bandwidths", List, Is(""), Works, "`bridge:egress:ingress` in kbit/s, offered to Placement";
    RP_PACKETS_WITHOUT_DIRECTION = "resource_provider_packet_processing_without_direction", List, Is(""), Works, "`hypervisor:rate` in thousands of packets a second, offered to Placement";
    RP_PACKETS_WITH_DIRECTION = "resource_provider_packet_processing_with_direction", List, Is(""), Works, "`hypervisor:egress:ingress`, in place of the rate without direction";
    RP_HYPERVISORS = "resource_provider_hypervisors", Dict, Unset, Works, "`bridge:hypervisor` pairs, as Nova names the hypervisors";
    RP_DEFAULT_HYPERVISOR = "resource_provider_default_hypervisor", Text, Unset, Works, "The hypervisor of the other bridges; unset, this machine's canonical name";
    RP_INVENTORY_DEFAULTS = "resource_provider_inventory_defaults", Dict, Is("allocation_ratio:1.0,min_unit:1,step_size:1,reserved:0"), Works, "Fields of the bandwidth inventories; `max_unit` may be given too";
    RP_PACKET_INVENTORY_DEFAULTS = "resource_provider_packet_processing_inventory_defaults", Dict, Is("allocation_ratio:1.0,min_unit:1,step_size:1,reserved:0"), Works, "The same for packet rates";

    ["agent"]
    TUNNEL_TYPES = "tunnel_types", List, Is(""), Works, "Any of `gre`, `vxlan` and `geneve`; needs `local_ip`";
    VXLAN_UDP_PORT = "vxlan_udp_port", PORT, Is("4789"), Works, "The UDP port of VXLAN tunnels";
    DONT_FRAGMENT = "dont_fragment", Bool, Is("true"), Works, "Set the DF bit in the outer header";
    TUNNEL_CSUM = "tunnel_csum", Bool, Is("false"), Works, "Checksum the outer header";
    DSCP = "dscp", Integer(0, 63), Unset, Works, "DSCP mark of the outer header";
    DSCP_INHERIT = "dscp_inherit", Bool, Is("false"), Works, "Copy the inner mark instead; overrides `dscp`";
    L2_POPULATION = "l2_population", Bool, Is("false"), Works, "Take tunnels and remote MAC addresses from the server instead of a full mesh";
    ARP_RESPONDER = "arp_responder", Bool, Is("false"), Works, "Answer ARP for remote guests; needs `l2_population`";
    DROP_FLOWS_ON_START = "drop_flows_on_start", Bool, Is("false"), Works, "Delete all flows at start, which interrupts traffic";
    ACCEPT_ON_TAKEOVER = "accept_on_takeover", List, Is(""), Works, "What a [takeover](rollout.md#the-takeover-guard) from another agent may cause: any of `closed_ports`, `unfiltered_ports` and `stopped_traffic`; the stock agent has no such option";
    REPORT_INTERVAL = "report_interval", Float(0.0, 86400.0), Is("30"), Works, "Seconds between state reports; 0 is never";
    LOG_AGENT_HEARTBEATS = "log_agent_heartbeats", Bool, Is("false"), Works, "Have the server log each report";
    RESYNC_WINDOW = "resync_window", Integer(0, 3600), Is("30"), Works, "Seconds over which hosts spread their resync of remote groups, networks and tunnels after an outage; the stock agent has no such option";
    AUDIT_INTERVAL = "audit_interval", Integer(10, 86400), Is("1200"), Works, "The most seconds between full resyncs with the server; the stock agent has no such option";
    SAVED_FACTS_MAX_AGE = "saved_facts_max_age", COUNT, Is("3600"), Works, "Seconds for which the copy on disk may [restore ports after a reboot](operating.md#rebooting-without-the-server); 0 keeps none; the stock agent has no such option";
    METRICS_ADDRESS = "metrics_address", Text, Unset, Works, "`ADDRESS:PORT` on which to serve [metrics and health](monitoring.md#metrics); the stock agent has no such option";
    EXTENSIONS = "extensions", List, Is(""), Works, "[`qos`](features.md#qos), [`fdb`](features.md#sr-iov-the-fdb-extension) and [six more](extensions.md); any other name is refused";
    ENABLE_DISTRIBUTED_ROUTING = "enable_distributed_routing", Bool, Is("false"), Works, "[Distributed routing](features.md#routers); with tunnels it needs `l2_population` and turns `arp_responder` on";
    BAREMETAL_SMARTNIC = "baremetal_smartnic", Bool, Is("false"), Works, "Plug the representors that [smart NIC](features.md#smart-nics) ports name";
    EXPLICITLY_EGRESS_DIRECT = "explicitly_egress_direct", Bool, Is("false"), Works, "Changes nothing under a firewall, which never floods unicast to filtered ports; refused without one";
    PREVENT_ARP_SPOOFING = "prevent_arp_spoofing", Bool, Is("true"), Works, "When false, the switch checks no port's ARP, neighbour advertisements or source MAC; the `openvswitch` firewall always does";
    VETH_MTU = "veth_mtu", Text, Is("9000"), Works, "The MTU of the pairs of `use_veth_interconnection`, from 68 to 65535";
    POLLING_INTERVAL = "polling_interval", NUMBER, Is("2"), NoEffect, "Period of polling; the agent acts on events";
    MINIMIZE_POLLING = "minimize_polling", Bool, Is("true"), NoEffect, "Use OVSDB events, which the agent always does";
    OVSDB_MONITOR_RESPAWN_INTERVAL = "ovsdb_monitor_respawn_interval", NUMBER, Is("30"), NoEffect, "Pause before restarting a monitor process";
    QUITTING_RPC_TIMEOUT = "quitting_rpc_timeout", NUMBER, Is("10"), NoEffect, "RPC timeout after SIGTERM";
    GUEST_PACKET_RATE = "guest_packet_rate", Integer(10, 1_000_000), Is("1000"), Works, "Packets a second that one port may send to `dhcp`, `dns_forwarder` and `metadata_path` together; the stock agent has no such option";
    ROOT_HELPER = "root_helper", Text, Is("sudo"), Works, "Starts the helpers that write iptables, change network devices and listen to multicast, if the agent lacks the capabilities";
    ROOT_HELPER_DAEMON = "root_helper_daemon", Text, Unset, NoEffect, "Daemon for privileged commands";

    ["dhcp"]
    DHCP_ENABLE_IPV6 = "enable_ipv6", Bool, Is("true"), Works, "The [`dhcp` extension](extensions.md#dhcp) serves DHCPv6 too";
    DHCP_RENEWAL_TIME = "dhcp_renewal_time", NUMBER, Is("0"), Works, "Seconds before a guest renews its lease; 0 is half of the lease";
    DHCP_REBINDING_TIME = "dhcp_rebinding_time", NUMBER, Is("0"), Works, "Seconds before it asks any server; 0 is seven eighths";

    ["dns_forwarder"]
    UPSTREAM_DNS_SERVERS = "upstream_dns_server_ports", List, Is(""), Works, "For the [`dns_forwarder` extension](extensions.md#dns_forwarder), the resolvers, as `192.0.2.1:53` or `[2001:db8::1]:53`";
    UPSTREAM_DNS_TIMEOUT = "upstream_dns_query_timeout", POSITIVE, Is("5"), Works, "Seconds to wait for a resolver";
    CLIENT_DNS_SERVERS = "client_dns_server_ports", List, Is("169.254.169.254:53,[fd00::254]:53"), Works, "Where guests find the forwarder";

    ["metadata"]
    NOVA_METADATA_HOST = "nova_metadata_host", Text, Is("127.0.0.1"), Works, "For the [`metadata_path` extension](extensions.md#metadata_path), the name or address of Nova's metadata service";
    NOVA_METADATA_PORT = "nova_metadata_port", PORT, Is("8775"), Works, "Its port";
    NOVA_METADATA_PROTOCOL = "nova_metadata_protocol", Choice(&["http", "https"]), Is("http"), Works, "Whether to speak TLS to it";
    NOVA_METADATA_INSECURE = "nova_metadata_insecure", Bool, Is("false"), Works, "Do not verify its certificate";
    NOVA_CA_CERT = "auth_ca_cert", Text, Unset, Works, "Who may have signed its certificate; unset, this system's authorities";
    NOVA_CLIENT_CERT = "nova_client_cert", Text, Unset, Works, "The agent's certificate";
    NOVA_CLIENT_KEY = "nova_client_priv_key", Text, Unset, Works, "Its key, unless that is in the same file";
    METADATA_SECRET = "metadata_proxy_shared_secret", Secret, Unset, Works, "Signs instances' ids; it must equal Nova's";
    METADATA_PROVIDER_CIDR = "provider_cidr", Text, Is("240.0.0.0/16"), NoEffect, "Addresses on the stock agent's metadata bridge";
    METADATA_PROVIDER_VLAN = "provider_vlan_id", NUMBER, Is("1"), NoEffect, "That bridge's VLAN";
    METADATA_PROVIDER_MAC = "provider_base_mac", Text, Is("fa:16:ee:00:00:00"), NoEffect, "Its MACs";
    METADATA_LISTEN_PORT = "host_proxy_listen_port", NUMBER, Is("80"), NoEffect, "The port of haproxy";

    ["metadata_rate_limiting"]
    METADATA_RATE_LIMIT = "rate_limit_enabled", Bool, Is("false"), Works, "`metadata_path` limits each port's requests, of both IP versions";
    METADATA_BASE_WINDOW = "base_window_duration", POSITIVE, Is("10"), Works, "Seconds in the longer window";
    METADATA_BASE_LIMIT = "base_query_rate_limit", POSITIVE, Is("10"), Works, "Requests in it";
    METADATA_BURST_WINDOW = "burst_window_duration", POSITIVE, Is("10"), Works, "Seconds in the shorter window";
    METADATA_BURST_LIMIT = "burst_query_rate_limit", POSITIVE, Is("10"), Works, "Requests in it";

    ["fdb"]
    FDB_MAPPINGS = "shared_physical_device_mappings", List, Is(""), Works, "For the [`fdb` extension](features.md#sr-iov-the-fdb-extension), `physnet:device` pairs; a physical network may repeat";

    ["local_ip"]
    STATIC_NAT = "static_nat", Bool, Is("false"), Works, "Translate [local IPs](extensions.md#local_ip) without conntrack, as is always done for ports that flows filter";

    ["ml2"]
    RP_TUNNELLED_NAME = "tunnelled_network_rp_name", Text, Is("rp_tunnelled"), Works, "Stands for the tunnels in `resource_provider_bandwidths`; it must equal the server's";

    ["network_log"]
    NETWORK_LOG_RATE = "rate_limit", Integer(100, MAX), Is("100"), Works, "For the `log` extension, the most events a second of each port and verdict";
    NETWORK_LOG_BURST = "burst_limit", Integer(25, MAX), Is("25"), Works, "The most of them at once";
    NETWORK_LOG_FILE = "local_output_log_base", Text, Unset, Works, "The file for the events; unset, the journal with `use_journal`, or else syslog";
    NETWORK_LOG_FORMAT = "output_format", Choice(&["stock", "json"]), Is("stock"), Works, "`json` also names the rules that allowed a connection; the stock agent has no such option";

    ["securitygroup"]
    FIREWALL_DRIVER = "firewall_driver", Text, Is("noop"), Works, "`openvswitch`, `iptables_hybrid` or `noop`, by alias or class path; `iptables` is refused";
    ENABLE_SECURITY_GROUP = "enable_security_group", Bool, Is("true"), Works, "When false, no security group is enforced, and `iptables` is accepted as `noop`";
    ENABLE_IPSET = "enable_ipset", Bool, Is("true"), Works, "Under `iptables_hybrid`, keep the members of remote groups in IP sets";
    PERMITTED_ETHERTYPES = "permitted_ethertypes", List, Is(""), Works, "Further ethertypes that pass on ports that flows filter, such as `0x4008`; IP, ARP and VLAN types are refused";
    HONOR_STATELESS_GROUPS = "honor_stateless_groups", Bool, Is("true"), Works, "Off, `openvswitch` enforces stateless groups as stateful, as the stock driver does; the stock agent has no such option";
    FILTER_MULTICAST = "filter_multicast", Bool, Is("true"), Works, "Off, IP multicast and broadcast reach a port that flows filter whatever its rules, as under the stock driver; the stock agent has no such option";

    ["oslo_concurrency"]
    LOCK_PATH = "lock_path", Text, Unset, NoEffect, "Folder of lock files";

    ["xenapi"]
    XENAPI_CONNECTION_URL = "connection_url", Text, Unset, Refused, "Running under XenAPI";

    [RABBIT_SECTION]
    HEARTBEAT_TIMEOUT_THRESHOLD = "heartbeat_timeout_threshold", Integer(0, 65535), Is("60"), Works, "Silent seconds before a broker counts as dead; 0 takes the broker's value";
    RABBIT_LOGIN_METHOD = "rabbit_login_method" was ("DEFAULT", "rabbit_login_method"), Choice(&["AMQPLAIN", "PLAIN", "EXTERNAL", "RABBIT-CR-DEMO"]), Is("AMQPLAIN"), Works, "The SASL mechanism; `EXTERNAL` needs `ssl_cert_file`";
    RABBIT_RETRY_INTERVAL = "rabbit_retry_interval", POSITIVE, Is("1"), Works, "Seconds to pause after every broker has failed";
    RABBIT_RETRY_BACKOFF = "rabbit_retry_backoff" was ("DEFAULT", "rabbit_retry_backoff"), COUNT, Is("2"), Works, "Seconds that each further round adds";
    RABBIT_INTERVAL_MAX = "rabbit_interval_max", POSITIVE, Is("30"), Works, "The longest pause, in seconds";
    KOMBU_RECONNECT_DELAY = "kombu_reconnect_delay" was ("DEFAULT", "kombu_reconnect_delay"), Float(0.0, 4.5), Is("1.0"), Works, "Seconds to pause after losing a connection";
    KOMBU_RECONNECT_SPLAY = "kombu_reconnect_splay", Float(0.0, 86400.0), Is("0.0"), Works, "The most seconds that chance adds to that pause";
    KOMBU_FAILOVER_STRATEGY = "kombu_failover_strategy", Choice(&["round-robin", "shuffle"]), Is("round-robin"), Works, "The order in which brokers are tried";
    RABBIT_QOS_PREFETCH_COUNT = "rabbit_qos_prefetch_count", Integer(0, 65535), Is("0"), Works, "Unacknowledged messages allowed; 0 picks a built-in bound";
    RABBIT_TRANSIENT_QUEUES_TTL = "rabbit_transient_queues_ttl", SHORT_SECONDS, Is("1800"), Works, "Seconds that an abandoned reply or fanout queue lives; 0 is for ever";
    RABBIT_SSL = "ssl" was (RABBIT_SECTION, "rabbit_use_ssl"), Bool, Is("false"), Works, "Speak [TLS](broker.md#tls) to the broker";
    AMQP_DURABLE_QUEUES = "amqp_durable_queues", Bool, Is("false"), Works, "The queues of topics outlast a restart of the broker";
    AMQP_AUTO_DELETE = "amqp_auto_delete" was ("DEFAULT", "amqp_auto_delete"), Bool, Is("false"), Works, "The queues of topics go with their last consumer";
    RABBIT_HA_QUEUES = "rabbit_ha_queues" was ("DEFAULT", "rabbit_ha_queues"), Bool, Is("false"), Works, "Mark classic queues as mirrored";
    RABBIT_QUORUM_QUEUE = "rabbit_quorum_queue", Bool, Is("false"), Works, "The queues of topics are quorum queues";
    RABBIT_TRANSIENT_QUORUM_QUEUE = "rabbit_transient_quorum_queue", Bool, Is("false"), Works, "The queues of replies and fanouts are quorum queues";
    RABBIT_STREAM_FANOUT = "rabbit_stream_fanout", Bool, Is("false"), Works, "Fanouts are read from shared streams; needs `rabbit_transient_quorum_queue`";
    USE_QUEUE_MANAGER = "use_queue_manager", Bool, Is("false"), Works, "The queues of replies and fanouts have the same names at each start";
    KOMBU_COMPRESSION = "kombu_compression", Text, Unset, Refused, "Message compression";
    RABBIT_SSL_CA_FILE = "ssl_ca_file" was (RABBIT_SECTION, "kombu_ssl_ca_certs"), Text, Unset, Works, "Who may have signed the broker's certificate; unset, this system's authorities";
    SSL_ACCEPT_ANY_CERTIFICATE = "ssl_accept_any_certificate", Bool, Is("false"), Works, "Do not verify the broker, so that anyone can pose as it; the stock agent has no such option";
    RABBIT_SSL_CERT_FILE = "ssl_cert_file" was (RABBIT_SECTION, "kombu_ssl_certfile"), Text, Unset, Works, "The agent's certificate";
    RABBIT_SSL_KEY_FILE = "ssl_key_file" was (RABBIT_SECTION, "kombu_ssl_keyfile"), Text, Unset, Works, "Its key, unless that is in the same file";
    RABBIT_SSL_VERSION = "ssl_version", Text, Unset, NoEffect, "A protocol name of Python's; see `tls_minimum_version`";
    SSL_ENFORCE_HOSTNAME_VERIFICATION = "ssl_enforce_hostname_verification", Bool, Is("true"), Works, "With `ssl_ca_file`, the broker's certificate must name its host";
    SSL_ENFORCE_FIPS_MODE = "ssl_enforce_fips_mode", Bool, Is("false"), NoEffect, "TLS in FIPS mode; refused with `ssl`";
    TLS_MINIMUM_VERSION = "tls_minimum_version", TLS_VERSION, Unset, Works, "The oldest version of TLS allowed";
    TLS_MAXIMUM_VERSION = "tls_maximum_version", TLS_VERSION, Unset, Works, "The newest";
    RABBIT_QUORUM_DELIVERY_LIMIT = "rabbit_quorum_delivery_limit", NUMBER, Is("0"), Works, "Deliveries of one message from a quorum queue; 0 leaves it to the broker";
    RABBIT_QUORUM_MAX_MEMORY_LENGTH = "rabbit_quorum_max_memory_length", NUMBER, Is("0"), Works, "Messages that a quorum queue keeps in memory";
    RABBIT_QUORUM_MAX_MEMORY_BYTES = "rabbit_quorum_max_memory_bytes", Integer(0, i64::MAX), Is("0"), Works, "The same in bytes";
    ENABLE_CANCEL_ON_FAILOVER = "enable_cancel_on_failover", Bool, Is("false"), Works, "Reconnect when a mirrored queue fails over";
    RABBIT_HOSTNAME = "hostname", Text, HostName, Works, "Part of the names of `use_queue_manager`";
    RABBIT_PROCESSNAME = "processname", Text, Is("neutron-openvswitch-agent"), Works, "Another part";
    HEARTBEAT_RATE = "heartbeat_rate", NUMBER, Is("3"), NoEffect, "Heartbeat checks in each timeout";
    HEARTBEAT_IN_PTHREAD = "heartbeat_in_pthread", Bool, Is("false"), NoEffect, "Send heartbeats from a native thread";
    DIRECT_MANDATORY_FLAG = "direct_mandatory_flag", Bool, Is("true"), NoEffect, "Mark replies as mandatory";
    KOMBU_MISSING_CONSUMER_RETRY_TIMEOUT = "kombu_missing_consumer_retry_timeout" was (RABBIT_SECTION, "kombu_reconnect_timeout"), NUMBER, Is("60"), NoEffect, "Seconds to retry a reply whose queue is gone";
    RPC_CONN_POOL_SIZE = "rpc_conn_pool_size", POSITIVE, Is("30"), NoEffect, "Tunes the connection pool";
    CONN_POOL_MIN_SIZE = "conn_pool_min_size", NUMBER, Is("2"), NoEffect, "Tunes the connection pool";
    CONN_POOL_TTL = "conn_pool_ttl", NUMBER, Is("1200"), NoEffect, "Tunes the connection pool";
}
