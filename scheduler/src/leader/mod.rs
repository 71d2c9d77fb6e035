//! The leading scheduler's logic: it accepts jobs, and runs the controllers that submit runs of their own.

pub(crate) mod computes;
mod departures;
pub(crate) mod dependents;
pub(crate) mod endpoints;
pub(crate) mod instances;
pub(crate) mod parent_runs;
pub(crate) mod pod_images;
pub(crate) mod references;
pub(crate) mod runs;
pub(crate) mod schedules;
pub(crate) mod secrets;
pub(crate) mod submit;
mod tokens;
pub(crate) mod tunnels;
pub(crate) mod workspaces;

use std::{ops::Deref, sync::Arc};

use crate::Shared;

#[derive(Clone)]
pub(crate) struct Leader(pub Arc<Shared>);

impl Deref for Leader {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
