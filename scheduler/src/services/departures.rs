//! What follows when a user is disabled, or is no longer a member of a workspace.

use std::sync::Arc;

use runyard_proto::Role;
use runyard_store::Store;
use runyard_text as text;

use super::{
    endpoints::{Endpoints, keys::EndpointKeys},
    instances::Instances,
    workspaces::Workspaces,
};
use crate::{
    auth::users::Users, cluster::planner_handle::PlannerHandle, error::Error,
    services::instances::Switches,
};

/// Winds up what a former member leaves behind.
pub(crate) struct Departures {
    pub store: Store,
    pub planner: PlannerHandle,
    pub users: Arc<Users>,
    pub workspaces: Arc<Workspaces>,
    pub instances: Arc<Instances>,
    pub endpoints: Arc<Endpoints>,
    pub endpoint_keys: Arc<EndpointKeys>,
}

impl Departures {
    /// Returns what has become of the user's things, in one workspace or in all, as sentences.
    pub async fn withdraw_access(
        self: &Arc<Self>,
        user: &str,
        only: Option<&str>,
    ) -> Result<Vec<String>, Error> {
        // On a task of its own, so that a client that disconnects leaves nothing half done.
        let departures = self.clone();
        let mut notes = tokio::spawn(async move { departures.reconcile().await }).await??;
        let principal = self.users.principal(user);
        for workspace in self.store.workspaces(only).await? {
            if principal.role_in(&workspace.name) < Role::Member {
                notes.extend(
                    self.describe_remaining_resources(user, &workspace.name)
                        .await?,
                );
            }
        }
        Ok(notes)
    }

    /// Stops the instances of former members and releases their endpoints. It goes by the current
    /// roles, so it can be repeated.
    pub async fn reconcile(&self) -> Result<Vec<String>, Error> {
        let mut notes = Vec::new();
        let instances: Vec<_> = self.instances.all.lock().values().cloned().collect();
        for handle in instances {
            let record = handle.now();
            let name = record.name();
            let user = record.user();
            if !record.wanted_run.is_empty()
                && self.users.has_left(user, &record.instance.workspace)
            {
                let note =
                    format!("It was stopped, since {user} is no longer a member of its workspace.");
                self.instances
                    .change(&handle, |record| record.switch_off(note))
                    .await?;
                notes.push(format!(
                    "The instance {name} is being stopped. Its home folder is kept."
                ));
            }
        }

        let endpoints: Vec<_> = self.endpoints.all.lock().values().cloned().collect();
        for handle in endpoints {
            let endpoint = &handle.now().endpoint;
            let workspace = &handle.workspace;
            if !endpoint.owner.is_empty() && self.users.has_left(&endpoint.owner, workspace) {
                self.endpoints
                    .change(&handle, |record| {
                        record.endpoint.owner.clear();
                        Ok(())
                    })
                    .await?;
                notes.push(format!(
                    "The endpoint {} goes on, and now belongs to the workspace {workspace}.",
                    endpoint.name
                ));
            }
            notes.extend(
                self.endpoint_keys
                    .expire_keys_of_former_members(&handle)
                    .await?,
            );
        }
        Ok(notes)
    }

    async fn describe_remaining_resources(
        &self,
        user: &str,
        workspace: &str,
    ) -> Result<Vec<String>, Error> {
        let owner = user.to_owned();
        let workspace_name = workspace.to_owned();
        let runs = self.planner.read(move |planner| {
            let live = planner.live_runs().filter(|run| {
                run.terms.owner.as_str() == owner && run.terms.workspace == workspace_name
            });
            live.map(|run| run.name.to_string()).collect::<Vec<_>>()
        });
        let schedules = self.store.schedules(Some(workspace), None).await?;
        let schedules = schedules
            .into_iter()
            .filter(|(_, schedule)| schedule.owner == user)
            .map(|(_, schedule)| schedule.name)
            .collect();
        let secrets = self.store.secrets(workspace, None).await?;
        let secrets = secrets
            .into_iter()
            .filter(|(secret, _)| secret.owner == user)
            .map(|(secret, _)| secret.name)
            .collect();
        let datastores = self.workspaces.datastores(workspace).await?;
        let datastores = datastores
            .into_iter()
            .filter(|datastore| datastore.owner == user)
            .map(|datastore| datastore.name)
            .collect();

        let lists: [(&str, Vec<String>); 4] = [
            ("runs that go on", runs.await?),
            ("schedules that no longer run", schedules),
            (
                "secrets that stay shared until an admin deletes them",
                secrets,
            ),
            ("datastores", datastores),
        ];
        let sentence = |(what, names): (&str, Vec<String>)| {
            let named = &names[..names.len().min(20)];
            format!(
                "In {workspace}, {user} has {what}: {}.",
                text::and_more(named, names.len() - named.len())
            )
        };
        Ok(lists
            .into_iter()
            .filter(|(_, names)| !names.is_empty())
            .map(sentence)
            .collect())
    }
}
