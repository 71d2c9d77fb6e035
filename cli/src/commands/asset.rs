//! `runyard environment` and `runyard data`, which differ only in the flags that create one.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{ArchiveAssetRequest, AssetKind, AssetRef, GetAssetRequest, ListAssetsRequest};
use runyard_spec::{Definition, Kind};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    documents::{self, Flag, Overrides, path_flag},
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command<F: Args> {
    /// Register a version, from a file or from flags. The same content again changes nothing
    Create {
        #[arg(short, long)]
        file: Option<PathBuf>,
        #[arg(short, long, required_unless_present = "file")]
        name: Option<String>,
        /// [default: the next number]
        #[arg(short, long)]
        version: Option<String>,
        #[arg(short, long)]
        description: Option<String>,
        #[command(flatten)]
        flags: F,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Print a version [default: the latest]
    Show {
        #[command(flatten)]
        asset: Versioned,
        #[arg(short, long, value_parser = ["latest"], conflicts_with = "version")]
        label: Option<String>,
    },
    /// List the latest version of each, or every version of one
    List {
        #[arg(short, long)]
        name: Option<String>,
        #[arg(long)]
        include_archived: bool,
    },
    /// Hide a version, or all versions, from lists and from @latest
    Archive(Versioned),
    /// Undo archiving
    Restore(Versioned),
}

#[derive(Args)]
pub struct Versioned {
    #[arg(short, long)]
    name: String,
    #[arg(short, long)]
    version: Option<String>,
}

pub trait KindFlags: Args {
    const KINDS: (Kind, AssetKind);
    /// The field that lists show beside the name.
    const COLUMN: &str;

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>>;
}

#[derive(Args)]
pub struct EnvironmentFlags {
    #[arg(short, long)]
    image: Option<String>,
    #[arg(short, long)]
    conda_file: Option<PathBuf>,
    /// A folder with a Dockerfile
    #[arg(short, long)]
    build_context: Option<PathBuf>,
    /// Within the build context [default: Dockerfile]
    #[arg(long)]
    dockerfile_path: Option<String>,
}

impl KindFlags for EnvironmentFlags {
    const KINDS: (Kind, AssetKind) = (Kind::Environment, AssetKind::Environment);
    const COLUMN: &str = "image";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(vec![
            ("--image", "image", self.image.clone()),
            ("--conda-file", "conda_file", path_flag(self.conda_file.as_ref())?),
            ("--build-context", "build.path", path_flag(self.build_context.as_ref())?),
            ("--dockerfile-path", "build.dockerfile_path", self.dockerfile_path.clone()),
        ])
    }
}

#[derive(Args)]
pub struct DataFlags {
    /// A local file or folder
    #[arg(short, long)]
    path: Option<PathBuf>,
    /// uri_file, uri_folder or mltable [default: uri_folder]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    data_type: Option<String>,
}

impl KindFlags for DataFlags {
    const KINDS: (Kind, AssetKind) = (Kind::Data, AssetKind::Data);
    const COLUMN: &str = "type";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(vec![("--path", "path", path_flag(self.path.as_ref())?), ("--type", "type", self.data_type.clone())])
    }
}

pub async fn run<F: KindFlags>(context: &Context, command: Command<F>) -> Exit {
    let (workspace, kind) = (context.workspace.clone(), F::KINDS.1.into());
    let restore = matches!(command, Command::Restore(_));
    match command {
        Command::Create { file, name, version, description, flags, overrides } => {
            let common = vec![
                ("--name", "name", name),
                ("--version", "version", version),
                ("--description", "description", description),
            ];
            let document = overrides.load(file.as_deref(), &[common, flags.flags()?].concat(), F::KINDS.0)?;
            let Definition::Asset(asset) = document.definition else { unreachable!("it was validated as an asset") };
            let asset = documents::create_asset(context, *asset).await?.asset.unwrap_or_default();
            context.output.print(json::asset(&asset), table::fields)?;
        }
        Command::Show { asset: Versioned { name, version }, .. } => {
            let request = GetAssetRequest {
                workspace,
                kind,
                asset: Some(AssetRef { name, version: version.unwrap_or_default() }),
            };
            context.output.print(
                json::asset(context.connect().await?.assets().get_asset(request).await?.get_ref()),
                table::fields,
            )?;
        }
        Command::List { name, include_archived } => {
            let request = ListAssetsRequest { workspace, kind, name: name.unwrap_or_default(), include_archived };
            let assets = context.connect().await?.assets().list_assets(request).await?.into_inner().assets;
            context.output.print(assets.iter().map(json::asset).collect(), |all| {
                table::rows(all, &["name", "version", F::COLUMN, "created_at"])
            })?;
        }
        Command::Archive(Versioned { name, version }) | Command::Restore(Versioned { name, version }) => {
            let which =
                version.as_ref().map_or(format!("every version of {name}"), |version| format!("{name}:{version}"));
            let request = ArchiveAssetRequest { workspace, kind, name, version: version.unwrap_or_default(), restore };
            context.connect().await?.assets().archive_asset(request).await?;
            terminal::step(if restore { "Restored" } else { "Archived" }, which);
        }
    }
    DONE
}
