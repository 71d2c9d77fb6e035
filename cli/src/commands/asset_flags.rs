//! The flags that create each kind of asset.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::AssetKind;
use runyard_spec::Kind;

use crate::load::{Flag, path_flag};

pub trait KindFlags: Args {
    const KINDS: (Kind, AssetKind);
    /// The field that lists show beside the name.
    const COLUMN: &str;

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>>;
}

#[derive(Args)]
pub struct Environment {
    #[arg(short, long)]
    image: Option<String>,
    #[arg(short, long)]
    conda_file: Option<PathBuf>,
    /// A folder with a Dockerfile
    #[arg(short, long)]
    build_context: Option<PathBuf>,
    /// Within the build context [default: Dockerfile]
    #[arg(short, long)]
    dockerfile_path: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, hide = true)]
    datastore: Option<String>,
    #[arg(long, hide = true)]
    os_type: Option<String>,
}

impl KindFlags for Environment {
    const KINDS: (Kind, AssetKind) = (Kind::Environment, AssetKind::Environment);
    const COLUMN: &str = "image";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(vec![
            ("--image", "image", self.image.clone()),
            (
                "--conda-file",
                "conda_file",
                path_flag(self.conda_file.as_ref())?,
            ),
            (
                "--build-context",
                "build.path",
                path_flag(self.build_context.as_ref())?,
            ),
            (
                "--dockerfile-path",
                "build.dockerfile_path",
                self.dockerfile_path.clone(),
            ),
            ("--os-type", "os_type", self.os_type.clone()),
        ])
    }
}

#[derive(Args)]
pub struct Data {
    /// A local file or folder, or a URI
    #[arg(short, long)]
    path: Option<PathBuf>,
    /// uri_file, uri_folder or mltable [default: uri_folder]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    data_type: Option<String>,
    /// As in `az ml`, where it means something else for an environment
    #[arg(short = 'd', hide = true)]
    short_description: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, hide = true)]
    datastore: Option<String>,
    /// Accepted as in `az ml`. The file is checked all the same
    #[arg(long, hide = true)]
    skip_validation: bool,
}

impl KindFlags for Data {
    const KINDS: (Kind, AssetKind) = (Kind::Data, AssetKind::Data);
    const COLUMN: &str = "type";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(vec![
            ("--path", "path", path_flag(self.path.as_ref())?),
            ("--type", "type", self.data_type.clone()),
            ("-d", "description", self.short_description.clone()),
        ])
    }
}

#[derive(Args)]
pub struct Model {
    /// A local file or folder, or a URI such as runs:/NAME/model
    #[arg(short, long)]
    path: Option<PathBuf>,
    /// custom_model, mlflow_model or triton_model [default: custom_model]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    model_type: Option<String>,
    #[arg(short, long)]
    stage: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, hide = true)]
    datastore: Option<String>,
}

impl KindFlags for Model {
    const KINDS: (Kind, AssetKind) = (Kind::Model, AssetKind::Model);
    const COLUMN: &str = "type";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(vec![
            ("--path", "path", path_flag(self.path.as_ref())?),
            ("--type", "type", self.model_type.clone()),
            ("--stage", "stage", self.stage.clone()),
        ])
    }
}

#[derive(Args)]
pub struct Component {
    /// Accepted as in `az ml`. The file is checked all the same
    #[arg(long, hide = true)]
    skip_validation: bool,
}

impl KindFlags for Component {
    const KINDS: (Kind, AssetKind) = (Kind::Component, AssetKind::Component);
    const COLUMN: &str = "type";

    fn flags(&self) -> anyhow::Result<Vec<Flag<'static>>> {
        Ok(Vec::new())
    }
}
