//! What the planner is told, and why it may say no.

use std::collections::BTreeMap;

use runyard_proto::{Contact, Outcome, Phase, RunStatus, Standing, WithheldGpu};
use runyard_text::{bytes, counted};

use crate::{
    ChildOf, ComputeName, Constraints, ContentKey, EnvironmentKey, GpuId, Machine, NodeName,
    PodEvent, Policy, Request, RunId, RunName, SchedulingOptions, SessionId, UserName,
};

#[derive(Clone, Debug)]
pub enum Input {
    /// The run gets [`crate::Planner::next_run_id`]. `environment` is `None` if there is nothing to build.
    Submit {
        name: RunName,
        compute: ComputeName,
        request: Request,
        needs: Constraints,
        terms: SchedulingOptions,
        uses: Vec<(ContentKey, u64)>,
        environment: Option<EnvironmentKey>,
        timeout_seconds: Option<u64>,
        child_of: Option<ChildOf>,
    },
    /// A run with no attempts, which lasts until it is concluded. If `refused` is set, it fails at
    /// once with that reason.
    SubmitControlled {
        name: RunName,
        compute: ComputeName,
        child_of: Option<ChildOf>,
        reuses: Option<RunId>,
        refused: Option<String>,
    },
    /// Ends a controlled run that has no live children.
    Conclude {
        run: RunId,
        status: RunStatus,
        reason: String,
    },
    /// Cancels the run and all its descendants.
    Cancel(RunId),
    /// Like [`Input::Cancel`], with the reason that the run will show.
    CancelWithReason {
        run: RunId,
        reason: String,
    },
    /// Stops the run's live attempt, and queues the run again.
    Preempt(RunId),
    PutCompute {
        name: ComputeName,
        policy: Policy,
    },
    DeleteCompute(ComputeName),
    /// Adds a machine to an attached compute, under a name from [`crate::Planner::free_node_name`].
    Join {
        node: NodeName,
        compute: ComputeName,
        machine: Machine,
    },
    /// Takes a machine out of an attached compute. With `force`, even if it has live runs.
    RemoveNode {
        node: NodeName,
        compute: ComputeName,
        force: bool,
    },
    Drain {
        node: NodeName,
        compute: ComputeName,
        drained: bool,
    },
    /// `attempts` is everything that the agent holds.
    Connected {
        node: NodeName,
        session: SessionId,
        machine: Machine,
        unready: Option<String>,
        withheld: BTreeMap<GpuId, WithheldGpu>,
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
    /// The GPUs that must not be given out.
    Withheld {
        node: NodeName,
        session: SessionId,
        withheld: BTreeMap<GpuId, WithheldGpu>,
    },
    /// The node's machine is about to be taken away.
    Evicted {
        node: NodeName,
        session: SessionId,
    },
    /// Whether the node has each folder that it has looked for.
    Folders {
        node: NodeName,
        session: SessionId,
        folders: BTreeMap<String, bool>,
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
    /// The provider has no machine for a node that was not released.
    NodeVanished(NodeName),
    Pod {
        node: NodeName,
        news: PodEvent,
    },
    /// The provider has confirmed that the machine is gone.
    NodeDeleted(NodeName),
    /// The wall clock has been set forward, or back if this is negative.
    ClockJumped {
        millis: i64,
    },
    /// The scheduler was paused for this long, and could receive no messages.
    Paused {
        millis: i64,
    },
    /// Releases every node that a provider created, ahead of the scheduler's exit.
    Halt {
        force: bool,
    },
}

/// An agent's report on one rank of an attempt.
#[derive(Clone, Debug)]
pub struct Report {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
    pub phase: Phase,
    pub contact: Option<Contact>,
    pub standing: Standing,
    pub outcome: Option<Outcome>,
}

impl Report {
    /// A report on rank 0 that has only a phase.
    pub fn new(run: RunId, attempt: u32, phase: Phase) -> Self {
        Self {
            run,
            attempt,
            rank: 0,
            phase,
            contact: None,
            standing: Standing::Unspecified,
            outcome: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no compute named {0}")]
    UnknownCompute(ComputeName),
    #[error(
        "the job asks for {wanted}, but the largest node that {compute} can have has {offered}"
    )]
    NeverFits {
        compute: ComputeName,
        wanted: String,
        offered: String,
    },
    #[error("the job's code and inputs are {}, but the largest disk of {compute} holds {}", bytes(*.wanted), bytes(*.offered))]
    NoDiskHolds {
        compute: ComputeName,
        wanted: u64,
        offered: u64,
    },
    #[error("the size of {compute} has {}, but no machine of its pool has more than {offered}", counted(.wanted, "GPU"))]
    NoMachineHolds {
        compute: ComputeName,
        wanted: u32,
        offered: u32,
    },
    #[error(
        "the job asks for {wanted} nodes at once, but {compute} can have only {offered} that would do"
    )]
    TooFewNodes {
        compute: ComputeName,
        wanted: u32,
        offered: u32,
    },
    #[error("the job asks for {wanted}, but the machines of {compute} have {offered}")]
    NoSuchGpus {
        compute: ComputeName,
        wanted: String,
        offered: String,
    },
    #[error("the job asks for {wanted}, but the quota of {user} on {compute} is {limit}")]
    OverQuota {
        compute: ComputeName,
        user: UserName,
        wanted: String,
        limit: String,
    },
    #[error("only a command that is on its nodes, and is not ending, can be preempted")]
    NotPreemptible,
    #[error("{0} has max_instances 0, so it can run nothing")]
    NoNodesAllowed(ComputeName),
    #[error("{0} is being deleted")]
    ComputeBeingDeleted(ComputeName),
    #[error("the type, size and provider of {0} cannot change while it has nodes or runs")]
    ComputeInUse(ComputeName),
    #[error("{0} is a cluster, whose nodes are created and released for it")]
    NotAttached(ComputeName),
    #[error("{compute} has no node named {node}")]
    UnknownNode {
        node: NodeName,
        compute: ComputeName,
    },
    #[error("runs are still live: {0}")]
    LiveRuns(String),
    #[error("its parent is ending")]
    ParentEnding,
    #[error("node {0} has a newer session")]
    StaleSession(NodeName),
    #[error("node {0} has been released")]
    NodeReleased(NodeName),
}
