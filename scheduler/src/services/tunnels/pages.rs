//! The pages that commands serve, and who may open each.

use runyard_planner::RunId;
use runyard_proto::{Role, ServiceType};
use runyard_store::StoredRun;

use crate::{
    auth::users::{Principal, require_owner},
    error::Error,
    services::instances::Instances,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ServedPage {
    Instance(String),
    Job {
        workspace: String,
        owner: String,
        run: RunId,
        rank: u32,
        service: String,
        of: ServiceType,
    },
}

impl ServedPage {
    pub fn of_job(run: &StoredRun, rank: u32, service: String) -> Result<Self, Error> {
        let command = run.job.command().filter(|command| command.keeper.is_none());
        let found = command
            .and_then(|command| command.services.get(&service))
            .filter(|found| found.r#type().is_page() && (rank == 0 || found.on_all_nodes));
        let Some(found) = found else {
            let message = format!(
                "{} has no service {service} on its node {rank}",
                run.state.name
            );
            return Err(
                Error::not_found(message).with_hint("a job's file lists them under `services`")
            );
        };
        Ok(Self::Job {
            workspace: run.workspace.clone(),
            owner: run.owner.clone(),
            run: run.state.id,
            rank,
            service,
            of: found.r#type(),
        })
    }

    /// Checks that the principal may open the page, and returns the page's workspace.
    pub fn admit(&self, instances: &Instances, principal: &Principal) -> Result<String, Error> {
        match self {
            Self::Instance(name) => instances.workspace_of_own_instance(principal, name),
            Self::Job {
                workspace,
                of: ServiceType::TensorBoard,
                ..
            } => {
                principal.require(Role::Viewer, workspace)?;
                Ok(workspace.clone())
            }
            Self::Job {
                workspace, owner, ..
            } => {
                require_owner(principal, workspace, owner, "the job")?;
                Ok(workspace.clone())
            }
        }
    }
}
