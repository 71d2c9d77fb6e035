//! Failures as callers see them.

use std::{
    io,
    sync::Mutex,
    time::{Duration, Instant},
};

use runyard_planner::Refusal;
use runyard_proto::{lock, refusal::refuse};
use tonic::{Code, Status};

use crate::store::LeaseLost;

static LAST_FAILURE: Mutex<Option<(Instant, String)>> = Mutex::new(None);

pub(crate) trait OrUnavailable<T> {
    /// For the scheduler's own failures, such as a full disk. They are logged, and the caller may try again.
    fn or_unavailable(self) -> Result<T, Status>;
}

impl<T, E: Into<anyhow::Error>> OrUnavailable<T> for Result<T, E> {
    fn or_unavailable(self) -> Result<T, Status> {
        self.map_err(|error| unavailable(&error.into()))
    }
}

pub(crate) fn unavailable(error: &anyhow::Error) -> Status {
    tracing::error!(error = format!("{error:#}"), "storage failed");
    let status = storage_failure(error);
    *lock(&LAST_FAILURE) = Some((Instant::now(), status.message().into()));
    status
}

/// The latest storage failure, if it is recent. It may explain why a run's results are stuck.
pub(crate) fn recent_failure() -> Option<String> {
    lock(&LAST_FAILURE)
        .clone()
        .filter(|(at, _)| at.elapsed() < Duration::from_secs(15))
        .map(|(_, message)| message)
}

pub(crate) fn storage_failure(error: &anyhow::Error) -> Status {
    if error.is::<LeaseLost>() {
        return Status::unavailable(error.to_string());
    }
    if error.chain().any(is_disk_full) {
        return disk_full();
    }
    let message = format!("the scheduler's storage failed: {}", error.root_cause());
    refuse(
        Code::Unavailable,
        message,
        "check its disk, database and bucket, and try again",
    )
}

fn is_disk_full(cause: &(dyn std::error::Error + 'static)) -> bool {
    if let Some(error) = cause.downcast_ref::<io::Error>() {
        return matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        );
    }
    match cause.downcast_ref() {
        // SQLite's code, and PostgreSQL's.
        Some(sqlx::Error::Database(error)) => {
            matches!(error.code().as_deref(), Some("13" | "53100"))
        }
        _ => false,
    }
}

pub(crate) fn disk_full() -> Status {
    let hint = "free some space there, with `runyard job delete -n NAME` for one; running jobs go on meanwhile";
    refuse(
        Code::ResourceExhausted,
        "the scheduler's disk is full",
        hint,
    )
}

pub(crate) fn invalid(message: impl AsRef<str>) -> Status {
    refuse(Code::InvalidArgument, message, "")
}

pub(crate) fn name_taken(name: &str) -> Status {
    refuse(
        Code::AlreadyExists,
        format!("there is already a run named {name}"),
        "give another `--name`, or leave the name out",
    )
}

pub(crate) fn refused(refusal: Refusal) -> Status {
    let (code, hint) = match &refusal {
        Refusal::UnknownCompute(name) => (
            Code::NotFound,
            format!("create it with `runyard compute create --name {name} --type amlcompute --max-instances 2`"),
        ),
        Refusal::NeverFits { .. } => {
            (Code::FailedPrecondition, "ask for less in `resources`, or use a compute with larger nodes".into())
        }
        Refusal::NoMachineHolds { .. } => {
            (Code::FailedPrecondition, "use a smaller size, or attach a larger machine".into())
        }
        Refusal::TooFewNodes { .. } => (
            Code::FailedPrecondition,
            "lower `instance_count`, or give the compute a higher `max_instances` or more machines".into(),
        ),
        Refusal::NoSuchGpus { .. } => {
            (Code::FailedPrecondition, "change `gpu_model` or `gpu_memory`, or use another compute".into())
        }
        Refusal::OverQuota { .. } => (
            Code::FailedPrecondition,
            "ask for less in `resources`, or have an admin raise the compute's `quotas`".into(),
        ),
        Refusal::NotPreemptible => {
            (Code::FailedPrecondition, "see `runyard job show`; of a sweep or a pipeline, name a child".into())
        }
        Refusal::NoDiskHolds { .. } => (
            Code::FailedPrecondition,
            "put the data on a datastore that the nodes mount, which is used in place".into(),
        ),
        Refusal::NoNodesAllowed(name) => {
            (Code::FailedPrecondition, format!("raise it with `runyard compute update -n {name} --max-instances 1`"))
        }
        Refusal::ComputeBeingDeleted(_) => {
            (Code::FailedPrecondition, "wait until it is gone, and create it again".into())
        }
        Refusal::ComputeInUse(_) => (Code::FailedPrecondition, "delete it first, or use another name".into()),
        Refusal::LiveRuns(_) => {
            let hint =
                "wait for them, or end them with `runyard job cancel -n NAME`; of a replica, delete the deployment";
            (Code::FailedPrecondition, hint.into())
        }
        Refusal::NotAttached(_) => (
            Code::FailedPrecondition,
            "machines join a compute made with `runyard compute create --name NAME --type attached`".into(),
        ),
        Refusal::UnknownNode { compute, .. } => {
            (Code::NotFound, format!("see `runyard compute list-nodes -n {compute}`"))
        }
        Refusal::ParentEnding => (Code::Aborted, String::new()),
        Refusal::StaleSession(_) => (Code::Unavailable, String::new()),
        Refusal::NodeReleased(_) => (Code::NotFound, String::new()),
    };
    refuse(code, refusal.to_string(), hint)
}

/// For a reason that is stored, and so has no place for a hint.
pub(crate) fn with_hint(status: &Status) -> String {
    let hint = runyard_proto::refusal::hint(status)
        .map(|hint| format!("; {hint}"))
        .unwrap_or_default();
    format!("{}{hint}", status.message())
}

/// Whether the same call may succeed later.
pub(crate) fn is_retryable(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::ResourceExhausted | Code::Aborted
    )
}

pub(crate) fn vault_failure(error: anyhow::Error) -> Status {
    if error.is::<sqlx::Error>() {
        unavailable(&error)
    } else {
        refuse(Code::FailedPrecondition, error.to_string(), "")
    }
}
