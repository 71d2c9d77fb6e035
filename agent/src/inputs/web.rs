//! One file over HTTP.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use reqwest::{Client, Response, StatusCode, header, redirect::Policy};
use runyard_proto::{File, blob};
use runyard_shim_protocol::firewall::{CLOSED_ADDRESS, Firewall};
use url::Url;

use super::download::Transfer;
use crate::{egress::allows_url, remote::Refused};

const TRIES: u32 = 4;
const MAX_SILENCE: Duration = Duration::from_secs(120);

fn client(firewall: Option<Firewall>) -> reqwest::Result<Client> {
    let redirects = Policy::custom(move |redirect| match &firewall {
        Some(firewall) if !allows_url(firewall, redirect.url()) => redirect.error(CLOSED_ADDRESS),
        _ => Policy::default().redirect(redirect),
    });
    let builder = Client::builder().user_agent("runyard").redirect(redirects);
    builder
        .connect_timeout(MAX_SILENCE)
        .read_timeout(MAX_SILENCE)
        .build()
}

/// The answer is dropped after its headers. A URL that is signed for GET would refuse HEAD.
pub(super) async fn version(url: &Url, firewall: Option<Firewall>) -> Option<String> {
    let response = client(firewall)
        .ok()?
        .get(url.clone())
        .send()
        .await
        .ok()?
        .error_for_status()
        .ok()?;
    let marks = [header::ETAG, header::LAST_MODIFIED, header::CONTENT_LENGTH]
        .map(|name| response.headers().get(name));
    (marks[0].is_some() || marks[1].is_some()).then(|| format!("{marks:?}"))
}

pub(super) async fn download(
    transfer: &Transfer<'_>,
    url: &Url,
    firewall: Option<Firewall>,
) -> anyhow::Result<File> {
    let client = client(firewall)?;
    // A URL that is signed for GET refuses HEAD. The GET's headers then say the same.
    let head = client
        .head(url.clone())
        .send()
        .await
        .ok()
        .filter(|response| response.status().is_success());
    if let Some(file) = head
        .map(|head| describe(transfer, url, &head))
        .filter(|file| transfer.cache.has(file))
    {
        return Ok(file);
    }
    for number in 1..TRIES {
        match get(transfer, &client, url).await {
            Err(error) if error.is::<reqwest::Error>() => {
                tokio::time::sleep(Duration::from_secs(number.into())).await
            }
            result => return result,
        }
    }
    get(transfer, &client, url).await
}

async fn get(transfer: &Transfer<'_>, client: &Client, url: &Url) -> anyhow::Result<File> {
    let response = match client.get(url.clone()).send().await {
        Err(error) if error.is_redirect() => {
            let why = anyhow::Error::new(error.without_url())
                .root_cause()
                .to_string();
            return Err(Refused(format!("its server redirects, and {why}")).into());
        }
        sent => sent?,
    };
    let status = response.status();
    if status.is_client_error()
        && ![StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
    {
        return Err(Refused(format!("its server answers {status}")).into());
    }
    let response = response.error_for_status()?;
    let file = describe(transfer, url, &response);
    if transfer.cache.has(&file) {
        return Ok(file);
    }
    transfer.expect(&[&file]).await?;
    let chunks = futures::stream::try_unfold(response, async |mut response| {
        reqwest::Result::Ok(response.chunk().await?.map(|chunk| (chunk, response)))
    });
    Ok(File {
        size: transfer.keep(&file, chunks).await?,
        ..file
    })
}

/// A file whose server does not say when it changes is a new one each time.
fn describe(transfer: &Transfer<'_>, url: &Url, response: &Response) -> File {
    let value = |name| {
        response
            .headers()
            .get(name)
            .and_then(|value| value.to_str().ok())
    };
    let version = match [value(header::ETAG), value(header::LAST_MODIFIED)] {
        [None, None] => rand::random::<u128>().to_string(),
        marks => format!("{url} {marks:?}"),
    };
    let last = url
        .path_segments()
        .into_iter()
        .flatten()
        .rfind(|part| !part.is_empty())
        .unwrap_or_default();
    let name = percent_decode_str(last)
        .decode_utf8_lossy()
        .replace('/', "_");
    let name = if blob::is_contained_path(&name) && name.len() <= 255 {
        name
    } else {
        "download".into()
    };
    let size = value(header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
    transfer.file(name, size.unwrap_or(0), &version)
}
