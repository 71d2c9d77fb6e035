//! `runyard environment`, `data`, `model` and `component`, which differ only in the flags that create one.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{
    ArchiveAssetRequest, Asset, AssetRef, GetAssetRequest, ListAssetsRequest, UpdateAssetRequest,
};
use runyard_spec::Definition;

use super::{DONE, Exit, asset_flags::KindFlags, job::download};
use crate::{
    connect::Context,
    error::{bad_input, refused},
    load::{self, Overrides, Tags},
    output::{asset as json, table},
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
        #[arg(long)]
        description: Option<String>,
        #[command(flatten)]
        flags: F,
        #[command(flatten)]
        tags: Tags,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Print a version [default: the latest]
    Show(VersionSelector),
    /// List the latest version of each, or every version of one
    List {
        #[arg(short, long)]
        name: Option<String>,
        #[arg(long)]
        include_archived: bool,
        #[arg(long)]
        archived_only: bool,
        #[arg(short = 'r', long, value_name = "COUNT")]
        max_results: Option<usize>,
    },
    /// Change a version's labels, description, tags or stage [default: the latest]
    Update(Update),
    /// Hide a version, or all versions, from lists and from @latest
    Archive(VersionSelector),
    /// Undo archiving
    Restore(VersionSelector),
}

#[derive(Subcommand)]
pub enum WithFiles<F: Args> {
    #[command(flatten)]
    Common(Command<F>),
    /// Download a version's files [default: the latest]
    Download {
        #[command(flatten)]
        asset: VersionSelector,
        /// Gets a folder with the asset's name
        #[arg(short = 'p', long, default_value = ".", value_name = "DIR")]
        download_path: PathBuf,
        /// Replace its folder whole, if that holds other files
        #[arg(long)]
        overwrite: bool,
    },
}

#[derive(Args)]
pub struct VersionSelector {
    #[arg(short, long)]
    name: String,
    #[arg(short, long)]
    version: Option<String>,
    /// `latest`, or one that `update` has given
    #[arg(short, long, conflicts_with = "version")]
    label: Option<String>,
}

#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    asset: VersionSelector,
    /// Lets jobs name this version as NAME@LABEL. It is taken from any other version
    #[arg(long, value_name = "LABEL", num_args = 1..)]
    add_label: Vec<String>,
    #[arg(long, value_name = "LABEL", num_args = 1..)]
    remove_label: Vec<String>,
    /// description=TEXT, stage=NAME or tags.KEY=VALUE
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    set: Vec<String>,
    /// tags.KEY
    #[arg(long, value_name = "KEY", num_args = 1..)]
    remove: Vec<String>,
    #[arg(short, long)]
    stage: Option<String>,
}

impl VersionSelector {
    fn reference(self) -> AssetRef {
        let label = self
            .label
            .filter(|label| label != "latest")
            .unwrap_or_default();
        AssetRef {
            name: self.name,
            version: self.version.unwrap_or_default(),
            label,
            ..AssetRef::default()
        }
    }

    async fn get<F: KindFlags>(self, context: &Context) -> anyhow::Result<Asset> {
        let request = GetAssetRequest {
            workspace: context.workspace.clone(),
            kind: F::KINDS.1.into(),
            asset: Some(self.reference()),
        };
        Ok(context
            .connect()
            .await?
            .assets()
            .get_asset(request)
            .await?
            .into_inner())
    }
}

pub async fn run<F: KindFlags>(context: &Context, command: Command<F>) -> Exit {
    let workspace = context.workspace.clone();
    let kind = F::KINDS.1.into();

    let asset = match command {
        Command::Create {
            file,
            name,
            version,
            description,
            flags,
            tags,
            overrides,
        } => {
            let common = vec![
                ("--name", "name", name),
                ("--version", "version", version),
                ("--description", "description", description),
            ];
            let flags = [common, flags.flags()?].concat();
            let document = overrides.load(file.as_deref(), &flags, &tags, F::KINDS.0)?;
            let Definition::Asset(asset) = document.definition else {
                unreachable!("it was validated as an asset")
            };
            let created = load::create_asset(context, *asset).await?;
            created.asset.unwrap_or_default()
        }
        Command::Show(selector) => selector.get::<F>(context).await?,
        Command::Update(update) => {
            let request = UpdateAssetRequest {
                workspace,
                kind,
                ..update.into_request()?
            };
            context
                .connect()
                .await?
                .assets()
                .update_asset(request)
                .await?
                .into_inner()
        }
        Command::List {
            name,
            include_archived,
            archived_only,
            max_results,
        } => {
            let request = ListAssetsRequest {
                workspace,
                kind,
                name: name.unwrap_or_default(),
                include_archived: include_archived || archived_only,
            };
            return list::<F>(context, request, archived_only, max_results).await;
        }
        Command::Archive(selector) => return archive::<F>(context, selector, false).await,
        Command::Restore(selector) => return archive::<F>(context, selector, true).await,
    };
    context
        .output
        .print(json::asset(&asset), table::fields)
        .and(DONE)
}

async fn list<F: KindFlags>(
    context: &Context,
    request: ListAssetsRequest,
    archived_only: bool,
    max_results: Option<usize>,
) -> Exit {
    let mut client = context.connect().await?.assets();
    let assets = client.list_assets(request).await?.into_inner().assets;
    let shown = assets
        .iter()
        .filter(|asset| asset.archived || !archived_only)
        .take(max_results.unwrap_or(usize::MAX))
        .map(json::asset)
        .collect();
    let columns = ["name", "version", "labels", F::COLUMN, "created_at"];
    context.output.print_rows(shown, &columns)?;
    DONE
}

async fn archive<F: KindFlags>(
    context: &Context,
    selector: VersionSelector,
    restore: bool,
) -> Exit {
    let name = selector.name.clone();
    let version = if selector.label.is_some() {
        Some(selector.get::<F>(context).await?.version)
    } else {
        selector.version
    };
    let described = match &version {
        Some(version) => format!("{name}:{version}"),
        None => format!("every version of {name}"),
    };
    let request = ArchiveAssetRequest {
        workspace: context.workspace.clone(),
        kind: F::KINDS.1.into(),
        name,
        version: version.unwrap_or_default(),
        restore,
    };
    let mut assets = context.connect().await?.assets();
    assets.archive_asset(request).await?;
    terminal::step(if restore { "Restored" } else { "Archived" }, described);
    DONE
}

pub async fn run_with_files<F: KindFlags>(context: &Context, command: WithFiles<F>) -> Exit {
    let (asset, folder, overwrite) = match command {
        WithFiles::Common(command) => return run(context, command).await,
        WithFiles::Download {
            asset,
            download_path,
            overwrite,
        } => (asset.get::<F>(context).await?, download_path, overwrite),
    };
    let content = asset
        .data()
        .and_then(|data| data.content.clone())
        .unwrap_or_default();
    if let Some(external) = content.external() {
        let message = format!(
            "{}:{} is at {}, and not kept by the scheduler",
            asset.name,
            asset.version,
            external.shown()
        );
        return Err(refused(message, "copy it from there"));
    }
    download::manifest(context, content.manifest(), &folder, &asset.name, overwrite)
        .await
        .and(DONE)
}

impl Update {
    fn into_request(self) -> anyhow::Result<UpdateAssetRequest> {
        let mut request = UpdateAssetRequest {
            asset: Some(self.asset.reference()),
            add_labels: self.add_label,
            remove_labels: self.remove_label,
            stage: self.stage,
            ..UpdateAssetRequest::default()
        };
        for assignment in &self.set {
            let Some((key, value)) = assignment.split_once('=') else {
                return Err(bad_input(
                    format!("`{assignment}` has no `=`"),
                    "write it as in `--set tags.team=vision`",
                ));
            };
            match key {
                "description" => request.description = Some(value.into()),
                "stage" => request.stage = Some(value.into()),
                _ => {
                    request.set_tags.insert(tag_name(key)?, value.into());
                }
            }
        }
        for key in &self.remove {
            request.remove_tags.push(tag_name(key)?);
        }
        Ok(request)
    }
}

fn tag_name(key: &str) -> anyhow::Result<String> {
    match key.strip_prefix("tags.") {
        Some(name) => Ok(name.into()),
        None => Err(bad_input(
            format!("`{key}` cannot be changed"),
            "description, stage and tags.KEY can; other changes need a new version",
        )),
    }
}
