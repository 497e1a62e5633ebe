//! The configuration of Nova and of the services that it needs.

use std::path::PathBuf;

use crate::controller::common_config;
use crate::database;
use crate::fabric::CONTROLLER_IP;
use crate::ini::{Ini, Setting};
use crate::neutron::ENDPOINT;
use crate::paths::workspace;

/// On the private `/run`. `nova/ssh` and `nova/scp` know it too.
pub const STATE: &str = "/run/lab/nova";
pub const USER: &str = "admin";
pub const PASSWORD: &str = "lab";
/// Keystone's name for Neutron's one project.
pub const PROJECT: &str = "lab";

/// A WSGI application on the controller.
pub struct Api {
    pub name: &'static str,
    /// Its type in Keystone's catalogue.
    pub kind: &'static str,
    pub module: &'static str,
    pub port: u16,
    path: &'static str,
}

impl Api {
    pub fn url(&self) -> String {
        format!("http://{CONTROLLER_IP}:{}{}", self.port, self.path)
    }
}

pub const KEYSTONE: Api = Api {
    name: "keystone",
    kind: "identity",
    module: "keystone.wsgi.api",
    port: 5000,
    path: "/v3",
};
pub const GLANCE: Api = Api {
    name: "glance",
    kind: "image",
    module: "glance.wsgi.api",
    port: 9292,
    path: "",
};
pub const PLACEMENT: Api = Api {
    name: "placement",
    kind: "placement",
    module: "placement.wsgi.api",
    port: 8778,
    path: "",
};
pub const NOVA: Api = Api {
    name: "nova-api",
    kind: "compute",
    module: "nova.wsgi.osapi_compute",
    port: 8774,
    path: "/v2.1",
};

pub const METADATA: Api = Api {
    name: "nova-metadata",
    kind: "metadata",
    module: "nova.wsgi.metadata",
    port: 8775,
    path: "",
};
pub const METADATA_SECRET: &str = "lab-metadata";

/// The types and URLs that Keystone lists beside its own.
pub fn catalogue() -> Vec<(&'static str, String)> {
    let own = [GLANCE, PLACEMENT, NOVA].map(|api| (api.kind, api.url()));
    [&own[..], &[("network", ENDPOINT.to_owned())]].concat()
}

pub fn venv() -> PathBuf {
    workspace().join(".cache/venv-nova")
}

/// What `scripts/unpack nova` makes.
pub fn unpacked() -> PathBuf {
    workspace().join(".cache/nova")
}

/// How anyone signs in, by the names of keystoneauth's options.
pub fn credentials() -> [(&'static str, String); 7] {
    [
        ("auth_type", "password".to_owned()),
        ("auth_url", KEYSTONE.url()),
        ("username", USER.to_owned()),
        ("password", PASSWORD.to_owned()),
        ("user_domain_id", "default".to_owned()),
        ("project_name", PROJECT.to_owned()),
        ("project_domain_id", "default".to_owned()),
    ]
}

fn signed_in(mut config: Ini, sections: &[&str]) -> Ini {
    for section in sections {
        for (key, value) in credentials() {
            config.set(section, key, &value);
        }
    }
    config
}

fn service(section: &str, schema: &str) -> Ini {
    let config = Ini::default().with(&[
        (section, "connection", &database::url_of(schema, "pymysql")),
        ("oslo_concurrency", "lock_path", STATE),
    ]);
    signed_in(config, &["keystone_authtoken"])
}

pub fn keystone() -> Ini {
    let keys = format!("{STATE}/keys");
    service("database", "keystone").with(&[
        ("cache", "enabled", "true"),
        ("cache", "backend", "dogpile.cache.memory"),
        ("identity", "password_hash_rounds", "4"),
        ("token", "expiration", "31536000"),
        ("credential", "key_repository", &keys),
        ("fernet_receipts", "key_repository", &keys),
        ("fernet_tokens", "key_repository", &keys),
    ])
}

pub fn glance() -> Ini {
    let paste = venv().join("etc/glance/glance-api-paste.ini");
    let images = format!("{STATE}/images");
    service("database", "glance").with(&[
        ("DEFAULT", "enabled_backends", "files:file"),
        ("DEFAULT", "enabled_import_methods", "[]"),
        ("files", "filesystem_store_datadir", &images),
        ("glance_store", "default_backend", "files"),
        ("paste_deploy", "config_file", &paste.to_string_lossy()),
        ("paste_deploy", "flavor", "keystone"),
    ])
}

pub fn placement() -> Ini {
    service("placement_database", "placement")
}

fn any_nova(transport_url: &str, state: &str) -> Ini {
    let config = common_config(transport_url, state.as_ref());
    signed_in(config, &["neutron", "placement", "service_user"])
}

pub fn nova_controller(transport_url: &str) -> Ini {
    let url = |schema| database::url_of(schema, "pymysql");
    signed_in(any_nova(transport_url, STATE), &["keystone_authtoken"]).with(&[
        ("DEFAULT", "host", "controller"),
        ("DEFAULT", "my_ip", &CONTROLLER_IP.to_string()),
        // Otherwise new hosts are found only after a random part of a minute.
        ("DEFAULT", "periodic_fuzzy_delay", "0"),
        ("api", "response_validation", "ignore"),
        ("api_database", "connection", &url("nova_api")),
        ("database", "connection", &url("nova")),
        ("conductor", "workers", "1"),
        ("neutron", "service_metadata_proxy", "true"),
        ("neutron", "metadata_proxy_shared_secret", METADATA_SECRET),
        ("quota", "driver", "nova.quota.NoopQuotaDriver"),
        ("scheduler", "workers", "1"),
        ("scheduler", "discover_hosts_in_cells_interval", "2"),
    ])
}

const COMPUTE: &[Setting] = &[
    ("DEFAULT", "compute_driver", "libvirt.LibvirtDriver"),
    ("DEFAULT", "vif_plugging_is_fatal", "true"),
    // Less than the lab's patience, so that a failure is told in Nova's words.
    ("DEFAULT", "vif_plugging_timeout", "60"),
    // Only the debug log says which events Nova waits for.
    ("DEFAULT", "debug", "true"),
    ("DEFAULT", "log_options", "false"),
    ("DEFAULT", "use_cow_images", "false"),
    ("libvirt", "virt_type", "qemu"),
    ("libvirt", "cpu_mode", "none"),
    ("vnc", "enabled", "false"),
];

/// `state` is the same path on each host, and no host sees another's.
pub fn nova_compute(transport_url: &str, state: &str, own: &[Setting]) -> Ini {
    let mut config = any_nova(transport_url, state).with(COMPUTE).with(own);
    for format in ["context", "default"] {
        let line = "%(created)f %(levelname)s %(name)s %(instance)s%(message)s";
        config.set("DEFAULT", &format!("logging_{format}_format_string"), line);
    }
    // By default these go through sudo.
    for helper in ["nova_sys_admin", "vif_plug_ovs_privileged"] {
        config.set(helper, "helper_command", "privsep-helper");
    }
    config
}
