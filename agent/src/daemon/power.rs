//! The end of a rented machine: its owner takes it away, or it has lost its scheduler and must release itself.

use std::{convert::Infallible, process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use runyard_proto::Phase;
use tokio::{sync::watch, time::timeout};

use crate::{node::Condition, reporter::Reports};

/// The shortest notice that clouds give is 30 seconds.
const NOTICE_INTERVAL: Duration = Duration::from_secs(1);
const NOTICE_TIMEOUT: Duration = Duration::from_secs(150);

pub struct PowerOff {
    pub after: Duration,
    /// For `sh -c`.
    pub command: String,
}

impl PowerOff {
    pub(crate) async fn now(&self) -> anyhow::Result<()> {
        tracing::warn!("no scheduler wants this node, and it has no work; powering off");
        let status = tokio::process::Command::new("sh")
            .args(["-c", &self.command])
            .status()
            .await
            .context("cannot run sh")?;
        ensure!(
            status.success(),
            "the command to power off ended with {status}"
        );
        Ok(())
    }
}

/// Returns once the scheduler has been silent, and the node without work, for the whole time. Results and outcomes
/// that are not stored yet are work, so a machine never goes with them on its disk.
pub(crate) async fn scheduler_lost(
    power_off: Option<&PowerOff>,
    mut heard: watch::Receiver<()>,
    mut reports: watch::Receiver<Reports>,
) {
    let Some(PowerOff { after, .. }) = power_off else {
        return std::future::pending().await;
    };
    let has_work = |reports: &Reports| {
        reports.values().any(|report| {
            matches!(
                report.phase(),
                Phase::Running | Phase::Finalizing | Phase::Done
            )
        })
    };
    loop {
        let _ = reports.wait_for(|reports| !has_work(reports)).await;
        if timeout(*after, heard.changed()).await.is_err() && !has_work(&reports.borrow()) {
            return;
        }
    }
}

pub(crate) async fn watch_for_eviction(
    command: Option<&str>,
    condition: &watch::Sender<Condition>,
) -> Infallible {
    let Some(command) = command else {
        return std::future::pending().await;
    };
    loop {
        let mut check = tokio::process::Command::new("sh");
        check
            .args(["-c", command])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let answer = timeout(NOTICE_TIMEOUT, check.status()).await;
        let is_evicted = matches!(answer, Ok(Ok(status)) if status.success());
        let has_changed = condition.send_if_modified(|condition| {
            std::mem::replace(&mut condition.is_evicted, is_evicted) != is_evicted
        });
        if has_changed {
            tracing::warn!(is_evicted, "the notice of eviction has changed");
        }
        tokio::time::sleep(NOTICE_INTERVAL).await;
    }
}
