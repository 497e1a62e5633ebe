//! Bounded waits whose failure says what was awaited.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// Long enough for the stock agent on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Under emulation the stock agents take minutes to start, so every limit is longer there.
pub(crate) fn at_this_pace(limit: Duration) -> Duration {
    limit * if crate::kernel::is_inside() { 4 } else { 1 }
}

/// Polls until `done` returns true. An error from `done` counts as "not yet", and the last one
/// is shown on failure, so `ensure!(state == wanted, "it is {state}")` makes a telling message.
pub fn wait_until(what: &str, done: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_until_within(what, PATIENCE, done)
}

/// [`wait_until`] with a limit of the caller's choice.
pub fn wait_until_within(
    what: &str,
    limit: Duration,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let mut last_error = None;
    let outcome = poll(what, limit, || {
        let answer = done();
        let finished = matches!(answer, Ok(true));
        last_error = answer.err();
        Ok(finished.then_some(()))
    });
    match (outcome, last_error) {
        (Err(timeout), Some(cause)) => Err(cause.context(timeout)),
        (outcome, _) => outcome,
    }
}

/// Polls until `find` returns a value. An error from `find` ends the wait at once.
pub fn wait_for<T>(what: &str, find: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, PATIENCE, find)
}

pub(crate) fn poll<T>(
    what: &str,
    limit: Duration,
    mut find: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let (start, limit) = (Instant::now(), at_this_pace(limit));
    loop {
        if let Some(found) = find()? {
            return Ok(found);
        }
        if start.elapsed() > limit {
            bail!("waited {limit:?} in vain for: {what}");
        }
        // Short waits end promptly, and long ones leave the processor to what they wait for.
        sleep((start.elapsed() / 5).clamp(Duration::from_millis(5), Duration::from_millis(300)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_names_the_wait_and_its_last_error() {
        let error = wait_until_within("the port", Duration::ZERO, || bail!("it is DOWN"));
        assert_eq!(
            format!("{:#}", error.unwrap_err()),
            "waited 0ns in vain for: the port: it is DOWN"
        );
    }

    #[test]
    fn an_error_means_not_yet() {
        let mut answers = vec![Ok(true), Ok(false), Err(anyhow::anyhow!("refused"))];
        wait_until("the third answer", || answers.pop().unwrap()).unwrap();
        assert!(answers.is_empty());
    }
}
