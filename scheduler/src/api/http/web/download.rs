//! A file or a log as a download. It is asked for by a form, since a browser then writes it to disk
//! as it comes.

use std::collections::HashMap;

use axum::{
    body::{Body, Bytes},
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost_reflect::DynamicMessage;

use super::{Page, Refusal};
use crate::{auth, error::Error};

pub(super) async fn send(State(page): State<Page>, form: Bytes) -> Result<Response, Refusal> {
    let form: HashMap<_, _> = url::form_urlencoded::parse(&form).collect();
    let field = |name: &str| form.get(name).map_or("", AsRef::as_ref);
    let headers = auth::bearing(field("token"));
    page.web.authenticator.http_user(&headers).await?;
    if !["Blobs/DownloadBlobs", "Runs/ReadLog"].contains(&field("call")) {
        return Err(Error::invalid("only blobs and logs can be downloaded").into());
    }
    let chunks = page
        .call(&headers, field("call"), field("request").as_bytes())
        .await?;
    let data = |chunk: DynamicMessage| {
        chunk
            .get_field_by_name("data")
            .and_then(|value| value.as_bytes().cloned())
    };
    let saved_as = format!(
        "attachment; filename*=UTF-8''{}",
        utf8_percent_encode(field("name"), NON_ALPHANUMERIC)
    );
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, &saved_as),
    ];
    let body = Body::from_stream(chunks.map_ok(move |chunk| data(chunk).unwrap_or_default()));
    Ok((headers, body).into_response())
}
