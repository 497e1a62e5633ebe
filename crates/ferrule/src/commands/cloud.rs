//! A command's questions to the server and to other hosts.

use std::time::Duration;

use crate::daemon::block_on;
use crate::diagnosis::directory::Directory;
use crate::error::Error;
use crate::own_bus::{reach_broker, start_bus};
use crate::settings::{self, ConfigArgs};

const SERVER_PATIENCE: Duration = Duration::from_secs(15);

/// Of the configuration, only the broker's options are read.
pub(super) fn ask<T>(
    args: &ConfigArgs,
    work: impl AsyncFnOnce(&Directory) -> Result<T, String>,
) -> Result<T, Error> {
    let options = settings::load_messaging(args)?;
    let asking = async {
        let hosts = options.url.hosts().len();
        let (bus, mut events) = start_bus(options);
        let directory = Directory {
            bus,
            patience: SERVER_PATIENCE,
        };
        let outcome = match reach_broker(&directory.bus, &mut events, hosts).await {
            Ok(_) => work(&directory).await.map_err(Error::Declined),
            Err(why) => Err(Error::NoBroker(why)),
        };
        directory.bus.shutdown().await;
        outcome
    };
    block_on(asking)?
}
