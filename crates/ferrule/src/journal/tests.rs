use std::fs;

use agent::changes::Kind;

use super::writer::append;
use super::*;

fn entry(text: &str) -> Entry {
    Entry {
        time: Timestamp::UNIX_EPOCH,
        change: Change::new(Kind::Drift, text),
    }
}

fn texts(state_path: &Path) -> Vec<String> {
    let entries = read_changes(state_path).unwrap().into_iter();
    entries.map(|entry| entry.change.text).collect()
}

#[test]
fn a_torn_line_spoils_only_itself() {
    let state = tempfile::tempdir().unwrap();
    let dir = StateDir::claim(state.path()).unwrap();
    append(dir.path(), [entry("a\nb"), entry("torn")].iter()).unwrap();
    let whole = fs::read(dir.path().join(FILE)).unwrap();
    fs::write(dir.path().join(FILE), &whole[..whole.len() - 9]).unwrap();
    assert_eq!(texts(state.path()), ["a\nb"]);
    append(dir.path(), [entry("next")].iter()).unwrap();
    assert_eq!(texts(state.path()), ["a\nb", "next"]);
}

#[test]
fn the_oldest_changes_make_room() {
    let state = tempfile::tempdir().unwrap();
    let dir = StateDir::claim(state.path()).unwrap();
    let text = |number: usize| format!("{number:1900}");
    for number in 0..6000 {
        append(dir.path(), [entry(&text(number))].iter()).unwrap();
    }
    for file in fs::read_dir(dir.path()).unwrap() {
        assert!(file.unwrap().metadata().unwrap().len() <= LARGEST_FILE);
    }
    let kept = texts(state.path());
    assert!((2000..4500).contains(&kept.len()), "{}", kept.len());
    assert!(kept.iter().cloned().eq((6000 - kept.len()..6000).map(text)));
}

#[test]
fn a_disk_that_hangs_delays_nothing_and_the_gap_is_told() {
    let state = tempfile::tempdir().unwrap();
    let dir = StateDir::claim(state.path()).unwrap();
    // A pipe that nobody reads takes a little, and then hangs its writer.
    let path = dir.path().join(FILE);
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut pipe = File::options().read(true).write(true).open(&path).unwrap();
    let work = async {
        let mut journal = Journal::start(dir.path());
        for _ in 0..3 * writer::QUEUED_ENTRIES {
            journal.record(Change::new(Kind::Drift, "many"));
        }
        fs::remove_file(&path).unwrap();
        std::thread::spawn(move || io::copy(&mut pipe, &mut io::sink()));
        lab::wait_until("the gap to be told", || {
            journal.record(Change::new(Kind::Drift, "last"));
            Ok(texts(state.path())
                .iter()
                .any(|text| text.contains("are missing here")))
        })
    };
    crate::daemon::block_on(work).unwrap().unwrap();
}
