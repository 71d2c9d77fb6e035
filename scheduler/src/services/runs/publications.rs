//! What a run's outputs become when it completes: assets, and files of the built-in datastore.

use std::sync::Arc;

use runyard_planner::RunId;
use runyard_proto::{tree, *};
use runyard_store::{AttemptMetadata, Store, StoredRun};

use super::{
    places::{OutputPlaces, version_taken},
    reader::RunReader,
};
use crate::{
    error::Error,
    services::{
        references::{manifests::Manifests, resolve::kind_of},
        workspaces::require_fitting_paths,
    },
};

/// Published files are entered in the built-in datastore while the planner waits.
const MAX_PUBLISHED_FILES: usize = 20_000;

/// Plans what a run's outputs become in the commit that completes it.
pub(crate) struct Publications {
    pub store: Store,
    pub manifests: Arc<Manifests>,
    pub run_reader: Arc<RunReader>,
    pub places: Arc<OutputPlaces>,
}

impl Publications {
    /// An error that is not retryable says why the run must not complete.
    pub async fn plan_publications(&self, id: AttemptId) -> Result<(), Error> {
        let run = self.store.run(RunId(id.run)).await?;
        for (name, output) in self.run_reader.outputs_of(&run).await? {
            let is_file = output.r#type() == DataType::UriFile;
            if is_file && run.state.terms.nodes > 1 {
                self.require_one_writer(id, &name).await?;
            }
            if output.asset.is_some() || !output.built_in_path.is_empty() {
                self.plan_publication(&run, id, name, output).await?;
            }
        }
        Ok(())
    }

    async fn plan_publication(
        &self,
        run: &StoredRun,
        id: AttemptId,
        name: String,
        output: Output,
    ) -> Result<(), Error> {
        let workspace = &run.workspace;
        let is_file = output.r#type() == DataType::UriFile;
        let merges = output.merges();
        let located = match output.external.clone() {
            Some(external) => external.into(),
            None => {
                let manifest = self.run_reader.written_output(id, &name, is_file).await?;
                check_output(&name, &output, &manifest)?;
                self.places.check_place(workspace, &name, &output).await?;
                if manifest.files.is_empty() && !output.built_in_path.is_empty() && !merges {
                    self.places
                        .require_nothing_at(workspace, &name, &output.built_in_path)
                        .await?;
                }
                self.manifests.put(workspace, manifest).await?
            }
        };
        require_fitting_paths(
            &output.built_in_path,
            &located.manifest.clone().into_entries(),
        )?;

        let asset = asset_of(run, &name, &output, located.content);
        if let Some(asset) = &asset
            && !asset.version.is_empty()
        {
            self.places
                .require_free_version(workspace, &name, &output)
                .await?;
            let is_planned = self
                .store
                .is_version_planned(workspace, id.run, asset)
                .await?;
            if is_planned {
                let reference = AssetRef::new(&asset.name, &asset.version);
                return Err(version_taken(&name, &reference));
            }
        }

        let publication = runyard_store::Publication {
            output: name,
            asset,
            path: output.built_in_path,
            is_file,
            merges,
        };
        self.store.plan_publication(id, publication).await?;
        Ok(())
    }

    /// A folder can hold what each node wrote, but a file cannot.
    async fn require_one_writer(&self, id: AttemptId, name: &str) -> Result<(), Error> {
        let path = format!("named-outputs/{name}/{name}");
        let collision = self
            .store
            .note(id, AttemptMetadata::Collision, &path)
            .await?;
        match collision {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "its nodes wrote different files to the output {name}, which is one file. They are kept as {name} and {}; \
                 let only rank 0 write it",
                tree::with_word(name, "node-N")
            ))),
        }
    }

    /// For one rank of an attempt on several nodes.
    pub async fn publication_for(&self, of_rank: AttemptId) -> Result<Publication, Error> {
        let id = AttemptId::new(of_rank.run, of_rank.number);
        if !self.is_last_to_collect(id, of_rank.rank).await? {
            return Ok(Publication::default());
        }

        let own_rank = of_rank.rank.to_string().into_bytes();
        self.store
            .put_notes(
                id,
                vec![(AttemptMetadata::Publisher, String::new(), own_rank.clone())],
            )
            .await?;
        let publisher = self.store.note(id, AttemptMetadata::Publisher, "").await?;
        if publisher != Some(own_rank) {
            return Ok(Publication::default());
        }

        // Another rank may have been the one to be refused.
        self.plan_publications(id).await?;
        let mut publication = Publication {
            is_publisher: true,
            ..Publication::default()
        };
        let run = self.store.run(RunId(id.run)).await?;
        for (name, output) in run.job.outputs() {
            if output
                .external
                .as_ref()
                .is_some_and(|place| !place.url.is_empty())
            {
                let manifest = self.run_reader.written_output(id, name, false).await?;
                let located = self.manifests.put(&run.workspace, manifest).await?;
                publication
                    .manifests
                    .insert(name.clone(), located.content.manifest().into());
            }
        }
        Ok(publication)
    }

    /// Notes that the rank's outputs are stored. Of two ranks that come at once, at least one sees
    /// the other.
    pub async fn is_last_to_collect(&self, id: AttemptId, rank: u32) -> Result<bool, Error> {
        let run = self.store.run(RunId(id.run)).await?;
        let nodes = run.state.terms.nodes as usize;
        // Spark's later ranks are optional, and may never report.
        if nodes == 1 || run.layout().is_spark() {
            return Ok(rank == 0);
        }
        self.store
            .put_notes(
                id,
                vec![(AttemptMetadata::Collected, rank.to_string(), Vec::new())],
            )
            .await?;
        let labels = self.store.labels(id).await?;
        Ok(labels.notes(AttemptMetadata::Collected).count() == nodes)
    }
}

fn asset_of(run: &StoredRun, name: &str, output: &Output, content: Content) -> Option<Asset> {
    let wanted = output.asset.clone()?;
    let data = DataSpec {
        r#type: output.r#type,
        content: Some(content),
    };
    let is_model = kind_of(output) == AssetKind::Model;
    Some(Asset {
        spec: Some(if is_model {
            asset::Spec::Model(data)
        } else {
            asset::Spec::Data(data)
        }),
        source: format!("azureml://jobs/{}/outputs/{name}", run.state.name),
        run: run.state.name.to_string(),
        name: wanted.name,
        version: wanted.version,
        ..Asset::default()
    })
}

fn check_output(name: &str, output: &Output, manifest: &Manifest) -> Result<(), Error> {
    let max_files = if output.built_in_path.is_empty() {
        blob::MAX_FILES
    } else {
        MAX_PUBLISHED_FILES
    };
    if manifest.files.len() > max_files {
        return Err(Error::invalid(format!(
            "the output {name} has more than {max_files} files, so it is only kept with the run"
        )));
    }
    match &output.asset {
        Some(asset) if manifest.files.is_empty() => Err(Error::invalid(format!(
            "the output {name} holds no file, so it is not registered as {}; write to ${{{{outputs.{name}}}}}",
            asset.name
        ))),
        _ => Ok(()),
    }
}
