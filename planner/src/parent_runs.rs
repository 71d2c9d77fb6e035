//! Runs that make other runs. Controllers choose the children. Here it is made sure that none outlives its parent.

use runyard_proto::{RunStatus, text};

use crate::{ChildOf, End, Planner, Refusal, Run, RunId, Stop, Timestamp};

impl Planner {
    pub(crate) fn check_parent(&self, child_of: Option<&ChildOf>) -> Result<(), Refusal> {
        let takes_children = |of: &ChildOf| {
            self.runs
                .get(&of.parent)
                .is_some_and(|run| run.is_controlled() && run.stop.is_none())
        };
        child_of
            .is_none_or(takes_children)
            .then_some(())
            .ok_or(Refusal::ParentEnding)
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
            .map_or(run, |of| self.root_of(of.parent))
    }

    /// With all that descends from it.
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
            return self.stop_run(now, id, Stop::Cancel);
        }
        self.run_mut(id).stop = Some(Stop::Cancel);
        for child in self
            .live_children(id)
            .map(|child| child.id)
            .collect::<Vec<_>>()
        {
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
        let reason = run
            .dismissal
            .clone()
            .filter(|_| status == RunStatus::Canceled)
            .unwrap_or(reason);
        self.end_run(now, id, End::new(now, status, reason));
        Ok(())
    }

    /// If nothing below it runs, the first thing that waits says why. Otherwise it is empty.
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

    /// The oldest of the run and those below it that waits, unless one of them runs.
    fn first_waiting<'a>(&'a self, run: &'a Run) -> Option<&'a Run> {
        let (mut unvisited, mut waiting) = (vec![run], None::<&Run>);
        while let Some(run) = unvisited.pop() {
            match run.status() {
                _ if run.is_controlled() => unvisited.extend(self.live_children(run.id)),
                RunStatus::Queued | RunStatus::Preparing => {
                    waiting = waiting.filter(|first| first.id < run.id).or(Some(run))
                }
                _ => return None,
            }
        }
        waiting
    }

    pub(crate) fn first_queued<'a>(&'a self, run: &'a Run) -> Option<&'a Run> {
        match run.status() {
            _ if run.is_controlled() => self
                .live_children(run.id)
                .find_map(|child| self.first_queued(child)),
            status => (status == RunStatus::Queued).then_some(run),
        }
    }
}
