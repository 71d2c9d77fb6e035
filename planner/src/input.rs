//! What the planner is told, and why it may say no.

use runyard_proto::{Outcome, Phase};

use crate::{ComputeName, EnvironmentKey, Machine, NodeName, Policy, Request, RunId, RunName, SessionId};

#[derive(Clone, Debug)]
pub enum Input {
    /// The run gets [`crate::Planner::next_run_id`]. `environment` is `None` if there is nothing to build.
    Submit {
        name: RunName,
        compute: ComputeName,
        request: Request,
        environment: Option<EnvironmentKey>,
        timeout_seconds: Option<u64>,
    },
    Cancel(RunId),
    PutCompute {
        name: ComputeName,
        policy: Policy,
    },
    DeleteCompute(ComputeName),
    /// `attempts` is everything that the agent holds.
    Connected {
        node: NodeName,
        session: SessionId,
        machine: Machine,
        unready: Option<String>,
        attempts: Vec<Report>,
    },
    Disconnected {
        node: NodeName,
        session: SessionId,
    },
    Readiness {
        node: NodeName,
        session: SessionId,
        unready: Option<String>,
    },
    Reported {
        node: NodeName,
        session: SessionId,
        report: Report,
    },
    NodeFailedToStart {
        node: NodeName,
        error: String,
    },
    /// The provider has confirmed that the machine is gone.
    NodeDeleted(NodeName),
    /// Releases every node, ahead of the scheduler's exit.
    Halt {
        force: bool,
    },
}

/// An agent's word on one attempt.
#[derive(Clone, Debug)]
pub struct Report {
    pub run: RunId,
    pub attempt: u32,
    pub phase: Phase,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no compute named {0}")]
    UnknownCompute(ComputeName),
    #[error("the job asks for {wanted}, but the largest node that {compute} can have has {offered}")]
    NeverFits { compute: ComputeName, wanted: String, offered: String },
    #[error("{0} has max_instances 0, so it can run nothing")]
    NoNodesAllowed(ComputeName),
    #[error("{0} is being deleted")]
    ComputeBeingDeleted(ComputeName),
    #[error("the size and provider of {0} cannot change while it has nodes or runs")]
    ComputeInUse(ComputeName),
    #[error("runs are still live: {0}")]
    LiveRuns(String),
    #[error("node {0} has been released")]
    NodeReleased(NodeName),
}
