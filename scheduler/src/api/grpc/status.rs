//! The scheduler's errors as gRPC statuses.

use runyard_proto::refusal::refuse;
use tonic::{Code, Status};

use crate::error::{Error, ErrorKind};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::Unauthenticated => Code::Unauthenticated,
            ErrorKind::PermissionDenied => Code::PermissionDenied,
            ErrorKind::FailedPrecondition => Code::FailedPrecondition,
            ErrorKind::Unimplemented => Code::Unimplemented,
            ErrorKind::DataLoss => Code::DataLoss,
            ErrorKind::Internal => Code::Internal,
            ErrorKind::ResourceExhausted => Code::ResourceExhausted,
            ErrorKind::Aborted => Code::Aborted,
            ErrorKind::Unavailable => Code::Unavailable,
        };
        refuse(code, error.message(), error.hint().unwrap_or_default())
    }
}

/// MLflow's errors follow from gRPC's, since an agent passes the scheduler's refusals on to its
/// jobs.
impl From<Error> for runyard_mlflow::Error {
    fn from(error: Error) -> Self {
        Status::from(error).into()
    }
}
