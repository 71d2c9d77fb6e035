//! The grammar of the larger kinds of file, as tables of keys and shapes. A file is read only once it has passed.

mod automl;
mod common;
mod component;
mod compute;
mod endpoint;
mod graph;
mod parallel;
mod pipeline;
mod schedule;
mod shape;
mod spark;
mod storage;
mod sweep;

use self::shape::{Object, check_tagged};
pub(crate) use self::{
    common::{DISTRIBUTION, SERVICES},
    component::check_file as check_component,
    endpoint::INFERENCE_CONFIG,
    graph::find_circle,
    shape::{choose, number},
};
use crate::{Definition, Kind, diagnostic::Result, parents, reader::Reader, yaml::Node};

const JOBS: &[(&str, Object)] =
    &[("sweep", sweep::JOB), ("pipeline", pipeline::JOB), ("spark", spark::JOB), ("automl", automl::JOB)];

/// For a file that no other reader takes.
pub(crate) fn read(reader: &mut Reader, root: &Node, kind: Kind) -> Result<Definition> {
    let type_name = match kind {
        Kind::Job => Some(check_tagged(reader, root, "type", None, JOBS)?),
        Kind::Compute => Some(check_tagged(reader, root, "type", None, compute::TYPES)?),
        Kind::Datastore => Some(check_tagged(reader, root, "type", None, storage::DATASTORES)?),
        Kind::Schedule => Some(schedule::check(reader, root)?),
        Kind::OnlineEndpoint => endpoint::ONLINE_ENDPOINT.check(reader, root).map(|()| None)?,
        Kind::BatchEndpoint => endpoint::BATCH_ENDPOINT.check(reader, root).map(|()| None)?,
        Kind::OnlineDeployment => Some(endpoint::check_online_deployment(reader, root)?),
        Kind::BatchDeployment => Some(endpoint::check_batch_deployment(reader, root)?),
        Kind::Environment | Kind::Data | Kind::Model | Kind::Component | Kind::Workspace => {
            unreachable!("each has a reader of its own")
        }
    };
    let (what, hint) = match (kind, type_name) {
        (Kind::Job, Some("spark")) => {
            let job = reader.unless_refused(|reader| crate::spark::read_job(reader, root));
            return Ok(job.map_or(Definition::CheckedOnly { type_name }, |job| Definition::Job(job.into())));
        }
        (Kind::Job, Some(name)) => {
            let job = reader.unless_refused(|reader| parents::read(reader, root, name));
            return Ok(job.map_or(Definition::CheckedOnly { type_name }, |job| Definition::Job(job.into())));
        }
        (Kind::Schedule, _) => {
            let schedule = reader.unless_refused(|reader| crate::schedule::read(reader, root));
            return Ok(schedule.map_or(Definition::CheckedOnly { type_name }, |it| Definition::Schedule(it.into())));
        }
        (Kind::OnlineEndpoint | Kind::BatchEndpoint, _) => {
            let endpoint = reader.unless_refused(|reader| crate::endpoint::read(reader, root, kind));
            return Ok(endpoint.map_or(Definition::CheckedOnly { type_name }, |it| Definition::Endpoint(it.into())));
        }
        (Kind::OnlineDeployment | Kind::BatchDeployment, Some(name)) => {
            let deployment = reader.unless_refused(|reader| crate::deployment::read(reader, root, name));
            return Ok(deployment.map_or(Definition::CheckedOnly { type_name }, |it| Definition::Deployment(it.into())));
        }
        (Kind::Compute, Some("computeinstance")) => {
            let instance = reader.unless_refused(|reader| crate::instance::read(reader, root));
            return Ok(instance.map_or(Definition::CheckedOnly { type_name }, |it| Definition::Instance(it.into())));
        }
        (Kind::Compute, Some(name)) => {
            (format!("`type: {name}`"), "use `amlcompute`, `kubernetes`, or `attached` for machines of your own")
        }
        (Kind::Datastore, Some(name)) => (format!("`type: {name}`"), "mount it on the nodes, and use `type: folder`"),
        _ => (format!("creating {}s", kind.name().replace('_', " ")), "this version only checks such files"),
    };
    reader.unsupported_as_a_whole(&root.get("type").unwrap_or(root).place, &what, hint);
    Ok(Definition::CheckedOnly { type_name })
}
