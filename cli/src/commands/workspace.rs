//! `runyard workspace`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{GetWorkspaceRequest, ListWorkspacesRequest, PutWorkspaceRequest, Workspace};
use runyard_spec::{Definition, Kind};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::{Context, server_url},
    load::{self, Overrides, Tags},
    output::table,
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a workspace, from a file or from flags. One that exists is made to match
    #[command(alias = "update")]
    Create(Create),
    /// Print a workspace, with the address of its MLflow server
    Show(Named),
    /// List workspaces
    List,
    /// Delete a workspace that holds nothing
    Delete {
        #[arg(short, long)]
        name: String,
        /// Accepted as in `az ml`. There is no prompt
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Named {
    /// [default: the one in use]
    #[arg(short, long)]
    name: Option<String>,
}

#[derive(Args)]
pub struct Create {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
    #[arg(long)]
    display_name: Option<String>,
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    tags: Tags,
    #[command(flatten)]
    overrides: Overrides,
    /// Accepted as in `az ml`, and ignored
    #[arg(
        short,
        long,
        hide = true,
        aliases = ["storage-account", "key-vault", "application-insights", "container-registry", "image-build-compute"]
    )]
    location: Vec<String>,
    #[arg(long, hide = true)]
    public_network_access: Option<String>,
    #[arg(long, hide = true)]
    managed_network: Option<String>,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let workspaces = async || anyhow::Ok(context.connect().await?.workspaces());
    let workspace = match command {
        Command::Create(arguments) => {
            let request = PutWorkspaceRequest {
                workspace: Some(describe(context, arguments).await?),
            };
            workspaces().await?.put_workspace(request).await?
        }
        Command::Show(Named { name }) => {
            let request = GetWorkspaceRequest {
                name: name.unwrap_or(context.workspace.clone()),
            };
            workspaces().await?.get_workspace(request).await?
        }
        Command::List => {
            let request = ListWorkspacesRequest {};
            let listed = workspaces().await?.list_workspaces(request).await?;
            let url = server_url(context).await?;
            let shown = listed
                .get_ref()
                .workspaces
                .iter()
                .map(|workspace| show(workspace, &url))
                .collect();
            let columns = ["name", "description", "mlflow_tracking_uri"];
            return context.output.print_rows(shown, &columns).and(DONE);
        }
        Command::Delete { name, .. } => {
            workspaces()
                .await?
                .delete_workspace(GetWorkspaceRequest { name: name.clone() })
                .await?;
            terminal::step("Deleted", format!("workspace {name}"));
            return DONE;
        }
    };
    let shown = show(workspace.get_ref(), &server_url(context).await?);
    context.output.print(shown, table::fields).and(DONE)
}

async fn describe(context: &Context, arguments: Create) -> anyhow::Result<Workspace> {
    let flags = [
        ("--name", "name", arguments.name),
        ("--display-name", "display_name", arguments.display_name),
        ("--description", "description", arguments.description),
        (
            "--public-network-access",
            "public_network_access",
            arguments.public_network_access,
        ),
        (
            "--managed-network",
            "managed_network.isolation_mode",
            arguments.managed_network,
        ),
    ];
    let file = arguments.file.as_deref();
    let document = arguments
        .overrides
        .load(file, &flags, &arguments.tags, Kind::Workspace)?;
    load::require_waivers(context, &document).await?;
    let Definition::Workspace(workspace) = document.definition else {
        unreachable!("it was validated as a workspace")
    };
    Ok(workspace)
}

fn show(workspace: &Workspace, url: &str) -> Value {
    json!({
        "name": workspace.name,
        "display_name": if workspace.display_name.is_empty() { &workspace.name } else { &workspace.display_name },
        "description": crate::output::json::optional(&workspace.description),
        "tags": workspace.tags,
        "mlflow_tracking_uri": format!("{url}{}", workspace.mlflow_path),
        "studio_url": super::ui::page_url(url, &workspace.name),
    })
}
