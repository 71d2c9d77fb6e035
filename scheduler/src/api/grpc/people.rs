//! The `People` service.

use std::sync::Arc;

use runyard_proto::{people_server::People, *};
use runyard_spec::names;
use runyard_store::{Store, blobs::Blobs};
use tonic::{Request, Response};

use super::{Reply, with_target};
use crate::{
    api::grpc::caller,
    auth::{self, tickets::Tickets, users::Users},
    error::{Error, OrUnavailable},
    installation::Installation,
    services::{
        departures::Departures, endpoints::keys::EndpointKeys, schedules::Schedules,
        tokens::Tokens, workspaces::Workspaces,
    },
};

#[derive(Clone)]
pub(crate) struct PeopleApi {
    pub installation: Arc<Installation>,
    pub store: Store,
    pub blobs: Blobs,
    pub users: Arc<Users>,
    pub tickets: Arc<Tickets>,
    pub workspaces: Arc<Workspaces>,
    pub tokens: Arc<Tokens>,
    pub endpoint_keys: Arc<EndpointKeys>,
    pub departures: Arc<Departures>,
    pub schedules: Arc<Schedules>,
}

#[tonic::async_trait]
impl People for PeopleApi {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Reply<User> {
        Ok(Response::new(User::clone(&*caller::user(&request)?)))
    }

    async fn create_user(&self, request: Request<CreateUserRequest>) -> Reply<User> {
        let api = self.clone();
        let mut user = User {
            notes: Vec::new(),
            ..request.into_inner().user.unwrap_or_default()
        };
        names::user(&user.name).map_err(Error::invalid)?;
        if let Some(account) = &user.account {
            check_account(account)?;
        }

        let create = async move {
            if api.users.now().users.contains_key(&user.name) {
                let hint = "change it with `runyard user update` or `runyard user grant`";
                return Err(Error::already_exists(format!(
                    "there is already a user named {}",
                    user.name
                ))
                .with_hint(hint));
            }
            for (workspace, role) in std::mem::take(&mut user.roles) {
                user.roles
                    .insert(api.workspaces.resolve(&workspace).await?, role);
            }
            api.store.put_user(&user).await.or_unavailable()?;
            Ok(user)
        };
        Ok(Response::new(self.users.change(create).await?))
    }

    async fn update_user(&self, request: Request<UpdateUserRequest>) -> Reply<User> {
        let api = self.clone();
        let UpdateUserRequest {
            name,
            admin,
            disabled,
            account,
        } = request.into_inner();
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
            return Err(Error::failed_precondition(message)
                .with_hint("to revoke the token in its home, remove that file and start it again")
                .into());
        }

        let update = async move {
            let old = api.users.known_user(&name)?;
            let admin = admin.unwrap_or(old.admin);
            let disabled = disabled.unwrap_or(old.disabled);
            let user = User {
                admin,
                disabled,
                account: account.or(old.account),
                ..old
            };
            api.store.put_user(&user).await.or_unavailable()?;
            if disabled {
                api.schedules.disable_schedules_of(&name).await?;
            }
            Ok(user)
        };
        let mut user = self.users.change(update).await?;
        user.notes = self.departures.withdraw_access(&user.name, None).await?;
        Ok(Response::new(user))
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let principal = caller::user(&request)?;
        let shown = |name: &String| {
            let mut user = User::clone(&self.users.principal(name));
            user.roles
                .retain(|workspace, _| principal.role_in(workspace) >= Role::Viewer);
            user
        };
        Ok(Response::new(ListUsersResponse {
            users: self.users.now().users.keys().map(shown).collect(),
        }))
    }

    async fn set_role(&self, request: Request<SetRoleRequest>) -> Reply<SetRoleResponse> {
        let store = self.store.clone();
        let request = request.into_inner();
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let user = self.users.known_user(&request.user)?;
        let role_workspace = workspace.clone();
        let set = async move {
            store
                .set_role(&request.user, &role_workspace, request.role())
                .await
                .or_unavailable()
        };
        self.users.change(set).await?;
        self.blobs.forget_granted_folders();
        Ok(Response::new(SetRoleResponse {
            notes: self
                .departures
                .withdraw_access(&user.name, Some(&workspace))
                .await?,
        }))
    }

    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Reply<CreateTokenResponse> {
        let made = self
            .tokens
            .issue(&caller::user(&request)?, request.into_inner())
            .await?;
        let target = made
            .token
            .as_ref()
            .map(|token| format!("{} {}", token.user, token.id));
        Ok(with_target(made, target.unwrap_or_default()))
    }

    async fn create_ticket(
        &self,
        request: Request<CreateTicketRequest>,
    ) -> Reply<CreateTicketResponse> {
        let principal = caller::user(&request)?;
        let headers = request.metadata().clone().into_headers();
        if principal.service_account {
            principal.require_admin("make a token for a service account")?;
        }
        let ticket = self
            .tickets
            .issue(auth::presented(&headers).unwrap_or_default())?;
        Ok(with_target(
            CreateTicketResponse { ticket },
            principal.name.clone(),
        ))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let principal = caller::user(&request)?;
        let wanted = &request.get_ref().user;
        let is_listed = |token: &&Token| {
            (principal.admin || token.user == principal.name)
                && (wanted.is_empty() || token.user == *wanted)
        };
        let mut tokens: Vec<_> = self
            .users
            .now()
            .tokens
            .values()
            .filter(is_listed)
            .cloned()
            .collect();
        tokens.sort_by_key(|token| (token.user.clone(), token.created_at));
        Ok(Response::new(ListTokensResponse { tokens }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Reply<RevokeTokenResponse> {
        let principal = caller::user(&request)?;
        let directory = self.users.now();
        let found = directory.tokens.iter().find(|(_, token)| {
            token.id == request.get_ref().id && (principal.admin || token.user == principal.name)
        });
        // The id may be a secret that was given by mistake, so the message does not repeat it.
        let unknown = || {
            Error::not_found("no token of yours has that id").with_hint("see `runyard token list`")
        };
        let (_, token) = found.ok_or_else(unknown)?;

        let revoked = self.tokens.revoke_with_descendants(&token.id).await?;
        let others = revoked.iter().filter(|other| other.id != token.id);
        let mut notes: Vec<_> = others
            .map(|Token { id, user, .. }| {
                format!("The token {id} of {user} was made with it, and is revoked too.")
            })
            .collect();
        if !request.get_ref().signs_out {
            notes.extend(self.endpoint_keys.end_keys_read_with(&revoked).await?);
        }
        Ok(with_target(
            RevokeTokenResponse { notes },
            format!("{} {}", token.user, token.id),
        ))
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        let principal = caller::user(&request)?;
        let ListAuditRequest {
            workspace,
            user,
            before,
            page_size,
            all_workspaces,
        } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        let before = if before == 0 { i64::MAX } else { before };
        let limit = if page_size == 0 {
            100
        } else {
            page_size.min(1000)
        };
        // Changes to the server itself are listed under the empty workspace, and only admins see them.
        let workspaces = if !principal.admin {
            Some([workspace.as_str(), workspace.as_str()])
        } else if all_workspaces {
            None
        } else {
            Some([workspace.as_str(), ""])
        };
        let entries = self
            .store
            .audit_entries(workspaces, &text::printable(&user), before, limit)
            .await
            .or_unavailable()?;
        Ok(Response::new(ListAuditResponse { entries }))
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
