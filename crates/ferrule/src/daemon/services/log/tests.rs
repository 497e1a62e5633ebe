use std::fs;

use agent::ServiceChanges;
use model::{Direction, LogId, PortLogs, Uuid};
use oslo::log::Destination;

use super::*;

const DROPPED: Decision = Decision {
    verdict: Verdict::Drop,
    direction: Direction::Ingress,
    reason: None,
};

pub(super) fn to_file(path: &std::path::Path) -> NetworkLog {
    NetworkLog {
        destination: Destination::File(path.into()),
        json: false,
    }
}

fn port(number: u32) -> (OfPort, Service) {
    let log = model::Log {
        id: LogId(Uuid::nil()),
        project: "one\nline".into(),
        is_active: true,
        group: None,
        port: None,
        verdict: None,
    };
    let port = LoggedPort {
        id: PortId(Uuid::from_u128(number.into())),
        tap: None,
        logs: PortLogs(vec![log.into()]).into(),
        safe_rate: 25,
        groups: Vec::new(),
        members: BTreeMap::new(),
    };
    (OfPort(number), Service::Log(port.into()))
}

/// A pipe that nobody reads stands for the disk. Opening it blocks, as a write to a hung mount does.
#[tokio::test]
async fn a_stalled_file_stalls_nothing_else_and_loses_only_the_flood() {
    const FLOOD: usize = 3 * QUEUED_EVENTS;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("events");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let table = Table::default();
    table.apply(ServiceChanges {
        withdrawn: Vec::new(),
        published: vec![port(1), port(2)],
    });
    let log = Log::new(table, to_file(&path));
    tokio::spawn(writer::write(log.0.clone()));
    for _ in 0..FLOOD {
        log.offer(OfPort(1), DROPPED, b"flood");
        tokio::task::yield_now().await;
    }
    (0..10).for_each(|_| log.offer(OfPort(2), DROPPED, b"quiet"));
    log.0.losses_due.notify_one();

    let read = tokio::task::spawn_blocking(move || {
        let (mut flood, mut quiet, mut lost) = (0, 0, 0);
        for line in std::io::BufRead::lines(std::io::BufReader::new(fs::File::open(path).unwrap()))
        {
            let line = line.unwrap();
            let (_, text) = line.split_once(" [-] ").unwrap();
            match text.split_once(" DROP events of port ") {
                Some((count, _)) => lost += count.parse::<usize>().unwrap(),
                None if text.ends_with("pkt=b'quiet'") => quiet += 1,
                None => flood += 1,
            }
            if flood + quiet + lost == FLOOD + 10 {
                break;
            }
        }
        (quiet, lost)
    });
    let (quiet, lost) = read.await.unwrap();
    assert!(quiet == 10 && lost > QUEUED_EVENTS, "{quiet} and {lost}");
}
