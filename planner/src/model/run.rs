//! A run, as stored.

use runyard_proto::{Phase, Priority, RunStatus};
use serde::{Deserialize, Serialize};

use crate::{
    Attempt, ComputeName, Constraints, ContentKey, EnvironmentKey, Request, RunId, RunName,
    Timestamp, UserName,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    pub name: RunName,
    pub compute: ComputeName,
    pub kind: RunKind,
    pub needs: Constraints,
    pub terms: SchedulingOptions,
    /// When it was submitted, its owner had nothing else on the compute.
    pub is_lone: bool,
    /// The content that its nodes must fetch, with sizes in bytes.
    pub uses: Vec<(ContentKey, u64)>,
    /// What a command run needs built, or what a build makes.
    pub environment: Option<EnvironmentKey>,
    pub timeout_seconds: Option<u64>,
    /// How far the wall clock has been set forward since it was submitted, in milliseconds.
    #[serde(default)]
    pub clock_shift: i64,
    /// Only the last can be live.
    pub attempts: Vec<Attempt>,
    pub stop: Option<Stop>,
    /// The reason to show if it ends by a [`Stop::Cancel`] that no user asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dismissal: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child_of: Option<ChildOf>,
    pub end: Option<End>,
}

/// Whose a command is, and how it is to be scheduled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchedulingOptions {
    pub owner: UserName,
    /// Empty in store format 7.
    #[serde(default)]
    pub workspace: String,
    /// The run gets all its nodes at once, or none.
    pub nodes: u32,
    pub priority: Priority,
    pub is_spot: bool,
    /// How often the run is retried after a failure of its own command.
    pub retries: u32,
}

impl Default for SchedulingOptions {
    fn default() -> Self {
        Self {
            owner: UserName::default(),
            workspace: String::new(),
            nodes: 1,
            priority: Priority::Medium,
            is_spot: false,
            retries: 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChildOf {
    pub parent: RunId,
    /// Identifies the child to its parent's controller.
    pub key: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunKind {
    Command(Request),
    /// Takes no share of its node, or it could wait for ever behind the runs that wait for it.
    Build {
        started_for: RunId,
    },
    /// It only holds what an MLflow client logs, and is never in the planner.
    Mlflow,
    /// It has no attempts. A controller makes its children, or gives it the results of the run that it `reuses`.
    Controlled {
        reuses: Option<RunId>,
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
pub struct End {
    pub status: RunStatus,
    pub exit_code: Option<i32>,
    pub reason: String,
    pub at: Timestamp,
}

impl Run {
    pub fn new(id: RunId, name: RunName, compute: ComputeName, kind: RunKind) -> Self {
        Self {
            id,
            name,
            compute,
            kind,
            needs: Constraints::default(),
            terms: SchedulingOptions::default(),
            is_lone: false,
            uses: Vec::new(),
            environment: None,
            timeout_seconds: None,
            clock_shift: 0,
            attempts: Vec::new(),
            stop: None,
            dismissal: None,
            child_of: None,
            end: None,
        }
    }

    pub fn status(&self) -> RunStatus {
        match (&self.end, self.live_attempt()) {
            (Some(end), _) => end.status,
            (None, _) if self.stop.is_some() => RunStatus::CancelRequested,
            (None, None) if self.kind == RunKind::Mlflow || self.is_controlled() => {
                RunStatus::Running
            }
            (None, None) => RunStatus::Queued,
            (None, Some(attempt)) => attempt.status(),
        }
    }

    pub fn is_controlled(&self) -> bool {
        matches!(self.kind, RunKind::Controlled { .. })
    }

    pub fn live_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.end.is_none())
    }

    pub(crate) fn live_attempt_mut(&mut self) -> Option<&mut Attempt> {
        self.attempts
            .last_mut()
            .filter(|attempt| attempt.end.is_none())
    }

    /// Whether it has taken an earlier step's results in place of running.
    pub fn is_reused(&self) -> bool {
        matches!(self.kind, RunKind::Controlled { reuses: Some(_) })
    }

    /// `None` for all but a command.
    pub fn request(&self) -> Option<Request> {
        match self.kind {
            RunKind::Command(request) => Some(request),
            RunKind::Build { .. } | RunKind::Mlflow | RunKind::Controlled { .. } => None,
        }
    }

    /// When its time limit passes.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        let attempt = self.live_attempt()?;
        if self.stop.is_some() || attempt.phase() > Phase::Running {
            return None;
        }
        let counted_from = match self.kind {
            RunKind::Build { .. } => attempt.assigned_at,
            _ => attempt.started_at?,
        };
        Some(counted_from.after(self.timeout_seconds?))
    }

    /// The earliest of the run's deadlines.
    pub(crate) fn next_event(&self) -> Option<Timestamp> {
        let attempt = self.live_attempt()?;
        [
            self.deadline(),
            attempt.backfill_deadline.map(|(_, at)| at),
            attempt.safe_until,
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl End {
    pub fn new(at: Timestamp, status: RunStatus, reason: impl Into<String>) -> Self {
        Self {
            status,
            exit_code: None,
            reason: reason.into(),
            at,
        }
    }
}
