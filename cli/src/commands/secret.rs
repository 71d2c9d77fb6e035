//! `runyard secret`.

use clap::{Args, Subcommand};
use runyard_proto::{DeleteSecretRequest, ListSecretsRequest, Secret, SetSecretRequest};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    error::bad_input,
    input,
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Set a secret to what you type or pipe in. Jobs name it as ${{secrets.NAME}} under `environment_variables`
    Set(Named),
    /// Let others use a secret of yours. Whoever can use it can print it
    Share(Sharing),
    /// Take that back
    Unshare(Sharing),
    /// List secrets, without their values
    List,
    /// Delete a secret
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    #[arg(short, long)]
    name: String,
}

#[derive(Args)]
pub struct Sharing {
    #[arg(short, long)]
    name: String,
    /// Users, or '*' for every member of the workspace
    #[arg(long, value_name = "USER", num_args = 1.., required = true)]
    with: Vec<String>,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let secrets = async || anyhow::Ok(context.connect().await?.secrets());
    let workspace = context.workspace.clone();
    let request = match command {
        Command::Set(Named { name }) => {
            // The name may be a mistyped NAME=value, so the error does not repeat it.
            runyard_spec::names::secret(&name).map_err(|_| {
                bad_input(
                    "a secret's name is letters, digits and `_`",
                    "its value is typed or piped in",
                )
            })?;
            SetSecretRequest {
                name,
                value: Some(input::read_secret("The value")?),
                ..SetSecretRequest::default()
            }
        }
        Command::Share(Sharing { name, with }) => SetSecretRequest {
            name,
            add_users: with,
            ..SetSecretRequest::default()
        },
        Command::Unshare(Sharing { name, with }) => SetSecretRequest {
            name,
            remove_users: with,
            ..SetSecretRequest::default()
        },
        Command::List => {
            let request = ListSecretsRequest { workspace };
            let listed = secrets().await?.list_secrets(request).await?.into_inner();
            let shown = listed.secrets.iter().map(show).collect();
            let columns = ["name", "owner", "shared_with", "updated_at"];
            return context.output.print_rows(shown, &columns).and(DONE);
        }
        Command::Delete(Named { name }) => {
            secrets()
                .await?
                .delete_secret(DeleteSecretRequest {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Deleted", format!("secret {name}"));
            return DONE;
        }
    };
    let secret = secrets()
        .await?
        .set_secret(SetSecretRequest {
            workspace,
            ..request
        })
        .await?;
    context
        .output
        .print(show(secret.get_ref()), table::fields)
        .and(DONE)
}

fn show(secret: &Secret) -> Value {
    json!({
        "name": secret.name,
        "owner": secret.owner,
        "shared_with": secret.users,
        "updated_at": json::time(secret.updated_at),
    })
}
