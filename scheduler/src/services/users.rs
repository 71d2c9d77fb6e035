//! Creating and changing users, and their roles.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::names;
use runyard_store::{Store, blobs::Blobs};

use crate::{
    auth::users::{Principal, Users},
    error::Error,
    installation::Installation,
    services::{departures::Departures, schedules::Schedules, workspaces::Workspaces},
};

pub(crate) struct UserManagement {
    pub installation: Arc<Installation>,
    pub store: Store,
    pub blobs: Blobs,
    pub users: Arc<Users>,
    pub workspaces: Arc<Workspaces>,
    pub departures: Arc<Departures>,
    pub schedules: Arc<Schedules>,
}

impl UserManagement {
    pub async fn create(self: &Arc<Self>, request: CreateUserRequest) -> Result<User, Error> {
        let service = self.clone();
        let mut user = User {
            notes: Vec::new(),
            ..request.user.unwrap_or_default()
        };
        names::user(&user.name).map_err(Error::invalid)?;
        if let Some(account) = &user.account {
            check_account(account)?;
        }

        let create = async move {
            if service.users.now().users.contains_key(&user.name) {
                let hint = "change it with `runyard user update` or `runyard user grant`";
                return Err(Error::already_exists(format!(
                    "there is already a user named {}",
                    user.name
                ))
                .with_hint(hint));
            }
            for (workspace, role) in std::mem::take(&mut user.roles) {
                user.roles
                    .insert(service.workspaces.resolve(&workspace).await?, role);
            }
            service.store.put_user(&user).await?;
            Ok(user)
        };
        self.users.change(create).await
    }

    pub async fn update(self: &Arc<Self>, request: UpdateUserRequest) -> Result<User, Error> {
        let service = self.clone();
        let UpdateUserRequest {
            name,
            admin,
            disabled,
            account,
        } = request;
        if let Some(account) = &account {
            check_account(account)?;
        }
        if (admin == Some(false) || disabled == Some(true))
            && self
                .installation
                .peers
                .borrow()
                .iter()
                .any(|peer| peer.user == name)
        {
            let message = format!("{name} runs the scheduler, and so is always an admin");
            return Err(Error::failed_precondition(message).with_hint(
                "to revoke the token in its home, remove that file and start it again",
            ));
        }

        let update = async move {
            let old = service.users.known_user(&name)?;
            let admin = admin.unwrap_or(old.admin);
            let disabled = disabled.unwrap_or(old.disabled);
            let user = User {
                admin,
                disabled,
                account: account.or(old.account),
                ..old
            };
            service.store.put_user(&user).await?;
            if disabled {
                service.schedules.disable_schedules_of(&name).await?;
            }
            Ok(user)
        };
        let mut user = self.users.change(update).await?;
        user.notes = self.departures.withdraw_access(&user.name, None).await?;
        Ok(user)
    }

    pub fn list(&self, principal: &Principal) -> ListUsersResponse {
        let shown = |name: &String| {
            let mut user = User::clone(&self.users.principal(name));
            user.roles
                .retain(|workspace, _| principal.role_in(workspace) >= Role::Viewer);
            user
        };
        let users = self.users.now().users.keys().map(shown).collect();
        ListUsersResponse { users }
    }

    pub async fn set_role(&self, request: SetRoleRequest) -> Result<SetRoleResponse, Error> {
        let store = self.store.clone();
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let user = self.users.known_user(&request.user)?;
        let role_workspace = workspace.clone();
        let set = async move {
            store
                .set_role(&request.user, &role_workspace, request.role())
                .await?;
            Ok(())
        };
        self.users.change(set).await?;
        self.blobs.forget_granted_folders();
        let notes = self
            .departures
            .withdraw_access(&user.name, Some(&workspace))
            .await?;
        Ok(SetRoleResponse { notes })
    }
}

fn check_account(UnixAccount { uid, gid, groups }: &UnixAccount) -> Result<(), Error> {
    let is_valid = groups.len() <= 1000
        && [uid, gid]
            .into_iter()
            .chain(groups)
            .all(|id| *id != u32::MAX);
    if !is_valid {
        return Err(Error::invalid(
            "an account has up to 1000 groups, and ids below 4294967295",
        ));
    }
    Ok(())
}
