//! `runyard login` and `logout`.

use std::{fs, io::Write};

use anyhow::Context as _;
use clap::Args;
use runyard_client::Connection;
use runyard_proto::{JoinToken, Role, WhoAmIRequest};

use super::{DONE, Exit, configure, user};
use crate::{
    connect::{Context, parse_addresses, variable},
    error::bad_input,
    home::Home,
    input,
    output::table,
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// The scheduler, if you have a bare token and not the `login` of `runyard token create`. It asks for either
    #[arg(value_name = "ADDRESS")]
    server: Option<String>,
    /// With an address: its certificate's, from `runyard server status` [default: the system's roots decide]
    #[arg(long, requires = "server")]
    fingerprint: Option<String>,
}

pub async fn log_in(
    context: &Context,
    Arguments {
        server,
        fingerprint,
    }: Arguments,
) -> Exit {
    // Somebody will paste the login itself there.
    let given = match server.as_deref().and_then(JoinToken::from_text) {
        Some(login) => login,
        None => {
            let secret = input::read_secret("The login or token")?.trim().to_owned();
            match (
                JoinToken::from_text(&secret),
                server.as_deref().map(parse_addresses),
            ) {
                (Some(login), addresses) => JoinToken {
                    addresses: addresses.unwrap_or(login.addresses),
                    ..login
                },
                (None, Some(addresses)) => JoinToken {
                    addresses,
                    secret,
                    fingerprint: fingerprint.unwrap_or_default(),
                    ..JoinToken::default()
                },
                (None, None) => {
                    return Err(bad_input(
                        "that is not a whole login",
                        "copy `login` from `runyard token create`, or name the scheduler of a bare token",
                    ));
                }
            }
        }
    };
    let me = Connection::with_token(&given)?
        .people()
        .who_am_i(WhoAmIRequest {})
        .await?
        .into_inner();
    let home = Home::locate()?;
    home.create()?;
    let save = || {
        // Only its owner can read it.
        let mut file = tempfile::NamedTempFile::new_in(home.path())?;
        file.write_all(given.to_text().as_bytes())?;
        anyhow::Ok(file.persist(home.login_file())?)
    };
    save().with_context(|| format!("cannot write {}", home.login_file().display()))?;
    terminal::step(
        "Logged in",
        format!("as {} to {}", me.name, given.addresses[0]),
    );
    if variable("RUNYARD_SERVER")
        .or(variable("RUNYARD_TOKEN"))
        .is_some()
    {
        terminal::warn("RUNYARD_SERVER or RUNYARD_TOKEN is set, and comes first");
    }
    let in_use = Some(configure::default_workspace())
        .filter(|name| !name.is_empty())
        .unwrap_or("default".into());
    if let Some((other, _)) = me
        .roles
        .iter()
        .find(|(_, role)| **role != Role::Unspecified as i32)
        .filter(|_| !me.admin && !me.roles.contains_key(&in_use))
    {
        terminal::warn(format!(
            "you have no role in the workspace {in_use}; use `runyard configure --defaults workspace={other}`"
        ));
    }
    context
        .output
        .print(user::show(&me), table::fields)
        .and(DONE)
}

pub fn log_out() -> Exit {
    let file = Home::locate()?.login_file();
    match fs::remove_file(&file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            terminal::say("you were not logged in")
        }
        removed => {
            removed.with_context(|| format!("cannot remove {}", file.display()))?;
            terminal::step(
                "Logged out",
                "here; the token is good until it expires, or `runyard token revoke` ends it",
            );
        }
    }
    DONE
}
