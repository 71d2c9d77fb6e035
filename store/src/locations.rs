//! Comparing the locations of data outside the store.

use runyard_proto::External;

/// The same text for every way of writing a location.
pub fn canonical(place: &External) -> String {
    let shown = place.shown();
    let url = as_container_url(shown.split('?').next().unwrap_or_default()).unwrap_or(shown);
    let plain = match url.split_once("://") {
        Some(("wasb" | "wasbs" | "abfs" | "abfss", rest)) => {
            format!("azure://{}", rest.replacen(".dfs.", ".blob.", 1))
        }
        _ => url,
    };
    plain.trim_end_matches('/').into()
}

/// For `https://ACCOUNT.blob.…/CONTAINER/PATH`, unless it has a token of its own.
pub fn as_container_url(url: &str) -> Option<String> {
    let (host, path) = url
        .strip_prefix("https://")
        .filter(|rest| !rest.contains('?'))?
        .split_once('/')?;
    let path = percent_encoding::percent_decode_str(path)
        .decode_utf8()
        .ok()?;
    let (container, path) = path.split_once('/').unwrap_or((&path, ""));
    [".blob.", ".dfs."]
        .iter()
        .any(|mark| host.contains(mark))
        .then(|| format!("wasbs://{container}@{host}/{path}"))
}
