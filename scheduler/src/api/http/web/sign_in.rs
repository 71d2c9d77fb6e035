//! From a ticket, a login or a bare token to the token that the page keeps.

use axum::{Json, extract::State, http::HeaderMap};
use runyard_proto::JoinToken;
use serde_json::{Value, json};

use super::{Page, Refusal};
use crate::{
    auth::{self, tickets::TICKET_PREFIX},
    error::Error,
};

/// The reply has an `id` if the token was made for the page, which then revokes it to sign out. It
/// is empty if the page is signed in as that user already, so that opening it again and again makes
/// no more tokens.
pub(super) async fn sign_in(
    State(Page { web, .. }): State<Page>,
    headers: HeaderMap,
    given: String,
) -> Result<Json<Value>, Refusal> {
    let given = given.trim();
    if !given.starts_with(TICKET_PREFIX) {
        let token = JoinToken::from_text(given).map_or(given.into(), |login| login.secret);
        web.authenticator.http_user(&auth::bearing(&token)).await?;
        return Ok(Json(json!({"token": token})));
    }
    let spent = || {
        Error::unauthenticated("this link has been used, or has expired")
            .with_hint("run `runyard ui` again")
    };
    let principal = web.tickets.redeem(&web.users, given)?.ok_or_else(spent)?;
    if web
        .authenticator
        .http_user(&headers)
        .await
        .is_ok_and(|present| present.name == principal.name)
    {
        return Ok(Json(json!({})));
    }

    let issued = web.tokens.issue_for_page(&principal).await?;
    let id = issued.token.map(|token| token.id);
    Ok(Json(json!({"token": issued.secret, "id": id})))
}
