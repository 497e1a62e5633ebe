use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

fn object() -> impl Strategy<Value = Value> {
    let text = || r#"[\[\]{}"\\ aé]{0,6}"#;
    let leaf = prop_oneof![
        text().prop_map(Value::from),
        any::<i64>().prop_map(Value::from)
    ];
    let value = leaf.prop_recursive(4, 16, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(text(), inner, 0..3).prop_map(Value::from_iter),
        ]
    });
    btree_map(text(), value, 0..3).prop_map(Value::from_iter)
}

fn frame<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Vec<u8>>, String> {
    let (mut framer, mut messages) = (Framer::default(), Vec::new());
    for chunk in chunks {
        framer.push(chunk);
        while let Some(message) = framer.next().map_err(|error| error.to_string())? {
            messages.push(message.to_vec());
        }
    }
    Ok(messages)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn messages_come_out_whole_however_the_stream_is_cut(
        objects in vec(object(), 1..6),
        gap in "[ \n]{0,2}",
        size in 1..40usize,
    ) {
        let messages: Vec<_> = objects.iter().map(|o| o.to_string().into_bytes()).collect();
        let stream = messages.join(gap.as_bytes());
        prop_assert_eq!(frame(stream.chunks(size)), Ok(messages));
    }

    #[test]
    fn garbage_fares_the_same_however_it_is_cut(text in r#"\{[\[\]{}"\\ a]{0,60}"#, size in 1..9usize) {
        prop_assert_eq!(frame(text.as_bytes().chunks(size)), frame([text.as_bytes()]));
    }
}

#[test]
fn what_is_not_an_object_or_too_deep_or_too_long_is_refused() {
    let refusal = |bytes: &[u8]| frame([bytes]).unwrap_err();
    assert!(refusal(b"HTTP/1.1 400").contains("not a JSON object"));
    assert!(refusal(b"{}}").contains("not a JSON object"));
    assert!(refusal(&[b'{'; MAX_DEPTH + 1]).contains("too deeply"));
    let mut endless = vec![b'x'; MAX_MESSAGE + 1];
    endless[..2].copy_from_slice(b"{\"");
    assert!(frame(endless.chunks(4096)).unwrap_err().contains("64 MiB"));
}

#[test]
fn the_memory_of_a_large_message_is_given_back() {
    let mut framer = Framer::default();
    framer.push(format!(r#"{{"key":"{}"}}"#, "x".repeat(1 << 20)).as_bytes());
    assert!(framer.next().unwrap().is_some());
    assert!(framer.next().unwrap().is_none());
    assert!(framer.buffer.capacity() <= IDLE_CAPACITY);
}
