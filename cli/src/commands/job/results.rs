//! Reading what a run has produced: its log, its metrics and the list of its files.

use std::{
    cell::{Cell, RefCell},
    io::{self, IsTerminal, Write},
};

use clap::Args;
use futures::TryStreamExt;
use runyard_client::Connection;
use runyard_proto::{
    FollowRunRequest, GetRunRequest, ListRunFilesRequest, LogPosition, LogStream, ReadLogRequest,
    ReadMetricsRequest, RunFile,
};
use runyard_text as text;
use serde_json::{Map, Value};

use crate::{
    connect::Context,
    follow::{self, Display},
    output::json,
    terminal,
};

#[derive(Args)]
pub struct NamedAttempt {
    /// The run's name
    #[arg(short, long)]
    pub name: String,
    /// [default: the last]
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    of: NamedAttempt,
    /// Go on until the run has ended
    #[arg(short, long)]
    follow: bool,
    /// Only this many lines from the end
    #[arg(long, value_name = "LINES")]
    tail: Option<u64>,
    /// Of a distributed job, the process whose output it is
    #[arg(long, default_value_t = 0)]
    rank: u32,
}

impl NamedAttempt {
    /// 0 stands for the last attempt, as in the API.
    pub fn number(&self) -> u32 {
        self.attempt.unwrap_or(0)
    }
}

pub async fn logs(context: &Context, arguments: Logs) -> anyhow::Result<()> {
    let Logs {
        of,
        follow,
        tail,
        rank,
    } = arguments;
    let log = LogPosition {
        run: of.name.clone(),
        attempt: of.number(),
        rank,
        stream: LogStream::User.into(),
        offset: 0,
    };
    let end = copy_log(context, log, tail, &mut io::stdout()).await?;
    if follow {
        let request = FollowRunRequest {
            name: of.name,
            skip_system_log: true,
            skip_build_log: true,
            first_attempt: end.attempt,
            resume: vec![end],
            rank,
            ..Default::default()
        };
        follow::follow(context, request, &Display::log_alone()).await?;
    } else if end.offset == 0 && io::stderr().is_terminal() {
        let request = GetRunRequest {
            workspace: context.workspace.clone(),
            name: of.name,
        };
        let run = context
            .connect()
            .await?
            .runs()
            .get_run(request)
            .await?
            .into_inner();
        terminal::say(format!(
            "The log is empty. {}",
            text::printable(&run.reason)
        ));
    }
    Ok(())
}

/// Returns where the log ends for now.
pub async fn copy_log(
    context: &Context,
    log: LogPosition,
    tail_lines: Option<u64>,
    to: &mut impl Write,
) -> anyhow::Result<LogPosition> {
    let to = RefCell::new(to);
    let end = RefCell::new(log);
    let has_begun = Cell::new(false);
    let copy_rest = async |connection: Connection| {
        let LogPosition {
            run: name,
            attempt,
            rank,
            stream,
            offset,
        } = end.borrow().clone();
        let tail_lines = if has_begun.get() { None } else { tail_lines };
        let request = ReadLogRequest {
            workspace: context.workspace.clone(),
            name,
            attempt,
            rank,
            stream,
            tail_lines,
            offset,
            ..Default::default()
        };
        let mut chunks = connection.runs().read_log(request).await?.into_inner();
        context.is_committed.set(true);
        while let Some(chunk) = chunks.message().await? {
            to.borrow_mut().write_all(&chunk.data)?;
            let start = chunk.position.unwrap_or_default();
            end.replace(LogPosition {
                offset: start.offset + chunk.data.len() as u64,
                ..start
            });
            has_begun.set(true);
        }
        Ok(())
    };
    context.retry(|| end.borrow().offset, copy_rest).await?;
    to.into_inner().flush()?;
    Ok(end.into_inner())
}

pub async fn metrics(
    context: &Context,
    name: &str,
    attempt: u32,
    system: bool,
) -> anyhow::Result<Value> {
    let request = ReadMetricsRequest {
        workspace: context.workspace.clone(),
        name: name.into(),
        attempt,
        system,
    };
    let mut pieces = context
        .connect()
        .await?
        .runs()
        .read_metrics(request)
        .await?
        .into_inner();
    let mut all = Map::new();
    while let Some(series) = pieces.message().await? {
        if let Value::Array(points) = all.entry(series.name).or_insert(Value::Array(Vec::new())) {
            points.extend(series.points.iter().map(json::point));
        }
    }
    Ok(all.into())
}

pub async fn stream_files(
    context: &Context,
    name: &str,
    attempt: u32,
) -> anyhow::Result<tonic::Streaming<RunFile>> {
    let request = ListRunFilesRequest {
        workspace: context.workspace.clone(),
        name: name.into(),
        attempt,
        whole_tree: true,
    };
    Ok(context
        .connect()
        .await?
        .runs()
        .list_run_files(request)
        .await?
        .into_inner())
}

pub async fn files(context: &Context, name: &str, attempt: u32) -> anyhow::Result<Vec<RunFile>> {
    Ok(stream_files(context, name, attempt)
        .await?
        .try_collect()
        .await?)
}

impl Logs {
    pub fn tail_of(name: String, lines: u64) -> Self {
        Self {
            of: NamedAttempt {
                name,
                attempt: None,
            },
            follow: false,
            tail: Some(lines),
            rank: 0,
        }
    }
}
