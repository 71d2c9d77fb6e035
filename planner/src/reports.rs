//! What agents say of the ranks that they hold, and what follows when they say nothing.

use runyard_proto::{Outcome, OutcomeKind, Phase, Standing, text};

use crate::{
    Attempt, Interruption, NodeName, Planner, Rank, Report, Run, RunId, Stop, Timestamp,
    timers::Timer,
};

/// Whoever cancels a run whose results are stuck wants its node back.
const STALL_AFTER_CANCEL_SECONDS: u64 = 60;

impl Planner {
    pub(crate) fn report(&mut self, now: Timestamp, node: &NodeName, report: Report) {
        let (id, number) = (report.run, report.rank as usize);
        if report.phase == Phase::Done {
            self.free_abandoned(node, |abandoned| report.is_of(abandoned));
        }
        let run = self
            .run(id)
            .filter(|run| run.attempts.len() == report.attempt as usize);
        let attempt = run
            .and_then(Run::live_attempt)
            .filter(|attempt| attempt.rank_on(node) == Some(number));
        let Some(known) = attempt.map(|attempt| attempt.ranks[number].clone()) else {
            return;
        };
        if known.phase.max(report.phase) == Phase::Finalizing {
            self.expect_headway(now, id);
        }
        let is_build = self.runs[&id].request().is_none();
        if is_build && report.standing == Standing::Serving {
            self.release_waiters(id);
        }
        let rank = Rank {
            phase: report.phase,
            contact: known.contact.clone().or(report.contact),
            // An agent that finds a spare rank dead after a restart does not know that it was one.
            standing: if is_build || known.is_optional() {
                known.standing
            } else {
                report.standing
            },
            outcome: report.outcome.filter(|_| report.phase >= Phase::Finalizing),
            ..known.clone()
        };
        if report.phase < known.phase || rank == known {
            return;
        }
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else {
            return;
        };
        // A short command may be first heard of when it is done.
        if rank.phase == Phase::Running
            || rank
                .outcome
                .as_ref()
                .is_some_and(|outcome| outcome.exit_code.is_some())
        {
            attempt.started_at.get_or_insert(now);
        }
        attempt.ranks[number] = rank;
        if attempt.started_at.is_some() && attempt.phase() == Phase::Finalizing {
            attempt.exited_at.get_or_insert(now);
        }
        if !attempt.is_winding_down() && is_hung(attempt) {
            attempt.interruption = Some(Interruption::Hung);
        }
        self.tell_ranks(id);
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
                self.count_strike(now, id, node, outcome.kind());
                self.end_rank(now, id, number, outcome);
            }
            _ => {}
        }
    }

    /// Takes in a connecting agent's list of everything that it holds.
    pub(crate) fn reconcile_attempts(&mut self, now: Timestamp, node: &NodeName, held: &[Report]) {
        self.revive_attempts(now, node, held);
        let is_lost = |run: &Run| {
            let Some(number) = run.live_attempt().and_then(|attempt| attempt.rank_on(node)) else {
                return false;
            };
            let is_it = |it: &Report| {
                (it.run, it.attempt as usize, it.rank as usize)
                    == (run.id, run.attempts.len(), number)
            };
            self.rank(run.id, number).phase > Phase::Unspecified && !held.iter().any(is_it)
        };
        let lost = self.nodes[node]
            .runs
            .iter()
            .copied()
            .filter(|id| is_lost(&self.runs[id]))
            .collect();
        self.lose_attempts(
            now,
            node,
            lost,
            &format!("Node {node} came back without the run."),
        );
        self.free_abandoned(node, |abandoned| {
            !held.iter().any(|report| report.is_of(abandoned))
        });
        for report in held {
            self.report(now, node, report.clone());
        }
    }

    pub(crate) fn expect_headway(&mut self, now: Timestamp, id: RunId) {
        self.timers
            .set(Timer::Stall(id), Some(now.after(self.longest_stall(id))));
    }

    fn longest_stall(&self, id: RunId) -> u64 {
        let after_cancel = if self.runs[&id].stop == Some(Stop::Cancel) {
            STALL_AFTER_CANCEL_SECONDS
        } else {
            u64::MAX
        };
        self.settings.finalize_timeout_seconds.min(after_cancel)
    }

    /// On a machine that costs nothing to keep, only the share is freed, unless the run has been cancelled.
    ///
    /// It is not retried: the command has run, and its results would most likely get stuck again.
    pub(crate) fn give_up_finalizing(&mut self, now: Timestamp, id: RunId) {
        let Some(attempt) = self.run(id).and_then(Run::live_attempt) else {
            return;
        };
        let (kind, setting) = match self.runs[&id].stop {
            Some(Stop::Cancel) => (OutcomeKind::Stopped, ""),
            _ if attempt.is_preempted() => (OutcomeKind::Stopped, ""),
            _ => (
                OutcomeKind::UserFailure,
                " (finalize_timeout_seconds in config.toml)",
            ),
        };
        let outcome = |rank: &Rank| {
            let reason = format!(
                "The command has ended, but storing its results from {} made no headway for {}{setting}. \
                 The scheduler's and the agent's logs say why. Unless the machine is released, the files stay in the \
                 folder `kept` of its cache.",
                rank.node,
                text::seconds(self.longest_stall(id)),
            );
            Outcome {
                exit_code: rank.outcome.as_ref().and_then(|it| it.exit_code),
                ..Outcome::new(kind, reason)
            }
        };
        // A silent node has its own deadline, and its return starts this one afresh.
        let is_stuck = |rank: &Rank| {
            rank.phase == Phase::Finalizing && self.nodes[&rank.node].session.is_some()
        };
        let stuck = attempt.present().filter(|(_, rank)| is_stuck(rank));
        let run = &self.runs[&id];
        let goes_on = run.stop != Some(Stop::Cancel)
            && run.request().is_some()
            && !self.computes[&run.compute].record.policy.is_rented();
        for (number, outcome) in stuck
            .map(|(number, rank)| (number, outcome(rank)))
            .collect::<Vec<_>>()
        {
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
                self.end_rank(
                    now,
                    id,
                    number,
                    Outcome::new(OutcomeKind::PlatformFailure, reason),
                );
            }
        }
    }
}

/// Often only one rank prints anything.
fn is_hung(attempt: &Attempt) -> bool {
    attempt
        .ranks
        .iter()
        .filter(|rank| rank.is_at_work())
        .all(|rank| rank.standing == Standing::Stalled)
}
