//! Fixing what a job refers to, so that its run means the same whenever it starts.

use std::collections::BTreeMap;

use runyard_planner::{Constraints, ContentKey};
use runyard_proto::*;
use runyard_spec::uri::{self, Uri};
use tonic::{Code, Status};

use super::{
    content::require_type,
    locate::{Located, external_place},
};
use crate::{
    blobs::Pin,
    error::{OrUnavailable, invalid},
    leader::{Leader, submit::Origin},
    store::EnvironmentRecord,
};

/// An image's size is known only to the nodes. This weighs it against data.
const USUAL_IMAGE_BYTES: u64 = 2 << 30;
/// Less fits anywhere, and need not set a run apart from others in the queue.
const NEGLIGIBLE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Resolved {
    pub warnings: Vec<String>,
    /// Code that it names by `@latest` or a label, with the version that this means now.
    pub unpinned: Vec<(AssetKind, AssetRef)>,
    folders: Vec<String>,
    uses: BTreeMap<ContentKey, u64>,
    /// A node holds equal files once.
    bytes_by_blob: BTreeMap<u64, u64>,
    _pins: Vec<Pin>,
}

impl Resolved {
    fn add(&mut self, located: Located) -> Content {
        self.add_external(located.content.external());
        let files = || located.manifest.files.iter();
        self.bytes_by_blob
            .extend(files().map(|file| (blob::short(&file.hash), file.size)));
        if let bytes @ NEGLIGIBLE_BYTES.. = files().map(|file| file.size).sum() {
            self.uses.insert(key(located.content.manifest()), bytes);
        }
        if let Some(external) = located
            .content
            .external()
            .filter(|external| !external.url.is_empty())
        {
            self.uses.insert(key(&external.url), USUAL_IMAGE_BYTES);
        }
        self._pins.extend(located.pins);
        located.content
    }

    fn add_external(&mut self, external: Option<&External>) {
        self.folders.extend(
            external
                .map(|external| external.folder.clone())
                .filter(|folder| !folder.is_empty()),
        );
        self.folders.sort();
        self.folders.dedup();
    }

    pub fn needs(&self) -> Constraints {
        let disk =
            Some(self.bytes_by_blob.values().sum()).filter(|bytes| *bytes >= NEGLIGIBLE_BYTES);
        Constraints {
            folders: self.folders.clone(),
            disk: disk.unwrap_or(0),
            ..Constraints::default()
        }
    }

    /// A run's own outputs are among them, so that the node is known to have those for the runs that read them.
    pub fn uses(&self, run: &str, job: &JobSpec) -> Vec<(ContentKey, u64)> {
        let outputs = (!job.outputs().is_empty()).then(|| (outputs_key(run), 0));
        let image = job
            .environment()
            .map(|spec| (key(&spec.recipe_key()), USUAL_IMAGE_BYTES));
        self.uses
            .clone()
            .into_iter()
            .chain(image)
            .chain(outputs)
            .collect()
    }
}

fn generation_key(workspace: &str, spec: &EnvironmentSpec) -> String {
    EnvironmentSpec {
        generation: 0,
        ..spec.clone()
    }
    .build_key(workspace)
}

fn outputs_key(run: &str) -> ContentKey {
    key(&format!("the outputs of {run}"))
}

fn key(text: &str) -> ContentKey {
    blob::hash(text.as_bytes())[..16].into()
}

impl Leader {
    pub(crate) async fn resolve(
        &self,
        workspace: &str,
        job: &mut CommandJob,
        origin: Origin,
    ) -> Result<Resolved, Status> {
        let mut resolved = Resolved::default();
        if let Some(code) = &job.code {
            let (manifest, pins) = self.checked_manifest(code).await?;
            resolved.add(Located {
                content: code.clone(),
                manifest,
                pins,
                ..Located::default()
            });
        }
        let environment = job.environment.get_or_insert_default();
        let is_unpinned = origin == Origin::Client
            && environment
                .asset
                .as_ref()
                .is_some_and(|it| it.version.is_empty());
        resolved._pins.extend(match (origin, &environment.spec) {
            (Origin::Client, _) => self.resolve_environment(workspace, environment).await?,
            (Origin::Scheduler, Some(spec)) => self.check_environment(spec).await?,
            (Origin::Scheduler, None) => Vec::new(),
        });
        if is_unpinned {
            resolved.unpinned.extend(
                environment
                    .asset
                    .clone()
                    .map(|asset| (AssetKind::Environment, asset)),
            );
        }
        if origin == Origin::Client {
            self.supply_spark(workspace, job).await?;
        }
        self.resolve_inputs(workspace, &mut job.inputs, origin, &mut resolved)
            .await
            .map(|()| resolved)
    }

    /// Those that are still bound are passed over.
    pub(crate) async fn resolve_inputs(
        &self,
        workspace: &str,
        inputs: &mut BTreeMap<String, Input>,
        origin: Origin,
        resolved: &mut Resolved,
    ) -> Result<(), Status> {
        for input in inputs
            .values_mut()
            .filter_map(Input::data_mut)
            .filter(|input| input.binding.is_none())
            .collect::<Vec<_>>()
        {
            let content = input.content.take().unwrap_or_default();
            let located = match (origin, input.asset.clone(), content.external()) {
                (Origin::Client, Some(reference), _) => {
                    self.locate_asset(workspace, reference, input).await?
                }
                (Origin::Client, None, _) => {
                    self.locate(workspace, input.r#type(), &content).await?
                }
                (Origin::Scheduler, _, Some(external)) => external.clone().into(),
                // The earlier run may be deleted meanwhile, so all its files are pinned.
                (Origin::Scheduler, _, None) => {
                    self.locate("", DataType::UriFolder, &content).await?
                }
            };
            if origin == Origin::Client {
                input.source.clone_from(&located.source);
            }
            if let Ok(Uri::Run { name, .. }) = uri::parse(&input.source) {
                *resolved.uses.entry(outputs_key(&name)).or_default() += located
                    .manifest
                    .files
                    .iter()
                    .map(|file| file.size)
                    .sum::<u64>();
            }
            input.content = Some(resolved.add(located));
        }
        Ok(())
    }

    pub(crate) async fn resolve_environment(
        &self,
        workspace: &str,
        environment: &mut JobEnvironment,
    ) -> Result<Vec<Pin>, Status> {
        let mut pins = Vec::new();
        if let Some(reference) = &mut environment.asset {
            let asset = self
                .asset(workspace, AssetKind::Environment, reference)
                .await?;
            reference.version = asset.version;
            if let Some(asset::Spec::Environment(spec)) = asset.spec {
                environment.spec = Some(spec);
            }
        } else if let Some(spec) = &environment.spec {
            pins = self.check_environment(spec).await?;
        }
        if let Some(spec) = &mut environment.spec {
            spec.secrets_of = if spec.secrets.is_empty() {
                String::new()
            } else {
                workspace.into()
            };
            (spec.generation, spec.pinned_image) = (self.generation(workspace, spec).await?, None);
        }
        Ok(pins)
    }

    /// The one that the workspace's jobs get.
    pub(crate) async fn generation(
        &self,
        workspace: &str,
        spec: &EnvironmentSpec,
    ) -> Result<u32, Status> {
        Ok(self
            .store
            .fact(
                EnvironmentRecord::Generation,
                &generation_key(workspace, spec),
            )
            .await
            .or_unavailable()?
            .unwrap_or(0))
    }

    /// For the environment of a run that is stored, so that a submit which is refused or repeated changes nothing.
    pub(crate) async fn adopt_generation(
        &self,
        workspace: &str,
        spec: &EnvironmentSpec,
    ) -> Result<(), Status> {
        if self.generation(workspace, spec).await? < spec.generation {
            let key = generation_key(workspace, spec);
            self.store
                .put_fact(EnvironmentRecord::Generation, &key, &spec.generation)
                .await
                .or_unavailable()?;
        }
        Ok(())
    }

    /// As in Azure, `azureml:NAME` does not say whether it is data or a model. The input's type says where to look first.
    async fn locate_asset(
        &self,
        workspace: &str,
        reference: AssetRef,
        input: &mut DataInput,
    ) -> Result<Located, Status> {
        let [first, second] = match input.r#type().is_model() {
            true => [AssetKind::Model, AssetKind::Data],
            false => [AssetKind::Data, AssetKind::Model],
        };
        let asset = match self.asset(workspace, first, &reference).await {
            Err(status) if status.code() == Code::NotFound => {
                let found = self.asset(workspace, second, &reference).await;
                found.map_err(|other| {
                    if other.code() == Code::NotFound {
                        status
                    } else {
                        other
                    }
                })?
            }
            found => found?,
        };
        let data = asset.data().cloned().unwrap_or_default();
        if input.r#type() == DataType::Unspecified {
            input.r#type = data.r#type;
        }
        input.asset = Some(AssetRef {
            version: asset.version,
            ..reference
        });
        let located = self.stored(data.content.unwrap_or_default()).await?;
        located.content.external().map_or_else(
            || require_type(input.r#type(), &located.manifest),
            |_| Ok(()),
        )?;
        Ok(located)
    }

    pub(crate) async fn place_outputs(
        &self,
        (workspace, run): (&str, &str),
        outputs: impl Iterator<Item = (&String, &mut Output)>,
        resolved: &mut Resolved,
    ) -> Result<(), Status> {
        for (name, output) in outputs {
            (output.external, output.built_in_path) = (None, String::new());
            match Some(&output.path)
                .filter(|path| !path.is_empty())
                .map(|path| uri::for_output(path, run, name))
                .transpose()
                .map_err(invalid)?
            {
                Some(Uri::Bucket(url)) => {
                    output.external = Some(External {
                        url,
                        ..External::default()
                    })
                }
                Some(Uri::Datastore { name, path }) => {
                    match external_place(&self.datastore(workspace, &name).await?, &path) {
                        None => output.built_in_path = path,
                        external => output.external = external,
                    }
                }
                _ => {}
            }
            resolved.add_external(output.external.as_ref());
            self.require_free_version(workspace, name, output).await?;
            self.check_place(workspace, name, output).await?;
        }
        Ok(())
    }
}

pub(crate) fn kind_of(output: &Output) -> AssetKind {
    if output.r#type().is_model() {
        AssetKind::Model
    } else {
        AssetKind::Data
    }
}
