//! `runyard token`.

use clap::Subcommand;
use runyard_proto::{
    CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Token, unix_millis,
};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    input,
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Make a token, and print it this once: as `login` for `runyard login`, and bare for MLflow and RUNYARD_TOKEN
    Create {
        /// [default: you]
        #[arg(long)]
        user: Option<String>,
        #[arg(long, value_name = "TIME", default_value = "90d", value_parser = input::seconds)]
        expires_in: u64,
        /// What it is for
        #[arg(long)]
        description: Option<String>,
    },
    /// List your tokens, or as an admin everybody's
    List {
        #[arg(long)]
        user: Option<String>,
    },
    /// End a token now
    Revoke {
        #[arg(long)]
        id: String,
    },
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let mut people = context.connect().await?.people();
    match command {
        Command::Create {
            user,
            expires_in,
            description,
        } => {
            let request = CreateTokenRequest {
                user: user.unwrap_or_default(),
                description: description.unwrap_or_default(),
                lifetime_seconds: expires_in,
            };
            let made = people.create_token(request).await?.into_inner();
            let mut shown = show(&made.token.unwrap_or_default());
            // A table would wrap the login and the token, which are to be copied.
            let text = format!(
                "{}\n\nFor `runyard login`:\n{}\n\nFor MLflow and RUNYARD_TOKEN:\n{}",
                table::fields(&shown),
                made.login,
                made.secret
            );
            shown["token"] = made.secret.into();
            shown["login"] = made.login.into();
            context.output.print(shown, |_| text)?;
        }
        Command::List { user } => {
            let tokens = people
                .list_tokens(ListTokensRequest {
                    user: user.unwrap_or_default(),
                })
                .await?
                .into_inner()
                .tokens;
            let shown = tokens.iter().map(show).collect();
            let columns = ["id", "user", "description", "expires_at", "expired"];
            context.output.print_rows(shown, &columns)?;
        }
        Command::Revoke { id } => {
            let notes = people
                .revoke_token(RevokeTokenRequest {
                    id: id.clone(),
                    signs_out: false,
                })
                .await?
                .into_inner()
                .notes;
            terminal::step("Revoked", format!("token {id}"));
            for note in &notes {
                terminal::warn(note);
            }
        }
    }
    DONE
}

fn show(token: &Token) -> Value {
    json!({
        "id": token.id,
        "user": token.user,
        "description": json::optional(&token.description),
        "made_with": token.made_with.first(),
        "created_at": json::time(token.created_at),
        "expires_at": json::time(token.expires_at),
        "expired": token.expires_at <= unix_millis(),
    })
}
