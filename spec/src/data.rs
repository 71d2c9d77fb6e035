//! Data files, and the `type` and `path` that they share with a job's inputs.

use runyard_proto::{Asset, Content, DataSpec, DataType, asset};

use crate::{
    diagnostic::Result,
    fields::{Fields, Keys},
    names,
    reader::Reader,
    reference::{self, Reference},
    yaml::Node,
};

const KEYS: Keys = Keys {
    unsupported: &["datastore"],
    ..Keys::new("a data asset", &["name", "version", "description", "tags", "properties", "type", "path"])
};

pub(crate) const PATH_HINT: &str = "use a local path, or a data asset registered from one";

pub(crate) fn read_asset(reader: &mut Reader, root: &Node) -> Result<Asset> {
    let fields = Fields::open(reader, root, &KEYS)?;
    let data_type = read_type(&fields, &DataType::ALL[..3])?;
    let path = fields.require("path", "./data")?;
    let content = match reference::read(reader, path, PATH_HINT)? {
        Reference::Local(written) => Some(local_data(reader, path, written, data_type)?),
        Reference::Remote => None,
        Reference::Asset(_) => {
            return Err(path.error("a data asset cannot be another asset").with_hint("use a local path"));
        }
    };
    asset_of(&fields, asset::Spec::Data(DataSpec { r#type: data_type.into(), content }))
}

/// The keys that every asset has.
pub(crate) fn asset_of(fields: &Fields, spec: asset::Spec) -> Result<Asset> {
    Ok(Asset {
        name: reference::name(fields.require("name", "my-asset")?, names::asset)?,
        version: fields.read("version", |node| reference::name(node, names::version))?.unwrap_or_default(),
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        spec: Some(spec),
        ..Asset::default()
    })
}

pub(crate) fn read_type(fields: &Fields, allowed: &[DataType]) -> Result<DataType> {
    let names: Vec<_> = allowed.iter().map(|data_type| data_type.name()).collect();
    let name = fields.read("type", |node| node.choice(&names))?;
    Ok(allowed.iter().copied().find(|data_type| Some(data_type.name()) == name).unwrap_or(DataType::UriFolder))
}

pub(crate) fn local_data(reader: &Reader, node: &Node, written: &str, data_type: DataType) -> Result<Content> {
    let (content, path) = reader.local_content(&node.place, written)?;
    if data_type == DataType::UriFile && path.is_dir() {
        let error = node.error(format!("{} is a folder, but the type is uri_file", path.display()));
        return Err(error.with_hint("use `type: uri_folder`, or name a file"));
    }
    Ok(content)
}
