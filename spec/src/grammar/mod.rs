//! The grammar of every kind of file, as tables of keys and shapes. A file is read only once it has passed.

pub(crate) mod asset;
mod automl;
pub(crate) mod command;
mod common;
mod component;
pub(crate) mod compute;
pub(crate) mod datastore;
mod endpoint;
mod graph;
mod manual;
mod parallel;
mod pipeline;
mod schedule;
mod shape;
mod spark;
mod sweep;
pub(crate) mod workspace;

pub use self::manual::key_reference;
use self::shape::check_tagged;
pub(crate) use self::{
    component::check_file as check_component,
    graph::find_cycle,
    pipeline::is_step_key,
    shape::{Object, Shape, choose, number},
};
use crate::{Definition, Kind, composite, diagnostic::Result, reader::Reader, yaml::Node};

const JOBS: &[(&str, Object)] = &[
    ("sweep", sweep::JOB),
    ("pipeline", pipeline::JOB),
    ("spark", spark::JOB),
    ("automl", automl::JOB),
];

/// For a file that is checked whole before it is read.
pub(crate) fn read(reader: &mut Reader, root: &Node, kind: Kind) -> Result<Definition> {
    let type_name = match kind {
        Kind::Job => Some(check_tagged(reader, root, "type", None, JOBS)?),
        Kind::Compute => Some(check_tagged(reader, root, "type", None, compute::TYPES)?),
        Kind::Datastore => Some(check_tagged(
            reader,
            root,
            "type",
            None,
            datastore::UNUSABLE,
        )?),
        Kind::Schedule => Some(schedule::check(reader, root)?),
        Kind::OnlineEndpoint => endpoint::ONLINE_ENDPOINT
            .check(reader, root)
            .map(|()| None)?,
        Kind::BatchEndpoint => endpoint::BATCH_ENDPOINT
            .check(reader, root)
            .map(|()| None)?,
        Kind::OnlineDeployment => Some(endpoint::check_online_deployment(reader, root)?),
        Kind::BatchDeployment => Some(endpoint::check_batch_deployment(reader, root)?),
        Kind::Environment | Kind::Data | Kind::Model | Kind::Component | Kind::Workspace => {
            unreachable!("each has a reader of its own")
        }
    };
    let name = type_name.unwrap_or_default();
    let instead = match (kind, name) {
        (Kind::Datastore, _) => Some("mount it on the nodes, and use `type: folder`"),
        (Kind::Compute, "virtualmachine" | "synapsespark") => {
            Some("use `amlcompute`, `kubernetes`, or `attached` for machines of your own")
        }
        _ => None,
    };
    if let Some(hint) = instead {
        reader.unsupported_as_a_whole(
            &root.get("type").unwrap_or(root).span,
            &format!("`type: {name}`"),
            hint,
        );
    }
    let definition = reader.unless_refused(|reader| {
        Ok(match kind {
            Kind::Job if name == "spark" => {
                Definition::Job(crate::spark::read_job(reader, root)?.into())
            }
            Kind::Job => Definition::Job(composite::read(reader, root, name)?.into()),
            Kind::Schedule => Definition::Schedule(crate::schedule::read(reader, root)?.into()),
            Kind::Compute => Definition::Instance(crate::instance::read(reader, root)?.into()),
            Kind::OnlineEndpoint | Kind::BatchEndpoint => {
                Definition::Endpoint(crate::endpoint::read(reader, root, kind)?.into())
            }
            _ => Definition::Deployment(crate::deployment::read(reader, root, name)?.into()),
        })
    });
    Ok(definition.unwrap_or(Definition::CheckedOnly { type_name }))
}
