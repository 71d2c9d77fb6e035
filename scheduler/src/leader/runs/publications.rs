//! What a run's outputs become when it completes: assets, and files of the built-in datastore.

use runyard_planner::RunId;
use runyard_proto::*;
use tonic::Status;

use crate::{
    error::{OrUnavailable, invalid},
    leader::{Leader, references::resolve::kind_of, workspaces::require_fitting_paths},
    store::{Publication, Tree},
};

/// They are entered in the built-in datastore while the planner waits.
const MOST_PUBLISHED_FILES: usize = 20_000;

impl Leader {
    pub(crate) async fn plan_publications(&self, id: AttemptId) -> Result<(), Status> {
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let outputs = self.outputs_of(&run).await?;
        for (name, output) in outputs.into_iter().filter(|(_, it)| it.asset.is_some() || !it.built_in_path.is_empty()) {
            let is_file = output.r#type() == DataType::UriFile;
            let located = match output.external.clone() {
                Some(external) => external.into(),
                None => {
                    let files =
                        self.store.files_at(Tree::Run { id, output: &name }, if is_file { &name } else { "" }).await;
                    self.keep_manifest(Manifest { files: files.or_unavailable()?, ..Manifest::default() }).await?
                }
            };
            if output.external.is_none() {
                check_output(&name, &output, &located.manifest)?;
            }
            require_fitting_paths(&output.built_in_path, &located.manifest.files)?;
            let data = DataSpec { r#type: output.r#type, content: Some(located.content) };
            let asset = output.asset.clone().map(|AssetRef { name: asset, version, .. }| Asset {
                spec: Some(if kind_of(&output) == AssetKind::Model {
                    asset::Spec::Model(data)
                } else {
                    asset::Spec::Data(data)
                }),
                source: format!("azureml://jobs/{}/outputs/{name}", run.state.name),
                run: run.state.name.to_string(),
                name: asset,
                version,
                ..Asset::default()
            });
            let publication = Publication { output: name, asset, path: output.built_in_path, is_file };
            self.store.plan_publication(id, publication).await.or_unavailable()?;
        }
        Ok(())
    }
}

fn check_output(name: &str, output: &Output, manifest: &Manifest) -> Result<(), Status> {
    let most = if output.built_in_path.is_empty() { blob::MAX_FILES } else { MOST_PUBLISHED_FILES };
    match &manifest.files[..] {
        files if output.r#type() == DataType::UriFile && !matches!(files, [file] if file.path == name) => {
            Err(invalid(format!("the output {name} is a uri_file, but the command wrote no file at its path")))
        }
        files if files.len() > most => {
            Err(invalid(format!("the output {name} has more than {most} files, so it is only kept with the run")))
        }
        _ => Ok(()),
    }
}
