//! A run's way in and out of the planner.

use runyard_proto::RunStatus;

use crate::{ComputeName, End, Planner, Refusal, Request, Run, RunId, Stop, Timestamp, fit::Room};

impl Planner {
    /// Whether a run with this request would be accepted.
    pub fn check_submit(&self, compute: ComputeName, request: Request) -> Result<(), Refusal> {
        let Some(entry) = self.computes.get(&compute) else { return Err(Refusal::UnknownCompute(compute)) };
        let policy = &entry.record.policy;
        if entry.record.deleting {
            return Err(Refusal::ComputeBeingDeleted(compute));
        }
        if policy.max_nodes == 0 {
            return Err(Refusal::NoNodesAllowed(compute));
        }
        Room::empty(policy.node_capacity).fit(request).map_err(|shortfall| {
            let (wanted, offered) = shortfall.describe();
            Refusal::NeverFits { compute, wanted, offered }
        })
    }

    /// Takes in a new run.
    pub(crate) fn admit(&mut self, run: Run) {
        self.counters.runs = run.id.0;
        self.touched.runs.insert(run.id);
        self.restore_run(run);
    }

    /// Enters a live run in every index.
    pub(crate) fn restore_run(&mut self, run: Run) {
        let (id, deadline, placed) = (run.id, run.deadline(), run.live_attempt().is_some());
        self.runs.insert(id, run);
        self.index_environment(id);
        self.timers.set(crate::timers::Timer::Run(id), deadline);
        if placed { self.occupy(id) } else { self.enqueue(id) }
    }

    pub(crate) fn enqueue(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let (compute, Some(request)) = (run.compute.clone(), run.request()) else { return };
        self.compute_mut(&compute).queue.insert(request, id);
        self.touched.to_schedule.insert(compute);
    }

    pub(crate) fn dequeue(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let (compute, Some(request)) = (run.compute.clone(), run.request()) else { return };
        self.compute_mut(&compute).queue.remove(request, id);
        self.touched.to_schedule.insert(compute);
    }

    /// The first reason to stop a run stands.
    pub(crate) fn stop_run(&mut self, now: Timestamp, id: RunId, stop: Stop) {
        let Some(run) = self.runs.get(&id).filter(|run| run.stop.is_none()) else { return };
        let Some(node) = run.live_attempt().map(|attempt| attempt.node.clone()) else {
            return self.end_run(now, id, End::new(now, RunStatus::Canceled, "Canceled while it was queued."));
        };
        self.run_mut(id).stop = Some(stop);
        self.touched.desired.insert(node);
    }

    pub(crate) fn expire_run(&mut self, now: Timestamp, id: RunId) {
        if self.runs.get(&id).and_then(Run::deadline).is_some_and(|deadline| deadline <= now) {
            self.stop_run(now, id, Stop::Timeout);
        }
    }

    /// Makes a run final, whether it is queued or has a live attempt.
    pub(crate) fn end_run(&mut self, now: Timestamp, id: RunId, end: End) {
        self.close_attempt(now, id, end.clone());
        self.dequeue(id);
        self.unindex_environment(id);
        self.touched.runs.insert(id);
        let Some(run) = self.runs.remove(&id) else { return };
        run.environment.iter().for_each(|environment| self.stop_unneeded_builds(now, environment));
        self.touched.ended.push(Run { end: Some(end), ..run });
    }

    /// Marks the run as changed.
    pub(crate) fn run_mut(&mut self, id: RunId) -> &mut Run {
        self.touched.runs.insert(id);
        self.runs.get_mut(&id).expect("indexes hold only live runs")
    }

    pub(crate) fn halt(&mut self, now: Timestamp, force: bool) -> Result<(), Refusal> {
        let placed: Vec<_> = self.nodes.values().flat_map(|node| &node.runs).copied().collect();
        if !force {
            self.refuse_if_any(placed.iter().copied())?;
        }
        self.halting = true;
        for run in placed {
            self.stop_run(now, run, Stop::Cancel);
        }
        let silent = self.nodes.values().filter(|node| node.session.is_none() && !node.runs.is_empty());
        for node in silent.map(|node| node.record.name.clone()).collect::<Vec<_>>() {
            self.lose_node(now, &node, "the scheduler was stopped");
        }
        self.touched.to_schedule.extend(self.computes.keys().cloned());
        Ok(())
    }
}
