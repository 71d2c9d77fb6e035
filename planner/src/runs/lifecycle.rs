//! A run's way in and out of the planner.

use runyard_proto::{Phase, RunStatus};

use crate::{End, Planner, Refusal, Request, Run, RunId, Stop, Timestamp, timers::Timer};

impl Planner {
    pub(crate) fn submit_command(&mut self, mut run: Run, request: Request) -> Result<(), Refusal> {
        self.check_parent(run.child_of.as_ref())?;
        self.check_submit(run.compute.clone(), request, &run.needs, &run.terms)?;
        let user_usage = self.computes[&run.compute]
            .user_usages
            .get(&run.terms.owner);
        run.is_lone = user_usage.is_none_or(|usage| usage.live == 0);
        self.admit(run);
        Ok(())
    }

    pub(crate) fn submit_controlled(
        &mut self,
        now: Timestamp,
        run: Run,
        refused: Option<String>,
    ) -> Result<(), Refusal> {
        self.check_parent(run.child_of.as_ref())?;
        let id = run.id;
        self.admit(run);
        if let Some(reason) = refused {
            self.end_run(now, id, End::new(now, RunStatus::Failed, reason));
        }
        Ok(())
    }

    /// Takes in a new run.
    pub(crate) fn admit(&mut self, run: Run) {
        self.counters.runs = run.id.0;
        self.dirty.runs.insert(run.id);
        self.restore_run(run);
    }

    /// Enters a live run in every index.
    pub(crate) fn restore_run(&mut self, run: Run) {
        let id = run.id;
        let deadline = run.next_event();
        let is_placed = run.live_attempt().is_some();

        if let Some(child_of) = &run.child_of {
            self.children.insert((child_of.parent, id));
        }
        self.runs.insert(id, run.into());
        self.index_environment(id);
        if self.runs[&id].request().is_some() {
            self.user_usage_mut(id).live += 1;
        }
        self.timers.set(Timer::Run(id), deadline);
        if is_placed {
            self.occupy(id);
        } else {
            self.enqueue(id);
        }
    }

    pub(crate) fn enqueue(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let Some(group) = run.group() else {
            return;
        };
        let compute = run.compute.clone();
        self.compute_mut(&compute).queue.insert(group, id);
        self.dirty.to_schedule.insert(compute);
    }

    pub(crate) fn dequeue(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let Some(group) = run.group() else {
            return;
        };
        let compute = run.compute.clone();
        self.compute_mut(&compute).queue.remove(&group, id);
        self.dirty.to_schedule.insert(compute);
    }

    /// The first reason to stop a run stands, but see [`Self::cancel`].
    pub(crate) fn stop_run(&mut self, now: Timestamp, id: RunId, stop: Stop) {
        let Some(run) = self.run(id).filter(|run| run.stop.is_none()) else {
            return;
        };
        let Some(attempt) = run.live_attempt() else {
            let reason = run
                .dismissal
                .clone()
                .unwrap_or("Canceled while it was queued.".into());
            self.end_run(now, id, End::new(now, RunStatus::Canceled, reason));
            return;
        };

        let is_finalizing = attempt
            .present()
            .any(|(_, rank)| rank.phase == Phase::Finalizing);
        self.run_mut(id).stop = Some(stop);
        self.notify_ranks(id);
        if is_finalizing {
            self.reset_stall_timer(now, id);
        }
    }

    pub(crate) fn expire_run(&mut self, now: Timestamp, id: RunId) {
        let deadline = self.run(id).and_then(Run::deadline);
        if deadline.is_some_and(|deadline| deadline <= now) {
            self.stop_run(now, id, Stop::Timeout);
        }
        if self.runs.contains_key(&id) {
            self.expire_attempt_deadlines(now, id);
        }
    }

    /// Makes a run final, whether it is queued or has a live attempt.
    pub(crate) fn end_run(&mut self, now: Timestamp, id: RunId, end: End) {
        self.close_attempt(now, id, end.clone(), None);
        self.dequeue(id);
        if self.runs[&id].request().is_some() {
            self.user_usage_mut(id).live -= 1;
        }
        self.unindex_environment(id);
        self.dirty.runs.insert(id);
        let Some(run) = self.runs.remove(&id) else {
            return;
        };
        if let Some(child_of) = &run.child_of {
            self.children.remove(&(child_of.parent, id));
        }
        if let Some(environment) = &run.environment {
            self.stop_unneeded_builds(now, environment);
        }
        self.dirty.ended.push(Run {
            end: Some(end),
            ..*run
        });
    }

    /// Marks the run as changed.
    pub(crate) fn run_mut(&mut self, id: RunId) -> &mut Run {
        self.dirty.runs.insert(id);
        self.runs.get_mut(&id).expect("indexes hold only live runs")
    }

    pub(crate) fn halt(&mut self, now: Timestamp, force: bool) -> Result<(), Refusal> {
        let created = || {
            self.nodes
                .values()
                .filter(|node| self.provider_of(&node.record.name).is_some())
        };
        let placed: Vec<_> = created().flat_map(|node| &node.runs).copied().collect();
        let silent: Vec<_> = created()
            .filter(|node| node.session.is_none() && !node.runs.is_empty())
            .map(|node| node.record.name.clone())
            .collect();
        if !force {
            self.refuse_if_any(placed.iter().copied())?;
        }

        self.halting = true;
        let roots: Vec<_> = placed.into_iter().map(|run| self.root_of(run)).collect();
        for run in roots {
            self.cancel(now, run, None);
        }
        for node in silent {
            self.lose_node(now, &node, "the scheduler was stopped");
        }
        self.dirty.to_schedule.extend(self.computes.keys().cloned());
        Ok(())
    }
}
