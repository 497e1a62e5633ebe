//! Serving short exchanges, so that no client can hold the agent's memory or descriptors.

use std::io;
use std::time::Duration;

use tokio::task::JoinSet;

const CLIENTS_AT_ONCE: usize = 16;
const ACCEPT_RETRY: Duration = Duration::from_secs(5);

pub(super) async fn serve<C, A, S>(
    what: &str,
    time_per_client: Duration,
    accept: impl Fn() -> A,
    attend: impl Fn(C) -> S,
) where
    A: Future<Output = io::Result<C>>,
    S: Future<Output: Send> + Send + 'static,
{
    let mut clients = JoinSet::new();
    loop {
        if clients.len() == CLIENTS_AT_ONCE {
            clients.join_next().await;
        }
        match accept().await {
            Ok(client) => {
                drop(clients.spawn(tokio::time::timeout(time_per_client, attend(client))))
            }
            Err(error) => {
                tracing::error!("Cannot accept on {what}: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}
