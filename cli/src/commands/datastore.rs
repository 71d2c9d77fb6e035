//! `runyard datastore`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{
    AddDatastoreFilesRequest, Content, ContentRole, Datastore, GetDatastoreRequest,
    ListDatastoresRequest, PutDatastoreRequest, blob, content::Location,
};
use runyard_spec::{Definition, Kind, uri::DEFAULT_DATASTORE};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    load::{self, Overrides, Tags, path_flag},
    output::{json::optional, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Name a bucket or a mounted folder, from a file or from flags. One that exists is made to match
    #[command(alias = "update")]
    Create(Create),
    /// Print a datastore, without its secrets
    Show(Named),
    /// List datastores
    List,
    /// Forget a datastore. Its data is not touched
    Delete(Named),
    /// Copy a file, or a folder's content, into the built-in datastore
    Upload {
        #[arg(short, long, default_value = DEFAULT_DATASTORE)]
        name: String,
        #[arg(short, long)]
        path: PathBuf,
        /// The folder within the datastore [default: its top]
        #[arg(short, long)]
        target_path: Option<String>,
        /// Replace files that are there with other content
        #[arg(long)]
        overwrite: bool,
    },
}

#[derive(Args)]
pub struct Named {
    #[arg(short, long)]
    name: String,
    /// Accepted as in `az ml`. There is no prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

#[derive(Args)]
pub struct Create {
    #[arg(short, long, required_unless_present = "path")]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
    /// A folder that the nodes mount
    #[arg(short, long)]
    path: Option<PathBuf>,
    /// folder, s3, azure_blob or azure_data_lake_gen2 [default: folder]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    datastore_type: Option<String>,
    #[command(flatten)]
    tags: Tags,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let (workspace, workspaces) = (context.workspace.clone(), async || {
        anyhow::Ok(context.connect().await?.workspaces())
    });
    match command {
        Command::Create(Create {
            file,
            name,
            path,
            datastore_type,
            tags,
            overrides,
        }) => {
            let of = datastore_type.or(file.is_none().then(|| "folder".into()));
            let flags = [
                ("--name", "name", name),
                ("--type", "type", of),
                ("--path", "path", path_flag(path.as_ref())?),
            ];
            let Definition::Datastore(datastore) = overrides
                .load(file.as_deref(), &flags, &tags, Kind::Datastore)?
                .definition
            else {
                unreachable!("it was validated as a datastore")
            };
            let request = PutDatastoreRequest {
                workspace,
                datastore: Some(datastore),
            };
            context.output.print(
                show(workspaces().await?.put_datastore(request).await?.get_ref()),
                table::fields,
            )?;
        }
        Command::Show(Named { name, .. }) => {
            let datastore = workspaces()
                .await?
                .get_datastore(GetDatastoreRequest { workspace, name })
                .await?;
            context
                .output
                .print(show(datastore.get_ref()), table::fields)?;
        }
        Command::List => {
            let all = workspaces()
                .await?
                .list_datastores(ListDatastoresRequest { workspace })
                .await?
                .into_inner()
                .datastores;
            context
                .output
                .print(all.iter().map(show).collect(), |all| {
                    table::rows(all, &["name", "type", "location"])
                })?;
        }
        Command::Delete(Named { name, .. }) => {
            workspaces()
                .await?
                .delete_datastore(GetDatastoreRequest {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Deleted", format!("datastore {name}"));
        }
        Command::Upload {
            name,
            path,
            target_path,
            overwrite,
        } => {
            let (mut content, path) = (
                Content {
                    location: path_flag(Some(&path))?.map(Location::LocalPath),
                },
                target_path.unwrap_or_default(),
            );
            load::upload(
                &context.connect().await?,
                vec![(ContentRole::Data, &mut content)],
            )
            .await?;
            let uri = blob::join(
                &format!("azureml://datastores/{name}/paths/"),
                path.trim_start_matches('/'),
            );
            workspaces()
                .await?
                .add_datastore_files(AddDatastoreFilesRequest {
                    workspace,
                    name,
                    path,
                    content: Some(content),
                    overwrite,
                })
                .await?;
            terminal::step("Uploaded", format!("to {uri}"));
        }
    }
    DONE
}

fn show(datastore: &Datastore) -> Value {
    json!({
        "name": datastore.name,
        "type": datastore.r#type().name(),
        "location": optional(&datastore.location),
        "endpoint": datastore.settings.get("endpoint"),
        "region": datastore.settings.get("region"),
        "credentials": datastore.credentials.keys().collect::<Vec<_>>(),
        "description": optional(&datastore.description),
        "tags": datastore.tags,
    })
}
