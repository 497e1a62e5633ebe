//! Bounds on what comes from the broker.

/// AMQP's limit on names and routing keys, in bytes.
pub(super) const MAX_NAME: usize = 255;
/// Twice what RabbitMQ 3 lets through by default.
pub(super) const MAX_BODY_BYTES: usize = 256 << 20;
/// A pushed port nests about a dozen deep.
pub(super) const MAX_DEPTH: usize = 64;
/// A failure that we send may quote the request, and the broker hangs up on an oversized message.
pub(super) const MAX_FAILURE_BYTES: usize = 4096;

/// Whether arrays and objects nest deeper than [`MAX_DEPTH`]. Strings do not count, so that no
/// free-form field of one object can cost a whole message.
pub(super) fn nests_too_deeply(json: &[u8]) -> bool {
    // Most messages have too few brackets in all, which is far quicker to tell.
    if memchr::memchr2_iter(b'[', b'{', json)
        .nth(MAX_DEPTH)
        .is_none()
    {
        return false;
    }
    let (mut at, mut depth, mut in_string) = (0, 0usize, false);
    while at < json.len() {
        match (json[at], in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => at += 1,
            (b'[' | b'{', false) if depth == MAX_DEPTH => return true,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    false
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::envelope::{Malformed, decode_reply, decode_request, encode_reply};
    use super::super::{Failure, Route, TransportUrl, UrlError};
    use super::*;

    fn nested(depth: usize) -> String {
        "[".repeat(depth) + &"]".repeat(depth)
    }

    fn sealed(message: &str) -> String {
        json!({"oslo.version": "2.0", "oslo.message": message}).to_string()
    }

    /// Why the body is neither a request nor a reply.
    fn refusal(body: impl AsRef<[u8]>) -> Option<Malformed> {
        let refusal = decode_request(body.as_ref(), "t", Route::Topic).err();
        assert_eq!(decode_reply(body.as_ref()).err(), refusal);
        refusal
    }

    fn with_args(args: &str) -> String {
        format!(r#"{{"method": "m", "_msg_id": "i", "args": {args}}}"#)
    }

    #[test]
    fn a_huge_body_is_refused_unread() {
        assert_eq!(refusal(vec![0; MAX_BODY_BYTES + 1]), Some(Malformed::Size));
    }

    #[test]
    fn nesting_is_bounded_in_the_envelope_and_in_its_message() {
        for (depth, expected) in [(MAX_DEPTH - 1, None), (MAX_DEPTH, Some(Malformed::Depth))] {
            let message = with_args(&nested(depth));
            assert_eq!(refusal(&message), expected);
            assert_eq!(refusal(sealed(&message)), expected);
        }
    }

    #[test]
    fn nesting_inside_a_string_spoils_no_message() {
        let deep = format!(r#"{{"class": "E", "tb": {}}}"#, nested(200_000));
        let text = Value::from(format!("\\\"{deep}")).to_string();
        assert_eq!(refusal(sealed(&with_args(&text))), None);
        let reply = json!({"_msg_id": "i", "failure": deep}).to_string();
        let failure = decode_reply(reply.as_bytes()).unwrap().failure;
        assert_eq!(failure.unwrap().class, "E");
    }

    #[test]
    fn names_in_a_request_are_bounded() {
        for key in ["method", "namespace", "version", "_msg_id", "_reply_q"] {
            for (length, expected) in [(255, None), (256, Some(Malformed::LongName(key)))] {
                let mut message = json!({"method": "m"});
                message[key] = "x".repeat(length).into();
                let read = decode_request(message.to_string().as_bytes(), "t", Route::Topic);
                assert_eq!(read.err(), expected);
            }
        }
    }

    #[test]
    fn a_failure_is_cut_before_it_is_sent() {
        let failure = Failure {
            message: "€".repeat(MAX_FAILURE_BYTES),
            ..Failure::default()
        };
        let sent = decode_reply(&encode_reply("i", Err(failure))).unwrap();
        let expected = "€".repeat(MAX_FAILURE_BYTES / 3);
        assert_eq!(sent.failure.unwrap().message, expected);
    }

    #[test]
    fn a_url_is_bounded() {
        let url = |length: usize| format!("rabbit://mq/{}", "v".repeat(length - 12));
        assert!(url(16 << 10).parse::<TransportUrl>().is_ok());
        let long = url((16 << 10) + 1).parse::<TransportUrl>();
        assert_eq!(long, Err(UrlError::TooLong));
    }
}
