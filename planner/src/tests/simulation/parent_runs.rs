//! Sweeps, pipelines, parallel steps and AutoML, under their real controllers, which may act twice on one view.

use runyard_control::{Child, ParentState, batches::Tally};
use runyard_proto::{
    AutoMlJob, Binding, CommandJob, DataInput, EarlyTermination, JobSpec, ParallelJob, PipelineJob,
    RunStatus, Step, SweepJob, TrialLimits, early_termination::Policy, job_spec::Type,
};

use super::Simulation;
use crate::{ChildOf, Input, Run, RunId};

const LIMITS: TrialLimits = TrialLimits {
    max_total: 4,
    max_concurrent: 2,
    timeout_seconds: 3000,
};
const KINDS: [&str; 5] = ["sweep", "pipeline", "strict", "parallel", "automl"];
/// Each with the steps that it needs.
const STEPS: [(&str, &[&str]); 4] = [
    ("first", &[]),
    ("aside", &[]),
    ("parallel", &["first"]),
    ("last", &["parallel", "aside"]),
];

/// A pipeline step with an input from each of the `upstream` steps.
fn step(name: &str, upstream: &[&str]) -> Step {
    let bound_to = |step: &str| DataInput {
        binding: Some(Binding {
            step: step.into(),
            port: "out".into(),
        }),
        ..Default::default()
    };
    let inputs = upstream
        .iter()
        .map(|&step| (step.into(), bound_to(step).into()))
        .collect();
    let command = CommandJob {
        inputs,
        ..Default::default()
    };
    let job = JobSpec {
        r#type: Some(Type::Command(command)),
        ..Default::default()
    };
    Step {
        name: name.into(),
        job: Some(job),
        nondeterministic: false,
    }
}

/// A controlled run's name ends in its kind.
fn job_of(run: &Run) -> JobSpec {
    let early_termination = Some(EarlyTermination {
        policy: Some(Policy::SlackAmount(1.0)),
        ..Default::default()
    });
    let job = match run.name.as_str().rsplit('_').next().unwrap() {
        "sweep" => Type::Sweep(SweepJob {
            limits: Some(LIMITS),
            early_termination,
            ..Default::default()
        }),
        "automl" => Type::Automl(AutoMlJob {
            limits: Some(LIMITS),
            exit_score: Some(4.0),
            ..Default::default()
        }),
        "parallel" => Type::Parallel(ParallelJob {
            instance_count: 2,
            ..Default::default()
        }),
        kind => Type::Pipeline(PipelineJob {
            steps: STEPS.map(|(name, inputs)| step(name, inputs)).into(),
            stop_on_step_failure: kind == "strict",
            ..Default::default()
        }),
    };
    JobSpec {
        r#type: Some(job),
        ..Default::default()
    }
}

fn as_child(run: &Run) -> Child {
    let has_started = run
        .attempts
        .last()
        .is_some_and(|attempt| attempt.started_at.is_some());
    Child {
        key: run.child_of.clone().unwrap().key,
        name: run.name.to_string(),
        status: run.status(),
        reason: String::new(),
        ended_at: run.end.as_ref().map_or(0, |end| end.at.0),
        reports: if has_started {
            vec![(run.id.0 % 5) as f64]
        } else {
            Vec::new()
        },
    }
}

pub(super) fn controlled(
    name: String,
    child_of: Option<ChildOf>,
    refused: Option<String>,
) -> Input {
    Input::SubmitControlled {
        name: name.into(),
        compute: "".into(),
        child_of,
        reuses: None,
        refused,
    }
}

impl Simulation {
    pub(super) fn submit_parent(&mut self) {
        let kind = self.pick(KINDS.into()).unwrap();
        let name = format!("p{}_{kind}", self.stored.runs.len());
        self.send_input(controlled(name, None, None));
    }

    fn children_of(&self, parent: RunId) -> impl Iterator<Item = &Run> {
        self.stored
            .runs
            .range(parent..)
            .map(|(_, run)| run)
            .filter(move |run| run.child_of.as_ref().is_some_and(|of| of.parent == parent))
    }

    /// Each live parent's controller looks at the store once.
    pub(super) fn control(&mut self) {
        let parents: Vec<_> = self
            .stored
            .live_runs()
            .filter(|run| run.is_controlled())
            .cloned()
            .collect();
        for parent in &parents {
            self.control_parent(parent);
        }
    }

    fn control_parent(&mut self, parent: &Run) {
        let children: Vec<_> = self.children_of(parent.id).map(as_child).collect();
        let has_succeeded = children
            .iter()
            .any(|worker| worker.status == RunStatus::Completed);
        let tally = Tally {
            total: 1,
            succeeded: has_succeeded.into(),
            ..Tally::default()
        };
        let state = ParentState {
            now: self.now.0,
            created_at: 0,
            is_canceled: parent.stop.is_some(),
            children: &children,
            batches: Some(&tally),
        };
        let decision = runyard_control::decide(&job_of(parent), state);

        for key in decision.start {
            let name = format!("{}_{key}", parent.name);
            let child_of = Some(ChildOf {
                parent: parent.id,
                key: key.clone(),
            });
            if self.fails(0.03) {
                self.send_input(controlled(name, child_of, Some("Refused.".into())));
            } else if key == "parallel" {
                self.send_input(controlled(name, child_of, None));
            } else {
                self.submit_as(name, child_of);
            }
        }
        for (key, reason) in decision.stop {
            let run = self
                .children_of(parent.id)
                .find(|run| as_child(run).key == key)
                .unwrap()
                .id;
            if reason.contains("bandit") {
                self.oracle.events.insert("a trial stopped early");
            }
            self.send_input(Input::CancelWithReason { run, reason });
        }
        if let Some(result) = decision.verdict {
            self.send_input(Input::Conclude {
                run: parent.id,
                status: result.status,
                reason: result.reason,
            });
        }
    }

    /// Whether the input submits a child again, as the store's idempotency key would tell.
    /// `batch` holds the children that are not committed yet.
    pub(super) fn is_repeated(&self, input: &Input, batch: &mut Vec<ChildOf>) -> bool {
        let (Input::Submit {
            child_of: Some(of), ..
        }
        | Input::SubmitControlled {
            child_of: Some(of), ..
        }) = input
        else {
            return false;
        };
        let is_known = batch.contains(of)
            || self
                .children_of(of.parent)
                .any(|run| run.child_of.as_ref() == Some(of));
        batch.push(of.clone());
        is_known
    }

    /// Once the changes to these runs are stored.
    pub(super) fn check_parents(&mut self, changed: &[Run]) {
        let parents = changed
            .iter()
            .filter_map(|run| run.child_of.as_ref().map(|of| of.parent));
        let controlled = changed
            .iter()
            .filter(|run| run.is_controlled())
            .map(|run| run.id);
        for id in parents.chain(controlled) {
            if let Some(event) = self.check_parent(&self.stored.runs[&id]) {
                self.oracle.events.insert(event);
            }
        }
    }

    fn check_parent(&self, parent: &Run) -> Option<&'static str> {
        let children: Vec<_> = self.children_of(parent.id).map(as_child).collect();
        let live = || children.iter().filter(|child| !child.status.is_final());
        assert!(
            parent.end.is_none() || live().next().is_none(),
            "a child outlives {}",
            parent.name
        );
        assert!(
            parent.stop.is_none() || live().all(|child| child.status == RunStatus::CancelRequested),
            "a child of {} goes on",
            parent.name
        );
        let is_trial = |child: &&Child| child.key.parse::<u32>().is_ok();
        assert!(
            live().filter(is_trial).count() <= LIMITS.max_concurrent as usize,
            "{} runs too many at once",
            parent.name
        );
        assert!(
            children.iter().filter(is_trial).count() <= LIMITS.max_total as usize,
            "{} made too many",
            parent.name
        );

        let job = job_of(parent);
        let has_completed = |key: &str| {
            children
                .iter()
                .any(|child| child.key == key && child.status == RunStatus::Completed)
        };
        for step in job.steps() {
            let has_started = children.iter().any(|child| child.key == step.name);
            assert!(
                !has_started || step.needs().all(has_completed),
                "{} of {} started early",
                step.name,
                parent.name
            );
            assert!(
                parent.status() != RunStatus::Completed || has_completed(&step.name),
                "{} left out {}",
                parent.name,
                step.name
            );
        }

        match (parent.status(), &job.r#type) {
            (RunStatus::Completed, Some(Type::Pipeline(_))) => Some("a completed pipeline"),
            (RunStatus::Completed, Some(Type::Automl(_))) => Some("a completed AutoML job"),
            (RunStatus::Canceled, _) if parent.stop.is_some() && !children.is_empty() => {
                Some("a cancelled parent")
            }
            _ => None,
        }
    }
}
