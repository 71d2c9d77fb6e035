//! `runyard doctor`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use runyard_agent::doctor::{self, Finding, Verdict};
use runyard_client::Connection;
use runyard_proto::JoinToken;
use serde_json::{Value, json};

use super::Exit;
use crate::{
    connect::{Context, find_scheduler},
    error::bad_input,
    home::Home,
    output::json::optional,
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
    let folder = match dir {
        Some(dir) => std::path::absolute(dir)?,
        None => Home::locate()?.path().into(),
    };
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

    let shown = findings.iter().map(show).collect();
    context
        .output
        .print_rows(shown, &["check", "status", "detail", "remedy"])?;
    let has_failed = findings
        .iter()
        .any(|finding| finding.verdict == Verdict::Failed);
    Ok(ExitCode::from(u8::from(has_failed)))
}

fn show(finding: &Finding) -> Value {
    let status = match finding.verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "failed",
    };
    json!({
        "check": finding.check,
        "status": status,
        "detail": finding.detail,
        "remedy": optional(finding.remedy),
    })
}
