//! Telling systemd that the agent is ready, and then that it is alive.

use std::time::Duration;

use sd_notify::NotifyState;

use super::handle::AdminHandle;
use agent::report::LinkKind;

const WHILE_STARTING: Duration = Duration::from_millis(100);
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

pub(super) fn keep_informed(handle: AdminHandle) {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        tokio::spawn(inform(handle));
    }
}

/// Each notice waits for an answer from the agent's own task, so a hung agent sends none.
async fn inform(handle: AdminHandle) -> Option<()> {
    let mut microseconds = 0;
    let period = if sd_notify::watchdog_enabled(false, &mut microseconds) {
        Duration::from_micros(microseconds / 3).clamp(WHILE_STARTING, LONGEST_SILENCE)
    } else {
        LONGEST_SILENCE
    };
    let (mut has_started, mut told) = (false, String::new());
    loop {
        let status = handle.status().await.ok()?;
        let summary = status.summary();
        let mut notices = vec![NotifyState::Watchdog, NotifyState::Status(&summary)];
        // A start must not fail for the broker's or the server's absence, which the agent outlasts.
        // The first bridge is the integration bridge.
        let bridge = status
            .links
            .iter()
            .find(|link| link.kind == LinkKind::Bridge);
        if !has_started && bridge.is_some_and(|bridge| bridge.up) {
            has_started = true;
            notices.push(NotifyState::Ready);
        }
        if (has_started || told != summary)
            && let Err(error) = sd_notify::notify(false, &notices)
        {
            tracing::warn!("Cannot notify systemd: {error}");
        }
        told = summary;
        tokio::time::sleep(if has_started { period } else { WHILE_STARTING }).await;
    }
}
