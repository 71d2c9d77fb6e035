//! Who may change what through MLflow. A job acts for its owner, with fewer rights.

use axum::http::StatusCode;
use runyard_planner::RunKind;
use runyard_proto::{AssetKind, AssetRef, AuditEntry, Role};
use runyard_spec::uri::{self, Uri};
use runyard_store::StoredRun;
use serde_json::Value;

use super::{Call, Result};
use crate::error::ErrorKind;

impl Call<'_> {
    pub(super) fn is_read(&self, noun: &str, verb: &str) -> bool {
        // A logged model's id stands where others have their verb.
        let is_search = verb == "search" && (noun != "logged-models" || self.method == "POST");
        self.method == "GET"
            || is_search
            || (noun, verb) == ("registered-models", "get-latest-versions")
    }

    pub(super) fn require_member(&self) -> Result<()> {
        Ok(self.user.require(Role::Member, self.workspace)?)
    }

    pub(super) fn require_own(&self, owner: &str, what: &str) -> Result<()> {
        self.require_member()?;
        Ok(self.user.require_own(self.workspace, owner, what)?)
    }

    /// For a registered model or a logged one, as it is stored.
    pub(super) fn require_own_record(&self, record: &Value, what: &str) -> Result<()> {
        self.require_own(record["owner"].as_str().unwrap_or_default(), what)
    }

    /// An empty version means all.
    pub(super) async fn require_own_versions(&self, name: &str, version: &str) -> Result<()> {
        let asset = AssetRef::new(name, version);
        self.tracking
            .assets
            .require_own_asset(self.user, self.workspace, AssetKind::Model, &asset)
            .await?;
        Ok(())
    }

    /// A job writes to the runs under its own root run, to the runs whose outputs it reads, and to
    /// runs that MLflow clients have made.
    pub(super) fn require_writable(&self, run: &StoredRun) -> Result<()> {
        let name = run.state.name.as_str();
        let Some(job) = self.job else {
            return self.require_own(&run.owner, &format!("the run {name}"));
        };
        let mut sources = job
            .job
            .inputs()
            .values()
            .filter_map(|input| uri::parse(&input.data()?.source).ok());
        let is_input =
            sources.any(|uri| matches!(uri, Uri::Run { name: source, .. } if source == name));
        if run.owner == job.owner
            && (run.root() == job.root() || run.state.kind == RunKind::Mlflow || is_input)
        {
            return self.require_member();
        }
        let hint = "a job can write to its own run, to its parent's family, and to its owner's runs that are its inputs or that MLflow made";
        Err(crate::error::Error::permission_denied(format!(
            "the job {} cannot change the run {name}",
            job.state.name
        ))
        .with_hint(hint)
        .into())
    }

    /// Audits deletions, restores and changes to the registry. What training logs would flood the
    /// audit list.
    pub(super) async fn audit(&self, route: &str, error: Option<&runyard_mlflow::Error>) {
        let (noun, verb) = route.split_once('/').unwrap_or((route, ""));
        let is_notable = ["registered-models", "model-versions"].contains(&noun)
            || ["delete", "restore"].contains(&verb);
        let is_delete = self.method == "DELETE";
        let is_audited = is_delete || (is_notable && !self.is_read(noun, verb));
        if !is_audited {
            return;
        }

        let method = if is_delete { "DELETE " } else { "" };
        let target: Vec<_> = [
            "name",
            "version",
            "alias",
            "stage",
            "run_id",
            "experiment_id",
        ]
        .into_iter()
        .map(|key| self.arguments.text(key))
        .filter(|text| !text.is_empty())
        .collect();
        let entry = AuditEntry {
            user: self.user.name.clone(),
            action: format!("mlflow {method}{route}"),
            workspace: self.workspace.into(),
            target: target.join(" "),
            ..AuditEntry::default()
        };
        let failure = error.map(|error| match error.0 {
            StatusCode::FORBIDDEN => ErrorKind::PermissionDenied,
            _ => ErrorKind::Internal,
        });
        self.tracking.audit_log.add(entry, failure).await;
    }
}
