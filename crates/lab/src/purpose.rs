//! What a cloud is for. Tests are bound by the processor, so their Python is set up to spare it.

use crate::paths::{neutron_release, workspace};
use crate::process::Place;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Tests,
    /// The demo and the benchmarks, whose stock agents and database driver are a deployment's.
    Show,
}

impl Purpose {
    /// SQLAlchemy's name for it.
    pub fn database_driver(self) -> &'static str {
        // The driver in C would block all green threads of an older server.
        match self == Self::Tests && neutron_release() >= 29 {
            true => "mysqldb",
            false => "pymysql",
        }
    }

    /// Sets the environment of the servers, and of the stock agents and their privsep helpers.
    pub fn tune_python(self, place: Place) -> Place {
        match self {
            Self::Tests => place
                // Importing eventlet's resolver is much of each start, and the lab has no DNS.
                .with_env("EVENTLET_NO_GREENDNS", "yes")
                .with_env("PYTHONPATH", workspace().join("crates/lab/python/site")),
            Self::Show => place,
        }
    }
}
