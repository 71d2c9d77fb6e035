//! The one task that owns the planner.
//!
//! It takes every message that is waiting, applies them, commits the changes in one transaction,
//! and only then answers callers, updates agents and calls providers. There is no batching timer,
//! so an idle system adds no delay.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use runyard_planner::{Changes, ComputeName, Effect, Input, NodeName, Planner, Run};
use runyard_store::{Batch, Existing, Store, TokenOwner, disk_reserve::DiskReserve, logs::Logs};
use tokio::sync::mpsc;

use super::{
    agents::AgentRegistry,
    compute_cache::ComputeCache,
    notifications::Notifications,
    planner_handle::{
        Accepted, Answer, INBOX_CAPACITY, JoiningMachine, Message, Reply, Submission,
    },
    tunnels::TunnelPool,
};
use crate::{
    clock::{ClockWatch, now, steady_millis},
    error::{Error, report},
    metrics::Metrics,
    term::Term,
};

/// Deadlines are in wall-clock time, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(10);
/// Waking this much too late shows that the process was paused, and not that its agents were
/// silent.
const MAX_OVERSLEEP: Duration = Duration::from_secs(20);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

/// How the layers above hear of a commit. Each call comes before the callers are answered.
pub(crate) trait Observer: Send + Sync + 'static {
    fn node_removed(&mut self, node: &NodeName);

    /// Also called for each run that is live when the task starts.
    fn run_changed(&mut self, run: &Run);

    fn carry_out(&mut self, effect: Effect);
}

pub(crate) struct PlannerTask {
    pub planner: Planner,
    pub clock: ClockWatch,
    pub observer: Box<dyn Observer>,
    pub term: Term,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub reserve: Arc<DiskReserve>,
    pub metrics: Arc<Metrics>,
    pub agents: Arc<AgentRegistry>,
    pub tunnel_pool: Arc<TunnelPool>,
    pub compute_cache: Arc<ComputeCache>,
    pub notifications: Arc<Notifications>,
}

impl PlannerTask {
    pub fn spawn(mut self, inbox: mpsc::Receiver<Message>) {
        for run in self.planner.live_runs() {
            self.observer.run_changed(run);
        }
        let term = self.term.clone();
        let task = term.spawn(self.run(inbox));
        // Serving without a planner would only look alive.
        tokio::spawn(async move {
            if let Err(error) = task.await {
                term.fail(Error::unavailable(format!(
                    "the planner's task failed: {error}"
                )));
            }
        });
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::new();
        loop {
            let mut answers = Vec::new();
            let commit = tokio::time::timeout(
                COMMIT_TIMEOUT,
                self.commit(std::mem::take(&mut messages), &mut answers),
            );
            match commit.await.context("the store does not answer").flatten() {
                Ok(changes) => self.act(changes),
                Err(error) => {
                    let error = report(error).into_outage();
                    for answer in answers {
                        answer(Err(error.clone()));
                    }
                    self.term.fail(error);
                    return;
                }
            }
            for answer in answers {
                answer(Ok(&self.planner));
            }

            let sleep = self.time_to_next_deadline();
            let asleep_at = steady_millis();
            tokio::select! {
                _ = inbox.recv_many(&mut messages, INBOX_CAPACITY) => {}
                () = tokio::time::sleep(sleep.unwrap_or_default()), if sleep.is_some() => {}
            }
            let millis = steady_millis() - asleep_at;
            if sleep.is_some_and(|sleep| millis > (sleep + MAX_OVERSLEEP).as_millis() as i64) {
                messages.insert(0, Message::without_reply(Input::Paused { millis }));
            }
        }
    }

    /// `None` if only a message can give the planner something to do.
    fn time_to_next_deadline(&self) -> Option<Duration> {
        let deadline = self.planner.next_deadline()?;
        if self.term.is_inert() {
            return None;
        }
        let millis = (deadline.0 - now().0).max(0) as u64;
        Some(Duration::from_millis(millis).min(MAX_SLEEP))
    }

    async fn commit(
        &mut self,
        messages: Vec<Message>,
        answers: &mut Vec<Answer>,
    ) -> anyhow::Result<Changes> {
        self.reserve.tend();
        let mut batch = self.store.batch();
        let new_runs: Vec<_> = messages
            .iter()
            .filter_map(|message| match message {
                Message::Submit(submission, _) => Some(&submission.run),
                _ => None,
            })
            .collect();
        // A failure is returned only once every message has its answer queued, so that every caller
        // hears of it.
        let looked_up = batch.look_up(&new_runs).await;
        if let Some(millis) = self.clock.jump() {
            tracing::warn!(millis, "the clock has been set");
            self.planner.apply(now(), Input::ClockJumped { millis })?;
        }
        for message in messages {
            self.handle(message, &mut batch, answers).await?;
        }
        looked_up?;

        let changes = if self.term.is_inert() {
            self.planner.stand_still()
        } else {
            self.planner.decide(now())
        };
        let specs = batch.compute_specs.clone();
        let began = std::time::Instant::now();
        batch.commit(&changes).await?;
        self.compute_cache
            .update(specs.into_values(), &changes.removed_computes);
        if changes.has_records() {
            self.metrics
                .commit_seconds
                .observe(began.elapsed().as_secs_f64());
        }
        Ok(changes)
    }

    /// Applies the message, and queues its answer for after the commit.
    async fn handle(
        &mut self,
        message: Message,
        batch: &mut Batch,
        answers: &mut Vec<Answer>,
    ) -> anyhow::Result<()> {
        match message {
            Message::Apply(input, reply) => {
                let applied = self.planner.apply(now(), *input);
                answers.push(answer(reply, applied.map_err(Error::from)));
            }
            Message::PutCompute(spec, policy, reply) => {
                let name = ComputeName::from(spec.name.as_str());
                let applied = self
                    .planner
                    .apply(now(), Input::PutCompute { name, policy });
                if applied.is_ok() {
                    batch.put_compute_spec(*spec);
                }
                answers.push(answer(reply, applied.map_err(Error::from)));
            }
            Message::Submit(submission, answer) => {
                let accepted = self.submit(batch, *submission);
                answers.push(Box::new(move |committed| {
                    answer(committed.and_then(|planner| Ok((planner, accepted?))))
                }));
            }
            Message::Join(joining, reply) => match self.join(batch, joining).await {
                Ok(joined) => answers.push(answer(reply, joined)),
                Err(error) => {
                    // The store has failed. The caller gets that error with the rest of the batch.
                    answers.push(answer(reply, Err(Error::unavailable(""))));
                    return Err(error);
                }
            },
            Message::Read(read) => answers.push(read),
        }
        Ok(())
    }

    async fn join(
        &mut self,
        batch: &mut Batch,
        joining: JoiningMachine,
    ) -> anyhow::Result<Result<NodeName, Error>> {
        let JoiningMachine {
            compute,
            name,
            machine,
            credential_hash,
        } = joining;
        match batch.find_token(&credential_hash).await? {
            Some(TokenOwner::Node(node)) => return Ok(Ok(node)),
            Some(_) => return Ok(Err(Error::invalid("the credential must be a new secret"))),
            None => {}
        }
        let node = self.planner.free_node_name(&name);
        let input = Input::Join {
            node: node.clone(),
            compute,
            machine,
        };
        if let Err(refusal) = self.planner.apply(now(), input) {
            return Ok(Err(Error::from(refusal)));
        }
        batch.add_credential(credential_hash, node.clone());
        Ok(Ok(node))
    }

    fn submit(&mut self, batch: &mut Batch, submission: Submission) -> Result<Accepted, Error> {
        let Submission {
            run,
            input,
            audit_entry,
        } = submission;
        let accepted = match (batch.submissions.existing(&run), input) {
            (Some(Existing::SameKey(id)), _) => Accepted { id, is_new: false },
            (Some(Existing::SameName), _) => return Err(Error::name_taken(&run.name)),
            (Some(Existing::NoWorkspace), _) => {
                return Err(Error::not_found("the workspace has just been deleted"));
            }
            (None, None) => Accepted {
                id: self.planner.take_run_id(),
                is_new: true,
            },
            (None, Some(input)) => {
                let id = self.planner.next_run_id();
                self.planner.apply(now(), input)?;
                self.metrics.submitted.inc();
                Accepted { id, is_new: true }
            }
        };
        if accepted.is_new {
            if let Some(entry) = audit_entry {
                batch.audit_entries.push(entry);
            }
            batch.submissions.add(accepted.id, run);
        }
        Ok(accepted)
    }

    fn act(&mut self, changes: Changes) {
        if changes.has_records() {
            self.notifications.anything_changed.wake(&());
        }
        for node in &changes.removed_nodes {
            tracing::info!(%node, "a node is gone");
            self.agents.remove(node);
            self.tunnel_pool.remove(node);
            self.observer.node_removed(node);
        }
        for (node, assignments) in changes.desired {
            self.agents.set_desired(node, assignments);
        }
        let is_top_level_end = |run: &Run| run.end.is_some() && run.child_of.is_none();
        if !changes.lost_nodes.is_empty() || changes.runs.iter().any(is_top_level_end) {
            self.notifications.event_happened.notify_one();
        }
        for run in &changes.runs {
            self.announce(run);
        }
        for compute in &changes.rescheduled {
            self.notifications.compute_changed.wake(compute);
        }
        for effect in changes.effects {
            self.observer.carry_out(effect);
        }
    }

    fn announce(&mut self, run: &Run) {
        let reason = run
            .end
            .as_ref()
            .map(|end| end.reason.lines().next().unwrap_or_default());
        let attempt = run.attempts.len();
        let status = run.status().name();
        if run.end.is_none() && attempt <= 1 {
            tracing::debug!(run = %run.name, attempt, status, "a run changed");
        } else {
            tracing::info!(run = %run.name, attempt, status, reason, "a run changed");
        }
        if run.end.is_some() {
            self.metrics.count_ended(run.status(), 1);
            self.metrics
                .retried
                .inc_by(run.attempts.len().saturating_sub(1) as u64);
        }

        let live_attempt = run.live_attempt().map(|_| run.attempts.len() as u32);
        if live_attempt.is_none() {
            self.agents.set_activity(run.id, None);
        }
        for key in self.logs.open_logs(run.id) {
            if Some(key.attempt) == live_attempt {
                continue;
            }
            let logs = self.logs.clone();
            self.term.spawn(async move {
                while let Err(error) = logs.close(key).await {
                    report(error);
                    tokio::time::sleep(Duration::from_secs(5)).await;
                }
            });
        }

        self.observer.run_changed(run);
        self.notifications.run_changed.wake(&run.id);
    }
}

fn answer<T: Send + 'static>(reply: Reply<T>, result: Result<T, Error>) -> Answer {
    Box::new(move |committed| {
        let _ = reply.send(committed.and(result));
    })
}
