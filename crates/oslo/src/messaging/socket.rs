//! Dialling a broker and logging in.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Duration;

use lapin::tcp::{AMQPUriTcpExt, RustlsConnector, TLSConfig};
use lapin::uri::{
    AMQPAuthority, AMQPQueryString, AMQPScheme, AMQPUri, AMQPUserInfo, SASLMechanism,
};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use nix::sys::socket::{setsockopt, sockopt};

use super::fault::Fault;
use super::{Host, LoginMethod, Options};

const REPLY_SUCCESS: u16 = 200;
/// The least for which a broker's machine may be silent, so that a few lost packets cost no connection.
const SHORTEST_SILENCE: Duration = Duration::from_secs(10);
const PROBE_SECONDS: u32 = 3;
const CHECK_TLS: &str = "check that the port takes TLS, and that the broker accepts \
                         [oslo_messaging_rabbit] ssl_cert_file and the versions of TLS allowed here";

const LABELS: tls::Labels = tls::Labels {
    authorities: "[oslo_messaging_rabbit] ssl_ca_file",
    certificate: "[oslo_messaging_rabbit] ssl_cert_file",
};

/// Left to itself, lapin keeps its thread and socket until a frozen broker says goodbye.
pub(super) struct ShutdownOnDrop(TcpStream);

impl ShutdownOnDrop {
    /// Has the kernel end the connection soon after the path is cut. The broker's kernel answers
    /// however slow the broker is, so this can be much less patient than heartbeats. It is not for a
    /// connection that an alarm blocks: Linux counts a window that stays shut as silence too.
    pub fn notice_cuts(&self, options: &Options) -> io::Result<()> {
        let silence = (options.heartbeat_timeout / 6).max(SHORTEST_SILENCE);
        let silence = silence.as_millis().try_into().unwrap_or(i32::MAX as u32);
        setsockopt(&self.0, sockopt::TcpUserTimeout, &silence)?;
        setsockopt(&self.0, sockopt::TcpKeepIdle, &PROBE_SECONDS)?;
        setsockopt(&self.0, sockopt::TcpKeepInterval, &1)?;
        Ok(setsockopt(&self.0, sockopt::KeepAlive, &true)?)
    }
}

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

/// `purpose` ends the name under which the broker lists the connection.
pub(super) async fn dial(
    host: &Host,
    options: &Options,
    purpose: &str,
) -> Result<(Connection, ShutdownOnDrop), Fault> {
    let uri = uri(host, options);
    let runtime = lapin::runtime::default_runtime()?;
    // This sets TCP_NODELAY.
    let mut stream = (uri.connect_with_config_async(TLSConfig::default(), &runtime)).await?;
    let AsyncTcpStream::Plain(plain) = &stream else {
        return Err(io::Error::from(io::ErrorKind::Unsupported).into());
    };
    let socket = ShutdownOnDrop(plain.get_ref().as_fd().try_clone_to_owned()?.into());
    if let Some(tls) = &options.tls {
        let connector = RustlsConnector::from(tls.load()?);
        stream = (stream.into_rustls(&connector, &host.name).await)
            .map_err(|error| explain_tls(&error, tls))?;
    }
    let stream = Mutex::new(Some(stream));
    let hand_over = async move |_, _| {
        let stream = stream.lock().ok().and_then(|mut stream| stream.take());
        stream.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into())
    };
    let name = format!("{}:{} {purpose}", options.host, std::process::id());
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    match Connection::connector(uri, runtime, hand_over, properties).await {
        Ok(connection) => Ok((connection, socket)),
        Err(error) => Err(explain_login(error, options)),
    }
}

pub(super) async fn close(connection: &Connection) -> Result<(), Fault> {
    Ok((connection.close(REPLY_SUCCESS, "shutting down".into())).await?)
}

fn explain_tls(error: &io::Error, client: &tls::Client) -> Fault {
    let Some(mut refusal) = tls::explain(error, &client.trust, &LABELS) else {
        return Fault::explained(error, CHECK_TLS);
    };
    if tls::is_wrong_name(error) {
        refusal += ". With ssl_ca_file set, [oslo_messaging_rabbit] \
                    ssl_enforce_hostname_verification can turn this check off";
    }
    io::Error::other(refusal).into()
}

fn explain_login(error: lapin::Error, options: &Options) -> Fault {
    let remedy = match (error.kind(), &options.tls) {
        (lapin::ErrorKind::ProtocolError(_), _) => {
            "check the user, password and virtual host in [DEFAULT] transport_url"
        }
        // In TLS 1.3 the broker judges our certificate after the handshake.
        (lapin::ErrorKind::IOError(cause), Some(client)) => return explain_tls(cause, client),
        (_, Some(_)) => CHECK_TLS,
        (_, None) => "if the port takes only TLS, set [oslo_messaging_rabbit] ssl",
    };
    Fault::explained(error, remedy)
}

fn uri(host: &Host, options: &Options) -> AMQPUri {
    let heartbeat = options.heartbeat_timeout.as_secs();
    AMQPUri {
        scheme: AMQPScheme::AMQP,
        authority: AMQPAuthority {
            userinfo: AMQPUserInfo {
                username: host.user.clone(),
                password: host.password.expose().into(),
            },
            host: host.name.clone(),
            port: host.port,
        },
        vhost: options.url.virtual_host().into(),
        query: AMQPQueryString {
            heartbeat: Some(heartbeat.try_into().unwrap_or(u16::MAX)),
            auth_mechanism: Some(match options.login_method {
                LoginMethod::AmqPlain => SASLMechanism::AMQPlain,
                LoginMethod::Plain => SASLMechanism::Plain,
                LoginMethod::External => SASLMechanism::External,
                LoginMethod::RabbitCrDemo => SASLMechanism::RabbitCrDemo,
            }),
            ..Default::default()
        },
    }
}
