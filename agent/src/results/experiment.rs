//! Letting a script call `set_experiment` in a job. Its client then refuses to start a run of any other experiment,
//! so for that one check it is told that the job's run is in the experiment that it has asked for.

use std::{fs, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files;

/// The experiment that the script last looked up. It is kept in a file, since the agent may be replaced between the
/// lookup and the check.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct AskedExperiment {
    #[serde(skip)]
    file: PathBuf,
    id: Value,
    name: Value,
    /// Lookups that no check has followed yet. A job may have several processes.
    unchecked: u32,
    has_started: bool,
}

impl AskedExperiment {
    pub fn load(file: PathBuf) -> Self {
        let kept = fs::read(&file)
            .ok()
            .and_then(|kept| serde_json::from_slice(&kept).ok());
        Self {
            file,
            ..kept.unwrap_or_default()
        }
    }

    fn save(&self) {
        if let Ok(state) = serde_json::to_vec(self) {
            let _ = files::write_atomically(&self.file, &state, 0o600);
        }
    }

    pub fn note_lookup(&mut self, experiment: &Value) {
        self.id = experiment["experiment_id"].clone();
        self.name = experiment["name"].clone();
        self.unchecked = self.unchecked.saturating_add(1);
        self.save();
    }

    /// The lookups were for something else, such as a search.
    pub fn forget_lookups(&mut self) {
        if std::mem::take(&mut self.unchecked) > 0 {
            self.save();
        }
    }

    /// The id to show in place of the run's own experiment's, if any.
    pub fn for_check(&mut self) -> Option<Value> {
        let is_due = !self.id.is_null() && (self.unchecked > 0 || !self.has_started);
        if self.unchecked > 0 {
            self.unchecked -= 1;
            self.save();
        }
        is_due.then(|| self.id.clone())
    }

    /// Returns the name of the experiment that was asked for, if the run is first started after that.
    pub fn note_start(&mut self) -> Option<Value> {
        let is_first_start = !self.id.is_null() && !self.has_started;
        self.has_started = true;
        if !self.id.is_null() {
            self.save();
        }
        is_first_start.then(|| self.name.clone())
    }
}
