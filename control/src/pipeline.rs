//! Pipelines.

use std::collections::BTreeMap;

use runyard_proto::{PipelineJob, RunStatus};
use runyard_text as text;

use crate::{Decision, ParentState};

pub(crate) fn decide(pipeline: &PipelineJob, parent: ParentState) -> Decision {
    let statuses: BTreeMap<_, _> = parent
        .children
        .iter()
        .map(|child| (child.key.as_str(), child.status))
        .collect();
    let unstarted = || {
        pipeline
            .steps
            .iter()
            .filter(|step| !statuses.contains_key(step.name.as_str()))
    };
    let ready = unstarted().filter(|step| {
        step.needs()
            .all(|need| statuses.get(need) == Some(&RunStatus::Completed))
    });
    let decision = Decision::start(ready.map(|step| &step.name));
    let is_over = decision.start.is_empty() && parent.live().next().is_none();

    let broken = parent
        .children
        .iter()
        .filter(|child| matches!(child.status, RunStatus::Failed | RunStatus::Canceled));
    match broken.min_by_key(|child| child.ended_at) {
        Some(first) if is_over || pipeline.stop_on_step_failure => {
            let mut reason = format!("The step {}", first.describe_failure());
            let left = text::some_of(unstarted().map(|step| &step.name));
            if !left.is_empty() {
                reason += &format!("\nNot run: {left}.");
            }
            Decision::end(RunStatus::Failed, reason)
        }
        None if is_over => Decision::end(
            RunStatus::Completed,
            format!("{} completed.", text::counted(pipeline.steps.len(), "step")),
        ),
        _ => decision,
    }
}
