//! `[network_log]`.

use oslo::log::{Destination, SystemLog};
use plan::LogConfig;

use super::options::{self, PROGRAM};
use super::reader::Reader;

#[derive(Clone, Debug, PartialEq)]
pub struct NetworkLog {
    pub destination: Destination,
    pub json: bool,
}

fn is_json(reader: &Reader) -> bool {
    reader.text(&options::NETWORK_LOG_FORMAT) == "json"
}

pub(super) fn plan(reader: &mut Reader) -> LogConfig {
    LogConfig {
        rate: reader.integer(&options::NETWORK_LOG_RATE),
        burst: reader.integer(&options::NETWORK_LOG_BURST),
        names_rules: is_json(reader),
    }
}

pub(super) fn read(reader: &Reader) -> NetworkLog {
    // As under the stock agent, whatever `syslog_log_facility` says.
    let system_log = |socket: &str| SystemLog {
        socket: socket.into(),
        program: PROGRAM.name,
        facility: Default::default(),
    };
    let destination = if let Some(file) = reader.path(&options::NETWORK_LOG_FILE) {
        Destination::File(file)
    } else if reader.is_on(&options::USE_JOURNAL) {
        Destination::Journal(system_log(SystemLog::JOURNAL_SOCKET))
    } else {
        Destination::Syslog(system_log(SystemLog::SYSLOG_SOCKET))
    };
    NetworkLog {
        destination,
        json: is_json(reader),
    }
}
