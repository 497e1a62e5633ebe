//! The databases of Nova and of the services that it needs.

use std::time::Duration;

use anyhow::Result;

use super::Services;
use super::config::{self, KEYSTONE, PASSWORD, PROJECT, USER};
use crate::database::{self, Database};
use crate::neutron::PROJECT_ID;
use crate::process::output_within;

const SCHEMAS: [&str; 6] = [
    "keystone",
    "glance",
    "placement",
    "nova_api",
    "nova",
    "nova_cell0",
];
/// Nova fills this in from its configuration. The broker has another port in each run.
const BROKER: &str = "{scheme}://{username}:{password}@{hostname}:{port}/";

pub fn load(database: &Database, services: &Services) -> Result<()> {
    let (steps, venv) = (steps(), config::venv());
    database.add_schemas("nova", &SCHEMAS, (&venv, &steps), || {
        for (config_file, step) in &steps {
            let mut words = step.split_whitespace();
            let mut command = services.command(words.next().unwrap_or_default(), config_file);
            output_within(command.args(words), Duration::from_secs(600))?;
        }
        Ok(())
    })
}

/// The commands that fill empty databases, each with its configuration file.
fn steps() -> Vec<(&'static str, String)> {
    let keystone = |step: &str| ("keystone.conf", format!("keystone-manage {step}"));
    let nova = |step: &str| ("nova.conf", format!("nova-manage {step}"));
    let (url, cell0) = (KEYSTONE.url(), database::url_of("nova_cell0", "pymysql"));
    let bootstrap = format!(
        "bootstrap --bootstrap-username {USER} --bootstrap-password {PASSWORD} \
         --bootstrap-public-url {url} --bootstrap-internal-url {url}"
    );
    vec![
        keystone("db_sync"),
        // The first makes the project's domain, and the second gives the user a role in it.
        keystone(&bootstrap),
        keystone(&format!(
            "project_setup --project-name {PROJECT} --project-id {PROJECT_ID}"
        )),
        keystone(&format!("{bootstrap} --bootstrap-project-name {PROJECT}")),
        ("glance-api.conf", "glance-manage db sync".into()),
        ("placement.conf", "placement-manage db sync".into()),
        nova("api_db sync"),
        nova(&format!("cell_v2 map_cell0 --database_connection {cell0}")),
        nova(&format!("cell_v2 create_cell --transport-url {BROKER}")),
        nova("db sync"),
    ]
}
