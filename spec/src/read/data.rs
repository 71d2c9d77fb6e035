//! Data and model files, and the `type` and `path` that they share with a job's inputs.

use std::path::Path;

use runyard_proto::{Asset, Content, DataSpec, DataType, asset, content::Location};

use super::fields::Fields;
use crate::{
    Paths,
    diagnostic::Result,
    grammar::{
        Context,
        keys::asset::{DATA, MODEL},
        reference::{self, Reference},
    },
    names,
    yaml::Node,
};

pub(crate) fn read_data(context: &mut Context, root: &Node) -> Result<Asset> {
    let fields = Fields::open(context, root, &DATA)?;
    let data_type = read_type(&fields, &DataType::ALL[..3])?.unwrap_or(DataType::UriFolder);
    let path = fields.require("path", "./data")?;
    let spec = read_spec(context, path, data_type)?;
    asset_of(&fields, asset::Spec::Data(spec))
}

pub(crate) fn read_model(context: &mut Context, root: &Node) -> Result<Asset> {
    let fields = Fields::open(context, root, &MODEL)?;
    let data_type = read_type(&fields, &DataType::ALL[3..])?.unwrap_or(DataType::CustomModel);
    // Azure's loader accepts a model with no `path`.
    let spec = match fields.require("path", "./model") {
        Ok(path) => read_spec(context, path, data_type)?,
        Err(missing) => {
            context.refuse_at_submit(missing);
            DataSpec {
                r#type: data_type.into(),
                content: None,
            }
        }
    };
    let folder_name = folder_name(&spec);
    Ok(Asset {
        stage: fields.text("stage")?,
        folder_name,
        ..asset_of(&fields, asset::Spec::Model(spec))?
    })
}

/// The name of a local folder, `.` for a local file, and empty for remote data.
pub(crate) fn folder_name(spec: &DataSpec) -> String {
    let Some(Content {
        location: Some(Location::LocalPath(path)),
    }) = &spec.content
    else {
        return String::new();
    };
    let path = Path::new(path);
    if path.is_file() {
        return ".".into();
    }
    // A link is known by its own name, but `.` and `..` by the folder's.
    let name = match path.file_name() {
        Some(name) => Some(name.to_owned()),
        None => path
            .canonicalize()
            .ok()
            .and_then(|full| full.file_name().map(ToOwned::to_owned)),
    };
    name.map_or(".".into(), |name| name.to_string_lossy().into())
}

pub(crate) fn read_spec(
    context: &mut Context,
    path: &Node,
    data_type: DataType,
) -> Result<DataSpec> {
    let content = match reference::read_data(context, path)? {
        Reference::Local(written) => Some(local_data(context, path, written, data_type)?),
        Reference::Uri(uri) => Some(Content::at_uri(uri)),
        Reference::Remote => None,
        Reference::Asset(_) => {
            context.refuse_at_submit(
                path.error("an asset cannot be another asset")
                    .with_hint("use a path or a URI"),
            );
            None
        }
    };
    Ok(DataSpec {
        r#type: data_type.into(),
        content,
    })
}

/// The keys that every asset has.
pub(crate) fn asset_of(fields: &Fields, spec: asset::Spec) -> Result<Asset> {
    Ok(Asset {
        name: reference::name(fields.require("name", "my-asset")?, names::asset)?,
        version: fields
            .read("version", |node| reference::name(node, names::version))?
            .unwrap_or_default(),
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        properties: fields.text_map("properties")?,
        spec: Some(spec),
        ..Asset::default()
    })
}

pub(crate) fn read_type(fields: &Fields, allowed: &[DataType]) -> Result<Option<DataType>> {
    let names: Vec<_> = allowed.iter().map(|data_type| data_type.name()).collect();
    let name = fields.read("type", |node| node.choice(&names))?;
    Ok(allowed
        .iter()
        .copied()
        .find(|data_type| Some(data_type.name()) == name))
}

pub(crate) fn local_data(
    context: &mut Context,
    node: &Node,
    written: &str,
    data_type: DataType,
) -> Result<Content> {
    let (content, path) = context.local_content(&node.span, written)?;
    if data_type == DataType::UriFile && path.is_dir() {
        let error = node.error(format!(
            "{} is a folder, but the type is uri_file",
            path.display()
        ));
        return Err(error.with_hint("use `type: uri_folder`, or name a file"));
    }
    let mark = match data_type {
        DataType::Mltable => "MLTable",
        DataType::MlflowModel => "MLmodel",
        _ => return Ok(content),
    };
    if context.paths == Paths::MustExist && !path.join(mark).is_file() {
        let warning = node.error(format!(
            "{} holds no file named {mark}, as an {} should",
            path.display(),
            data_type.name()
        ));
        context.warn(warning.with_hint("name the folder that has it"));
    }
    Ok(content)
}
