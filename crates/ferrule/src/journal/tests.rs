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
