//! Why an attempt failed. Whose fault it is decides whether the run is retried.

use runyard_proto::{Outcome, OutcomeKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Whole sentences: the cause, and what to do.
    #[error("{0}")]
    User(String),
    #[error("{0:#}")]
    Platform(anyhow::Error),
    #[error("It was cancelled before its outputs were published, so they are kept with the run.")]
    Canceled,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Platform(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Platform(error.into())
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::User(reason) => Self::new(OutcomeKind::UserFailure, reason),
            Failure::Canceled => Self::new(OutcomeKind::Stopped, failure.to_string()),
            Failure::Platform(error) => Self::new(
                OutcomeKind::PlatformFailure,
                format!("The node failed: {error:#}."),
            ),
        }
    }
}
