//! Datastore files.

use runyard_proto::{Datastore, DatastoreType, blob};

use crate::{
    Definition, Kind, check,
    diagnostic::{Diagnostic, Result},
    fields::Fields,
    grammar::{
        self, Object, Shape,
        datastore::{AZURE_CREDENTIALS, BLOB, FOLDER, LAKE, S3, S3_CREDENTIALS},
    },
    names,
    reader::Reader,
    reference, uri,
    yaml::Node,
};

const TYPES: &[&str] = &[
    "folder",
    "s3",
    "azure_blob",
    "azure_data_lake_gen2",
    "azure_file",
    "azure_data_lake_gen1",
    "one_lake",
];

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<Definition> {
    let missing = || {
        root.error("a datastore needs `type`")
            .with_hint(format!("use one of: {}", TYPES[..4].join(", ")))
    };
    root.entries()?;
    let (of, keys) = match root.get("type").ok_or_else(missing)?.choice(TYPES)? {
        "folder" => (DatastoreType::Folder, &FOLDER),
        "s3" => (DatastoreType::S3, &S3),
        "azure_blob" => (DatastoreType::AzureBlob, &BLOB),
        "azure_data_lake_gen2" => (DatastoreType::AzureDataLakeGen2, &LAKE),
        _ => return grammar::read(reader, root, Kind::Datastore),
    };
    // A key that is indented wrongly may be a secret's.
    let fields = Fields::open(reader, root, keys).map_err(Diagnostic::without_excerpt)?;
    let required = |key, example| {
        fields
            .require(key, example)
            .and_then(Node::text)
            .map(str::trim)
    };
    let mut datastore = Datastore {
        name: reference::name(fields.require("name", "training_data")?, names::asset)?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        r#type: of.into(),
        ..Datastore::default()
    };
    let endpoint = fields.text("endpoint")?;
    // In Azure's files it is the end of a host's name.
    let (endpoint, domain) = match endpoint.as_str() {
        url if url.contains("://") || of == DatastoreType::S3 => (url, "core.windows.net"),
        "" => ("", "core.windows.net"),
        domain => ("", domain),
    };
    let account = || required("account_name", "myaccount");
    datastore.location = match of {
        DatastoreType::Folder => required("path", "/mnt/data")?.trim_end_matches('/').into(),
        DatastoreType::S3 => {
            let prefix = fields.read("prefix", |node| {
                uri::relative_path(node.text()?).map_err(|why| node.error(why))
            })?;
            let bucket = required("bucket", "my-bucket")?
                .trim_start_matches("s3://")
                .trim_end_matches('/');
            blob::join(&format!("s3://{bucket}"), &prefix.unwrap_or_default())
        }
        DatastoreType::AzureBlob => {
            format!(
                "wasbs://{}@{}.blob.{domain}",
                required("container_name", "data")?,
                account()?
            )
        }
        _ => format!(
            "abfss://{}@{}.dfs.{domain}",
            required("filesystem", "data")?,
            account()?
        ),
    };
    let settings = [
        ("endpoint", endpoint.to_owned()),
        ("region", fields.text("region")?),
    ];
    datastore.settings.extend(
        settings
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| (key.into(), value)),
    );
    if let Some(node) = fields.get("credentials") {
        let keys = if of == DatastoreType::S3 {
            &S3_CREDENTIALS
        } else {
            &AZURE_CREDENTIALS
        };
        datastore.credentials = read_credentials(reader, node, keys)?.into_iter().collect();
    }
    match (check::datastore(&datastore), fields.get("path")) {
        (Err(why), Some(path)) => return Err(path.error(why)),
        (Err(why), None) => reader.refuse_at_submit(root.error(why).without_excerpt()),
        (Ok(()), _) => {}
    }
    Ok(Definition::Datastore(datastore))
}

/// No error quotes a value.
fn read_credentials(
    reader: &mut Reader,
    node: &Node,
    object: &Object,
) -> Result<Vec<(String, String)>> {
    let mut used = object
        .keys()
        .filter(|(.., shape)| matches!(shape, Shape::Text))
        .map(|(key, ..)| key);
    if !node.is_mapping() {
        let error = node
            .error("`credentials` must be `key: value` pairs")
            .without_excerpt();
        return Err(error.with_hint(format!(
            "write it as in `{}: KEY`",
            used.next().unwrap_or_default()
        )));
    }
    let fields = Fields::open(reader, node, object).map_err(Diagnostic::without_excerpt)?;
    let given = used.filter_map(|key| Some((key, fields.get(key)?)));
    given
        .map(|(key, value)| {
            Ok((
                key.into(),
                value
                    .text()
                    .map_err(Diagnostic::without_excerpt)?
                    .trim()
                    .into(),
            ))
        })
        .collect()
}
