//! What a Spark job leaves to the scheduler: Spark itself, and how many nodes it gets.

use runyard_planner::{Planner, SchedulingOptions};
use runyard_proto::*;
use runyard_spec::spark::{self, Shape};
use runyard_store::NewRun;

use super::{Submissions, demand::Demand};
use crate::{error::Error, services::references::resolve::Resolved};

impl Submissions {
    /// For a run whose inputs are bound and whose outputs are placed.
    pub async fn arrange_spark(
        &self,
        run: &mut NewRun,
        resolved: &mut Resolved,
    ) -> Result<(), Error> {
        let compute = run.job.compute.clone();
        let Some(job) = run.job.command_mut() else {
            return Ok(());
        };
        let Some(application) = &job.spark else {
            return Ok(());
        };

        let executors = Shape::of(application).map_err(Error::invalid)?.executors;
        job.services
            .insert(spark::UI_SERVICE.into(), Service::default());
        // Spark would find its outputs there already, and refuse them.
        job.resume = Some(false);
        job.resources.get_or_insert_default().instance_count = 1;
        if executors == 1 {
            return Ok(());
        }
        if let Some(port) = unshared_port(job) {
            resolved.warnings.push(format!(
                "its executors share one node, since {port} is not on a datastore that every node mounts; \
                 to spread them, keep all its data on one of `type: folder`"
            ));
            return Ok(());
        }

        let demand = self
            .demand_of(&run.workspace, &run.owner, &compute, job, resolved)
            .await?;
        let nodes = self
            .planner
            .read(move |planner| max_nodes(planner, &demand, executors.min(MAX_NODES)))
            .await?;
        job.resources.get_or_insert_default().instance_count = nodes;
        Ok(())
    }
}

/// Names a port that is not on a shared folder, as in "the input sales". Each node would have its
/// own copy, at its own path.
fn unshared_port(job: &CommandJob) -> Option<String> {
    let is_shared = |place: Option<&External>| place.is_some_and(|place| !place.folder.is_empty());
    for (name, input) in &job.inputs {
        if let Some(data) = input.data()
            && !is_shared(data.content.as_ref().and_then(Content::external))
        {
            return Some(format!("the input {name}"));
        }
    }
    for (name, output) in &job.outputs {
        if !is_shared(output.external.as_ref()) {
            return Some(format!("the output {name}"));
        }
    }
    None
}

/// The most nodes, up to `wanted`, that the job's compute and its owner's quota could ever give it
/// at once.
fn max_nodes(planner: &Planner, demand: &Demand, wanted: u32) -> u32 {
    let is_admitted = |nodes: &u32| {
        let terms = SchedulingOptions {
            nodes: *nodes,
            ..demand.terms.clone()
        };
        planner
            .check_submit(
                demand.compute.clone(),
                demand.request,
                &demand.needs,
                &terms,
            )
            .is_ok()
    };
    let candidates: Vec<_> = (2..=wanted).collect();
    1 + candidates.partition_point(is_admitted) as u32
}
