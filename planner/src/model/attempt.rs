//! An attempt and its ranks, as stored.

use runyard_proto::{Contact, Outcome, OutcomeKind, Phase, RunStatus, Standing};
use serde::{Deserialize, Serialize};

use crate::{End, GpuId, NodeName, Request, RunId, RunName, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// Each is on a node of its own.
    pub ranks: Vec<Rank>,
    pub assigned_at: Timestamp,
    pub started_at: Option<Timestamp>,
    /// When the last of its commands ended, if storing their results took a while.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exited_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interruption: Option<Interruption>,
    /// Set if the attempt was backfilled onto reserved nodes: the run that reserved them, and when to stop the attempt.
    #[serde(default, rename = "gives_way", skip_serializing_if = "Option::is_none")]
    pub backfill_deadline: Option<(RunId, Timestamp)>,
    /// A spot run that has waited very long is not preempted before this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub safe_until: Option<Timestamp>,
    /// Why the attempt failed, if the run was retried after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blame: Option<FailureKind>,
    pub end: Option<End>,
}

/// The part of an attempt that is on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub node: NodeName,
    pub gpus: Vec<GpuId>,
    /// `Unspecified` until the agent first reports it.
    pub phase: Phase,
    /// The build that it has waited for.
    pub build: Option<(RunId, RunName)>,
    pub environment_built: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contact: Option<Contact>,
    pub standing: Standing,
    /// Known before its results are stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// It has given its share back, and is still storing its results.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_freed_share: bool,
    /// When it was done, or was given up.
    pub left_at: Option<Timestamp>,
    /// How much of its node it holds, from 0 to 1, and what the whole node costs an hour.
    pub part: f64,
    pub price: Option<f64>,
    /// When its node was created and when that first connected, if this scheduler saw both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_boot: Option<(Timestamp, Timestamp)>,
}

/// Why an attempt is being stopped, although its run is not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interruption {
    /// As in "for train-3".
    Preempted(String),
    Hung,
}

/// Each kind has its own limit on the number of attempts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FailureKind {
    User,
    Platform,
    Preemption,
}

impl Attempt {
    pub(crate) fn new(now: Timestamp, ranks: Vec<Rank>) -> Self {
        Self {
            ranks,
            assigned_at: now,
            started_at: None,
            exited_at: None,
            interruption: None,
            backfill_deadline: None,
            safe_until: None,
            blame: None,
            end: None,
        }
    }

    /// The phase of the rank that is furthest behind, but at least `Running` once a command has started.
    pub fn phase(&self) -> Phase {
        let earliest = self
            .present()
            .map(|(_, rank)| rank.phase)
            .min()
            .unwrap_or(Phase::Done);
        if self.started_at.is_some() {
            earliest.max(Phase::Running)
        } else {
            earliest
        }
    }

    pub fn status(&self) -> RunStatus {
        match (&self.end, self.phase()) {
            (Some(end), _) => end.status,
            (None, Phase::Running) => RunStatus::Running,
            (None, Phase::Finalizing | Phase::Done) => RunStatus::Finalizing,
            (None, _) => RunStatus::Preparing,
        }
    }

    /// The ranks that have not left their nodes, with their numbers.
    pub fn present(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.ranks
            .iter()
            .enumerate()
            .filter(|(_, rank)| rank.left_at.is_none())
    }

    pub(crate) fn rank_on(&self, node: &NodeName) -> Option<usize> {
        self.present()
            .find(|(_, rank)| rank.node == *node)
            .map(|(number, _)| number)
    }

    /// The first build that any rank has waited for.
    pub fn build(&self) -> Option<&(RunId, RunName)> {
        self.ranks
            .iter()
            .filter_map(|rank| rank.build.as_ref())
            .min()
    }

    pub fn is_preempted(&self) -> bool {
        matches!(self.interruption, Some(Interruption::Preempted(_)))
    }

    /// Whether the remaining ranks should be stopped.
    pub(crate) fn is_winding_down(&self) -> bool {
        let has_failed =
            |rank: &Rank| rank.outcome.is_some() && !rank.has_succeeded() && !rank.is_optional();
        self.interruption.is_some()
            || self.ranks.iter().any(has_failed)
            || !self.ranks.iter().any(Rank::is_at_work)
    }
}

impl Rank {
    pub(crate) fn new(node: NodeName, gpus: Vec<GpuId>) -> Self {
        Self {
            node,
            gpus,
            phase: Phase::Unspecified,
            build: None,
            environment_built: false,
            contact: None,
            standing: Standing::Unspecified,
            outcome: None,
            has_freed_share: false,
            left_at: None,
            part: 0.0,
            price: None,
            node_boot: None,
        }
    }

    /// What it holds of its node, if its run asks for `request`.
    pub(crate) fn share(&self, request: Option<Request>) -> (Option<Request>, Vec<GpuId>) {
        if self.has_freed_share {
            (request.map(|_| Request::Nothing), Vec::new())
        } else {
            (request, self.gpus.clone())
        }
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.outcome
            .as_ref()
            .is_some_and(|outcome| outcome.kind() == OutcomeKind::Succeeded)
    }

    /// A rank that has ended by itself is not told to stop, which would make it give up results
    /// that wait for disk space.
    pub(crate) fn has_ended_by_itself(&self) -> bool {
        self.outcome
            .as_ref()
            .is_some_and(|outcome| outcome.kind() != OutcomeKind::Stopped)
    }

    pub(crate) fn is_at_work(&self) -> bool {
        self.outcome.is_none() && self.standing != Standing::Serving && !self.is_optional()
    }

    /// The attempt survives the loss of an optional rank, and ignores its outcome.
    pub(crate) fn is_optional(&self) -> bool {
        self.standing == Standing::Spare
    }

    /// Whether it has asked for a build, or may yet.
    pub(crate) fn may_need_build(&self) -> bool {
        self.phase <= Phase::NeedsBuild && !self.environment_built && self.left_at.is_none()
    }
}
