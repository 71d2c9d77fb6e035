//! Keeping other sites out of the page, and the page to itself.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderName, HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use url::{Host, Url};

use crate::{installation::Installation, net};

/// Images are `data:` URLs, which have no origin even in a tab of their own.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 6] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // With `no-referrer`, the page's own forms would name no origin.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (
        HeaderName::from_static("cross-origin-opener-policy"),
        "same-origin",
    ),
    (
        HeaderName::from_static("cross-origin-resource-policy"),
        "same-origin",
    ),
];

const UNKNOWN_NAME: &str = "This scheduler does not know itself by that name. Use its IP address, or add the URL to \
    `addresses` in its config.toml.\n";

pub(super) async fn guard(
    State(installation): State<Arc<Installation>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match refusal(&request, &installation.addresses()) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn refusal(request: &Request, addresses: &[String]) -> Option<(StatusCode, &'static str)> {
    let text = |name| {
        request
            .headers()
            .get(name)
            .map(|value| value.to_str().unwrap_or_default())
    };
    let host = text(header::HOST)
        .or(request
            .uri()
            .authority()
            .map(|authority| authority.as_str()))
        .unwrap_or_default();
    if !is_known(host, addresses) {
        return Some((StatusCode::MISDIRECTED_REQUEST, UNKNOWN_NAME));
    }
    if let Some(origin) = text(header::ORIGIN)
        && !is_own_origin(origin, host, addresses)
    {
        return Some((
            StatusCode::FORBIDDEN,
            "Only the scheduler's own page may make this request.\n",
        ));
    }
    None
}

/// A proxy may have replaced the host, but not the origin.
fn is_own_origin(origin: &str, host: &str, addresses: &[String]) -> bool {
    let matches_host = origin
        .split_once("://")
        .is_some_and(|(_, authority)| authority == host);
    matches_host
        || addresses
            .iter()
            .filter_map(|address| Url::parse(address).ok())
            .any(|url| url.origin().ascii_serialization() == origin)
}

/// Guards against DNS rebinding: somebody else's domain may point at this machine. An IP address
/// cannot be rebound.
fn is_known(host: &str, addresses: &[String]) -> bool {
    let host_of = |url: &str| Url::parse(url).ok()?.host().map(|host| host.to_owned());
    match host_of(&format!("http://{host}")) {
        Some(Host::Domain(name)) => {
            name == "localhost"
                || name.eq_ignore_ascii_case(&net::host_name())
                || addresses
                    .iter()
                    .any(|address| host_of(address) == Some(Host::Domain(name.clone())))
        }
        other => other.is_some(),
    }
}
