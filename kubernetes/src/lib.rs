//! Nodes as pods: their manifests, their status, and the calls to a cluster.
//!
//! An [`Access`] says where a namespace is, and [`Clients`] connects to it. In that [`Namespace`],
//! a [`Manifest`] becomes a [`Pod`], and a [`Watch`] reports what happens to the pods.
//!
//! Only this crate uses `kube` and `k8s-openapi`, or reads the words of Kubernetes' messages.

mod access;
mod check;
mod error;
mod manifest;
mod namespace;
mod pod;
mod status;
mod watch;

pub use crate::{
    access::{Access, Clients},
    error::{Error, ErrorKind, Result},
    manifest::{Manifest, NewPod, pod_name},
    namespace::Namespace,
    pod::Pod,
    watch::{Watch, WatchEvent},
};
