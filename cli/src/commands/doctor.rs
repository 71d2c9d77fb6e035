//! `runyard doctor`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use runyard_agent::doctor::{self, Finding, Verdict};
use runyard_client::Connection;
use runyard_proto::JoinToken;
use serde_json::json;

use super::Exit;
use crate::{
    connect::{Context, find_scheduler},
    error::bad_input,
    home::Home,
    output::{json::optional, table},
};

#[derive(Args)]
pub struct Arguments {
    /// Check the way to the scheduler of this join token [default: the node's, or the one in use]
    #[arg(
        long,
        env = "RUNYARD_JOIN",
        hide_env_values = true,
        value_name = "TOKEN"
    )]
    join: Option<String>,
    /// A node's folder, or where one is to be [default: the home]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub async fn run(context: &Context, Arguments { join, dir }: Arguments) -> Exit {
    let folder = dir.map_or_else(
        || Home::locate().map(|home| home.path().into()),
        |dir| Ok(std::path::absolute(dir)?),
    )?;
    let connection = match (join, doctor::connection_of(&folder)?) {
        (Some(text), _) => {
            let token = JoinToken::from_text(&text)
                .ok_or_else(|| bad_input("that is not a join token", "copy it again, whole"))?;
            Some(Connection::with_token(&token)?)
        }
        (None, None) => find_scheduler().await?,
        (None, of_node) => of_node,
    };
    let mut findings = vec![
        doctor::docker().await,
        doctor::gpus(&[])?,
        doctor::disk(&folder),
    ];
    findings.extend(doctor::scheduler(connection.as_ref()).await);
    let show = |Finding {
                    check,
                    verdict,
                    detail,
                    remedy,
                }: &Finding| {
        let status = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => "failed",
        };
        json!({"check": check, "status": status, "detail": detail, "remedy": optional(remedy)})
    };
    context
        .output
        .print(findings.iter().map(show).collect(), |all| {
            table::rows(all, &["check", "status", "detail", "remedy"])
        })?;
    Ok(ExitCode::from(u8::from(
        findings
            .iter()
            .any(|finding| finding.verdict == Verdict::Failed),
    )))
}
