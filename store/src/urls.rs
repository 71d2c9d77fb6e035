//! Showing where a store or a bucket is.

/// Without the user, the password and the query.
pub(crate) fn shown(url: &url::Url) -> String {
    format!(
        "{}://{}",
        url.scheme(),
        &url[url::Position::BeforeHost..url::Position::AfterPath]
    )
}
