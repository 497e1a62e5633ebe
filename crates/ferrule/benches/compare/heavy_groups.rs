//! One tenant's very large groups. They are written into the server's database, since the API would
//! take many minutes.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use lab::json;

use crate::scene::Scene;

const PREFIXES: usize = 10_000;
const RANGES: usize = 2000;
/// Every other /28 from here, so that no prefix stands for two.
const FIRST_PREFIX: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);
/// All the groups together admit the scene's peer to this UDP port.
pub const OPEN_PORT: u16 = 30_000;
/// No range starts at or below this port.
pub const BELOW_THE_RANGES: u16 = 1000;
const RANDOM_UUID: &str = "INSERT(INSERT(INSERT(INSERT(MD5(UUID()), \
    9, 0, '-'), 14, 0, '-'), 19, 0, '-'), 24, 0, '-')";

/// So many groups, each of which admits one address group to a port of its own.
pub fn naming_one_address_group(scene: &Scene, count: usize) -> Result<Vec<String>> {
    let peer = format!("{}/32", scene.peer.ip()?);
    let addresses =
        (scene.cloud.neutron()).create("address_group", json!({"addresses": [peer]}))?;
    let addresses = addresses["id"].as_str().context("no id")?;
    scene.cloud.sql(&format!(
        "INSERT INTO address_associations (address, address_group_id) \
         SELECT {}, '{addresses}' FROM seq_2_to_{PREFIXES}",
        prefix()
    ))?;
    let groups = groups(scene, count)?;
    let (port, list) = (format!("{OPEN_PORT} + 2 * (seq - 1)"), groups.join("', '"));
    let values = format!("ELT(seq, '{list}'), {port}, {port}, NULL, '{addresses}'");
    rules(scene, count, &values).map(|()| groups)
}

/// One group, each of whose rules has a range of about 60,000 ports and a prefix of its own.
pub fn with_wide_ranges(scene: &Scene) -> Result<Vec<String>> {
    let (groups, peer) = (groups(scene, 1)?, scene.peer.ip()?);
    let values = format!(
        "'{}', {BELOW_THE_RANGES} + seq, 61000 + seq, IF(seq = {RANGES}, '{peer}/32', {}), NULL",
        groups[0],
        prefix()
    );
    rules(scene, RANGES, &values).map(|()| groups)
}

fn prefix() -> String {
    let first = FIRST_PREFIX.to_bits();
    format!("CONCAT(INET_NTOA({first} + 32 * seq), '/28')")
}

fn groups(scene: &Scene, count: usize) -> Result<Vec<String>> {
    let table = ("securitygroups", "security_groups");
    let ids = insert(scene, table, count, "name, stateful", "'heavy', TRUE")?;
    Ok(ids.lines().map(str::to_owned).collect())
}

/// Ingress rules for UDP. `values` are a rule's group, ports, prefix and address group.
fn rules(scene: &Scene, count: usize, values: &str) -> Result<()> {
    let table = ("securitygrouprules", "security_group_rules");
    let columns = "direction, ethertype, protocol, security_group_id, \
        port_range_min, port_range_max, remote_ip_prefix, remote_address_group_id";
    let values = format!("'ingress', 'IPv4', 'udp', {values}");
    insert(scene, table, count, columns, &values).map(drop)
}

/// Adds resources, whose `values` can name their number from 1 as `seq`. Returns their ids.
fn insert(
    scene: &Scene,
    (table, resource): (&str, &str),
    count: usize,
    columns: &str,
    values: &str,
) -> Result<String> {
    let project = scene.peer.port().json["project_id"].as_str();
    let project = project.context("no project")?;
    scene.cloud.sql(&format!(
        "SET @last = (SELECT MAX(id) FROM standardattributes);
         INSERT INTO standardattributes (id, resource_type, description, created_at, updated_at) \
             SELECT @last + seq, '{resource}', '', NOW(), NOW() FROM seq_1_to_{count};
         INSERT INTO {table} (id, standard_attr_id, project_id, {columns}) \
             SELECT {RANDOM_UUID}, @last + seq, '{project}', {values} FROM seq_1_to_{count};
         SELECT id FROM {table} WHERE standard_attr_id > @last"
    ))
}
