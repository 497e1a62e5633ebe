//! The real Nova, with Keystone, Glance and Placement. See docs/dev/lab.md.

mod client;
mod compute;
mod config;
mod image;
mod schemas;
mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use self::client::Client;
pub use self::compute::Compute;
use self::config::{Api, GLANCE, KEYSTONE, METADATA, NOVA, PLACEMENT, STATE};
pub use self::server::Server;
use crate::controller::Controller;
use crate::paths::workspace;
use crate::process::{Daemon, Place};

/// The name of the one flavor, and of the one image that boots.
const TINY: &str = "tiny";

/// The services on the controller.
pub struct Nova {
    _daemons: Vec<Daemon>,
    client: Client,
    image: String,
    transport_url: String,
}

impl Nova {
    pub(crate) fn start(controller: &Controller) -> Result<Self> {
        let parts = [
            config::venv().join("requirements.txt"),
            config::unpacked().join("initramfs.cpio"),
        ];
        ensure!(
            parts.iter().all(|part| part.exists()),
            "Nova is not installed: run scripts/install --nova"
        );
        eprintln!("Starting Keystone, Glance, Placement and Nova");
        let (services, transport_url) = (Services::new(controller)?, controller.broker.url());
        schemas::load(controller.database()?, &services)?;

        let apis = [KEYSTONE, PLACEMENT, GLANCE, NOVA, METADATA];
        let started = apis.iter().map(|api| services.serve(api));
        let mut daemons = started.collect::<Result<Vec<_>>>()?;
        for (api, daemon) in apis.iter().zip(&daemons) {
            daemon.wait_ready(|| client::answers(api))?;
        }
        let client = Client::sign_in()?;
        client.fill_catalogue()?;
        // These give up unless they find Placement.
        for program in ["nova-conductor", "nova-scheduler"] {
            let daemon = Daemon::new(program, &services.logs);
            daemon.start(services.command(program, "nova.conf"))?;
            daemons.push(daemon);
        }
        let flavor = json!({"id": TINY, "name": TINY, "ram": 128, "vcpus": 1, "disk": 1});
        client.post(&NOVA, "flavors", json!({"flavor": flavor}))?;
        let image = image::upload(&client)?;
        for daemon in &daemons[apis.len()..] {
            daemon.wait_ready(|| daemon.log_text().contains(" node (version "))?;
        }
        let relay = client.clone();
        (controller.notifications()?)
            .relay_to(move |events| relay.post(&NOVA, "os-server-external-events", events));
        Ok(Self {
            _daemons: daemons,
            client,
            image,
            transport_url,
        })
    }

    /// The options of `[metadata]` with which an agent reaches the metadata service.
    pub fn metadata_options() -> [(&'static str, String); 2] {
        [
            (
                "nova_metadata_host",
                crate::fabric::CONTROLLER_IP.to_string(),
            ),
            (
                "metadata_proxy_shared_secret",
                config::METADATA_SECRET.into(),
            ),
        ]
    }

    /// The variables with which the `openstack` client signs in.
    pub fn client_environment() -> impl Iterator<Item = (String, String)> {
        let variables = config::credentials().into_iter();
        variables.map(|(name, value)| (format!("OS_{}", name.to_uppercase()), value))
    }
}

/// Makes the commands of the controller's services. Their configuration lies among their logs.
struct Services {
    logs: PathBuf,
}

impl Services {
    fn new(controller: &Controller) -> Result<Self> {
        let logs = controller.logs.clone();
        let nova = config::nova_controller(&controller.broker.url());
        for (file, config) in [
            ("keystone.conf", config::keystone()),
            ("glance-api.conf", config::glance()),
            ("placement.conf", config::placement()),
            ("nova.conf", nova),
        ] {
            fs::write(logs.join(file), config.to_string())?;
        }
        let paste = config::venv().join("etc/nova/api-paste.ini");
        fs::copy(paste, logs.join("api-paste.ini"))?;
        let keys = Path::new(STATE).join("keys");
        fs::create_dir_all(&keys)?;
        for number in ["0", "1"] {
            // 32 bytes in base64.
            let key: String = (0..43).map(|_| fastrand::alphanumeric()).collect();
            fs::write(keys.join(number), key + "=")?;
        }
        Ok(Self { logs })
    }

    fn command(&self, program: &str, config_file: &str) -> Command {
        let mut command = python_command(Place::default(), program);
        command
            .arg("--config-file")
            .arg(self.logs.join(config_file));
        command
    }

    fn serve(&self, api: &Api) -> Result<Daemon> {
        let mut command = python_command(Place::default(), "python");
        for service in ["KEYSTONE", "GLANCE", "PLACEMENT", "NOVA"] {
            command.env(format!("OS_{service}_CONFIG_DIR"), &self.logs);
        }
        command
            .arg(workspace().join("crates/lab/python/wsgi_server.py"))
            .args([api.module, &api.port.to_string()]);
        let daemon = Daemon::new(api.name, &self.logs);
        daemon.start(command).map(|()| daemon)
    }
}

/// Puts the scripts that stand for `ssh`, `scp` and QEMU on the `PATH`, and Nova's programs.
fn with_programs(place: Place) -> Place {
    let (scripts, venv) = (workspace().join("crates/lab/nova"), config::venv());
    let (scripts, venv) = (scripts.display(), venv.display());
    place.with_env("PATH", format!("{scripts}:{venv}/bin:/usr/sbin:/usr/bin"))
}

/// A program of Nova's environment.
fn python_command(place: Place, program: &str) -> Command {
    let site = workspace().join("crates/lab/python/site");
    let bindings = config::unpacked().join("usr/lib/python3/dist-packages");
    with_programs(place)
        .with_env(
            "PYTHONPATH",
            format!("{}:{}", site.display(), bindings.display()),
        )
        .with_env("PYTHONUNBUFFERED", "1")
        .command(program)
}
