//! Later releases to upgrade to.

use std::process::Command;

use anyhow::{Result, ensure};
use lab::json;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::built;

/// The built archive, packed again after `edit` has run in its top folder.
pub struct Archive(TempDir);

impl Archive {
    pub fn edited(edit: &str) -> Result<Self> {
        let folder = TempDir::new()?;
        let script = format!(
            "tar -xf '{}'; (cd ferrule-*; {edit})
             tar -c ferrule-* | gzip -1 >later.tar.gz; sha256sum later.tar.gz >SHA256SUMS",
            built(".tar.gz")?
        );
        let mut shell = Command::new("sh");
        let status = shell.args(["-ec", &script]).current_dir(&folder).status()?;
        ensure!(status.success(), "cannot repack the archive");
        Ok(Self(folder))
    }

    /// `variables`, with this as the archive to roll out.
    pub fn with(&self, mut variables: Value) -> Value {
        variables["ferrule_archive"] = json!(self.0.path().join("later.tar.gz"));
        variables
    }
}
