//! An attempt's latest state, for the session to pass on.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use runyard_client::OnProgress;
use runyard_proto::{AttemptId, AttemptReport, Outcome, Phase, Progress};
use tokio::sync::watch;

use crate::supervisor::Reports;

/// Also how long something takes before it is worth showing.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Reporter {
    id: AttemptId,
    reports: watch::Sender<Reports>,
}

/// Shown for as long as it lives.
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
            reports
                .insert(id, AttemptReport { id: Some(id), phase: Phase::Accepted.into(), ..AttemptReport::default() });
            false
        });
        Self { id, reports }
    }

    fn update(&self, change: impl FnOnce(&mut AttemptReport)) {
        self.reports.send_if_modified(|reports| {
            let Some(report) = reports.get_mut(&self.id) else { return false };
            let before = report.clone();
            change(report);
            *report != before
        });
    }

    pub fn enter(&self, phase: Phase) {
        self.update(|report| report.set_phase(phase));
    }

    pub fn done(&self, outcome: Outcome) {
        self.update(|report| {
            report.set_phase(Phase::Done);
            report.outcome = Some(outcome);
        });
    }

    pub fn withdraw(&self) {
        self.reports.send_if_modified(|reports| reports.remove(&self.id).is_some());
    }

    /// Appears once it has made progress for a moment, so that what is quick causes no flicker.
    pub fn activity(&self, text: impl Into<String>) -> Activity {
        Activity { reporter: self.clone(), text: text.into(), last_shown: Arc::new(Mutex::new(Some(Instant::now()))) }
    }
}

impl Activity {
    /// For what is known to take long.
    pub fn shown(self) -> Self {
        self.reporter
            .update(|report| report.progress = Some(Progress { activity: self.text.clone(), ..Progress::default() }));
        self
    }

    pub fn on_progress(&self) -> OnProgress {
        let (reporter, text, last_shown) = (self.reporter.clone(), self.text.clone(), self.last_shown.clone());
        let began = Instant::now();
        Arc::new(move |done_bytes, total_bytes| {
            let mut last_shown = last_shown.lock().unwrap_or_else(PoisonError::into_inner);
            // A bar that has appeared should not stop short of its end.
            let is_last = done_bytes == total_bytes && began.elapsed() >= PROGRESS_INTERVAL;
            if last_shown.is_some_and(|at| is_last || at.elapsed() >= PROGRESS_INTERVAL) {
                *last_shown = Some(Instant::now());
                reporter.update(|report| {
                    report.progress = Some(Progress { done_bytes, total_bytes, activity: text.clone() })
                });
            }
        })
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        *self.last_shown.lock().unwrap_or_else(PoisonError::into_inner) = None;
        self.reporter.update(|report| report.progress = None);
    }
}
