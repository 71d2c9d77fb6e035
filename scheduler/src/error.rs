//! Why the scheduler refuses a request, or fails to carry it out.

use std::{
    io,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use runyard_planner::Refusal;
use runyard_store::{StoreError, disk_reserve::NoRoom};
use runyard_text as text;
use tokio::task::JoinError;

/// Messages quote what the caller sent, and are stored as the reasons of runs.
const MAX_MESSAGE_CHARACTERS: usize = 800;

const RECENT: Duration = Duration::from_secs(15);

pub(crate) const DISK_FULL_HINT: &str = "free some space there, with `runyard job delete -n NAME` for one; \
                                         running jobs go on meanwhile";

static LAST_FAILURE: Mutex<Option<(Instant, String)>> = Mutex::new(None);

/// Code decides by the kind. The message and the hint are for people.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
}

/// Each has the meaning of the gRPC code of its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorKind {
    InvalidArgument,
    NotFound,
    AlreadyExists,
    Unauthenticated,
    PermissionDenied,
    FailedPrecondition,
    Unimplemented,
    DataLoss,
    Internal,
    ResourceExhausted,
    Aborted,
    Unavailable,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        Self {
            kind,
            message: text::shorten(message.as_ref(), MAX_MESSAGE_CHARACTERS).into(),
            hint: None,
        }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub fn not_found(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn already_exists(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::AlreadyExists, message)
    }

    pub fn unauthenticated(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Unauthenticated, message)
    }

    pub fn permission_denied(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::PermissionDenied, message)
    }

    pub fn failed_precondition(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::FailedPrecondition, message)
    }

    pub fn unimplemented(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Unimplemented, message)
    }

    pub fn data_loss(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::DataLoss, message)
    }

    pub fn internal(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub fn resource_exhausted(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::ResourceExhausted, message)
    }

    pub fn aborted(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Aborted, message)
    }

    pub fn unavailable(message: impl AsRef<str>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn stopping() -> Self {
        Self::unavailable("the scheduler is stopping")
    }

    pub fn disk_full() -> Self {
        Self::resource_exhausted("the scheduler's disk is full").with_hint(DISK_FULL_HINT)
    }

    pub fn name_taken(run: &str) -> Self {
        Self::already_exists(format!("there is already a run named {run}"))
            .with_hint("give another `--name`, or leave the name out")
    }

    /// Says what the user can do about the error. An empty hint is none.
    pub fn with_hint(mut self, hint: impl AsRef<str>) -> Self {
        let hint = text::shorten(hint.as_ref(), MAX_MESSAGE_CHARACTERS);
        self.hint = (!hint.is_empty()).then(|| hint.into());
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// For a reason that is stored, and so has no field for a hint.
    pub fn message_and_hint(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{}; {hint}", self.message),
            None => self.message.clone(),
        }
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::Unavailable | ErrorKind::ResourceExhausted | ErrorKind::Aborted
        )
    }

    /// For a failure that stops the whole scheduler. Whatever caused it, a caller who meets it has
    /// done nothing wrong, and an agent must keep its results until the next term.
    pub fn into_outage(self) -> Self {
        if self.is_transient() {
            return self;
        }
        Self {
            kind: ErrorKind::Unavailable,
            ..self
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::UnknownCompute(_) | Refusal::UnknownNode { .. } | Refusal::NodeReleased(_) => {
                ErrorKind::NotFound
            }
            Refusal::ParentEnding => ErrorKind::Aborted,
            Refusal::StaleSession(_) => ErrorKind::Unavailable,
            _ => ErrorKind::FailedPrecondition,
        };
        Self::new(kind, refusal.to_string()).with_hint(hint_for(&refusal))
    }
}

fn hint_for(refusal: &Refusal) -> String {
    let hint = match refusal {
        Refusal::UnknownCompute(name) => &format!(
            "create it with `runyard compute create --name {name} --type amlcompute \
             --max-instances 2`"
        ),
        Refusal::NeverFits { .. } => {
            "ask for less in `resources`, or use a compute with larger nodes"
        }
        Refusal::NoMachineHolds { .. } => "use a smaller size, or attach a larger machine",
        Refusal::TooFewNodes { .. } => {
            "lower `instance_count`, or give the compute a higher `max_instances` or more machines"
        }
        Refusal::NoSuchGpus { .. } => "change `gpu_model` or `gpu_memory`, or use another compute",
        Refusal::OverQuota { .. } => {
            "ask for less in `resources`, or have an admin raise the compute's `quotas`"
        }
        Refusal::NotPreemptible => "see `runyard job show`; of a sweep or a pipeline, name a child",
        Refusal::NoDiskHolds { .. } => {
            "put the data on a datastore that the nodes mount, which is used in place"
        }
        Refusal::NoNodesAllowed(name) => {
            &format!("raise it with `runyard compute update -n {name} --max-instances 1`")
        }
        Refusal::ComputeBeingDeleted(_) => "wait until it is gone, and create it again",
        Refusal::ComputeInUse(_) => "delete it first, or use another name",
        Refusal::LiveRuns(_) => {
            "wait for them, or end them with `runyard job cancel -n NAME`; \
             of a replica, delete the deployment"
        }
        Refusal::NotAttached(_) => {
            "machines join a compute made with `runyard compute create --name NAME --type attached`"
        }
        Refusal::UnknownNode { compute, .. } => {
            &format!("see `runyard compute list-nodes -n {compute}`")
        }
        Refusal::ParentEnding | Refusal::StaleSession(_) | Refusal::NodeReleased(_) => "",
    };
    hint.into()
}

/// The latest storage failure, if it is recent. It may explain why a run's results are stuck.
pub(crate) fn recent_failure() -> Option<String> {
    LAST_FAILURE
        .lock()
        .clone()
        .filter(|(at, _)| at.elapsed() < RECENT)
        .map(|(_, message)| message)
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Refused(why) => Self::failed_precondition(why.to_string()),
            failure => report(failure),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        StoreError::from(error).into()
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Self {
        StoreError::from(error).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        StoreError::from(error).into()
    }
}

impl From<NoRoom> for Error {
    fn from(_: NoRoom) -> Self {
        Self::disk_full()
    }
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        if error.is_cancelled() {
            Self::stopping()
        } else {
            report(error)
        }
    }
}

/// Logs a failure of the scheduler's own storage, and returns what a caller is told of it.
pub(crate) fn report(failure: impl Into<anyhow::Error>) -> Error {
    let failure = failure.into();
    tracing::error!(error = format!("{failure:#}"), "storage failed");
    let error = storage_failure(&failure);
    *LAST_FAILURE.lock() = Some((Instant::now(), error.message.clone()));
    error
}

pub(crate) fn storage_failure(failure: &anyhow::Error) -> Error {
    let message = format!("the scheduler's storage failed: {}", failure.root_cause());
    match failure.downcast_ref() {
        Some(StoreError::LeaseLost) => Error::unavailable(failure.to_string()),
        Some(StoreError::DiskFull(_)) => Error::disk_full(),
        Some(StoreError::Corrupt(_)) => Error::data_loss(message).with_hint(
            "a stored record is damaged; an admin can restore a backup with \
             `runyard server restore`",
        ),
        Some(StoreError::Rejected(_)) => Error::internal(message)
            .with_hint("this is a fault of Runyard's; the scheduler's log has the details"),
        _ => Error::unavailable(message)
            .with_hint("check its disk, database and bucket, and try again"),
    }
}
