//! Retrying calls while the scheduler is unreachable. An attempt that is no longer wanted is dropped, which ends its
//! retries.

use runyard_client::Backoff;
use tonic::{Code, Status};

/// Repeats `call` until it succeeds, or fails in a way that waiting cannot mend.
pub(crate) async fn retry_forever<T, E: Into<anyhow::Error>, F: Future<Output = Result<T, E>>>(
    mut call: impl FnMut() -> F,
) -> anyhow::Result<T> {
    let mut backoff = Backoff::default();
    let mut last_cause = String::new();
    loop {
        let error = match call().await {
            Ok(value) => return Ok(value),
            Err(error) => error.into(),
        };
        match error.downcast_ref::<Status>() {
            // If the attempt or the node has really been removed, the session is about to say so.
            Some(status)
                if runyard_client::is_transient(status)
                    || matches!(
                        status.code(),
                        Code::FailedPrecondition | Code::Unauthenticated | Code::ResourceExhausted
                    ) =>
            {
                let cause = runyard_client::cause(status);
                if cause != last_cause {
                    tracing::warn!(why = cause, "a call to the scheduler will be repeated");
                }
                last_cause = cause;
            }
            Some(status) => anyhow::bail!("the scheduler said: {}", status.message()),
            None => return Err(error),
        }
        backoff.pause().await;
    }
}
