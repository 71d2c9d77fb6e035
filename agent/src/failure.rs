//! Why an attempt failed. Whose fault it is decides whether the run is retried.

use runyard_proto::{Outcome, OutcomeKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Whole sentences: the cause, and what to do.
    #[error("{0}")]
    User(String),
    /// A tool that a build runs has said that the disk is full. A build blames the node for that. Anywhere else it counts
    /// as [`Self::User`].
    #[error("{0}")]
    DiskFull(String),
    /// With the cause, and where the folder is now.
    #[error("The last changes to its home folder could not be saved: {0}")]
    HomeUnsaved(String),
    #[error("{0:#}")]
    Platform(anyhow::Error),
    #[error("It was cancelled before its outputs were published, so they are kept with the run.")]
    Canceled,
}

impl Failure {
    /// For a tool that has failed on what the user gave it, or on a full disk.
    pub fn of_tool(reason: String, is_disk_full: bool) -> Self {
        if is_disk_full {
            Self::DiskFull(reason)
        } else {
            Self::User(reason)
        }
    }

    /// Changes what the user is told, and not whose fault it is.
    pub fn reword(self, reword: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::User(reason) => Self::User(reword(reason)),
            Self::DiskFull(reason) => Self::DiskFull(reword(reason)),
            Self::HomeUnsaved(_) | Self::Platform(_) | Self::Canceled => self,
        }
    }
}

/// For the output of another program, such as Docker, pip or micromamba, which gives no code for a full disk.
pub(crate) fn says_disk_is_full(output: &str) -> bool {
    output.to_lowercase().contains("no space left")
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
            Failure::User(reason) | Failure::DiskFull(reason) => {
                Self::new(OutcomeKind::UserFailure, reason)
            }
            Failure::HomeUnsaved(_) => Self {
                home_is_unsaved: true,
                ..Self::new(OutcomeKind::UserFailure, failure.to_string())
            },
            Failure::Canceled => Self::new(OutcomeKind::Stopped, failure.to_string()),
            Failure::Platform(error) => Self::new(
                OutcomeKind::PlatformFailure,
                format!("The node failed: {error:#}."),
            ),
        }
    }
}
