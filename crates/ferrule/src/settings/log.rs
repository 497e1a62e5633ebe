//! The logging options.

use oslo::log::{LogOptions, SystemLog};

use super::options::{self, Declared, PROGRAM};
use super::reader::Reader;

pub(super) fn read(reader: &mut Reader) -> LogOptions {
    let [file, dir] = [&options::LOG_FILE, &options::LOG_DIR].map(|option| reader.text(option));
    LogOptions {
        debug: reader.is_on(&options::DEBUG),
        file: oslo::log::file_path(&file, &dir, PROGRAM.name),
        use_stderr: reader.is_on(&options::USE_STDERR),
        json: reader.is_on(&options::USE_JSON),
        syslog: system_log(reader, &options::USE_SYSLOG, SystemLog::SYSLOG_SOCKET),
        journal: system_log(reader, &options::USE_JOURNAL, SystemLog::JOURNAL_SOCKET),
    }
}

fn system_log(reader: &mut Reader, switch: &Declared, socket: &str) -> Option<SystemLog> {
    let option = &options::SYSLOG_LOG_FACILITY;
    reader.is_on(switch).then(|| SystemLog {
        socket: socket.into(),
        program: PROGRAM.name,
        facility: reader.text(option).parse().unwrap_or_else(|fault| {
            reader.notice(option, format!("{fault}. LOG_USER is used"));
            Default::default()
        }),
    })
}
