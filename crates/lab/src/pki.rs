//! Certificates as `ovs-pki` makes them, and an ovsdb-server that asks for them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::process::Place;
use crate::{Switch, wait_for};

/// What one side of a TLS connection needs.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub key: PathBuf,
    pub certificate: PathBuf,
    /// Of the other side.
    pub authority: PathBuf,
}

/// Two authorities, one for each side, in a temporary folder.
pub struct Pki {
    pub server: Credentials,
    pub client: Credentials,
    dir: TempDir,
}

impl Pki {
    pub fn new() -> Result<Self> {
        let dir = TempDir::with_prefix("lab-pki-")?;
        let side = |name: &str, other: &str| Credentials {
            key: dir.path().join(format!("{name}-privkey.pem")),
            certificate: dir.path().join(format!("{name}-cert.pem")),
            authority: dir.path().join(format!("pki/{other}ca/cacert.pem")),
        };
        let pki = Self {
            server: side("switch", "controller"),
            client: side("controller", "switch"),
            dir,
        };
        pki.shell("pki init; pki req+sign switch switch; pki req+sign controller controller")?;
        Ok(pki)
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Runs a script in the folder. In it, `pki` is `ovs-pki` with these authorities.
    pub fn shell(&self, script: &str) -> Result<()> {
        let place = Place::default().with_env("PKI", self.dir());
        place.shell(&format!(
            r#"cd "$PKI"; pki() {{ ovs-pki -d "$PKI/pki" -l "$PKI/log" "$@"; }}; {script}"#
        ))
    }
}

impl Switch {
    /// Makes OVSDB listen for TLS on loopback, and returns the `ssl:` address. Call it once.
    pub fn serve_tls(&self, credentials: &Credentials) -> Result<String> {
        const TARGET: &str = "pssl:0:127.0.0.1";
        let [key, certificate, authority] = [
            &credentials.key,
            &credentials.certificate,
            &credentials.authority,
        ]
        .map(|path| path.to_string_lossy());
        self.vsctl(&["set-ssl", &key, &certificate, &authority])?;
        self.set_manager(TARGET)?;
        let port: u16 = wait_for("ovsdb-server to listen for TLS", || {
            let port =
                self.vsctl(&["--if-exists", "get", "Manager", TARGET, "status:bound_port"])?;
            Ok(port.trim_matches('"').parse().ok())
        })?;
        Ok(format!("ssl:127.0.0.1:{port}"))
    }
}
