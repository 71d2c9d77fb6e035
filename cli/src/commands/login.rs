//! `runyard login` and `logout`.

use std::{fs, io::Write};

use anyhow::Context as _;
use clap::Args;
use runyard_client::Connection;
use runyard_proto::{JoinToken, Role, User, WhoAmIRequest};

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

fn read_login(arguments: Arguments) -> anyhow::Result<JoinToken> {
    let Arguments {
        server,
        fingerprint,
    } = arguments;
    // Somebody will paste the login itself in place of the address.
    if let Some(login) = server.as_deref().and_then(JoinToken::from_text) {
        return Ok(login);
    }
    let secret = input::read_secret("The login or token")?.trim().to_owned();
    let addresses = server.as_deref().map(parse_addresses);
    match (JoinToken::from_text(&secret), addresses) {
        (Some(login), addresses) => Ok(JoinToken {
            addresses: addresses.unwrap_or(login.addresses),
            ..login
        }),
        (None, Some(addresses)) => Ok(JoinToken {
            addresses,
            secret,
            fingerprint: fingerprint.unwrap_or_default(),
            ..JoinToken::default()
        }),
        (None, None) => Err(bad_input(
            "that is not a whole login",
            "copy `login` from `runyard token create`, or name the scheduler of a bare token",
        )),
    }
}

fn save_login(home: &Home, login: &JoinToken) -> anyhow::Result<()> {
    // Only its owner can read a temporary file.
    let mut file = tempfile::NamedTempFile::new_in(home.path())?;
    file.write_all(login.to_text().as_bytes())?;
    file.persist(home.login_file())?;
    Ok(())
}

pub async fn log_in(context: &Context, arguments: Arguments) -> Exit {
    let login = read_login(arguments)?;
    let me = Connection::with_token(&login)?
        .people()
        .who_am_i(WhoAmIRequest {})
        .await?
        .into_inner();
    let home = Home::locate()?;
    home.create()?;
    save_login(&home, &login)
        .with_context(|| format!("cannot write {}", home.login_file().display()))?;
    terminal::step(
        "Logged in",
        format!("as {} to {}", me.name, login.addresses[0]),
    );

    if variable("RUNYARD_SERVER").is_some() || variable("RUNYARD_TOKEN").is_some() {
        terminal::warn("RUNYARD_SERVER or RUNYARD_TOKEN is set, and comes first");
    }
    warn_if_no_role(&me);
    context.output.print(user::show(&me), table::fields)?;
    DONE
}

fn warn_if_no_role(user: &User) {
    let mut in_use = configure::default_workspace();
    if in_use.is_empty() {
        in_use = "default".into();
    }
    if user.admin || user.roles.contains_key(&in_use) {
        return;
    }
    let has_role = |(_, role): &(&String, &i32)| **role != Role::Unspecified as i32;
    if let Some((other, _)) = user.roles.iter().find(has_role) {
        terminal::warn(format!(
            "you have no role in the workspace {in_use}; use `runyard configure --defaults workspace={other}`"
        ));
    }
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
