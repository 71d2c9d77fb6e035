//! Runs that make other runs. Controllers choose the children. Here it is made sure that none outlives its parent.

use runyard_proto::RunStatus;
use runyard_text as text;

use crate::{ChildOf, End, Planner, Refusal, Run, RunId, Stop, Timestamp};

impl Planner {
    pub(crate) fn check_parent(&self, child_of: Option<&ChildOf>) -> Result<(), Refusal> {
        let Some(child_of) = child_of else {
            return Ok(());
        };
        match self.run(child_of.parent) {
            Some(parent) if parent.is_controlled() && parent.stop.is_none() => Ok(()),
            _ => Err(Refusal::ParentEnding),
        }
    }

    pub fn live_children(&self, parent: RunId) -> impl Iterator<Item = &Run> {
        self.children
            .range((parent, RunId(0))..=(parent, RunId(u64::MAX)))
            .map(|(_, child)| &*self.runs[child])
    }

    pub(crate) fn root_of(&self, run: RunId) -> RunId {
        self.runs[&run]
            .child_of
            .as_ref()
            .map_or(run, |child_of| self.root_of(child_of.parent))
    }

    /// Cancels the run and all its descendants.
    pub(crate) fn cancel(&mut self, now: Timestamp, id: RunId, dismissal: Option<String>) {
        // A run past its time limit may wait hours for its results, and a cancelled one does not.
        if self
            .run(id)
            .is_some_and(|run| run.stop == Some(Stop::Timeout))
        {
            self.run_mut(id).stop = None;
        }
        let Some(run) = self.run(id).filter(|run| run.stop.is_none()) else {
            return;
        };
        let reason = format!("Canceled with its parent, {}.", run.name);
        self.run_mut(id).dismissal = dismissal;
        if !self.runs[&id].is_controlled() {
            self.stop_run(now, id, Stop::Cancel);
            return;
        }
        self.run_mut(id).stop = Some(Stop::Cancel);
        let children: Vec<_> = self.live_children(id).map(|child| child.id).collect();
        for child in children {
            self.cancel(now, child, Some(reason.clone()));
        }
    }

    pub(crate) fn conclude_controlled(
        &mut self,
        now: Timestamp,
        id: RunId,
        status: RunStatus,
        reason: String,
    ) -> Result<(), Refusal> {
        let Some(run) = self.run(id).filter(|run| run.is_controlled()) else {
            return Ok(());
        };
        self.refuse_if_any(self.live_children(id).map(|child| child.id))?;
        let reason = match &run.dismissal {
            Some(dismissal) if status == RunStatus::Canceled => dismissal.clone(),
            _ => reason,
        };
        self.end_run(now, id, End::new(now, status, reason));
        Ok(())
    }

    /// The reason of the first descendant that waits. Empty if any descendant is running.
    pub(crate) fn explain_controlled(&self, now: Timestamp, run: &Run) -> String {
        if run.stop.is_some() {
            let names = text::some_of(self.live_children(run.id).map(|child| child.name.as_str()));
            return if names.is_empty() {
                "Ending.".into()
            } else {
                format!("Waiting for {names} to stop.")
            };
        }
        self.first_waiting(run)
            .map(|child| format!("{}: {}", child.name, self.explain(now, child)))
            .unwrap_or_default()
    }

    /// The oldest waiting run among `run` and its descendants. `None` if one of them is running.
    fn first_waiting<'a>(&'a self, run: &'a Run) -> Option<&'a Run> {
        let mut unvisited = vec![run];
        let mut oldest: Option<&Run> = None;
        while let Some(run) = unvisited.pop() {
            if run.is_controlled() {
                unvisited.extend(self.live_children(run.id));
            } else if !matches!(run.status(), RunStatus::Queued | RunStatus::Preparing) {
                return None;
            } else if oldest.is_none_or(|oldest| run.id < oldest.id) {
                oldest = Some(run);
            }
        }
        oldest
    }

    pub(crate) fn first_queued<'a>(&'a self, run: &'a Run) -> Option<&'a Run> {
        if run.is_controlled() {
            self.live_children(run.id)
                .find_map(|child| self.first_queued(child))
        } else {
            (run.status() == RunStatus::Queued).then_some(run)
        }
    }
}
