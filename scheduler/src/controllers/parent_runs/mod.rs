//! Runs that make other runs. Each live one has a task that asks `runyard_control` what to do, and
//! does it.
//!
//! The task keeps nothing that the store does not have, so a new term just starts it again.

mod batches;
mod board;
mod checks;
mod children;
mod controller;
mod parent_log;
pub(crate) mod results;
mod steps;

use std::sync::Arc;

use runyard_planner::Run;
use runyard_store::{Store, blobs::Blobs, logs::Logs};

use self::results::ResultCopier;
use crate::{
    auth::users::Users,
    cluster::{
        notifications::Notifications, parents::ParentRegistry, planner_handle::PlannerHandle,
    },
    config::Config,
    services::{
        computes::Computes,
        mini_batches::MiniBatches,
        references::{manifests::Manifests, resolve::Resolver},
        runs::{provenance::Provenance, publications::Publications},
        secrets::Secrets,
        submit::{Submissions, permissions::Permissions},
    },
    term::Term,
};

/// What every parent's controller uses.
pub(crate) struct ParentDeps {
    pub config: Arc<Config>,
    pub term: Term,
    pub store: Store,
    pub blobs: Blobs,
    pub logs: Arc<Logs>,
    pub planner: PlannerHandle,
    pub notifications: Arc<Notifications>,
    pub parents: Arc<ParentRegistry>,
    pub users: Arc<Users>,
    pub manifests: Arc<Manifests>,
    pub secrets: Arc<Secrets>,
    pub computes: Arc<Computes>,
    pub resolver: Arc<Resolver>,
    pub publications: Arc<Publications>,
    pub permissions: Arc<Permissions>,
    pub submissions: Arc<Submissions>,
    pub provenance: Arc<Provenance>,
    pub mini_batches: Arc<MiniBatches>,
    pub result_copier: Arc<ResultCopier>,
}

impl ParentDeps {
    /// Starts the controller of a parent that has none.
    pub fn track(self: &Arc<Self>, run: &Run) {
        if let Some(handle) = self.parents.track(run) {
            self.term
                .spawn_unless_inert(controller::control(self.clone(), run.id, handle));
        }
    }
}
