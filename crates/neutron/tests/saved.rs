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

#[test]
fn facts_that_lack_a_part_or_have_it_in_another_shape_are_refused() {
    let whole: Value = FORMAT_1.parse().unwrap();
    for key in ["ports", "networks", "groups", "sets", "tables"] {
        let mut file = whole.clone();
        file.as_object_mut().unwrap().remove(key);
        let error = serde_json::from_value::<Snapshot>(file).err();
        let wanted = format!("missing field `{key}`");
        assert_eq!(error.map(|it| it.to_string()), Some(wanted));
    }
    for (key, shape) in [("networks", json!({})), ("qos_policies", json!([]))] {
        let mut file = whole.clone();
        file[key] = shape;
        assert!(serde_json::from_value::<Snapshot>(file).is_err(), "{key}");
    }
}

#[test]
fn labels_and_the_mtu_are_saved() {
    let mut file: Value = FORMAT_1.parse().unwrap();
    for key in ["name", "device_id", "project_id"] {
        file["ports"][0][key] = key.into();
    }
    file["networks"][0]["mtu"] = 1450.into();
    let read: Snapshot = serde_json::from_value(file.clone()).unwrap();
    assert_eq!(json!(read), file);
}
