//! MariaDB with Neutron's schema, on a private socket.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::paths::{neutron_release, venv, workspace};
use crate::process::{Daemon, Place, output, output_within};

const DATA: &str = "/run/lab/mariadb";
const SOCKET: &str = "--socket=/run/lab/mariadb.sock";

/// Small files, so that the cached copy is quick to make.
const OPTIONS: [&str; 5] = [
    "--no-defaults",
    "--user=root",
    "--datadir=/run/lab/mariadb",
    "--innodb-log-file-size=16M",
    "--innodb-file-per-table=0",
];

pub(crate) fn url(driver: &str) -> String {
    url_of("neutron", driver)
}

pub(crate) fn url_of(schema: &str, driver: &str) -> String {
    let options = "unix_socket=/run/lab/mariadb.sock&charset=utf8mb4";
    format!("mysql+{driver}://root@localhost/{schema}?{options}")
}

pub(crate) struct Database {
    server: Daemon,
}

impl Database {
    /// Starts from a cached copy of the migrated database, which the first run makes.
    pub fn start(logs: &Path) -> Result<Self> {
        let database = Self {
            server: Daemon::new("mariadb", logs),
        };
        let caches = workspace().join(format!(".cache/database-{}", neutron_release()));
        let cache = caches.join(cache_key(&venv(), ())?);
        if cache.exists() {
            copy(&cache, Path::new(DATA))?;
        } else {
            eprintln!("Creating Neutron's database (later runs reuse it)");
            database.migrate()?;
            // Also removes outdated copies, and half-written ones of a crashed run.
            let _ = fs::remove_dir_all(&caches);
            fs::create_dir_all(&caches)?;
            copy(Path::new(DATA), &caches.join("unfinished"))?;
            fs::rename(caches.join("unfinished"), cache)?;
        }
        database.serve()?;
        Ok(database)
    }

    fn serve(&self) -> Result<()> {
        let mut command = Place::default().command("mariadbd");
        command
            .args(OPTIONS)
            .args([SOCKET, "--skip-networking", "--skip-grant-tables"]);
        self.server.start(command)?;
        self.server.wait_ready(|| self.sql("SELECT 1").is_ok())
    }

    fn migrate(&self) -> Result<()> {
        let place = Place::default();
        output(place.command("mariadb-install-db").args(OPTIONS))?;
        self.serve()?;
        self.sql("CREATE DATABASE neutron CHARACTER SET utf8")?;
        let mut migrate = place.command("neutron-db-manage");
        migrate
            .args(["--config-file", "/dev/null", "--database-connection"])
            .args([&url("pymysql"), "upgrade", "heads"]);
        output_within(&mut migrate, Duration::from_secs(600))?;
        self.server.terminate().map(drop)
    }

    /// Loads further schemas from a cached dump. The first run with this Python environment and
    /// this recipe has `fill` make them.
    pub fn add_schemas(
        &self,
        name: &str,
        schemas: &[&str],
        (venv, recipe): (&Path, impl Hash),
        fill: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let caches = workspace().join(format!(".cache/database-{name}"));
        let (cache, place) = (caches.join(cache_key(venv, recipe)?), Place::default());
        if let Ok(dump) = fs::File::open(&cache) {
            let mut client = place.command("mariadb");
            return output(client.args(["--no-defaults", SOCKET]).stdin(dump)).map(drop);
        }
        eprintln!("Creating the databases {schemas:?} (later runs reuse them)");
        for schema in schemas {
            self.sql(&format!("CREATE DATABASE {schema} CHARACTER SET utf8"))?;
        }
        fill()?;
        let dump = ["mariadb-dump", "--no-defaults", SOCKET, "--databases"];
        let dump = place.run(&[&dump, schemas].concat())?;
        let _ = fs::remove_dir_all(&caches);
        fs::create_dir_all(&caches)?;
        fs::write(caches.join("unfinished"), dump)?;
        Ok(fs::rename(caches.join("unfinished"), cache)?)
    }

    pub fn pid(&self) -> Result<u32> {
        self.server.pid()
    }

    pub fn sql(&self, statements: &str) -> Result<String> {
        let client = ["mariadb", "--no-defaults", SOCKET, "--skip-column-names"];
        Place::default().run(&[&client[..], &["--execute", statements]].concat())
    }
}

fn cache_key(venv: &Path, recipe: impl Hash) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    fs::read(venv.join("requirements.txt"))?.hash(&mut hasher);
    let version = Place::default().run(&["mariadbd", "--no-defaults", "--version"])?;
    (version, OPTIONS, recipe).hash(&mut hasher);
    Ok(format!("{:016x}", hasher.finish()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    output(Place::default().command("cp").arg("-a").arg(from).arg(to)).map(drop)
}
