//! `runyard online-endpoint`.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use runyard_proto::{
    Credentials, EndpointName, MAX_MESSAGE_BYTES, RegenerateKeyRequest, ScoreRequest, text,
};
use serde_json::{Value, json};

use crate::{
    commands::{
        DONE, Exit,
        endpoint::{self, Common, Description, Named},
    },
    connect::Context,
    error::{bad_input, refused},
    output::table,
};

type Shares = BTreeMap<String, u32>;

#[derive(Subcommand)]
pub enum Command {
    /// Create an endpoint. One that exists is made to match
    Create(Description),
    /// Change an endpoint, or how its traffic is split
    Update {
        #[command(flatten)]
        description: Description,
        /// As in "blue=90 green=10". A deployment that is not named gets none
        #[arg(short = 'r', long, value_parser = shares)]
        traffic: Option<Shares>,
        /// As in "green=10". It gets copies of that share of the requests
        #[arg(long, value_parser = shares)]
        mirror_traffic: Option<Shares>,
    },
    #[command(flatten)]
    Common(Common),
    /// Send it one request, and print the answer
    Invoke(Invoke),
    /// Print its keys, or a token that lasts a day
    GetCredentials(Named),
    /// Replace one of its two keys, and print both. A new primary key also ends its tokens
    RegenerateKeys {
        #[command(flatten)]
        endpoint: Named,
        #[arg(long, default_value = "primary", value_parser = ["primary", "secondary"], ignore_case = true)]
        key_type: String,
    },
}

#[derive(Args)]
pub struct Invoke {
    /// The endpoint's name
    #[arg(short, long)]
    name: String,
    /// JSON. `-` is standard input
    #[arg(short, long)]
    request_file: Option<PathBuf>,
    /// [default: by its traffic]
    #[arg(short, long, alias = "deployment")]
    deployment_name: Option<String>,
}

fn shares(given: &str) -> Result<Shares, String> {
    let share = |pair: &str| {
        pair.split_once('=')
            .and_then(|(name, share)| Some((name.into(), share.parse().ok()?)))
    };
    let all: Option<Shares> = given
        .split([' ', ','])
        .filter(|pair| !pair.is_empty())
        .map(share)
        .collect();
    all.filter(|all| !all.is_empty())
        .ok_or("write it as in \"blue=90 green=10\"".into())
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let workspace = context.workspace.clone();
    let credentials = match command {
        Command::Create(it) => {
            return endpoint::put_and_print(context, it.load(context, false, false).await?).await;
        }
        Command::Update {
            description,
            traffic,
            mirror_traffic,
        } => {
            let mut changed = description.load(context, false, true).await?;
            changed.traffic = traffic.unwrap_or(changed.traffic);
            changed.mirror_traffic = mirror_traffic.unwrap_or(changed.mirror_traffic);
            return endpoint::put_and_print(context, changed).await;
        }
        Command::Common(command) => return endpoint::run_common(context, command, false).await,
        Command::Invoke(arguments) => return invoke(context, arguments).await,
        Command::GetCredentials(Named { name, .. }) => {
            context
                .connect()
                .await?
                .endpoints()
                .get_credentials(EndpointName { workspace, name })
                .await?
        }
        Command::RegenerateKeys {
            endpoint: Named { name, .. },
            key_type,
        } => {
            let request = RegenerateKeyRequest {
                workspace,
                name,
                secondary: key_type.eq_ignore_ascii_case("secondary"),
            };
            context
                .connect()
                .await?
                .endpoints()
                .regenerate_key(request)
                .await?
        }
    };
    // As `az ml` names them.
    let shown = match credentials.into_inner() {
        Credentials {
            token,
            expires_at: at @ 1..,
            ..
        } => {
            json!({"accessToken": token, "expiryTimeUtc": at / 1000, "tokenType": "Bearer"})
        }
        Credentials {
            primary_key,
            secondary_key,
            ..
        } => {
            json!({"primaryKey": primary_key, "secondaryKey": secondary_key})
        }
    };
    context.output.print(shown, table::fields).and(DONE)
}

fn read_request(file: &Path) -> anyhow::Result<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), MAX_MESSAGE_BYTES as u64 - 1024);
    let opened = std::fs::File::open(if file.as_os_str() == "-" {
        "/dev/stdin".as_ref()
    } else {
        file
    });
    opened
        .and_then(|opened| opened.take(most + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            bad_input(
                format!("cannot read {}: {error}", file.display()),
                "give a file of JSON",
            )
        })?;
    if bytes.len() as u64 > most {
        let message = format!("{} is larger than {}", file.display(), text::bytes(most));
        return Err(bad_input(
            message,
            "send it to the endpoint's `scoring_uri`, or use a batch endpoint",
        ));
    }
    // Windows' editors and PowerShell begin with a byte order mark, which JSON parsers refuse.
    let units = |read: fn([u8; 2]) -> u16| {
        bytes[2..]
            .as_chunks()
            .0
            .iter()
            .map(|pair| read(*pair))
            .collect::<Vec<_>>()
    };
    Ok(match &bytes[..] {
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.into(),
        [0xff, 0xfe, ..] => String::from_utf16_lossy(&units(u16::from_le_bytes)).into(),
        [0xfe, 0xff, ..] => String::from_utf16_lossy(&units(u16::from_be_bytes)).into(),
        _ => bytes,
    })
}

async fn invoke(
    context: &Context,
    Invoke {
        name,
        request_file,
        deployment_name,
    }: Invoke,
) -> Exit {
    let body = request_file
        .as_deref()
        .map_or(Ok(Vec::new()), read_request)?
        .into();
    let request = ScoreRequest {
        workspace: context.workspace.clone(),
        name: name.clone(),
        deployment: deployment_name.unwrap_or_default(),
        body,
    };
    let answer = context
        .connect()
        .await?
        .endpoints()
        .score(request)
        .await?
        .into_inner();
    let parsed = serde_json::from_slice::<Value>(&answer.body).ok();
    if answer.status >= 400 {
        let hint = match answer.status {
            404 | 429 | 503 => format!("see `runyard online-deployment list -e {name}`"),
            _ => {
                format!(
                    "its replicas' log may say more: `runyard online-deployment get-logs -e {name} -n DEPLOYMENT`"
                )
            }
        };
        let said = parsed
            .as_ref()
            .and_then(|it| it["message"].as_str())
            .map_or(String::from_utf8_lossy(&answer.body), Into::into);
        return Err(refused(
            format!(
                "the endpoint answered {}: {}",
                answer.status,
                text::shorten(said.trim(), 2000)
            ),
            hint,
        ));
    }
    match parsed {
        Some(value) => context
            .output
            .print(value, |value| text::printable(&value.to_string()))?,
        None if context.output.is_for_a_person() => {
            println!(
                "{}",
                text::printable(&String::from_utf8_lossy(&answer.body))
            )
        }
        None => std::io::stdout().write_all(&answer.body)?,
    }
    DONE
}
