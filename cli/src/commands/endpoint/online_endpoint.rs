//! `runyard online-endpoint`.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use runyard_proto::{
    Credentials, EndpointName, MAX_MESSAGE_BYTES, RegenerateKeyRequest, ScoreRequest,
};
use runyard_text as text;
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
        #[arg(
            long,
            default_value = "primary",
            value_parser = ["primary", "secondary"],
            ignore_case = true
        )]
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
        Command::Create(description) => {
            let new = description.load(context, false, false).await?;
            return endpoint::put_and_print(context, new).await;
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
    let shown = credentials_json(credentials.get_ref());
    context.output.print(shown, table::fields).and(DONE)
}

/// The fields are named as in `az ml`.
fn credentials_json(credentials: &Credentials) -> Value {
    if credentials.expires_at > 0 {
        json!({
            "accessToken": credentials.token,
            "expiryTimeUtc": credentials.expires_at / 1000,
            "tokenType": "Bearer",
        })
    } else {
        json!({"primaryKey": credentials.primary_key, "secondaryKey": credentials.secondary_key})
    }
}

fn read_request(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let max_bytes = MAX_MESSAGE_BYTES as u64 - 1024;
    let path = if file.as_os_str() == "-" {
        Path::new("/dev/stdin")
    } else {
        file
    };
    std::fs::File::open(path)
        .and_then(|opened| opened.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            bad_input(
                format!("cannot read {}: {error}", file.display()),
                "give a file of JSON",
            )
        })?;
    if bytes.len() as u64 > max_bytes {
        let message = format!(
            "{} is larger than {}",
            file.display(),
            text::bytes(max_bytes)
        );
        return Err(bad_input(
            message,
            "send it to the endpoint's `scoring_uri`, or use a batch endpoint",
        ));
    }
    Ok(without_byte_order_mark(bytes))
}

/// Windows' editors and PowerShell begin with a byte order mark, which JSON parsers refuse. Such a
/// file becomes UTF-8. Any other is sent as it is, since it need not be text.
fn without_byte_order_mark(bytes: Vec<u8>) -> Vec<u8> {
    match encoding_rs::Encoding::for_bom(&bytes) {
        Some((encoding, length)) if encoding == encoding_rs::UTF_8 => bytes[length..].into(),
        Some((encoding, _)) => encoding
            .decode_with_bom_removal(&bytes)
            .0
            .into_owned()
            .into(),
        None => bytes,
    }
}

async fn invoke(context: &Context, arguments: Invoke) -> Exit {
    let Invoke {
        name,
        request_file,
        deployment_name,
    } = arguments;
    let body = match request_file {
        Some(file) => read_request(&file)?,
        None => Vec::new(),
    };
    let request = ScoreRequest {
        workspace: context.workspace.clone(),
        name: name.clone(),
        deployment: deployment_name.unwrap_or_default(),
        body: body.into(),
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
        let json_message = parsed.as_ref().and_then(|body| body["message"].as_str());
        let message = json_message.map_or(String::from_utf8_lossy(&answer.body), Into::into);
        let message = text::shorten(message.trim(), 2000);
        return Err(refused(
            format!("the endpoint answered {}: {message}", answer.status),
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
