//! Jobs that make child runs: sweeps, pipelines and AutoML. The grammar has already accepted their files.

mod automl;
mod binding;
mod declared;
mod parallel;
mod pipeline;

mod sweep;

use runyard_proto::{JobSpec, job_spec::Type};

use super::{fields::Fields, job};
use crate::{diagnostic::Result, grammar::Context, yaml::Node};

pub(crate) fn read(context: &mut Context, root: &Node, type_name: &str) -> Result<JobSpec> {
    let fields = Fields::checked(root, "a job");
    let mut described = job::describe(context, &fields)?;
    let is_serverless = described.compute.is_empty();
    described.r#type = Some(match type_name {
        "sweep" => Type::Sweep(sweep::read_job(context, root, is_serverless)?),
        "automl" => {
            let job = automl::with_inputs(root);
            Type::Automl(automl::read(context, &job, is_serverless)?)
        }
        _ => Type::Pipeline(pipeline::read_job(context, root, &mut described.compute)?),
    });
    Ok(described)
}

/// 0 if absent.
fn count<T: std::str::FromStr + Default>(node: Option<&Node>, key: &str) -> Result<T> {
    node.and_then(|node| node.get(key))
        .map_or(Ok(T::default()), Node::whole_number)
}

fn flag(node: Option<&Node>, key: &str) -> Result<Option<bool>> {
    node.and_then(|node| node.get(key))
        .map(Node::boolean)
        .transpose()
}

fn decimal(node: Option<&Node>, key: &str) -> Result<Option<f64>> {
    node.and_then(|node| node.get(key))
        .map(crate::grammar::number)
        .transpose()
}

/// -1 allows any number of failures.
pub(crate) fn threshold(written: i64) -> u64 {
    u64::try_from(written).unwrap_or(u64::MAX)
}
