//! An attempt's latest state, for the session to pass on.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use runyard_client::OnProgress;
use runyard_proto::{
    AttemptId, AttemptReport, Contact, MAX_REASON_CHARACTERS, Outcome, Phase, Progress, Standing,
};
use runyard_text as text;
use tokio::sync::watch;

pub(crate) type Reports = HashMap<AttemptId, AttemptReport>;

/// Also how long something takes before it is worth showing.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Reporter {
    id: AttemptId,
    reports: watch::Sender<Reports>,
    last_headway: Arc<Mutex<Instant>>,
}

/// A task with a progress bar, which is shown until this guard is dropped.
pub(crate) struct Activity {
    reporter: Reporter,
    text: String,
    /// When progress was last shown. `None` once the activity has ended.
    last_shown: Arc<Mutex<Option<Instant>>>,
}

impl Reporter {
    pub fn new(id: AttemptId, reports: watch::Sender<Reports>) -> Self {
        // No wake-up: a hello must list it, but otherwise its next phase is news enough.
        reports.send_if_modified(|reports| {
            let report = AttemptReport {
                id: Some(id),
                phase: Phase::Accepted.into(),
                ..AttemptReport::default()
            };
            reports.insert(id, report);
            false
        });
        Self {
            id,
            reports,
            last_headway: Arc::new(Instant::now().into()),
        }
    }

    fn update(&self, change: impl FnOnce(&mut AttemptReport)) {
        self.reports.send_if_modified(|reports| {
            let Some(report) = reports.get_mut(&self.id) else {
                return false;
            };
            let before = report.clone();
            change(report);
            *report != before
        });
    }

    pub fn enter(&self, phase: Phase) {
        self.update(|report| report.set_phase(phase));
    }

    pub fn offer(&self, contact: Contact) {
        self.update(|report| report.contact = Some(contact));
    }

    pub fn set_standing(&self, standing: Standing) {
        self.update(|report| report.set_standing(standing));
    }

    /// The outcome is told early, for the case that the results can never be stored.
    pub fn finalize(&self, outcome: Outcome) {
        self.conclude(Phase::Finalizing, outcome);
    }

    /// Only the first call counts.
    pub fn done(&self, outcome: Outcome) {
        self.conclude(Phase::Done, outcome);
    }

    fn conclude(&self, phase: Phase, outcome: Outcome) {
        let reason = text::shorten(&outcome.reason, MAX_REASON_CHARACTERS).into();
        self.update(|report| {
            if report.phase() < phase {
                report.set_phase(phase);
                report.outcome = Some(Outcome { reason, ..outcome });
            }
        });
    }

    /// Records progress that will not have to be repeated.
    pub fn note_headway(&self) {
        let mut last = self.last_headway.lock();
        if last.elapsed() >= PROGRESS_INTERVAL {
            *last = Instant::now();
            self.update(|report| {
                if report.phase() == Phase::Finalizing {
                    report.headway += 1;
                }
            });
        }
    }

    pub fn withdraw(&self) {
        self.reports
            .send_if_modified(|reports| reports.remove(&self.id).is_some());
    }

    /// Appears once it has made progress for a moment, so that what is quick causes no flicker.
    pub fn activity(&self, text: impl Into<String>) -> Activity {
        Activity {
            reporter: self.clone(),
            text: text.into(),
            last_shown: Arc::new(Mutex::new(Some(Instant::now()))),
        }
    }
}

impl Activity {
    /// Shows the activity at once, for work that is known to take long.
    pub fn shown(self) -> Self {
        self.reporter.update(|report| {
            report.progress = Some(Progress {
                activity: self.text.clone(),
                ..Progress::default()
            })
        });
        self
    }

    pub fn on_progress(&self) -> OnProgress {
        let reporter = self.reporter.clone();
        let text = self.text.clone();
        let last_shown = self.last_shown.clone();
        let began = Instant::now();
        Arc::new(move |done_bytes, total_bytes| {
            let mut last_shown = last_shown.lock();
            // A bar that has appeared should not stop short of its end.
            let is_last = done_bytes == total_bytes && began.elapsed() >= PROGRESS_INTERVAL;
            if last_shown.is_some_and(|at| is_last || at.elapsed() >= PROGRESS_INTERVAL) {
                *last_shown = Some(Instant::now());
                reporter.update(|report| {
                    report.progress = Some(Progress {
                        done_bytes,
                        total_bytes,
                        activity: text.clone(),
                    })
                });
            }
        })
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        *self.last_shown.lock() = None;
        self.reporter.update(|report| report.progress = None);
    }
}
