//! Why a service has ended, for someone who has not been following its log.

use runyard_proto::{LogStream, RunStatus};
use runyard_store::{LogKey, StoredRun};
use runyard_text as text;

use super::view::RunViews;

const TAIL_BYTES: u64 = 64 << 10;
const TRACEBACK: &str = "Traceback (most recent call last):";
const INIT_FAILED: &str = "User's init function failed";

impl RunViews {
    pub async fn failure_summary(&self, run: &StoredRun) -> String {
        let reason = run
            .state
            .end
            .as_ref()
            .map(|end| end.reason.clone())
            .unwrap_or_default();
        let key = LogKey::new(
            run.state.id,
            run.state.attempts.len() as u32,
            0,
            LogStream::User,
        );
        let length = self.logs.length(key).await.unwrap_or(0);
        let tail = self
            .logs
            .read_all(key, length.saturating_sub(TAIL_BYTES)..length)
            .await
            .unwrap_or_default();
        // In a log that is longer than its tail, the tail's first traceback may have nothing to do
        // with the failure.
        if run.state.status() == RunStatus::Failed
            && length <= TAIL_BYTES
            && let Some(traceback) = first_traceback(&String::from_utf8_lossy(&tail))
        {
            return format!("Its program failed:\n{}", text::shorten(&traceback, 6000));
        }
        reason
    }
}

/// Later tracebacks are the server's own, caused by the first. Any before the server's
/// [`INIT_FAILED`] line were handled.
fn first_traceback(log: &str) -> Option<String> {
    let log = &log[log.find(INIT_FAILED).unwrap_or(0)..];
    let lines: Vec<_> = log[log.find(TRACEBACK)?..].lines().collect();
    let last = lines
        .iter()
        .skip(1)
        .position(|line| !line.starts_with(' '))?
        + 1;
    Some(lines[..=last].join("\n"))
}
