//! `runyard compute join-token`.

use std::io::{IsTerminal, Write};

use clap::Args;
use runyard_proto::{CreateJoinTokenRequest, JoinToken, RevokeJoinTokensRequest};
use runyard_text as text;

use crate::{
    commands::{DONE, Exit},
    connect::{Context, configured_server},
    input, terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// The compute's name
    #[arg(short, long)]
    name: String,
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = input::seconds)]
    expires_in: u64,
    /// Print a line that, pasted on a machine, fetches Runyard and installs its agent
    #[arg(long)]
    line: bool,
    /// Revoke all the compute's join tokens, and print none. Machines that have joined stay
    #[arg(long, conflicts_with = "line")]
    revoke: bool,
}

/// The token is printed bare in every format, since it is passed on as it is.
pub async fn run(context: &Context, arguments: Arguments) -> Exit {
    let Arguments {
        name,
        expires_in,
        line,
        revoke,
    } = arguments;
    let mut computes = context.connect().await?.computes();
    if revoke {
        let count = computes
            .revoke_join_tokens(RevokeJoinTokensRequest {
                compute: name.clone(),
            })
            .await?
            .into_inner()
            .count;
        terminal::step(
            "Revoked",
            format!("{} of {name}", text::counted(count, "join token")),
        );
        return DONE;
    }

    let made = computes
        .create_join_token(CreateJoinTokenRequest {
            compute: name,
            lifetime_seconds: expires_in,
        })
        .await?
        .into_inner();
    let token = JoinToken::from_text(&made.token).unwrap_or_default();
    let command = install_command(&token, &made.public_key_pin);
    let printed = if line { command } else { made.token };
    writeln!(std::io::stdout(), "{printed}")?;

    if std::io::stdout().is_terminal() {
        let usage = if line {
            "Paste it on each machine."
        } else {
            "On each machine:  RUNYARD_JOIN=TOKEN runyard agent --install  (or see `--line`)."
        };
        terminal::say(format!(
            "{usage} It is good for {}.",
            text::seconds(expires_in)
        ));
    }
    if token.addresses.iter().all(|address| is_loopback(address)) {
        terminal::warn(
            "the scheduler listens on loopback, so only this machine can join. For others, run \
                 `runyard server stop --keep-nodes` and `runyard server --listen 0.0.0.0:7070`, and get a new token",
        );
    }
    DONE
}

fn is_loopback(address: &str) -> bool {
    ["://localhost:", "://127.", "://[::1]"]
        .iter()
        .any(|host| address.contains(host))
}

/// The line of shell that fetches Runyard and installs its agent.
fn install_command(token: &JoinToken, public_key_pin: &str) -> String {
    // An address that has worked from this machine is the likeliest to work from another.
    let configured = configured_server().unwrap_or_default();
    let address = configured
        .iter()
        .find(|address| !is_loopback(address))
        .or(token.addresses.first())
        .map_or("", String::as_str);
    let url = text::shell_word(&format!("{}/join.sh", address.trim_end_matches('/')));
    let secret = &token.secret;
    format!(
        "curl -fsSk --noproxy '*' --pinnedpubkey '{public_key_pin}' -H 'authorization: Bearer {secret}' {url} | sh"
    )
}
