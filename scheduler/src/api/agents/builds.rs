//! One build of a workspace's environment for all machines. The first to ask builds it. The others get its image, or at least
//! the versions that it installed.

use std::time::Duration;

use runyard_planner::{NodeName, RunId};
use runyard_proto::*;
use tonic::Status;

use crate::{
    auth::Caller,
    blobs::Access,
    error::{OrUnavailable, invalid},
    leader::{Leader, references::content::require_hashes},
    store::EnvironmentRecord,
};

/// The waiting agent then says for whom it waits, and asks again.
const MAX_WAIT: Duration = Duration::from_secs(3);

pub(in crate::api) fn prepared_key(
    workspace: &str,
    compute: &str,
    spec: &EnvironmentSpec,
) -> String {
    blob::hash(format!("{compute} {}", spec.build_key(workspace)).as_bytes())
}

fn built_key(workspace: &str, agents_key: &str) -> Result<String, Status> {
    require_hashes(&[agents_key.into()]).map(|()| format!("{workspace} {agents_key}"))
}

impl Leader {
    pub(in crate::api) async fn claim(
        &self,
        claimant: (NodeName, AttemptId),
        request: ClaimBuildRequest,
    ) -> Result<BuildClaim, Status> {
        let workspace = self
            .store
            .run(RunId(claimant.1.run))
            .await
            .or_unavailable()?
            .workspace;
        let key = built_key(&workspace, &request.key)?;
        let share = !request.image_key.is_empty()
            && (self.config.registry.is_some() || self.agents.has_several_machines());
        let mut built: Option<BuiltEnvironment> = self
            .store
            .fact(EnvironmentRecord::Built, &key)
            .await
            .or_unavailable()?;
        if let Some(built) = &mut built {
            let archives: Vec<_> = built
                .image
                .iter()
                .flat_map(|image| &image.archive)
                .map(|file| file.hash.clone())
                .collect();
            // Nothing refers to an archive, so it is kept only while it is asked for.
            let missing = self
                .blobs
                .missing(&Access::of_workspace(&workspace), archives, false)
                .await;
            let is_there = missing.or_unavailable()?.is_empty();
            built.image = built
                .image
                .take()
                .filter(|image| is_there && image.key == request.image_key);
        }
        if built
            .as_ref()
            .is_some_and(|built| built.image.is_some() || !share)
        {
            return Ok(BuildClaim {
                built,
                share,
                ..BuildClaim::default()
            });
        }
        let (node, builder) = {
            let mut builders = lock(&self.builders);
            builders.retain(|_, (node, id)| self.agents.holds(node, *id));
            builders.entry(key).or_insert(claimant.clone()).clone()
        };
        if builder == claimant.1 {
            return Ok(BuildClaim {
                built,
                share,
                ..BuildClaim::default()
            });
        }
        let mut changed = self.run_changed.subscribe(RunId(builder.run));
        if self.agents.holds(&node, builder) {
            let _ = tokio::time::timeout(MAX_WAIT, changed.woken()).await;
        }
        let name = self
            .store
            .run(RunId(builder.run))
            .await
            .or_unavailable()?
            .state
            .name;
        Ok(BuildClaim {
            builder: format!("{name} on {node}"),
            ..BuildClaim::default()
        })
    }

    pub(in crate::api) async fn note_build(
        &self,
        node: &Caller,
        workspace: &str,
        RecordBuildRequest { key, built, .. }: RecordBuildRequest,
    ) -> Result<(), Status> {
        let key = built_key(workspace, &key)?;
        let new = built.ok_or_else(|| invalid("the request has no build"))?;
        let archives: Vec<_> = new
            .image
            .iter()
            .flat_map(|image| &image.archive)
            .map(|it| it.hash.clone())
            .collect();
        self.bring_files(node, workspace, &archives).await?;
        let old: BuiltEnvironment = self
            .store
            .fact(EnvironmentRecord::Built, &key)
            .await
            .or_unavailable()?
            .unwrap_or_default();
        // A new leader knows of no claims, so two may have built at once.
        let image = new
            .image
            .filter(|_| old.packages.is_none() || old.packages == new.packages)
            .or(old.image);
        let built = BuiltEnvironment {
            packages: old.packages.or(new.packages),
            image,
        };
        self.store
            .put_fact(EnvironmentRecord::Built, &key, &built)
            .await
            .or_unavailable()
    }

    pub(in crate::api) async fn has_prepared(
        &self,
        user: &str,
        request: SubmitRunRequest,
    ) -> Result<bool, Status> {
        let (workspace, mut job) = (
            self.workspace(&request.workspace).await?,
            request.job.unwrap_or_default(),
        );
        let compute = self
            .compute_for(
                user,
                &job.compute,
                &job.command().cloned().unwrap_or_default(),
            )
            .await?;
        let environment = job
            .command_mut()
            .and_then(|command| command.environment.as_mut());
        self.resolve_environment(
            &workspace,
            environment.ok_or_else(|| invalid("the job has no environment"))?,
        )
        .await?;
        let Some(spec) = job.environment() else {
            return Ok(true);
        };
        Ok(self
            .store
            .fact(
                EnvironmentRecord::Prepared,
                &prepared_key(&workspace, &compute.name, spec),
            )
            .await
            .or_unavailable()?
            .unwrap_or(false))
    }
}
