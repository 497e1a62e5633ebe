//! How kolla-ansible and openstack-helm run the agent's container, and probe it.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lab::{ContainerSpec, Hypervisor, json, venv, workspace};

const HYBRID: &str = "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver";
const AGENT_INI: &str = "/etc/neutron/plugins/ml2/openvswitch_agent.ini";

pub struct Deployment {
    /// As `make-base` knows it.
    pub layout: &'static str,
    pub recipe: &'static str,
    pub spec: ContainerSpec,
    pub flags: String,
    /// A script for the container that succeeds while the tool would call it healthy.
    pub probe: String,
    /// The host's side of `openvswitch_agent.ini`.
    agent_ini: PathBuf,
}

impl Deployment {
    pub fn kolla(host: &Hypervisor) -> Result<Self> {
        let mut files = Files::new(host, "/var/lib/kolla/venv", 42435)?;
        let rootwrap = "sudo neutron-rootwrap /etc/neutron/rootwrap.conf";
        host.set("DEFAULT", "state_path", "/var/lib/neutron/kolla")?;
        host.set("DEFAULT", "log_dir", "/var/log/kolla/neutron")?;
        host.set("oslo_concurrency", "lock_path", "/var/lib/neutron/tmp")?;
        host.set("agent", "root_helper", rootwrap)?;
        host.set(
            "privsep",
            "helper_command",
            &format!("{rootwrap} privsep-helper"),
        )?;
        let config = fs::read_to_string(host.config_file())?;
        files.file("/etc/neutron/neutron.conf", &config)?;
        files.folder("/var/log/kolla/neutron")?;
        let flags = format!("--config-file /etc/neutron/neutron.conf --config-file {AGENT_INI}");
        let command = json!({"command": format!("neutron-openvswitch-agent {flags}")});
        files.file(
            "/var/lib/kolla/config_files/config.json",
            &command.to_string(),
        )?;

        let url = config.lines().find(|it| it.starts_with("transport_url"));
        let port = url.and_then(|url| url.rsplit(':').next()?.split('/').next());
        let port = port.context("the broker has no port")?;
        Self {
            layout: "kolla",
            recipe: "kolla-ansible",
            agent_ini: files.file(AGENT_INI, "")?,
            spec: ContainerSpec {
                mounts: files.mounts,
                ..ContainerSpec::default()
            },
            flags,
            probe: format!("healthcheck_port neutron-openvswitch-agent {port}"),
        }
        .under_hybrid()
    }

    pub fn helm(host: &Hypervisor) -> Result<Self> {
        const USER: u32 = 42424;
        let mut files = Files::new(host, "/var/lib/openstack", USER)?;
        let rootwrap = |suffix| {
            format!(
                "sudo /var/lib/openstack/bin/neutron-rootwrap{suffix} /etc/neutron/rootwrap.conf"
            )
        };
        host.set("DEFAULT", "state_path", "/var/lib/neutron")?;
        host.set("oslo_concurrency", "lock_path", "/run/lock")?;
        host.set("agent", "root_helper", &rootwrap(""))?;
        host.set("agent", "root_helper_daemon", &rootwrap("-daemon"))?;
        let config = fs::read_to_string(host.config_file())?;
        files.file("/etc/neutron/neutron.conf", &config)?;
        for folder in ["/tmp", "/var/lib/neutron", "/run/lock"] {
            files.folder(folder)?;
        }
        // The chart mounts filters of its own.
        let filters = venv().join("etc/neutron/rootwrap.d/rootwrap.filters");
        files.mount(&filters, "/etc/neutron/rootwrap.d/rootwrap.filters");
        let call = workspace().join("crates/ferrule/tests/e2e/operators/probe.py");
        files.mount(&call, "/tmp/health-probe.py");
        // Its init container does this.
        chown(host.switch().db_socket(), Some(USER), None)?;

        let flags = format!(
            "--config-file /etc/neutron/neutron.conf --config-file {AGENT_INI} \
             --config-dir /etc/neutron/neutron.conf.d"
        );
        let command = [
            "sh",
            "-c",
            &format!("exec neutron-openvswitch-agent {flags}"),
        ];
        Self {
            layout: "helm",
            recipe: "openstack-helm",
            agent_ini: files.file(AGENT_INI, "")?,
            spec: ContainerSpec {
                user: Some("42424"),
                command: Some(command.map(String::from).into()),
                read_only: true,
                mounts: files.mounts,
            },
            probe: format!(
                "ovs-vsctl br-exists br-int
                 test -z \"$(ovs-vsctl show | grep error:)\"
                 python /tmp/health-probe.py /etc/neutron/neutron.conf {} |
                     grep 'Endpoint does not support RPC method'",
                host.name()
            ),
            flags,
        }
        .under_hybrid()
    }

    fn under_hybrid(self) -> Result<Self> {
        self.use_firewall(HYBRID).map(|()| self)
    }

    /// Runs `action` with a mistake in the configuration that would remove every filter.
    pub fn without_a_firewall<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        self.use_firewall("noop")?;
        let outcome = action()?;
        self.use_firewall(HYBRID).map(|()| outcome)
    }

    fn use_firewall(&self, driver: &str) -> Result<()> {
        let text = format!("[securitygroup]\nfirewall_driver = {driver}\n");
        Ok(fs::write(&self.agent_ini, text)?)
    }
}

/// What is mounted in the container. It is kept among the host's logs.
struct Files {
    dir: PathBuf,
    owner: u32,
    mounts: Vec<(PathBuf, String)>,
}

impl Files {
    fn new(host: &Hypervisor, image_venv: &str, owner: u32) -> Result<Self> {
        let (dir, mounts) = (host.config_file().with_file_name("mounts"), Vec::new());
        fs::create_dir(&dir)?;
        let mut files = Self { dir, owner, mounts };
        files.mount(&venv().join("lib"), &format!("{image_venv}/lib"));
        files.mount(host.switch().run_dir(), "/run/openvswitch");
        Ok(files)
    }

    fn mount(&mut self, source: &Path, target: &str) {
        self.mounts.push((source.to_owned(), target.to_owned()));
    }

    fn source_for(&mut self, target: &str) -> PathBuf {
        let source = self.dir.join(target[1..].replace('/', "-"));
        self.mount(&source, target);
        source
    }

    fn file(&mut self, target: &str, text: &str) -> Result<PathBuf> {
        let source = self.source_for(target);
        fs::write(&source, text)?;
        Ok(source)
    }

    fn folder(&mut self, target: &str) -> Result<()> {
        let source = self.source_for(target);
        fs::create_dir(&source)?;
        Ok(chown(source, Some(self.owner), Some(self.owner))?)
    }
}
