//! What both kinds of endpoint have, and `runyard batch-endpoint`.

pub(super) mod batch_invoke;
pub(super) mod deployment;
pub(super) mod online_endpoint;
pub(super) mod rollout;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{Endpoint, EndpointName, ListEndpointsRequest, PutEndpointRequest};
use runyard_spec::{Definition, Kind};
use serde_json::Value;

use super::{DONE, Exit};
use crate::{
    connect::{Context, server_url},
    error::{is_not_found, refused},
    load::{self, Flag, Overrides, Tags},
    output::{endpoint, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Batch {
    /// Create an endpoint. One that exists is made to match
    Create(Description),
    /// Change an endpoint, as with --set defaults.deployment_name=NAME
    Update(Description),
    #[command(flatten)]
    Common(Common),
    /// Submit a deployment's job, and print its run
    Invoke(batch_invoke::Arguments),
    /// List the runs that it has made, newest first
    ListJobs(Named),
}

#[derive(Subcommand)]
pub enum Common {
    /// Print an endpoint
    Show(Named),
    /// List endpoints
    List,
    /// Delete an endpoint with its deployments
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// The endpoint's name
    #[arg(short, long)]
    pub name: String,
    /// Accepted as in `az ml`. There is no prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

#[derive(Args)]
pub struct Description {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
    /// key, aml_token or aad_token
    #[arg(long)]
    auth_mode: Option<String>,
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    tags: Tags,
    #[command(flatten)]
    overrides: Overrides,
}

impl Description {
    /// For an update, what is not given stays as it is, unless there is a file.
    pub async fn load(
        &self,
        context: &Context,
        is_batch: bool,
        is_update: bool,
    ) -> anyhow::Result<Endpoint> {
        let current = match &self.name {
            Some(name) if is_update => endpoint::settings(&get(context, name, is_batch).await?),
            _ => Value::Null,
        };
        let flags: [Flag; 3] = [
            ("--name", "name", self.name.clone()),
            ("--auth-mode", "auth_mode", self.auth_mode.clone()),
            ("--description", "description", self.description.clone()),
        ];
        let kind = if is_batch {
            Kind::BatchEndpoint
        } else {
            Kind::OnlineEndpoint
        };
        let document =
            self.overrides
                .load_over(&current, self.file.as_deref(), &flags, &self.tags, kind)?;
        load::require_waivers(context, &document).await?;
        match document.definition {
            Definition::Endpoint(endpoint) => Ok(*endpoint),
            _ => unreachable!("it was validated as an endpoint"),
        }
    }
}

pub async fn run_batch(context: &Context, command: Batch) -> Exit {
    let is_update = matches!(command, Batch::Update(_));
    match command {
        Batch::Create(description) | Batch::Update(description) => {
            let endpoint = description.load(context, true, is_update).await?;
            put_and_print(context, endpoint).await
        }
        Batch::Common(command) => run_common(context, command, true).await,
        Batch::Invoke(arguments) => batch_invoke::run(context, arguments).await,
        Batch::ListJobs(Named { name, .. }) => batch_invoke::list_jobs(context, &name, None).await,
    }
}

pub async fn run_common(context: &Context, command: Common, is_batch: bool) -> Exit {
    let workspace = context.workspace.clone();
    match command {
        Common::Show(Named { name, .. }) => {
            print(context, &get(context, &name, is_batch).await?).await
        }
        Common::List => {
            let all = context
                .connect()
                .await?
                .endpoints()
                .list_endpoints(ListEndpointsRequest { workspace })
                .await?;
            let all = all.into_inner().endpoints;
            let server = server_url(context).await?;
            let shown = all
                .iter()
                .filter(|found| found.is_batch == is_batch)
                .map(|found| endpoint::json(found, &server))
                .collect();
            let columns = if is_batch {
                ["name", "deployments", "defaults"]
            } else {
                ["name", "traffic", "scoring_uri"]
            };
            context.output.print_rows(shown, &columns)?;
            DONE
        }
        Common::Delete(Named { name, .. }) => {
            get(context, &name, is_batch).await?;
            context
                .connect()
                .await?
                .endpoints()
                .delete_endpoint(EndpointName {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Deleted", format!("endpoint {name}"));
            DONE
        }
    }
}

pub async fn get(context: &Context, name: &str, is_batch: bool) -> anyhow::Result<Endpoint> {
    let request = EndpointName {
        workspace: context.workspace.clone(),
        name: name.into(),
    };
    let found = context
        .connect()
        .await?
        .endpoints()
        .get_endpoint(request)
        .await?
        .into_inner();
    if found.is_batch != is_batch {
        return Err(refused(
            format!("{name} is another kind of endpoint"),
            format!("use `runyard {}`", found.noun()),
        ));
    }
    Ok(found)
}

pub async fn exists(context: &Context, endpoint: &Endpoint) -> anyhow::Result<bool> {
    match get(context, &endpoint.name, endpoint.is_batch).await {
        Err(error) if is_not_found(&error) => Ok(false),
        found => found.map(|_| true),
    }
}

pub async fn put(context: &Context, endpoint: Endpoint) -> anyhow::Result<Endpoint> {
    let request = PutEndpointRequest {
        workspace: context.workspace.clone(),
        endpoint: Some(endpoint),
    };
    Ok(context
        .connect()
        .await?
        .endpoints()
        .put_endpoint(request)
        .await?
        .into_inner())
}

pub fn without_deployments(endpoint: Endpoint) -> Endpoint {
    let Endpoint {
        name,
        description,
        tags,
        is_batch,
        auth_mode,
        compute,
        ..
    } = endpoint;
    Endpoint {
        name,
        description,
        tags,
        is_batch,
        auth_mode,
        compute,
        ..Endpoint::default()
    }
}

pub async fn put_and_print(context: &Context, mut endpoint: Endpoint) -> Exit {
    let bare = without_deployments(endpoint.clone());
    if bare != endpoint && !exists(context, &endpoint).await? {
        let noun = endpoint.noun();
        terminal::warn(format!(
            "it has no deployments yet; once it has, give them traffic with `runyard {noun} update`"
        ));
        endpoint = bare;
    }
    print(context, &put(context, endpoint).await?).await
}

async fn print(context: &Context, shown: &Endpoint) -> Exit {
    let shown = endpoint::json(shown, &server_url(context).await?);
    context.output.print(shown, table::fields)?;
    DONE
}
