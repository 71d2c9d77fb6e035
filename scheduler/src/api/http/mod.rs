//! What is served as plain HTTP, on the same port as gRPC or on an app's own.

pub(crate) mod app_proxy;
pub(crate) mod health;
pub(crate) mod inference;
pub(crate) mod joining;
pub(crate) mod mlflow;
pub(crate) mod web;
