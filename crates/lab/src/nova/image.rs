//! The guest's image: Debian's kernel, an initramfs with `nova/init`, and a blank disk.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::TINY;
use super::client::Client;
use super::config::{GLANCE, unpacked};
use crate::neutron::text;

const KERNEL_OPTIONS: &str = "console=ttyS0 quiet mitigations=off cryptomgr.notests no_timer_check";

/// Returns the id of the image that boots.
pub fn upload(client: &Client) -> Result<String> {
    let add = |mut fields: Value, data: Vec<u8>| -> Result<String> {
        fields["container_format"] = "bare".into();
        fields["disk_format"] = "raw".into();
        fields["visibility"] = "public".into();
        let id = text(&client.post(&GLANCE, "v2/images", fields)?, "id")?;
        client.upload(&GLANCE, &format!("v2/images/{id}/file"), data)?;
        Ok(id)
    };
    let part = |file| add(json!({"name": file}), fs::read(unpacked().join(file))?);
    let fields = json!({
        "name": TINY,
        "kernel_id": part("vmlinux")?,
        "ramdisk_id": part("initramfs.cpio")?,
        "os_command_line": KERNEL_OPTIONS,
    });
    add(fields, vec![0; 1 << 20])
}
