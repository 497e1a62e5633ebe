//! Reading the configuration again, on SIGHUP or `ferrule reload`.

use std::sync::Arc;
use std::time::Duration;

use agent::changes::{Change, Kind};
use oslo::config::Environment;
use tokio::sync::Mutex;

use super::handle::{AdminHandle, Running};
use super::services::Services;
use crate::settings::{self, ConfigArgs, Reloaded, Resolved, Settings};

/// Less than the admin socket gives a client, so that `ferrule reload` learns the outcome.
const LONGEST_READ: Duration = Duration::from_secs(4);
const TOO_SLOW: &str = "reading the files and looking up this machine's name took over 4 s; \
    if the name server is slow, set [ovs] resource_provider_default_hypervisor";
/// A takeover is rehearsed with the options that the agent started with.
const STARTING: &str = "the agent has not taken the switch over yet; restart it instead";
const PAUSED: &str =
    "repairs are paused, and a reload would make them; run `ferrule pause 0` first";

#[derive(Clone)]
pub(super) struct Reloader {
    args: ConfigArgs,
    log: oslo::log::Handle,
    handle: AdminHandle,
    services: Services,
    /// Locked for a whole reload, so that they go one at a time.
    in_force: Arc<Mutex<Settings>>,
}

impl Reloader {
    pub fn new(
        args: ConfigArgs,
        settings: Settings,
        log: oslo::log::Handle,
        handle: AdminHandle,
        services: Services,
    ) -> Self {
        Self {
            args,
            log,
            handle,
            services,
            in_force: Arc::new(settings.into()),
        }
    }

    pub async fn in_force(&self) -> Vec<Resolved> {
        self.in_force.lock().await.resolved.clone()
    }

    /// Logs the outcome too. It runs to its end even if the asker hangs up.
    pub async fn reload(&self) -> Result<Reloaded, String> {
        let task = tokio::spawn(self.clone().reload_and_log());
        task.await.map_err(|error| error.to_string())?
    }

    async fn reload_and_log(self) -> Result<Reloaded, String> {
        let mut in_force = self.in_force.lock().await;
        let (settings, outcome) = self.apply(in_force.clone()).await.inspect_err(|error| {
            // The log is opened anew all the same, since SIGHUP may follow its rotation.
            self.log.reload(&in_force.log).ok();
            tracing::error!("Keeping the configuration as it was: {error}");
        })?;
        for notice in settings
            .notices
            .iter()
            .filter(|it| !in_force.notices.contains(it))
        {
            tracing::warn!("{notice}");
        }
        if !outcome.needs_restart.is_empty() {
            tracing::warn!(
                "These options keep their values until a restart: {}",
                outcome.needs_restart.join(", ")
            );
        }
        let text = match &outcome.changed[..] {
            [] => "Reloaded the configuration; nothing has changed".into(),
            changed => format!(
                "Reloaded the configuration; changed: {}",
                changed.join(", ")
            ),
        };
        tracing::info!("{text}");
        let record = |running: &mut Running| {
            running.cx.record(Change::new(Kind::Reload, text));
            Ok(())
        };
        self.handle.run(record).await.ok();
        self.services.reload(&settings);
        *in_force = settings;
        Ok(outcome)
    }

    async fn apply(&self, in_force: Settings) -> Result<(Settings, Reloaded), String> {
        let args = self.args.clone();
        // Files and the name server can be slow, and the agent must not wait for them.
        let read = tokio::task::spawn_blocking(move || {
            let (settings, outcome) = in_force.reload(&args, &Environment::of_this_process())?;
            settings.check_host()?;
            let options = (settings.agent != in_force.agent).then(|| agent::Options {
                placement: settings::name_hypervisors(settings.agent.placement.clone()),
                ..settings.agent.clone()
            });
            Ok::<_, settings::SettingsError>((settings, outcome, options))
        });
        let read = tokio::time::timeout(LONGEST_READ, read)
            .await
            .map_err(|_| TOO_SLOW)?;
        let read = read.map_err(|error| error.to_string())?;
        let (settings, outcome, options) = read.map_err(|error| error.to_string())?;
        // The log goes first, since it alone can be put back.
        self.log
            .reload(&settings.log)
            .map_err(|error| error.to_string())?;
        if let Some(options) = options {
            self.handle
                .run(|running| {
                    if running.broker.is_none() {
                        return Err(STARTING.into());
                    }
                    if running.cx.repairs_are_paused() {
                        return Err(PAUSED.into());
                    }
                    running
                        .agent
                        .reload(options)
                        .map_err(|refusal| refusal.to_string())
                })
                .await?;
        }
        Ok((settings, outcome))
    }
}
