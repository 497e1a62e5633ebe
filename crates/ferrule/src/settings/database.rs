//! The options that say how to reach OVSDB.

use ovsdb::{Endpoint, TlsFile, TlsFiles};

use super::options::{self, Declared};
use super::reader::Reader;

pub(super) fn endpoint(reader: &mut Reader) -> Endpoint {
    let option = &options::OVSDB_CONNECTION;
    let endpoint: Endpoint = reader.text(option).parse().unwrap_or_else(|error| {
        reader.refuse(option, format!("{error}"));
        reader
            .text(option)
            .parse()
            .expect("a refused option reads as its default, which is valid")
    });
    if !endpoint.needs_tls() {
        return endpoint;
    }
    endpoint.with_tls(tls_files(reader))
}

fn tls_files(reader: &mut Reader) -> TlsFiles {
    let mut path = |file| {
        let option = option_for(file);
        let path = reader.text(option);
        if path.is_empty() {
            reader.refuse(option, "an ssl: ovsdb_connection needs it; name a PEM file");
        }
        path.into()
    };
    let files = TlsFiles {
        key: path(TlsFile::Key),
        certificate: path(TlsFile::Certificate),
        authorities: path(TlsFile::Authorities),
    };
    if reader.opens_other_files {
        for error in files.faults() {
            reader.refuse(option_for(error.file), error.problem);
        }
    }
    files
}

fn option_for(file: TlsFile) -> &'static Declared {
    match file {
        TlsFile::Key => &options::OVSDB_SSL_KEY_FILE,
        TlsFile::Certificate => &options::OVSDB_SSL_CERT_FILE,
        TlsFile::Authorities => &options::OVSDB_SSL_CA_CERT_FILE,
    }
}
