//! A job's `distribution` and `queue_settings`.

use runyard_proto::{Distributed, Framework, Priority, QueueSettings};

use super::fields::Fields;
use crate::{diagnostic::Result, grammar::Context, yaml::Node};

/// For a mapping that the grammar has accepted.
pub(crate) fn read_distribution(context: &mut Context, node: &Node) -> Result<Distributed> {
    let fields = Fields::checked(node, "a distribution");
    let count = |key| Ok(fields.read(key, Node::whole_number)?.unwrap_or(0));
    let type_node = fields.require("type", "pytorch")?;
    let framework = match type_node.choice(&["pytorch", "tensorflow", "mpi", "ray"])? {
        "pytorch" => Framework::Pytorch,
        "tensorflow" => Framework::Tensorflow,
        "mpi" => Framework::Mpi,
        _ => {
            let hint = "leave `distribution` out, and start Ray in the command by NODE_RANK and MASTER_ADDR";
            context.unsupported(&node.span, "a Ray distribution", hint);
            Framework::Unspecified
        }
    };
    Ok(Distributed {
        framework: framework.into(),
        process_count_per_instance: count("process_count_per_instance")?,
        worker_count: count("worker_count")?,
        parameter_server_count: count("parameter_server_count")?,
    })
}

/// Every tier but `spot` is an ordinary one.
pub(crate) fn read_queue_settings(node: &Node) -> Result<QueueSettings> {
    let choice = |key, choices| node.get(key).map(|node| node.choice(choices)).transpose();
    let priority = match choice("priority", &["low", "medium", "high"])? {
        Some("low") => Priority::Low,
        Some("high") => Priority::High,
        _ => Priority::Medium,
    };
    let spot = choice(
        "job_tier",
        &["spot", "basic", "standard", "premium", "null"],
    )? == Some("spot");
    Ok(QueueSettings {
        priority: priority.into(),
        spot,
    })
}
