//! `runyard schedule`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use runyard_proto::{
    EnableScheduleRequest, ListSchedulesRequest, PutScheduleRequest, Schedule, ScheduleName,
    TriggerScheduleRequest,
};
use runyard_spec::{Definition, Kind};

use super::{DONE, Exit, job::print_run};
use crate::{
    connect::Context,
    load::{self, Overrides, Tags},
    output::{schedule, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Submit a job at set times. A schedule that exists is made to match
    #[command(alias = "update")]
    Create {
        #[arg(short, long)]
        file: PathBuf,
        #[arg(short, long)]
        name: Option<String>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Print a schedule, with its next time and its last run
    Show(Named),
    /// List schedules
    List,
    /// Let it fire again. The times in between are not made up for
    Enable(Named),
    /// Keep it from firing
    Disable(Named),
    /// Submit its job now
    Trigger(Named),
    /// Delete a schedule. Its runs stay
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    #[arg(short, long)]
    name: String,
    /// Accepted as in `az ml`. There is no prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let workspace = context.workspace.clone();
    let disable = matches!(command, Command::Disable(_));
    let schedules = async || anyhow::Ok(context.connect().await?.schedules());
    let shown = match command {
        Command::Create {
            file,
            name,
            overrides,
        } => create(context, &file, name, &overrides).await?,
        Command::Show(Named { name, .. }) => {
            let request = ScheduleName { workspace, name };
            schedules().await?.get_schedule(request).await?.into_inner()
        }
        Command::Enable(Named { name, .. }) | Command::Disable(Named { name, .. }) => {
            let request = EnableScheduleRequest {
                workspace,
                name,
                disable,
            };
            let changed = schedules().await?.enable_schedule(request).await?;
            changed.into_inner()
        }
        Command::List => {
            let mut list = context
                .output
                .list(&["name", "is_enabled", "next_at", "last_run"]);
            let all = schedules()
                .await?
                .list_schedules(ListSchedulesRequest { workspace })
                .await?
                .into_inner();
            for found in &all.schedules {
                list.push(schedule::json(found))?;
            }
            return list.finish().and(DONE);
        }
        Command::Trigger(Named { name, .. }) => {
            let request = TriggerScheduleRequest {
                workspace,
                name,
                idempotency_key: load::idempotency_key(),
            };
            let run = schedules().await?.trigger_schedule(request).await?;
            return print_run(context, run.get_ref()).and(DONE);
        }
        Command::Delete(Named { name, .. }) => {
            schedules()
                .await?
                .delete_schedule(ScheduleName {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Deleted", format!("schedule {name}"));
            return DONE;
        }
    };
    context
        .output
        .print(schedule::json(&shown), table::fields)
        .and(DONE)
}

async fn create(
    context: &Context,
    file: &Path,
    name: Option<String>,
    overrides: &Overrides,
) -> anyhow::Result<Schedule> {
    let flags = [("--name", "name", name)];
    let document = overrides.load(Some(file), &flags, &Tags::default(), Kind::Schedule)?;
    let document = load::complete(context, document).await?;
    let Definition::Schedule(schedule) = document.definition else {
        unreachable!("it was validated as a schedule")
    };
    put(context, *schedule).await
}

pub async fn put(context: &Context, mut schedule: Schedule) -> anyhow::Result<Schedule> {
    if let Some(job) = schedule.job.take() {
        schedule.job = load::prepare(context, job, &[]).await?.job;
    }
    let request = PutScheduleRequest {
        workspace: context.workspace.clone(),
        schedule: Some(schedule),
    };
    let schedule = context
        .connect()
        .await?
        .schedules()
        .put_schedule(request)
        .await?
        .into_inner();
    if schedule.next_at == 0 && !schedule.disabled {
        terminal::warn(format!(
            "{} has no time left at which to fire; look at its `end_time`",
            schedule.name
        ));
    }
    Ok(schedule)
}
