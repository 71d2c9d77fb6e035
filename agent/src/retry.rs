//! Retrying calls while the scheduler is unreachable. An attempt that is no longer wanted is
//! dropped, which ends its retries.

use std::time::Duration;

use backon::Retryable;
use futures::TryFutureExt;
use tonic::{Code, Status};

/// Repeats `call` until it succeeds, or fails in a way that waiting cannot mend.
pub(crate) async fn retry_forever<T, E: Into<anyhow::Error>, F: Future<Output = Result<T, E>>>(
    mut call: impl FnMut() -> F,
) -> anyhow::Result<T> {
    let mut last_cause = String::new();
    let log_new_cause = |error: &anyhow::Error, _: Duration| {
        let cause = error
            .downcast_ref()
            .map(runyard_client::cause)
            .unwrap_or_default();
        if cause != last_cause {
            tracing::warn!(why = cause, "a call to the scheduler will be repeated");
        }
        last_cause = cause;
    };
    let result = (|| call().err_into::<anyhow::Error>())
        .retry(runyard_client::backoff())
        .when(|error| error.downcast_ref().is_some_and(is_retryable))
        .notify(log_new_cause)
        .await;
    result.map_err(|error| match error.downcast_ref::<Status>() {
        Some(status) => anyhow::anyhow!("the scheduler said: {}", status.message()),
        None => error,
    })
}

fn is_retryable(status: &Status) -> bool {
    // If the attempt or the node has really been removed, the session is about to say so.
    let is_refused_for_now = matches!(
        status.code(),
        Code::FailedPrecondition | Code::Unauthenticated | Code::ResourceExhausted
    );
    is_refused_for_now || runyard_client::is_transient(status)
}
