//! What a command asks of the planner, and whether its compute could ever give that.

use std::path::Path;

use runyard_planner::{ComputeName, Constraints, Refusal, Request, SchedulingOptions};
use runyard_proto::*;

use super::Submissions;
use crate::{
    config::providers::LOCAL,
    error::Error,
    services::{computes::millis, references::resolve::Resolved},
};

pub(crate) struct Demand {
    pub compute: ComputeName,
    pub request: Request,
    pub needs: Constraints,
    pub terms: SchedulingOptions,
}

impl Submissions {
    pub async fn demand_of(
        &self,
        workspace: &str,
        owner: &str,
        compute: &str,
        command: &CommandJob,
        resolved: &Resolved,
    ) -> Result<Demand, Error> {
        let compute = self.computes.compute_for(owner, compute, command).await?;
        let principal = self
            .users
            .principal(owner)
            .acting_for(workspace, Some(command));
        self.permissions
            .check_permissions(&principal, &compute, command)?;

        let build_secrets = command
            .environment
            .iter()
            .flat_map(|environment| &environment.spec)
            .flat_map(|spec| spec.secrets.clone());
        let secrets = build_secrets
            .chain(runyard_spec::command::secrets_of(command))
            .collect();
        self.secrets.values(workspace, &principal, secrets).await?;
        self.secrets
            .require_trusted_authors(workspace, owner, command, &resolved.unpinned)
            .await?;

        let resources = command.resources.clone().unwrap_or_default();
        let needs = Constraints {
            gpu_model: resources.gpu_model.clone(),
            gpu_memory: resources.gpu_memory,
            ..resolved.needs()
        };
        let request = match &compute.kubernetes {
            Some(settings) => {
                self.computes
                    .request_on_kubernetes(&compute.name, settings, command, &needs)?
            }
            None if compute.is_instance() => self
                .instances
                .request_on_instance(owner, &compute, command)?,
            None if command.only_observes => Request::Nothing,
            None => share(&resources),
        };
        let queue = command.queue_settings.unwrap_or_default();
        let priority = match queue.priority() {
            Priority::Unspecified => Priority::Medium,
            priority => priority,
        };
        let terms = SchedulingOptions {
            owner: owner.into(),
            workspace: workspace.into(),
            nodes: command.layout().nodes,
            priority,
            is_spot: queue.spot,
            retries: command.retries,
        };

        let demand = Demand {
            compute: compute.name.as_str().into(),
            request,
            needs,
            terms,
        };
        if compute.provider == LOCAL {
            self.check_own_machine(&compute, &demand)?;
        }
        Ok(demand)
    }

    pub async fn check_demand(&self, demand: Demand) -> Result<(), Error> {
        let Demand {
            compute,
            request,
            needs,
            terms,
        } = demand;
        self.planner
            .read(move |planner| planner.check_submit(compute, request, &needs, &terms))
            .await?
            .map_err(Error::from)
    }

    /// On this machine a size is only an upper limit, and Azure's files ask for GPUs by size alone.
    pub(super) fn missing_gpus(&self, compute: &runyard_planner::ComputeName) -> Option<String> {
        let spec = self
            .compute_cache
            .get(compute.as_str())
            .filter(|spec| spec.provider == LOCAL)?;
        let has_gpus = (1..u32::MAX).contains(&self.computes.capacity_of(&spec.size).ok()?.gpus);
        (has_gpus && self.host.machine.gpus == 0).then(|| {
            format!(
                "{} has GPUs, but this machine has none, so it runs without",
                spec.size
            )
        })
    }

    /// The compute may have no node now, but its nodes' disk and GPUs are this machine's.
    fn check_own_machine(&self, spec: &ComputeSpec, demand: &Demand) -> Result<(), Error> {
        let compute = demand.compute.clone();
        let bytes = demand.needs.disk;
        if bytes > 0
            && let Some(offered) = disk_size(&self.host.cache_folder)
            && (1..bytes).contains(&offered)
        {
            return Err(Error::from(Refusal::NoDiskHolds {
                compute,
                wanted: bytes,
                offered,
            }));
        }

        let gpus_per_node = match demand.request {
            Request::WholeNode => self
                .computes
                .capacity_of(&spec.size)?
                .gpus
                .min(self.host.machine.gpus),
            Request::Share { gpus, .. } => gpus,
            Request::OnInstance | Request::Nothing => 0,
        };
        let wanted = demand.terms.nodes;
        if let Some(offered) = self.host.machine.gpus.checked_div(gpus_per_node)
            && (1..wanted).contains(&offered)
        {
            return Err(Error::from(Refusal::TooFewNodes {
                compute,
                wanted,
                offered,
            }));
        }
        Ok(())
    }
}

/// The size of the file system that holds `folder`, which need not exist yet.
fn disk_size(folder: &Path) -> Option<u64> {
    let disk = folder
        .ancestors()
        .find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    Some(disk.f_blocks * disk.f_frsize)
}

fn share(resources: &JobResources) -> Request {
    let has_cpus = resources.cpus > 0.0;
    if !has_cpus && resources.memory == 0 && resources.gpus == 0 {
        return Request::WholeNode;
    }
    Request::Share {
        cpu_millis: has_cpus.then(|| millis(resources.cpus).max(1)),
        memory: resources.memory,
        gpus: resources.gpus,
        gpu_thousandths: resources.gpu_thousandths,
    }
}
