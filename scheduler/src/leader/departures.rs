//! What follows when a user is disabled, or is no longer a member of a workspace.

use runyard_proto::{Role, lock, text};
use tonic::Status;

use super::Leader;
use crate::{auth::principal_named, error::OrUnavailable};

impl Leader {
    /// Returns what has become of the user's things, in one workspace or in all, as sentences.
    pub(crate) async fn withdraw_access(
        &self,
        user: &str,
        only: Option<&str>,
    ) -> Result<Vec<String>, Status> {
        // On a task of its own, so that hanging up leaves nothing half done.
        let leader = self.clone();
        let mut notes = tokio::spawn(async move { leader.settle_departures().await })
            .await
            .or_unavailable()??;
        let principal = principal_named(self, user);
        for workspace in self.store.workspaces(only).await.or_unavailable()? {
            if principal.role_in(&workspace.name) < Role::Member {
                notes.extend(self.what_is_left(user, &workspace.name).await?);
            }
        }
        Ok(notes)
    }

    /// It goes by the roles as they are now, so it can be repeated.
    pub(crate) async fn settle_departures(&self) -> Result<Vec<String>, Status> {
        let mut notes = Vec::new();
        let instances: Vec<_> = lock(&self.instances.all).values().cloned().collect();
        for kept in instances {
            let record = kept.now();
            let (name, user) = (record.name(), record.user());
            if !record.wanted_run.is_empty() && self.has_left(user, &record.instance.workspace) {
                let note =
                    format!("It was stopped, since {user} is no longer a member of its workspace.");
                self.change_instance(&kept, |record| record.switch_off(note))
                    .await?;
                notes.push(format!(
                    "The instance {name} is being stopped. Its home folder is kept."
                ));
            }
        }
        let endpoints: Vec<_> = lock(&self.endpoints.all).values().cloned().collect();
        for kept in endpoints {
            let (endpoint, workspace) = (&kept.now().endpoint, &kept.workspace);
            if !endpoint.owner.is_empty() && self.has_left(&endpoint.owner, workspace) {
                self.change_endpoint(&kept, |record| {
                    Ok(std::mem::take(&mut record.endpoint.owner))
                })
                .await?;
                notes.push(format!(
                    "The endpoint {} goes on, and now belongs to the workspace {workspace}.",
                    endpoint.name
                ));
            }
            notes.extend(self.end_keys_of_leavers(&kept).await?);
        }
        Ok(notes)
    }

    pub(crate) fn has_left(&self, user: &str, workspace: &str) -> bool {
        principal_named(self, user).role_in(workspace) < Role::Member
    }

    async fn what_is_left(&self, user: &str, workspace: &str) -> Result<Vec<String>, Status> {
        let own = (user.to_owned(), workspace.to_owned());
        let runs = self.planner.read(move |planner| {
            let live = planner
                .live_runs()
                .filter(|run| run.terms.owner.as_str() == own.0 && run.terms.workspace == own.1);
            live.map(|run| run.name.to_string()).collect::<Vec<_>>()
        });
        let schedules = self
            .store
            .schedules(Some(workspace), None)
            .await
            .or_unavailable()?
            .into_iter();
        let secrets = self
            .store
            .secrets(workspace, None)
            .await
            .or_unavailable()?
            .into_iter();
        let datastores = self.datastores(workspace).await?.into_iter();
        let lists: [(&str, Vec<String>); 4] = [
            ("runs that go on", runs.await?),
            (
                "schedules that no longer run",
                schedules
                    .filter(|(_, it)| it.owner == user)
                    .map(|(_, it)| it.name)
                    .collect(),
            ),
            (
                "secrets that stay shared until an admin deletes them",
                secrets
                    .filter(|(it, _)| it.owner == user)
                    .map(|(it, _)| it.name)
                    .collect(),
            ),
            (
                "datastores",
                datastores
                    .filter(|it| it.owner == user)
                    .map(|it| it.name)
                    .collect(),
            ),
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
