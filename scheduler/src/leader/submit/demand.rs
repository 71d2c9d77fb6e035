//! What a command asks of the planner, and whether its compute could ever give that.

use runyard_planner::{ComputeName, Constraints, Refusal, Request, SchedulingOptions};
use runyard_proto::*;
use tonic::Status;

use crate::{
    auth::principal_named,
    error::refused,
    leader::{Leader, computes::millis, references::resolve::Resolved},
    provider,
};

pub(crate) struct Demand {
    pub compute: ComputeName,
    pub request: Request,
    pub needs: Constraints,
    pub terms: SchedulingOptions,
}

impl Leader {
    pub(crate) async fn demand_of(
        &self,
        (workspace, owner): (&str, &str),
        compute: &str,
        command: &CommandJob,
        resolved: &Resolved,
    ) -> Result<Demand, Status> {
        let compute = self.compute_for(owner, compute, command).await?;
        let principal = principal_named(self, owner).acting_for(workspace, Some(command));
        self.check_permissions(&principal, &compute, command)?;
        let for_build = command
            .environment
            .iter()
            .flat_map(|it| &it.spec)
            .flat_map(|spec| spec.secrets.clone());
        self.secret_values(
            workspace,
            &principal,
            for_build
                .chain(runyard_spec::command::secrets_of(command))
                .collect(),
        )
        .await?;
        self.require_trusted_authors((workspace, owner), command, &resolved.unpinned)
            .await?;
        let (resources, queue) = (
            command.resources.clone().unwrap_or_default(),
            command.queue_settings.unwrap_or_default(),
        );
        let needs = Constraints {
            gpu_model: resources.gpu_model.clone(),
            gpu_memory: resources.gpu_memory,
            ..resolved.needs()
        };
        let demand = Demand {
            compute: compute.name.as_str().into(),
            request: match &compute.kubernetes {
                Some(settings) => {
                    self.request_on_kubernetes((&compute.name, settings), command, &needs)?
                }
                None if compute.is_instance() => {
                    self.request_on_instance(owner, &compute, command)?
                }
                None if command.only_observes => Request::Nothing,
                None => share(&resources),
            },
            needs,
            terms: SchedulingOptions {
                owner: owner.into(),
                workspace: workspace.into(),
                nodes: command.layout().nodes,
                priority: Some(queue.priority())
                    .filter(|it| *it != Priority::Unspecified)
                    .unwrap_or(Priority::Medium),
                is_spot: queue.spot,
                retries: command.retries,
            },
        };
        if compute.provider == provider::LOCAL {
            self.check_own_machine(&compute, &demand)?;
        }
        Ok(demand)
    }

    pub(crate) async fn check_demand(
        &self,
        Demand {
            compute,
            request,
            needs,
            terms,
        }: Demand,
    ) -> Result<(), Status> {
        self.planner
            .read(move |planner| planner.check_submit(compute, request, &needs, &terms))
            .await?
            .map_err(refused)
    }

    /// On this machine a size is only an upper limit, and Azure's files ask for GPUs by size alone.
    pub(super) fn missing_gpus(&self, compute: &runyard_planner::ComputeName) -> Option<String> {
        let spec = self
            .computes
            .get(compute.as_str())
            .filter(|spec| spec.provider == provider::LOCAL)?;
        let has_gpus = (1..u32::MAX).contains(&self.capacity_of(&spec.size).ok()?.gpus);
        (has_gpus && self.machine.gpus == 0).then(|| {
            format!(
                "{} has GPUs, but this machine has none, so it runs without",
                spec.size
            )
        })
    }

    /// The compute may have no node now, but its nodes' disk and GPUs are this machine's.
    fn check_own_machine(&self, spec: &ComputeSpec, demand: &Demand) -> Result<(), Status> {
        let (compute, bytes, cache) = (
            demand.compute.clone(),
            demand.needs.disk,
            self.cache_folder(),
        );
        let disk = cache
            .ancestors()
            .filter(|_| bytes > 0)
            .find_map(|folder| rustix::fs::statvfs(folder).ok());
        if let Some(offered) = disk
            .map(|disk| disk.f_blocks * disk.f_frsize)
            .filter(|it| (1..bytes).contains(it))
        {
            return Err(refused(Refusal::NoDiskHolds {
                compute,
                wanted: bytes,
                offered,
            }));
        }
        let each = match demand.request {
            Request::WholeNode => self.capacity_of(&spec.size)?.gpus.min(self.machine.gpus),
            Request::Share { gpus, .. } => gpus,
            Request::OnInstance | Request::Nothing => 0,
        };
        match self
            .machine
            .gpus
            .checked_div(each)
            .filter(|offered| (1..demand.terms.nodes).contains(offered))
        {
            Some(offered) => Err(refused(Refusal::TooFewNodes {
                compute,
                wanted: demand.terms.nodes,
                offered,
            })),
            None => Ok(()),
        }
    }
}

fn share(resources: &JobResources) -> Request {
    match (resources.cpus > 0.0, resources.memory, resources.gpus) {
        (false, 0, 0) => Request::WholeNode,
        (has_cpus, memory, gpus) => Request::Share {
            cpu_millis: has_cpus.then(|| millis(resources.cpus).max(1)),
            memory,
            gpus,
            gpu_thousandths: resources.gpu_thousandths,
        },
    }
}
