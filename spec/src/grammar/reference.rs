//! Telling a registered asset, a URI and a local path apart.

use runyard_proto::AssetRef;
use runyard_text as text;

use super::Context;
use crate::{diagnostic::Result, names, uri, yaml::Node};

pub(crate) enum Reference<'a> {
    Asset(AssetRef),
    /// Only from [`read_data`].
    Uri(&'a str),
    /// Already noted as unsupported, or a pipeline's binding.
    Remote,
    Local(&'a str),
}

/// `hint` says what to write in place of a reference that cannot be followed.
pub(crate) fn read<'a>(context: &mut Context, node: &'a Node, hint: &str) -> Result<Reference<'a>> {
    if context.is_binding(node) {
        return Ok(Reference::Remote);
    }
    let text = node.text()?.trim();
    let mut remote = |what: &str| {
        context.unsupported(&node.span, what, hint);
        Ok(Reference::Remote)
    };
    let Some(asset) = text.strip_prefix("azureml:") else {
        return match scheme(text) {
            // Only the scheme is shown, since the rest of a URL may hold a token.
            Some(scheme) => remote(&format!("a `{scheme}:` location")),
            None => Ok(Reference::Local(text)),
        };
    };

    let parts: Vec<_> = asset.split('/').filter(|part| !part.is_empty()).collect();
    let is_asset_kind =
        |kind: &str| matches!(kind, "data" | "models" | "environments" | "components");
    let asset = match uri::within_workspace(&parts) {
        _ if !asset.starts_with('/') => asset.into(),
        [kind, name, "versions", version] if is_asset_kind(kind) => format!("{name}:{version}"),
        [kind, name, "labels", label] if is_asset_kind(kind) => format!("{name}@{label}"),
        ["registries", ..] => return remote(&format!("`{text}`, of one of Azure's registries,")),
        _ => return remote(&format!("`{}`", text::without_secrets(text))),
    };
    let workspace = uri::workspace_named(text).unwrap_or_default().into();
    let hint = "write `azureml:NAME:VERSION` or `azureml:NAME@latest`";
    let asset = uri::asset(&asset).map_err(|rule| node.error(rule).with_hint(hint))?;
    Ok(Reference::Asset(AssetRef { workspace, ..asset }))
}

/// Data can also be at a URI.
pub(crate) fn read_data<'a>(context: &mut Context, node: &'a Node) -> Result<Reference<'a>> {
    let text = node.text()?.trim();
    // Azure takes `azureml:azureml://…` too.
    let text = text
        .strip_prefix("azureml:")
        .filter(|rest| scheme(rest).is_some())
        .unwrap_or(text);
    let is_asset =
        text.starts_with("azureml:") && !text.contains("/datastores/") && !text.contains("/jobs/");
    if context.is_binding(node) || is_asset || !scheme(text).is_some_and(uri::knows_scheme) {
        return read(
            context,
            node,
            "download it, and register it with `runyard data create` or `runyard model create`",
        );
    }
    if let Err(why) = uri::parse(text) {
        context.refuse_at_submit(node.error(why));
        return Ok(Reference::Remote);
    }
    Ok(Reference::Uri(text))
}

/// The earlier run that the node names, as `azureml:NAME` or by Azure's long id.
pub(crate) fn run_name(node: &Node) -> Option<&str> {
    node.text().ok()?.trim().strip_prefix("azureml:")
}

/// A Windows drive letter is not a scheme.
fn scheme(text: &str) -> Option<&str> {
    let (scheme, _) = text.split_once(":/")?;
    (scheme.len() > 1 && scheme != "file" && !scheme.contains('/')).then_some(scheme)
}

/// A scalar that must follow a naming rule.
pub(crate) fn name(node: &Node, rule: names::Rule) -> Result<String> {
    let text = node.text()?.trim();
    rule(text).map_err(|rule| node.error(rule))?;
    Ok(text.into())
}
