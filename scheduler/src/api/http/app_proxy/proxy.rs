//! One request to a page that a command serves.
//!
//! A browser sends a cookie to every port of a host, and so to other people's pages. The session
//! cookie is therefore never passed on, and never counts for a request that another page has made.

use std::{convert::Infallible, sync::Arc};

use axum::{
    body::Body,
    http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use runyard_proto::{tunnel_opening::Target, *};

use super::AppProxies;
use crate::{
    auth,
    cluster::tunnels::http::{Channel, Sent, drop_hop_headers},
    error::{Error, ErrorKind},
    services::{instances::JUPYTER, tunnels::pages::ServedPage},
};

pub(super) const TICKET: &str = "runyard_ticket";
/// Runyard's own, and those that Jupyter signs a browser in with.
const PRIVATE_COOKIES: [&str; 2] = ["runyard_", "username-"];
const LIFETIME_SECONDS: i64 = 7 * 24 * 3600;

pub(super) async fn answer(
    proxies: Arc<AppProxies>,
    page: Arc<ServedPage>,
    port: u16,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let ticket = request
        .uri()
        .query()
        .and_then(|query| query.strip_prefix(TICKET)?.strip_prefix('='));
    let answered = match ticket {
        Some(ticket) => sign_in(&proxies, &page, port, ticket, request.headers()).await,
        None => forward(&proxies, &page, port, request).await,
    };
    Ok(answered.unwrap_or_else(error_response))
}

fn error_response(error: Error) -> Response {
    let code = match error.kind() {
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let hint = error
        .hint()
        .map(|hint| format!(": {hint}"))
        .unwrap_or_default();
    let body = format!("{}{hint}\n", error.message());
    (code, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body).into_response()
}

fn not_signed_in() -> Error {
    let hint = "get a new link with `runyard compute open` or `runyard job show-services`, or from the scheduler's page";
    Error::unauthenticated("this browser is not signed in here, or its link has been used")
        .with_hint(hint)
}

/// Returns the page's workspace.
fn admit(proxies: &AppProxies, page: &ServedPage, token_hash: &str) -> Result<String, Error> {
    let principal = proxies
        .users
        .token_owner(token_hash)?
        .ok_or_else(not_signed_in)?;
    page.admit(&proxies.instances, &principal)
}

async fn cookie_for(
    proxies: &AppProxies,
    page: &ServedPage,
    token_hash: &str,
    expires_at: i64,
) -> Result<String, Error> {
    let claim = format!("{token_hash}.{expires_at}");
    let signature = proxies
        .app_keys
        .signature(&format!("{page:?} {claim}"))
        .await?;
    Ok(format!("{claim}.{signature}"))
}

async fn sign_in(
    proxies: &AppProxies,
    page: &ServedPage,
    port: u16,
    ticket: &str,
    headers: &HeaderMap,
) -> Result<Response, Error> {
    let hash = proxies
        .page_tickets
        .take(ticket)
        .ok_or_else(not_signed_in)?;
    admit(proxies, page, &hash)?;

    let value = cookie_for(
        proxies,
        page,
        &hash,
        unix_millis() + LIFETIME_SECONDS * 1000,
    )
    .await?;
    let is_local = ["localhost:", "127.", "[::1]"]
        .iter()
        .any(|start| header_text(headers, "host").starts_with(start));
    let secure = if proxies.config.tls && !is_local {
        "; Secure"
    } else {
        ""
    };
    let cookie = format!(
        "runyard_{port}={value}; Path=/; Max-Age={LIFETIME_SECONDS}; HttpOnly; SameSite=Lax{secure}"
    );
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to("/")).into_response())
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers
        .get(name)
        .map_or("", |value| value.to_str().unwrap_or("?"))
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|all| all.split(';'))
        .map(str::trim)
}

fn is_private(cookie: &[u8]) -> bool {
    // A cookie with no name is sent as its bare value.
    let cookie = cookie
        .trim_ascii()
        .strip_prefix(b"=")
        .unwrap_or(cookie)
        .trim_ascii();
    PRIVATE_COOKIES
        .iter()
        .any(|start| cookie.starts_with(start.as_bytes()))
}

/// Returns the hash of the token that the browser was signed in with.
async fn authenticate(
    proxies: &AppProxies,
    page: &ServedPage,
    port: u16,
    headers: &HeaderMap,
) -> Result<String, Error> {
    let name = format!("runyard_{port}=");
    let values: Vec<_> = cookies(headers)
        .filter_map(|cookie| cookie.strip_prefix(&name))
        .collect();
    for value in values {
        if let [hash, time, _] = value.split('.').collect::<Vec<_>>()[..]
            && let Some(expires_at) = time.parse().ok().filter(|at| *at > unix_millis())
            && auth::hash_token(&cookie_for(proxies, page, hash, expires_at).await?)
                == auth::hash_token(value)
        {
            return Ok(hash.into());
        }
    }
    Err(not_signed_in())
}

fn require_own_origin(method: &Method, headers: &HeaderMap) -> Result<(), Error> {
    let origin = header_text(headers, "origin");
    let is_own = origin.is_empty()
        || origin
            .split_once("://")
            .is_some_and(|(_, host)| host == header_text(headers, "host"));
    let is_followed_link =
        method == Method::GET && header_text(headers, "sec-fetch-dest") == "document";
    let is_from_here = matches!(
        header_text(headers, "sec-fetch-site"),
        "" | "none" | "same-origin"
    ) || is_followed_link;
    // A service worker would outlive its page, and see the next one that gets this port.
    let is_service_worker = headers.contains_key("service-worker");
    if !is_own || !is_from_here || is_service_worker {
        return Err(Error::permission_denied(
            "only the page itself may make this request",
        ));
    }
    Ok(())
}

async fn forward(
    proxies: &AppProxies,
    page: &ServedPage,
    port: u16,
    mut request: Request<Incoming>,
) -> Result<Response, Error> {
    let hash = authenticate(proxies, page, port, request.headers()).await?;
    let workspace = admit(proxies, page, &hash)?;
    require_own_origin(request.method(), request.headers())?;

    let (run, rank, service, is_jupyter) = match page {
        ServedPage::Instance(name) => (
            proxies.instances.live_run_of_instance(name)?,
            0,
            JUPYTER.into(),
            true,
        ),
        ServedPage::Job {
            run,
            rank,
            service,
            of,
            ..
        } => (*run, *rank, service.clone(), *of == ServiceType::JupyterLab),
    };
    if let ServedPage::Instance(name) = page
        && request.method() != Method::GET
    {
        proxies.instances.note_use(name);
    }
    let starting = |why: String| {
        Error::unavailable(format!("it does not answer: {why}"))
            .with_hint("it may still be starting")
    };
    let address = proxies
        .tunnels
        .address_of(run, rank)
        .await?
        .ok_or_else(|| starting("its command is not running".into()))?;

    let protocol = request.headers().get(header::UPGRADE).cloned();
    let browser_upgrade = protocol.is_some().then(|| hyper::upgrade::on(&mut request));
    let own_origin = format!("http://{}", header_text(request.headers(), "host"));
    rewrite_request_headers(request.headers_mut(), protocol);
    if is_jupyter {
        let key = proxies.app_keys.service_key(run).await?;
        let authorization = HeaderValue::try_from(format!("token {key}"))
            .map_err(|error| Error::internal(error.to_string()))?;
        request
            .headers_mut()
            .insert(header::AUTHORIZATION, authorization);
    }

    let target = Target::Service(service);
    let mut response = match Channel::send_once(
        &proxies.tunnel_pool,
        &address,
        target,
        request.map(Body::new),
    )
    .await
    {
        Sent::Answered(response, _) => response,
        Sent::Unreached(why) | Sent::BrokeOff(why) => return Err(starting(why)),
    };

    if let Some(browser_upgrade) = browser_upgrade
        && response.status() == StatusCode::SWITCHING_PROTOCOLS
    {
        let server_upgrade = hyper::upgrade::on(&mut response);
        let until_revoked = proxies.users.clone().until_revoked(hash, workspace);
        proxies.term.spawn(relay_upgraded(
            browser_upgrade,
            server_upgrade,
            until_revoked,
        ));
    } else {
        drop_hop_headers(response.headers_mut());
    }
    rewrite_response_headers(response.headers_mut(), &own_origin);
    Ok(response.map(Body::new))
}

/// `upgrade` is the protocol that the browser has asked to switch to.
fn rewrite_request_headers(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    let public_cookies = cookies(headers)
        .filter(|cookie| !is_private(cookie.as_bytes()))
        .collect::<Vec<_>>()
        .join("; ");
    drop_hop_headers(headers);
    headers.remove(header::COOKIE);
    if !public_cookies.is_empty()
        && let Ok(value) = public_cookies.parse()
    {
        headers.insert(header::COOKIE, value);
    }

    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    } else {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
}

async fn relay_upgraded(
    browser: OnUpgrade,
    server: OnUpgrade,
    until_revoked: impl Future<Output = ()>,
) {
    let (Ok(browser), Ok(server)) = tokio::join!(browser, server) else {
        return;
    };
    let mut browser = TokioIo::new(browser);
    let mut server = TokioIo::new(server);
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut browser, &mut server) => {}
        () = until_revoked => {}
    }
}

fn rewrite_response_headers(headers: &mut HeaderMap, own_origin: &str) {
    // The page does not know of TLS, and would send the browser to plain HTTP.
    if let Some(path) = header_text(headers, "location").strip_prefix(own_origin)
        && path.starts_with('/')
        && !path.starts_with("//")
        && let Ok(path) = path.parse()
    {
        headers.insert(header::LOCATION, path);
    }

    let public_cookies: Vec<_> = headers
        .get_all(header::SET_COOKIE)
        .iter()
        .filter(|cookie| !is_private(cookie.as_bytes()))
        .cloned()
        .collect();
    headers.remove(header::SET_COOKIE);
    for cookie in public_cookies {
        headers.append(header::SET_COOKIE, cookie);
    }

    headers.insert(
        header::X_FRAME_OPTIONS,
        HeaderValue::from_static("SAMEORIGIN"),
    );
    headers.insert(
        "cross-origin-resource-policy",
        HeaderValue::from_static("same-origin"),
    );
}
