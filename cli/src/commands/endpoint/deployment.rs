//! `runyard online-deployment` and `runyard batch-deployment`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{Deployment, DeploymentName, Endpoint, ProvisioningState, deployment::Kind};
use runyard_spec::Definition;
use runyard_text as text;
use serde_json::Value;

use crate::{
    commands::{
        DONE, Exit,
        endpoint::{self, batch_invoke, rollout},
        job::results,
    },
    connect::Context,
    error::refused,
    load::{self, Overrides, Tags},
    output::{endpoint as shown, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Online {
    /// Create a deployment, and wait until it is ready. One that exists is made to match, a replica at a time
    Create(OnlineArguments),
    /// Change a deployment. With no file, what is not set stays as it is
    Update(OnlineArguments),
    #[command(flatten)]
    Common(Common),
    /// Print the end of a replica's log: the one that failed, or else the newest
    GetLogs {
        #[command(flatten)]
        deployment: Named,
        #[arg(short, long, default_value_t = 5000)]
        lines: u64,
        /// Accepted as in `az ml`. A replica has one log
        #[arg(short, long, hide = true)]
        container: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum Batch {
    /// Create a deployment. One that exists is made to match
    Create(BatchArguments),
    /// Change a deployment. With no file, what is not set stays as it is
    Update(BatchArguments),
    #[command(flatten)]
    Common(Common),
    /// List the runs that it has made, newest first
    ListJobs(Named),
}

#[derive(Subcommand)]
pub enum Common {
    /// Print a deployment
    Show(Named),
    /// List an endpoint's deployments
    List {
        #[arg(short, long, alias = "endpoint")]
        endpoint_name: String,
    },
    /// Delete a deployment that has no traffic
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// The deployment's name
    #[arg(short, long)]
    name: String,
    #[arg(short, long, alias = "endpoint")]
    endpoint_name: String,
    /// Accepted as in `az ml`. There is no prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

#[derive(Args)]
pub struct OnlineArguments {
    #[command(flatten)]
    description: Description,
    /// Give it all the endpoint's traffic once it is ready
    #[arg(long)]
    all_traffic: bool,
}

#[derive(Args)]
pub struct BatchArguments {
    #[command(flatten)]
    description: Description,
    /// Make it the endpoint's default
    #[arg(long)]
    set_default: bool,
}

#[derive(Args)]
struct Description {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
    #[arg(short, long, alias = "endpoint", required_unless_present = "file")]
    endpoint_name: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, hide = true)]
    skip_script_validation: bool,
}

impl Description {
    async fn load(
        &self,
        context: &Context,
        is_batch: bool,
        is_update: bool,
    ) -> anyhow::Result<Deployment> {
        let current = match (&self.file, &self.endpoint_name, &self.name) {
            (None, Some(endpoint_name), Some(name)) if is_update => {
                Some(get(context, endpoint_name, name, is_batch).await?)
            }
            _ => None,
        };
        let settings = current
            .as_ref()
            .map_or(Value::Null, shown::deployment_settings);
        let flags = [
            ("--name", "name", self.name.clone()),
            (
                "--endpoint-name",
                "endpoint_name",
                self.endpoint_name.clone(),
            ),
        ];
        let kind = if is_batch {
            runyard_spec::Kind::BatchDeployment
        } else {
            runyard_spec::Kind::OnlineDeployment
        };
        let document = self.overrides.load_over(
            &settings,
            self.file.as_deref(),
            &flags,
            &Tags::default(),
            kind,
        )?;
        load::require_waivers(context, &document).await?;
        let Definition::Deployment(new) = document.definition else {
            unreachable!("it was validated as a deployment")
        };
        Ok(match current {
            Some(current) => with_parts_of(current, *new),
            None => *new,
        })
    }
}

/// Carries over from `old` what its settings cannot express, unless `new` gives it.
fn with_parts_of(old: Deployment, mut new: Deployment) -> Deployment {
    if new.model.is_none() {
        new.model = old.model;
        new.model_name = old.model_name;
        new.model_folder = old.model_folder;
    }
    if new.scoring_script.is_empty() {
        new.scoring_script = old.scoring_script;
    }
    new.code = new.code.or(old.code);
    new.environment = new.environment.or(old.environment);
    if let (Some(new), Some(old)) = (&mut new.resources, old.resources) {
        if new.shm_size == 0 {
            new.shm_size = old.shm_size;
        }
        if new.gpu_memory == 0 {
            new.gpu_memory = old.gpu_memory;
        }
        if new.gpu_model.is_empty() {
            new.gpu_model = old.gpu_model;
        }
        new.docker = new.docker.take().or(old.docker);
    }
    if let (Some(Kind::Pipeline(new)), Some(Kind::Pipeline(old))) = (&mut new.kind, old.kind)
        && new.asset.is_none()
        && new.component.is_none()
    {
        new.asset = old.asset;
        new.component = old.component;
    }
    new
}

pub async fn run_online(context: &Context, command: Online) -> Exit {
    match command {
        Online::Create(arguments) => put_online(context, arguments, false).await,
        Online::Update(arguments) => put_online(context, arguments, true).await,
        Online::Common(command) => run_common(context, command, false).await,
        Online::GetLogs {
            deployment, lines, ..
        } => print_log(context, &deployment.endpoint_name, &deployment.name, lines).await,
    }
}

async fn put_online(context: &Context, arguments: OnlineArguments, is_update: bool) -> Exit {
    let new = arguments
        .description
        .load(context, false, is_update)
        .await?;
    let deployed = rollout::deploy(context, new, arguments.all_traffic).await?;
    if !is_update && !arguments.all_traffic {
        let Deployment { endpoint, name, .. } = &deployed;
        let command =
            format!("`runyard online-endpoint update -n {endpoint} --traffic {name}=100`");
        terminal::say(format!(
            "A new deployment has no traffic until it is given some, as by {command}."
        ));
    }
    print(context, &deployed)
}

async fn print_log(context: &Context, endpoint_name: &str, name: &str, lines: u64) -> Exit {
    let found = get(context, endpoint_name, name, false).await?;
    let ended = (!found.last_replica.is_empty()).then(|| found.last_replica.clone());
    let live = found.replicas.last().map(|replica| replica.name.clone());
    let run = if found.state() == ProvisioningState::Failed {
        ended
    } else {
        live.or(ended)
    };
    let Some(run) = run else {
        let hint = format!("see `runyard online-deployment show -e {endpoint_name} -n {name}`");
        return Err(refused(format!("{name} has had no replica"), hint));
    };
    if found.replicas.len() > 1 {
        terminal::say(format!(
            "This is the log of {run}. `runyard job logs -n REPLICA` prints another's."
        ));
    }
    results::logs(context, results::Logs::tail_of(run, lines)).await?;
    DONE
}

pub async fn run_batch(context: &Context, command: Batch) -> Exit {
    match command {
        Batch::Create(arguments) => put_batch(context, arguments, false).await,
        Batch::Update(arguments) => put_batch(context, arguments, true).await,
        Batch::Common(command) => run_common(context, command, true).await,
        Batch::ListJobs(named) => {
            batch_invoke::list_jobs(context, &named.endpoint_name, Some(&named.name)).await
        }
    }
}

async fn put_batch(context: &Context, arguments: BatchArguments, is_update: bool) -> Exit {
    let new = arguments.description.load(context, true, is_update).await?;
    let deployed = rollout::deploy(context, new, arguments.set_default).await?;
    print(context, &deployed)
}

async fn run_common(context: &Context, command: Common, is_batch: bool) -> Exit {
    match command {
        Common::Show(Named {
            name,
            endpoint_name,
            ..
        }) => print(
            context,
            &get(context, &endpoint_name, &name, is_batch).await?,
        ),
        Common::List { endpoint_name } => {
            let all = endpoint::get(context, &endpoint_name, is_batch)
                .await?
                .deployments;
            let columns = ["name", "provisioning_state", "compute", "reason"];
            let rows = all.iter().map(shown::deployment).collect();
            context.output.print_rows(rows, &columns)?;
            DONE
        }
        Common::Delete(Named {
            name,
            endpoint_name,
            ..
        }) => {
            get(context, &endpoint_name, &name, is_batch).await?;
            let request = DeploymentName {
                workspace: context.workspace.clone(),
                endpoint: endpoint_name,
                name: name.clone(),
            };
            context
                .connect()
                .await?
                .endpoints()
                .delete_deployment(request)
                .await?;
            terminal::step("Deleted", format!("deployment {name}"));
            DONE
        }
    }
}

pub async fn get(
    context: &Context,
    endpoint_name: &str,
    name: &str,
    is_batch: bool,
) -> anyhow::Result<Deployment> {
    let Endpoint { deployments, .. } = endpoint::get(context, endpoint_name, is_batch).await?;
    let hint = if deployments.is_empty() {
        "it has none".into()
    } else {
        format!(
            "it has {}",
            text::some_of(deployments.iter().map(|deployment| &deployment.name))
        )
    };
    deployments
        .into_iter()
        .find(|deployment| deployment.name == name)
        .ok_or_else(|| {
            runyard_proto::refusal::refuse(
                tonic::Code::NotFound,
                format!("{endpoint_name} has no deployment named {name}"),
                hint,
            )
            .into()
        })
}

fn print(context: &Context, deployment: &Deployment) -> Exit {
    context
        .output
        .print(shown::deployment(deployment), table::fields)
        .and(DONE)
}
