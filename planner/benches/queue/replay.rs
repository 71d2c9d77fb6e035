//! The real planner, with simulated agents and a simulated clock.

use std::collections::{BTreeMap, BTreeSet};

use runyard_planner::*;
use runyard_proto::{Outcome, OutcomeKind, Phase};

use crate::workload::Job;

pub const NODES: u32 = 64;
pub const GPUS_A_NODE: u32 = 8;
const SESSION: SessionId = SessionId(1);
/// The scheduler's defaults.
const SETTINGS: Settings = Settings {
    node_lost_after_seconds: 300,
    node_start_timeout_seconds: 600,
    build_timeout_seconds: 3600,
    finalize_timeout_seconds: 6 * 3600,
    max_attempts: 3,
    grace_seconds: 30,
    queue_patience_seconds: 4 * 3600,
    fair_share_half_life_seconds: 24 * 3600,
};

#[derive(Default)]
pub struct Record {
    /// In the order of the jobs.
    pub waits: Vec<u64>,
    /// While any job waited: how long that was, and the GPU-seconds in use.
    pub queued_seconds: u64,
    pub used_while_queued: u64,
    pub last_end: u64,
}

struct Replay<'a> {
    planner: Planner,
    jobs: &'a [Job],
    now: u64,
    ends: BTreeSet<(u64, RunId)>,
    waits: BTreeMap<RunId, u64>,
    in_use: u64,
}

/// For `one_at_a_time`, the planner is shown a job only once all earlier ones have started: first come, first served.
pub fn replay(jobs: &[Job], one_at_a_time: bool) -> Result<Record, Refusal> {
    let planner = Planner::restore(Timestamp(0), SETTINGS, Snapshot::default());
    let mut replay = Replay {
        planner,
        jobs,
        now: 0,
        ends: BTreeSet::new(),
        waits: BTreeMap::new(),
        in_use: 0,
    };
    replay.attach_machines()?;

    let mut record = Record::default();
    let mut arrived = 0;
    let mut submitted = 0;
    while let Some(next) = replay.next_event(arrived) {
        if replay.waits.len() < arrived {
            record.queued_seconds += next - replay.now;
            record.used_while_queued += (next - replay.now) * replay.in_use;
        }
        replay.now = next;
        while let Some(&(_, run)) = replay.ends.first().filter(|(at, _)| *at == next) {
            replay.ends.pop_first();
            replay.in_use -= u64::from(replay.job(run).gpus);
            replay.report(run, Phase::Done)?;
        }
        while jobs.get(arrived).is_some_and(|job| job.submitted == next) {
            arrived += 1;
        }
        replay.decide()?;

        while submitted < arrived {
            let is_any_waiting = replay.waits.len() < submitted;
            if one_at_a_time && is_any_waiting {
                break;
            }
            replay.submit(&jobs[submitted])?;
            submitted += 1;
            replay.decide()?;
        }
    }
    assert_eq!(
        (replay.waits.len(), replay.planner.live_run_count()),
        (jobs.len(), 0),
        "a job never ran"
    );
    Ok(Record {
        waits: replay.waits.into_values().collect(),
        last_end: replay.now,
        ..record
    })
}

impl Replay<'_> {
    fn apply(&mut self, input: Input) -> Result<(), Refusal> {
        self.planner.apply(Timestamp(0).after(self.now), input)
    }

    /// When the next job arrives or ends, once the first `arrived` jobs have arrived.
    fn next_event(&self, arrived: usize) -> Option<u64> {
        let arrival = self.jobs.get(arrived).map(|job| job.submitted);
        let end = self.ends.first().map(|(at, _)| *at);
        [arrival, end].into_iter().flatten().min()
    }

    fn job(&self, run: RunId) -> &Job {
        &self.jobs[run.0 as usize - 1]
    }

    fn attach_machines(&mut self) -> Result<(), Refusal> {
        self.apply(Input::PutCompute {
            name: "gpus".into(),
            policy: Policy::ATTACHED,
        })?;
        for name in (0..NODES).map(|number| format!("node-{number:02}")) {
            let gpus = (0..GPUS_A_NODE)
                .map(|number| number.to_string().into())
                .collect();
            let node = NodeName::from(name.as_str());
            let id = name.into();
            let machine = Machine {
                id,
                cpu_millis: 96_000,
                memory: 1 << 40,
                disk: 0,
                gpus,
                gpu_kinds: BTreeMap::new(),
            };
            self.apply(Input::Join {
                node: node.clone(),
                compute: "gpus".into(),
                machine: machine.clone(),
            })?;
            self.apply(Input::Connected {
                node,
                session: SESSION,
                machine,
                unready: None,
                withheld: BTreeMap::new(),
                attempts: Vec::new(),
            })?;
        }
        Ok(())
    }

    fn submit(&mut self, job: &Job) -> Result<(), Refusal> {
        let share = Request::Share {
            cpu_millis: Some(u64::from(job.gpus) * 12_000),
            memory: 0,
            gpus: job.gpus,
            gpu_thousandths: 0,
        };
        self.apply(Input::Submit {
            name: "job".into(),
            compute: "gpus".into(),
            request: if job.gpus < GPUS_A_NODE {
                share
            } else {
                Request::WholeNode
            },
            needs: Constraints::default(),
            terms: SchedulingOptions {
                owner: job.user.into(),
                nodes: job.gpus.div_ceil(GPUS_A_NODE),
                ..SchedulingOptions::default()
            },
            uses: Vec::new(),
            environment: None,
            timeout_seconds: job.limit,
            child_of: None,
        })
    }

    fn decide(&mut self) -> Result<(), Refusal> {
        for run in self.planner.decide(Timestamp(0).after(self.now)).runs {
            let Some(attempt) = run.live_attempt() else {
                continue;
            };
            assert!(
                !attempt.is_preempted(),
                "every job here ends within its limit"
            );
            if attempt.started_at.is_none() {
                let &Job {
                    submitted,
                    gpus,
                    seconds,
                    ..
                } = self.job(run.id);
                self.waits.insert(run.id, self.now - submitted);
                self.ends.insert((self.now + seconds, run.id));
                self.in_use += u64::from(gpus);
                self.report(run.id, Phase::Running)?;
            }
        }
        Ok(())
    }

    fn report(&mut self, run: RunId, phase: Phase) -> Result<(), Refusal> {
        let Some(attempt) = self.planner.run(run).and_then(Run::live_attempt) else {
            return Ok(());
        };
        for (Rank { node, .. }, rank) in attempt.ranks.clone().into_iter().zip(0..) {
            let outcome = (phase == Phase::Done).then(|| Outcome::new(OutcomeKind::Succeeded, ""));
            let report = Report {
                rank,
                outcome,
                ..Report::new(run, 1, phase)
            };
            self.apply(Input::Reported {
                node,
                session: SESSION,
                report,
            })?;
        }
        Ok(())
    }
}
