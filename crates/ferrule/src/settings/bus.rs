//! The options of the message bus.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use oslo::config::{Setting, Value};
use oslo::messaging::{Failover, LoginMethod, Options, Queues, QuorumLimits, TransportUrl};

use super::options::{self, RABBIT_SECTION, TRANSPORT_URL};
use super::reader::Reader;

/// Also folds the options that it sets into `reader`.
pub(super) fn url(reader: &mut Reader) -> TransportUrl {
    let url = reader
        .required_text(&TRANSPORT_URL)
        .parse::<TransportUrl>()
        .unwrap_or_else(|error| {
            reader.refuse(&TRANSPORT_URL, error.to_string());
            TransportUrl::default()
        });
    apply_query(reader, &url);
    url
}

pub(super) fn read(reader: &mut Reader, host: &str) -> Options {
    Options {
        url: url(reader),
        host: host.to_owned(),
        control_exchange: reader.required_text(&options::CONTROL_EXCHANGE),
        response_timeout: reader.seconds(&options::RPC_RESPONSE_TIMEOUT),
        response_max_timeout: reader.seconds(&options::RPC_RESPONSE_MAX_TIMEOUT),
        heartbeat_timeout: reader.seconds(&options::HEARTBEAT_TIMEOUT_THRESHOLD),
        login_method: login_method(reader),
        retry_interval: reader.seconds(&options::RABBIT_RETRY_INTERVAL),
        retry_backoff: reader.seconds(&options::RABBIT_RETRY_BACKOFF),
        retry_interval_max: reader.seconds(&options::RABBIT_INTERVAL_MAX),
        reconnect_delay: reader.seconds(&options::KOMBU_RECONNECT_DELAY),
        reconnect_splay: reader.seconds(&options::KOMBU_RECONNECT_SPLAY),
        failover: match reader.text(&options::KOMBU_FAILOVER_STRATEGY).as_str() {
            "shuffle" => Failover::Shuffle,
            _ => Failover::RoundRobin,
        },
        prefetch_count: reader.integer(&options::RABBIT_QOS_PREFETCH_COUNT),
        transient_queues_ttl: reader.seconds(&options::RABBIT_TRANSIENT_QUEUES_TTL),
        queues: queues(reader),
        tls: reader.is_on(&options::RABBIT_SSL).then(|| tls(reader)),
        ..Options::default()
    }
}

/// The URL's query overrides options of the rabbit section.
fn apply_query(reader: &mut Reader, url: &TransportUrl) {
    let Some(origin) = reader.setting(&TRANSPORT_URL).map(|url| url.origin.clone()) else {
        return;
    };
    for (position, (key, text)) in (1..).zip(url.query()) {
        let mut declared = options::ALL.iter();
        match declared.find(|option| option.spec.section == RABBIT_SECTION && option.spec.name == key) {
            Some(option) => reader.set(option, Setting::parse(&option.spec, text, origin.clone())),
            // The key is not quoted, as it may be a piece of a password.
            None => reader.refuse(
                &TRANSPORT_URL,
                format!("query key number {position} is no option of [{RABBIT_SECTION}]; correct or remove it"),
            ),
        }
    }
}

fn login_method(reader: &mut Reader) -> LoginMethod {
    let option = &options::RABBIT_LOGIN_METHOD;
    match reader.text(option).as_str() {
        "PLAIN" => LoginMethod::Plain,
        "RABBIT-CR-DEMO" => LoginMethod::RabbitCrDemo,
        "EXTERNAL" => {
            if !reader.is_on(&options::RABBIT_SSL)
                || reader.text(&options::RABBIT_SSL_CERT_FILE).is_empty()
            {
                reader.refuse(
                    option,
                    "needs TLS with a certificate; set ssl and ssl_cert_file",
                );
            }
            LoginMethod::External
        }
        _ => LoginMethod::AmqPlain,
    }
}

fn queues(reader: &mut Reader) -> Queues {
    use options::{
        AMQP_AUTO_DELETE, RABBIT_HA_QUEUES, RABBIT_QUORUM_QUEUE, RABBIT_STREAM_FANOUT,
        RABBIT_TRANSIENT_QUORUM_QUEUE, USE_QUEUE_MANAGER,
    };
    for (option, rival) in [
        (&RABBIT_HA_QUEUES, &RABBIT_QUORUM_QUEUE),
        (&RABBIT_HA_QUEUES, &RABBIT_TRANSIENT_QUORUM_QUEUE),
        (&AMQP_AUTO_DELETE, &RABBIT_QUORUM_QUEUE),
    ] {
        if reader.is_on(option) && reader.is_on(rival) {
            let rival = rival.spec.name;
            reader.refuse(
                option,
                format!("cannot go with {rival}; set both as on the server"),
            );
        }
    }
    if reader.is_on(&RABBIT_STREAM_FANOUT) && !reader.is_on(&RABBIT_TRANSIENT_QUORUM_QUEUE) {
        let message = "needs rabbit_transient_quorum_queue; set both as on the server";
        reader.refuse(&RABBIT_STREAM_FANOUT, message);
    }
    // The stock agent's names end in a number, so neither agent can read the other's queues.
    let stable_name = reader.is_on(&USE_QUEUE_MANAGER).then(|| {
        let [host, process] =
            [&options::RABBIT_HOSTNAME, &options::RABBIT_PROCESSNAME].map(|part| reader.text(part));
        format!("{host}:{process}:ferrule")
    });
    let limit = |option| match reader.value(option) {
        Value::Integer(limit) => limit,
        _ => 0,
    };
    Queues {
        durable: reader.is_on(&options::AMQP_DURABLE_QUEUES),
        auto_delete: reader.is_on(&AMQP_AUTO_DELETE),
        mirrored: reader.is_on(&RABBIT_HA_QUEUES),
        cancel_on_failover: reader.is_on(&options::ENABLE_CANCEL_ON_FAILOVER),
        quorum: reader.is_on(&RABBIT_QUORUM_QUEUE),
        transient_quorum: reader.is_on(&RABBIT_TRANSIENT_QUORUM_QUEUE),
        quorum_limits: QuorumLimits {
            deliveries: limit(&options::RABBIT_QUORUM_DELIVERY_LIMIT),
            messages_in_memory: limit(&options::RABBIT_QUORUM_MAX_MEMORY_LENGTH),
            bytes_in_memory: limit(&options::RABBIT_QUORUM_MAX_MEMORY_BYTES),
        },
        stream_fanout: reader.is_on(&RABBIT_STREAM_FANOUT),
        stable_name,
    }
}

fn tls(reader: &mut Reader) -> tls::Client {
    let option_for = |file| match file {
        tls::File::Key => &options::RABBIT_SSL_KEY_FILE,
        tls::File::Certificate => &options::RABBIT_SSL_CERT_FILE,
        tls::File::Authorities => &options::RABBIT_SSL_CA_FILE,
    };
    let [key, certificate, authorities] = [
        tls::File::Key,
        tls::File::Certificate,
        tls::File::Authorities,
    ]
    .map(|file| reader.path(option_for(file)));
    if key.is_some() && certificate.is_none() {
        reader.refuse(
            option_for(tls::File::Key),
            "needs ssl_cert_file; set both or neither",
        );
    }
    if reader.is_on(&options::SSL_ENFORCE_FIPS_MODE) {
        let message = "this agent's TLS has no FIPS mode; keep the stock agent here";
        reader.refuse(&options::SSL_ENFORCE_FIPS_MODE, message);
    }
    let client = tls::Client {
        identity: certificate.map(|certificate| tls::Identity {
            key: key.unwrap_or_else(|| certificate.clone()),
            certificate,
        }),
        trust: trust(reader, authorities),
        versions: tls_versions(reader),
    };
    if reader.opens_other_files {
        for error in client.faults() {
            reader.refuse(option_for(error.file), error.to_string());
        }
    }
    client
}

fn trust(reader: &mut Reader, authorities: Option<PathBuf>) -> tls::Trust {
    use options::{SSL_ACCEPT_ANY_CERTIFICATE, SSL_ENFORCE_HOSTNAME_VERIFICATION};
    let accepts_any = reader.is_on(&SSL_ACCEPT_ANY_CERTIFICATE);
    let checks_name = reader.is_on(&SSL_ENFORCE_HOSTNAME_VERIFICATION);
    match authorities {
        Some(authorities) => {
            if accepts_any {
                let message = "cannot go with ssl_ca_file; remove one of them";
                reader.refuse(&SSL_ACCEPT_ANY_CERTIFICATE, message);
            }
            tls::Trust::Listed {
                authorities,
                checks_name,
            }
        }
        None if accepts_any => {
            let message = "anyone can pose as the broker, and is then sent its password";
            reader.notice(&SSL_ACCEPT_ANY_CERTIFICATE, message);
            tls::Trust::Anyone
        }
        None => {
            if !checks_name {
                let message = "has no effect without ssl_ca_file, \
                               since this system's authorities sign certificates for anyone";
                reader.notice(&SSL_ENFORCE_HOSTNAME_VERIFICATION, message);
            }
            tls::Trust::System
        }
    }
}

fn tls_versions(reader: &mut Reader) -> RangeInclusive<tls::Version> {
    let version = |option, unset: &tls::Version| match reader.text(option).as_str() {
        "1.2" => tls::Version::Tls12,
        "1.3" => tls::Version::Tls13,
        _ => *unset,
    };
    let versions = version(&options::TLS_MINIMUM_VERSION, tls::ALL_VERSIONS.start())
        ..=version(&options::TLS_MAXIMUM_VERSION, tls::ALL_VERSIONS.end());
    if versions.is_empty() {
        reader.refuse(
            &options::TLS_MINIMUM_VERSION,
            "is above tls_maximum_version; lower it",
        );
    }
    versions
}
