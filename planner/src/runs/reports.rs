//! What agents say of the ranks that they hold, and what follows when they say nothing.

use runyard_proto::{Outcome, OutcomeKind, Phase, Standing};
use runyard_text as text;

use crate::{
    Attempt, Interruption, NodeName, Planner, Rank, Report, Run, RunId, Stop, Timestamp,
    timers::Timer,
};

/// Whoever cancels a run whose results are stuck wants its node back.
const STALL_AFTER_CANCEL_SECONDS: u64 = 60;

impl Planner {
    pub(crate) fn report(&mut self, now: Timestamp, node: &NodeName, report: Report) {
        let id = report.run;
        let number = report.rank as usize;
        if report.phase == Phase::Done {
            self.free_abandoned(node, |abandoned| report.is_of(abandoned));
        }
        let Some(known) = self.reported_rank(node, &report).cloned() else {
            return;
        };
        if known.phase.max(report.phase) == Phase::Finalizing {
            self.reset_stall_timer(now, id);
        }
        let is_build = self.runs[&id].request().is_none();
        if is_build && report.standing == Standing::Serving {
            self.release_waiters(id);
        }

        let rank = Rank {
            phase: report.phase,
            contact: known.contact.clone().or(report.contact),
            // An agent that finds an optional rank dead after a restart does not know that it was optional.
            standing: if is_build || known.is_optional() {
                known.standing
            } else {
                report.standing
            },
            outcome: if report.phase >= Phase::Finalizing {
                report.outcome
            } else {
                None
            },
            ..known.clone()
        };
        if report.phase < known.phase || rank == known {
            return;
        }
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else {
            return;
        };
        update_rank(now, attempt, number, rank);
        self.notify_ranks(id);

        match report.phase {
            Phase::NeedsBuild => self.request_build(now, id, number),
            Phase::Done => {
                let missing = || {
                    Outcome::new(
                        OutcomeKind::PlatformFailure,
                        "The agent reported no outcome.",
                    )
                };
                let outcome = self
                    .rank(id, number)
                    .outcome
                    .clone()
                    .unwrap_or_else(missing);
                self.record_outcome(now, id, node, outcome.kind());
                self.end_rank(now, id, number, outcome);
            }
            _ => {}
        }
    }

    /// The rank that the report is about, if it belongs to a live attempt and is still on the node.
    fn reported_rank(&self, node: &NodeName, report: &Report) -> Option<&Rank> {
        let run = self.run(report.run)?;
        let attempt = run.live_attempt()?;
        let number = attempt.rank_on(node)?;
        let is_reported =
            run.attempts.len() == report.attempt as usize && number == report.rank as usize;
        is_reported.then(|| &attempt.ranks[number])
    }

    /// Takes in a connecting agent's list of everything that it holds.
    pub(crate) fn reconcile_attempts(&mut self, now: Timestamp, node: &NodeName, held: &[Report]) {
        self.revive_attempts(now, node, held);
        let is_lost = |run: &Run| {
            let Some(number) = run.live_attempt().and_then(|attempt| attempt.rank_on(node)) else {
                return false;
            };
            let is_of_rank = |report: &Report| {
                report.run == run.id
                    && report.attempt as usize == run.attempts.len()
                    && report.rank as usize == number
            };
            self.rank(run.id, number).phase > Phase::Unspecified && !held.iter().any(is_of_rank)
        };
        let lost = self.nodes[node]
            .runs
            .iter()
            .copied()
            .filter(|id| is_lost(&self.runs[id]))
            .collect();
        let reason = format!("Node {node} came back without the run.");
        self.lose_attempts(now, node, lost, &reason);

        self.free_abandoned(node, |abandoned| {
            !held.iter().any(|report| report.is_of(abandoned))
        });
        for report in held {
            self.report(now, node, report.clone());
        }
    }

    pub(crate) fn reset_stall_timer(&mut self, now: Timestamp, id: RunId) {
        let deadline = now.after(self.stall_timeout(id));
        self.timers.set(Timer::Stall(id), Some(deadline));
    }

    fn stall_timeout(&self, id: RunId) -> u64 {
        let timeout = self.settings.finalize_timeout_seconds;
        if self.runs[&id].stop == Some(Stop::Cancel) {
            timeout.min(STALL_AFTER_CANCEL_SECONDS)
        } else {
            timeout
        }
    }

    /// On a machine that costs nothing to keep, only the share is freed, unless the run has been cancelled.
    ///
    /// It is not retried: the command has run, and its results would most likely get stuck again.
    pub(crate) fn give_up_finalizing(&mut self, now: Timestamp, id: RunId) {
        let Some(attempt) = self.run(id).and_then(Run::live_attempt) else {
            return;
        };
        let run = &self.runs[&id];
        let is_canceled = run.stop == Some(Stop::Cancel);
        let (kind, setting) = if is_canceled || attempt.is_preempted() {
            (OutcomeKind::Stopped, "")
        } else {
            (
                OutcomeKind::UserFailure,
                " (finalize_timeout_seconds in config.toml)",
            )
        };
        let outcome = |rank: &Rank| {
            let reason = format!(
                "The command has ended, but storing its results from {} made no headway for {}{setting}. \
                 The scheduler's and the agent's logs say why. Unless the machine is released, the files stay in the \
                 folder `kept` of its cache.",
                rank.node,
                text::seconds(self.stall_timeout(id)),
            );
            Outcome {
                exit_code: rank.outcome.as_ref().and_then(|outcome| outcome.exit_code),
                ..Outcome::new(kind, reason)
            }
        };

        // A silent node has its own deadline, and its return restarts the stall timer.
        let is_stuck = |rank: &Rank| {
            rank.phase == Phase::Finalizing && self.nodes[&rank.node].session.is_some()
        };
        let stuck: Vec<_> = attempt
            .present()
            .filter(|(_, rank)| is_stuck(rank))
            .map(|(number, rank)| (number, outcome(rank)))
            .collect();
        let goes_on = !is_canceled
            && run.request().is_some()
            && !self.computes[&run.compute].record.policy.is_rented();
        for (number, outcome) in stuck {
            if !goes_on {
                self.end_rank(now, id, number, outcome);
            } else if !self.rank(id, number).has_freed_share {
                self.free_share(now, id, number);
            }
        }
    }

    pub(crate) fn lose_attempts(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        runs: Vec<RunId>,
        reason: &str,
    ) {
        for id in runs {
            // A lost build takes along the ranks that waited for it.
            if let Some(number) = self
                .run(id)
                .and_then(|run| run.live_attempt()?.rank_on(node))
            {
                let outcome = Outcome::new(OutcomeKind::PlatformFailure, reason);
                self.end_rank(now, id, number, outcome);
            }
        }
    }
}

fn update_rank(now: Timestamp, attempt: &mut Attempt, number: usize, rank: Rank) {
    // The first report on a short command may already have its exit code.
    let has_exited = rank
        .outcome
        .as_ref()
        .is_some_and(|outcome| outcome.exit_code.is_some());
    if rank.phase == Phase::Running || has_exited {
        attempt.started_at.get_or_insert(now);
    }
    attempt.ranks[number] = rank;
    if attempt.started_at.is_some() && attempt.phase() == Phase::Finalizing {
        attempt.exited_at.get_or_insert(now);
    }
    if !attempt.is_winding_down() && is_hung(attempt) {
        attempt.interruption = Some(Interruption::Hung);
    }
}

/// Every working rank must be stalled, since often only one rank prints anything.
fn is_hung(attempt: &Attempt) -> bool {
    attempt
        .ranks
        .iter()
        .filter(|rank| rank.is_at_work())
        .all(|rank| rank.standing == Standing::Stalled)
}
