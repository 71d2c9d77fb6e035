//! `azureml:…` references and URLs.

use runyard_proto::AssetRef;

use crate::{diagnostic::Result, names, reader::Reader, yaml::Node};

pub(crate) enum Reference<'a> {
    Asset(AssetRef),
    /// Already noted as unsupported.
    Remote,
    Local(&'a str),
}

/// `hint` says what to write in place of a reference that cannot be followed.
pub(crate) fn read<'a>(reader: &mut Reader, node: &'a Node, hint: &str) -> Result<Reference<'a>> {
    let text = node.text()?.trim();
    let mut remote = |what: &str| {
        reader.unsupported(&node.place, what, hint);
        Ok(Reference::Remote)
    };
    let Some(asset) = text.strip_prefix("azureml:") else {
        return match text.split_once(":/") {
            // The rest of a URL may hold a token.
            Some((scheme, _)) if scheme.len() > 1 && scheme != "file" && !scheme.contains('/') => {
                remote(&format!("a `{scheme}:` location"))
            }
            _ => Ok(Reference::Local(text)),
        };
    };
    let (name, version) = match (asset.split_once('@'), asset.split_once(':')) {
        _ if asset.starts_with('/') || asset.starts_with("AzureML-") => return remote(&format!("`{text}`")),
        (Some((name, "latest")), _) => (name, None),
        (Some((_, label)), _) => return remote(&format!("the label `@{label}`")),
        (None, Some((name, version))) => (name, Some(version)),
        (None, None) => (asset, None),
    };
    let checked = names::asset(name).and(version.map_or(Ok(()), names::version));
    checked.map_err(|rule| node.error(rule).with_hint("write `azureml:NAME:VERSION` or `azureml:NAME@latest`"))?;
    Ok(Reference::Asset(AssetRef { name: name.into(), version: version.unwrap_or_default().into() }))
}

/// A scalar that must follow a naming rule.
pub(crate) fn name(node: &Node, rule: names::Rule) -> Result<String> {
    let text = node.text()?.trim();
    rule(text).map(|()| text.into()).map_err(|rule| node.error(rule))
}
