//! Following an installation's pods in one namespace.

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1;
use kube::runtime::{
    WatchStreamExt,
    watcher::{self, Event},
};

use crate::{Error, Namespace, Pod, Result, manifest::INSTALLATION_LABEL};

/// The watch then gives up, since its credentials may have been replaced.
const MAX_FAILURES_IN_A_ROW: u32 = 3;

/// A watch starts with a listing, and lists again whenever it has expired. A pod that was deleted
/// meanwhile shows only by its absence from that listing.
pub enum WatchEvent {
    /// Comes before the listing is asked for, even if the listing then fails.
    ListingStarted,
    /// The pod is listed, is new or has changed.
    Seen(Pod),
    ListingDone,
    Deleted(Pod),
}

pub struct Watch {
    events: BoxStream<'static, watcher::Result<Event<v1::Pod>>>,
    failures: u32,
}

impl Namespace {
    pub fn watch(&self, installation: &str) -> Watch {
        let selector = format!("{INSTALLATION_LABEL}={installation}");
        let config = watcher::Config::default().labels(&selector);
        let events = watcher::watcher(self.pods.clone(), config).default_backoff();
        Watch {
            events: events.boxed(),
            failures: 0,
        }
    }
}

impl Watch {
    /// After an error, start another watch with a new client.
    pub async fn next_event(&mut self) -> Result<WatchEvent> {
        while let Some(event) = self.events.next().await {
            let event = match event {
                // It does not show that the cluster answers, so the count of failures stands.
                Ok(Event::Init) => return Ok(WatchEvent::ListingStarted),
                Ok(Event::InitApply(pod) | Event::Apply(pod)) => WatchEvent::Seen(Pod::new(pod)),
                Ok(Event::InitDone) => WatchEvent::ListingDone,
                Ok(Event::Delete(pod)) => WatchEvent::Deleted(Pod::new(pod)),
                Err(error) => {
                    self.failures += 1;
                    if self.failures < MAX_FAILURES_IN_A_ROW {
                        continue;
                    }
                    return Err(convert(error));
                }
            };
            self.failures = 0;
            return Ok(event);
        }
        Err(Error::unreachable("the watch has ended"))
    }
}

fn convert(error: watcher::Error) -> Error {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => Error::from_kube(error),
        other => Error::unreachable(other.to_string()),
    }
}
