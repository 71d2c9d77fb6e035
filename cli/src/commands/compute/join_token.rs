//! `runyard compute join-token`.

use std::io::{IsTerminal, Write};

use clap::Args;
use runyard_proto::{CreateJoinTokenRequest, JoinToken, RevokeJoinTokensRequest, text};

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

/// It prints bare in every format, since that is passed on as it is.
pub async fn run(
    context: &Context,
    Arguments {
        name,
        expires_in,
        line,
        revoke,
    }: Arguments,
) -> Exit {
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
    let JoinToken {
        addresses, secret, ..
    } = JoinToken::from_text(&made.token).unwrap_or_default();
    let is_loopback = |address: &String| {
        ["://localhost:", "://127.", "://[::1]"]
            .iter()
            .any(|it| address.contains(it))
    };
    // The one that has worked from here is the likeliest to work from there.
    let address = configured_server()
        .into_iter()
        .flatten()
        .find(|it| !is_loopback(it))
        .or(addresses.first().cloned())
        .unwrap_or_default();
    let url = text::shell_word(&format!("{}/join.sh", address.trim_end_matches('/')));
    let pasted = format!(
        "curl -fsSk --noproxy '*' --pinnedpubkey '{}' -H 'authorization: Bearer {secret}' {url} | sh",
        made.public_key_pin
    );
    writeln!(
        std::io::stdout(),
        "{}",
        if line { pasted } else { made.token }
    )?;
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
    if addresses.iter().all(is_loopback) {
        terminal::warn(
            "the scheduler listens on loopback, so only this machine can join. For others, run \
                 `runyard server stop --keep-nodes` and `runyard server --listen 0.0.0.0:7070`, and get a new token",
        );
    }
    DONE
}
