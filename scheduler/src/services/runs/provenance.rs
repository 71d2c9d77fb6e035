//! What a step's result depends on besides its job: its secrets, its compute, its image and outside
//! data.

use std::{collections::BTreeMap, sync::Arc};

use runyard_control::reuse::{self, Observations};
use runyard_planner::RunId;
use runyard_proto::*;
use runyard_store::{AttemptMetadata, Store, StoredRun, encryption::Keyring};

use crate::{cluster::parents::ParentRegistry, error::Error};

/// Parts of MLflow's routes whose answers change over time.
const REGISTRY_ROUTES: [&str; 4] = [
    "/registered-models/",
    "/model-versions/",
    "/runs/search",
    "/logged-models/search",
];

/// Records what a step's result depends on outside its job.
pub(crate) struct Provenance {
    pub store: Store,
    pub keyring: Keyring,
    pub parents: Arc<ParentRegistry>,
}

impl Provenance {
    /// What the scheduler itself knows of a command's surroundings.
    pub fn observe(
        &self,
        compute: &ComputeSpec,
        setting: &Setting,
        secrets: &BTreeMap<String, String>,
    ) -> Result<Observations, Error> {
        let mut observations = reuse::observe_compute(compute, setting);
        // Only a pod could list a volume's files, so they are a blind spot.
        for volume in compute
            .kubernetes
            .iter()
            .flat_map(|settings| &settings.volumes)
        {
            observations.insert(
                format!("the files in the volume {}", volume.claim),
                String::new(),
            );
        }
        for (name, value) in secrets {
            let digest = self.keyring.digest(value.as_bytes())?;
            observations.insert(format!("the secret {name}"), digest);
        }
        Ok(observations)
    }

    pub async fn record_observations(
        &self,
        id: AttemptId,
        observations: Observations,
    ) -> Result<(), Error> {
        let notes = observations
            .into_iter()
            .map(|(what, digest)| (AttemptMetadata::Observation, what, digest.into()));
        self.store.put_notes(id, notes.collect()).await?;
        Ok(())
    }

    pub async fn observations_of(&self, run: &StoredRun) -> Result<Observations, Error> {
        let labels = self.store.labels(run.last_attempt()).await?;
        let notes = labels.notes(AttemptMetadata::Observation);
        Ok(notes
            .map(|(what, digest)| (what.into(), String::from_utf8_lossy(digest).into()))
            .collect())
    }

    /// What a step reads from the registry is in none of its inputs, and what it writes there in
    /// none of its outputs.
    pub async fn note_registry_use(
        &self,
        run: &StoredRun,
        attempt: AttemptId,
        path: &str,
    ) -> Result<(), Error> {
        let route = path.split('?').next().unwrap_or_default();
        let uses_registry = REGISTRY_ROUTES.iter().any(|part| route.contains(part));
        if run.state.child_of.is_none() || !uses_registry {
            return Ok(());
        }

        let mut next = Some(attempt);
        while let Some(id) = next {
            let note = (AttemptMetadata::UsedRegistry, String::new(), Vec::new());
            self.store.put_notes(id, vec![note]).await?;
            next = self
                .parents
                .parent_of(RunId(id.run))
                .map(|parent| AttemptId::new(parent.0, 1));
        }
        Ok(())
    }
}
