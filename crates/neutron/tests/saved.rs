//! Saved facts of format 1, which earlier releases wrote, and read again after a rollback.

use neutron::Snapshot;
use serde_json::{Value, json};

/// Written by an earlier release. Never rewrite it.
const FORMAT_1: &str = include_str!("saved-format-1.json");

#[test]
fn format_1_is_read_whole_and_written_in_the_same_shape() {
    let empty = json!({"ports": [], "networks": [], "groups": [], "sets": [], "tables": []});
    for file in [FORMAT_1, &empty.to_string()] {
        let read: Snapshot = serde_json::from_str(file).unwrap();
        assert_eq!(json!(read), file.parse::<Value>().unwrap());
    }
}
