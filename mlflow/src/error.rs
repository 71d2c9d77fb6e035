//! Errors. Clients branch on their codes, and try again on some statuses.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use runyard_proto::refusal;
use runyard_text as text;
use serde_json::{Value, json};
use tonic::{Code, Status};

#[derive(Debug)]
pub struct Error(pub StatusCode, pub &'static str, pub String);

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self(
            StatusCode::BAD_REQUEST,
            "INVALID_PARAMETER_VALUE",
            message.into(),
        )
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self(
            StatusCode::NOT_FOUND,
            "RESOURCE_DOES_NOT_EXIST",
            message.into(),
        )
    }

    pub fn exists(message: impl Into<String>) -> Self {
        Self(
            StatusCode::BAD_REQUEST,
            "RESOURCE_ALREADY_EXISTS",
            message.into(),
        )
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self(StatusCode::UNAUTHORIZED, "UNAUTHENTICATED", message.into())
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self(
            StatusCode::INTERNAL_SERVER_ERROR,
            "INTERNAL_ERROR",
            message.into(),
        )
    }

    pub fn unserved(what: &str) -> Self {
        let message = format!(
            "Runyard does not serve {what}. It has MLflow's runs, experiments, artifacts and models."
        );
        Self(StatusCode::NOT_FOUND, "ENDPOINT_NOT_FOUND", message)
    }

    pub fn is_retryable(&self) -> bool {
        self.0 == StatusCode::SERVICE_UNAVAILABLE
    }

    pub fn json(&self) -> Value {
        json!({"error_code": self.1, "message": text::shorten(&self.2, 2000)})
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::internal(format!("it cannot be kept: {error}"))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = match refusal::hint(&status) {
            Some(hint) => format!("{} ({hint})", status.message()),
            None => status.message().into(),
        };
        match status.code() {
            Code::NotFound => Self::not_found(message),
            Code::AlreadyExists => Self::exists(message),
            Code::InvalidArgument | Code::FailedPrecondition => Self::invalid(message),
            Code::Unauthenticated => Self::unauthenticated(format!(
                "{}: set MLFLOW_TRACKING_TOKEN to a token from `runyard token create`",
                status.message()
            )),
            Code::PermissionDenied => Self(StatusCode::FORBIDDEN, "PERMISSION_DENIED", message),
            Code::Unavailable | Code::ResourceExhausted => Self(
                StatusCode::SERVICE_UNAVAILABLE,
                "TEMPORARILY_UNAVAILABLE",
                message,
            ),
            _ => Self::internal(message),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(self.json())).into_response()
    }
}
