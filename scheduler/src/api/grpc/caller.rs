//! Who makes a call, as the guard has found.

use runyard_planner::{ComputeName, NodeName};

use crate::{
    auth::{self, Caller, users::Principal},
    error::Error,
};

pub(crate) fn of<T>(request: &tonic::Request<T>) -> Result<Caller, Error> {
    request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Error::unauthenticated("this call needs a token"))
}

pub(crate) fn joining<T>(request: &tonic::Request<T>) -> Result<ComputeName, Error> {
    match request.extensions().get() {
        Some(Caller::Joining(compute)) => Ok(compute.clone()),
        _ => Err(Error::permission_denied(
            "this call needs a compute's join token",
        )),
    }
}

pub(crate) fn user<T>(request: &tonic::Request<T>) -> Result<Principal, Error> {
    match request.extensions().get() {
        Some(Caller::User(principal)) => Ok(principal.clone()),
        _ => Err(Error::permission_denied("this call needs a user's token")),
    }
}

pub(crate) fn node<T>(request: &tonic::Request<T>) -> Result<NodeName, Error> {
    match request.extensions().get() {
        Some(Caller::Node(name)) => Ok(name.clone()),
        _ => Err(Error::permission_denied("this call needs an agent's token")),
    }
}

/// The secret that the caller has presented.
pub(crate) fn token<T>(request: &tonic::Request<T>) -> Option<&str> {
    auth::presented(request.metadata().as_ref())
}
