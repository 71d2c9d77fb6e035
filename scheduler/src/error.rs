//! Failures as callers see them.

use runyard_planner::Refusal;
use runyard_proto::refusal::refuse;
use tonic::{Code, Status};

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
    let cause = error.root_cause();
    refuse(Code::Unavailable, format!("the scheduler's storage failed: {cause}"), "check its disk, and try again")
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
        Refusal::NoNodesAllowed(name) => {
            (Code::FailedPrecondition, format!("raise it with `runyard compute update -n {name} --max-instances 1`"))
        }
        Refusal::ComputeBeingDeleted(_) => {
            (Code::FailedPrecondition, "wait until it is gone, and create it again".into())
        }
        Refusal::ComputeInUse(_) => (Code::FailedPrecondition, "delete it first, or use another name".into()),
        Refusal::LiveRuns(_) => {
            (Code::FailedPrecondition, "wait for them, or end them with `runyard job cancel -n NAME`".into())
        }
        Refusal::NodeReleased(_) => (Code::NotFound, String::new()),
    };
    refuse(code, refusal.to_string(), hint)
}
