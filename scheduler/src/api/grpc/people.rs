//! The `People` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response};

use super::{Reply, caller, reply, with_target};
use crate::services::{audit::AuditLog, tokens::Tokens, users::UserManagement};

pub(crate) struct PeopleApi {
    pub users: Arc<UserManagement>,
    pub tokens: Arc<Tokens>,
    pub audit_log: Arc<AuditLog>,
}

#[tonic::async_trait]
impl people_server::People for PeopleApi {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Reply<User> {
        let principal = caller::user(&request)?;
        Ok(Response::new(User::clone(&principal)))
    }

    async fn create_user(&self, request: Request<CreateUserRequest>) -> Reply<User> {
        reply(self.users.create(request.into_inner()).await)
    }

    async fn update_user(&self, request: Request<UpdateUserRequest>) -> Reply<User> {
        reply(self.users.update(request.into_inner()).await)
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let principal = caller::user(&request)?;
        Ok(Response::new(self.users.list(&principal)))
    }

    async fn set_role(&self, request: Request<SetRoleRequest>) -> Reply<SetRoleResponse> {
        reply(self.users.set_role(request.into_inner()).await)
    }

    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Reply<CreateTokenResponse> {
        let principal = caller::user(&request)?;
        let made = self.tokens.issue(&principal, request.into_inner()).await?;
        let target = made.token.as_ref().map(audit_target).unwrap_or_default();
        Ok(with_target(made, target))
    }

    async fn create_ticket(
        &self,
        request: Request<CreateTicketRequest>,
    ) -> Reply<CreateTicketResponse> {
        let principal = caller::user(&request)?;
        let token = caller::token(&request).unwrap_or_default();
        let ticket = self.tokens.issue_ticket(&principal, token)?;
        Ok(with_target(ticket, principal.name.clone()))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let principal = caller::user(&request)?;
        let tokens = self.tokens.list(&principal, request.into_inner());
        Ok(Response::new(tokens))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Reply<RevokeTokenResponse> {
        let principal = caller::user(&request)?;
        let (token, revoked) = self.tokens.revoke(&principal, request.into_inner()).await?;
        Ok(with_target(revoked, audit_target(&token)))
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        let principal = caller::user(&request)?;
        reply(self.audit_log.list(&principal, request.into_inner()).await)
    }
}

fn audit_target(token: &Token) -> String {
    format!("{} {}", token.user, token.id)
}
