//! A run and its attempts, as stored.

use runyard_proto::{Phase, RunStatus};
use serde::{Deserialize, Serialize};

use crate::{ComputeName, EnvironmentKey, GpuId, NodeName, Request, RunId, RunName, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    pub name: RunName,
    pub compute: ComputeName,
    pub kind: RunKind,
    /// What a command run needs built, or what a build makes.
    pub environment: Option<EnvironmentKey>,
    pub timeout_seconds: Option<u64>,
    /// Only the last can be live.
    pub attempts: Vec<Attempt>,
    pub stop: Option<Stop>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunKind {
    Command(Request),
    /// Takes no share of its node, or it could wait for ever behind the runs that wait for it.
    Build {
        started_for: RunId,
    },
}

/// Why the live attempt has been told to end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    Cancel,
    Timeout,
    /// A build that no run waits for any more.
    Unneeded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub node: NodeName,
    pub gpus: Vec<GpuId>,
    /// `Unspecified` until the agent first reports it.
    pub phase: Phase,
    /// The build that it has waited for.
    pub build: Option<(RunId, RunName)>,
    pub environment_built: bool,
    pub assigned_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub status: RunStatus,
    pub exit_code: Option<i32>,
    pub reason: String,
    pub at: Timestamp,
}

impl Run {
    pub(crate) fn new(id: RunId, name: RunName, compute: ComputeName, kind: RunKind) -> Self {
        Self {
            id,
            name,
            compute,
            kind,
            environment: None,
            timeout_seconds: None,
            attempts: Vec::new(),
            stop: None,
            end: None,
        }
    }

    pub fn status(&self) -> RunStatus {
        match (&self.end, self.live_attempt()) {
            (Some(end), _) => end.status,
            (None, None) => RunStatus::Queued,
            (None, Some(_)) if self.stop.is_some() => RunStatus::CancelRequested,
            (None, Some(attempt)) => attempt.status(),
        }
    }

    pub fn live_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.end.is_none())
    }

    pub(crate) fn live_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts.last_mut().filter(|attempt| attempt.end.is_none())
    }

    /// `None` for a build.
    pub fn request(&self) -> Option<Request> {
        match self.kind {
            RunKind::Command(request) => Some(request),
            RunKind::Build { .. } => None,
        }
    }

    /// When its time limit passes.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        let attempt = self.live_attempt().filter(|attempt| self.stop.is_none() && attempt.phase <= Phase::Running)?;
        let counted_from = match self.kind {
            RunKind::Command(_) => attempt.started_at?,
            RunKind::Build { .. } => attempt.assigned_at,
        };
        Some(counted_from.after(self.timeout_seconds?))
    }
}

impl Attempt {
    pub(crate) fn new(now: Timestamp, node: NodeName, gpus: Vec<GpuId>) -> Self {
        Self {
            node,
            gpus,
            phase: Phase::Unspecified,
            build: None,
            environment_built: false,
            assigned_at: now,
            started_at: None,
            end: None,
        }
    }

    pub fn status(&self) -> RunStatus {
        match (&self.end, self.phase) {
            (Some(end), _) => end.status,
            (None, Phase::Running) => RunStatus::Running,
            (None, Phase::Finalizing | Phase::Done) => RunStatus::Finalizing,
            (None, _) => RunStatus::Preparing,
        }
    }

    /// Whether it has asked for a build, or may yet.
    pub(crate) fn may_need_build(&self) -> bool {
        self.phase <= Phase::NeedsBuild && !self.environment_built
    }
}

impl End {
    pub(crate) fn new(at: Timestamp, status: RunStatus, reason: impl Into<String>) -> Self {
        Self { status, exit_code: None, reason: reason.into(), at }
    }
}
